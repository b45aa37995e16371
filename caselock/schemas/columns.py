"""Specifications of a table's columns, and the spellings of labels."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from caselock.schemas.frozen import Frozen

Kind = Literal["id", "text", "category", "number", "time"]

_NOT_RECORDED = (
    r"'?--+|<na>|\[(?:not [a-z ]+|unknown|discrepancy|pending|completed)\]"
    r"|not[ _](?:done|read|available|applicable|evaluated|reported|recorded|known|assessed|tested|performed"
    r"|collected|provided|stated|specified|documented|determined|allowed to collect)"
)
NOT_RECORDED = rf"(?i)^(?:{_NOT_RECORDED})$"
"""Spellings of a missing value that cannot be an id either, as TCGA, cBioPortal and the GDC write them."""
NOT_KNOWN = (
    rf"(?i)^(?:{_NOT_RECORDED}|pending|unk|unknown|unavailable|tbd|nd|n\.[ad]\.?|n/[ad]|missing|no data"
    r"|null|nan|#null!|\?+)$"
)
"""Every word that stands for a missing value. A single dash may mean negative: see `PLUS_LEVEL`."""
PLUS_LEVEL = r"^\(?[0-3]? ?\++(?:/-)?\)?$"
"""A level such as "+" or "2+". In a column that has one, "-" is a level too."""


def normalize_category(spelling: object) -> str:
    """Return the canonical form of a category's `spelling`: " Benign. " becomes "benign", and 1.0 becomes
    "1".
    """
    text = " ".join(unicodedata.normalize("NFKC", str(spelling)).casefold().split()).rstrip(". ")
    return re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", text)


Spelling = Annotated[str, BeforeValidator(normalize_category)]


class Column(Frozen):
    """One column of a user's table, under caselock's name for it."""

    name: str
    kind: Kind
    optional: bool = False
    """The file may lack the column altogether."""
    required: bool = False
    """Every row needs a value."""
    minimum: float | None = None
    maximum: float | None = None
    levels: tuple[str, ...] | None = None
    from_matrix: bool = False
    """The column holds the digest of the case's row in the omics matrix of that name, not a file's cell."""


class Labels(Frozen):
    """The spellings of a label. Anything else is unknown, never negative.

    With `classes`, zones are set on `positive_class` against all the others, and `positive` and `negative`
    follow from that.
    """

    positive: tuple[Spelling, ...] = Field(("1", "true", "yes", "positive", "pos", "malignant"), min_length=1)
    negative: tuple[Spelling, ...] = Field(("0", "false", "no", "negative", "neg", "benign"), min_length=1)
    classes: dict[Spelling, tuple[Spelling, ...]] = Field(default_factory=dict, max_length=100)
    """Each class, with its other spellings."""
    positive_class: Spelling | None = None

    @model_validator(mode="before")
    @classmethod
    def _derive_from_classes(cls, values: Any) -> Any:
        if not isinstance(values, dict) or not (values.get("classes") or values.get("positive_class")):
            return values
        classes = values.get("classes", {})
        if isinstance(classes, list):
            classes = {normalize_category(name): () for name in classes}
        if not isinstance(classes, dict) or not all(isinstance(v, list | tuple) for v in classes.values()):
            raise ValueError('classes is a list of names, or a table such as { idc = ["ductal"], ilc = [] }')
        spellings_by_class = {
            normalize_category(name): [*dict.fromkeys(map(normalize_category, [name, *other]))]
            for name, other in classes.items()
        }
        positive_class = normalize_category(values.get("positive_class"))
        if len(spellings_by_class) < 2 or positive_class not in spellings_by_class:
            raise ValueError("list two or more classes, and name one of them as positive_class")
        spellings = [
            spelling for class_spellings in spellings_by_class.values() for spelling in class_spellings
        ]
        if duplicates := [spelling for spelling in spellings if spellings.count(spelling) > 1]:
            raise ValueError(f'"{duplicates[0]}" spells two classes')
        sides = {
            "positive": spellings_by_class[positive_class],
            "negative": [s for s in spellings if s not in spellings_by_class[positive_class]],
        }
        if any(list(values.get(side, derived)) != derived for side, derived in sides.items()):
            raise ValueError("with classes, leave out positive and negative")
        return values | sides | {"classes": classes}

    @model_validator(mode="after")
    def _check_disjoint(self) -> Self:
        if overlap := set(self.positive) & set(self.negative):
            raise ValueError(f'"{min(overlap)}" is both a positive and a negative label; list both classes')
        return self

    def fill_defaults(self, defaults: Mapping[str, Sequence[str]]) -> Self:
        """Give each class that was not set its spellings from `defaults`, except those that the other class
        uses.
        """
        explicit = {side: getattr(self, side) for side in self.model_fields_set}
        used_spellings = {word for words in explicit.values() for word in words}
        return self.model_validate(
            {side: [w for w in defaults[side] if w not in used_spellings] for side in defaults} | explicit
        )

    @property
    def truth(self) -> dict[str, bool]:
        """Whether each spelling is positive."""
        return dict.fromkeys(self.positive, True) | dict.fromkeys(self.negative, False)

    @property
    def class_of(self) -> dict[str, str]:
        """The class of each spelling, for a multi-class endpoint."""
        return {spelling: name for name, others in self.classes.items() for spelling in (name, *others)}
