"""The options that the survival and association reports share: covariates and how they enter a model."""

from collections.abc import Sequence
from typing import Any

from pydantic import Field as Setting

from caselock.errors import CaselockError
from caselock.tasks.evidence.rows import CommonOptions, Field, Rows, build_variable_fields

NO_SCORE_REMARK = "There is no score column. To evaluate a model, name its column with --column score=NAME."
SCORE_FIELD = Field("score", "number", optional=True)


class RegressionOptions(CommonOptions):
    """`reference` and `per` hold COLUMN=VALUE pairs, and `interaction` holds COLUMN:MODIFIER pairs."""

    adjust: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    reference: tuple[str, ...] = ()
    per: tuple[str, ...] = ()
    interaction: tuple[str, ...] = ()
    strata: str | None = None
    seed: int = Setting(0, ge=0)

    def list_covariates(self) -> list[str]:
        """Return the names in `adjust`, then those that only an interaction names."""
        interacting = [name for pair in self._parse_interactions() for name in pair if name != "score"]
        return list(dict.fromkeys([*self.adjust, *interacting]))

    def build_fields(self, measurements: Sequence[str] = ()) -> list[Field]:
        """Return the fields of the strata, of `measurements` and of the covariates."""
        covariates = self.list_covariates()
        with_reference = [name for name in self._parse_references() if name in covariates]
        return [
            *([Field(self.strata, "category")] if self.strata else []),
            *build_variable_fields([*measurements, *covariates], [*self.categorical, *with_reference]),
        ]

    def select_cohorts(self, rows: Rows) -> Sequence[str]:
        """Return the cohorts to analyse. Without a score no cohort is optimistic, so the default is all."""
        return self.cohort or (() if "score" in rows else rows.list_cohorts())

    def build_arguments(self, rows: Rows) -> dict[str, Any]:
        """Return the keyword arguments that `survival_analysis` and `associate` share, for `rows`.

        Raises:
            CaselockError: A pair is malformed, or a unit is not a number.
        """
        units = {}
        for name, text in _parse_assignments(self.per, "--per", "age=10").items():
            try:
                units[name] = float(text)
            except ValueError:
                raise CaselockError(
                    f'The unit of {name} is "{text}".\nGive a positive number, as in --per age=10.'
                ) from None
        return {
            "adjust": {name: rows[name] for name in self.list_covariates()},
            "reference": self._parse_references(),
            "per": units,
            "interactions": self._parse_interactions(),
            "strata": rows.get(self.strata),
            "seed": self.seed,
        }

    def _parse_references(self) -> dict[str, str]:
        return _parse_assignments(self.reference, "--reference", "grade=1")

    def _parse_interactions(self) -> list[tuple[str, str]]:
        pairs = []
        for text in self.interaction:
            splits = [
                (text[:index].strip(), text[index + 1 :].strip()) for index, c in enumerate(text) if c == ":"
            ]
            if len(splits) > 1:  # a header has a colon of its own
                splits = [pair for pair in splits if set(pair) <= {"score", *self.adjust}]
            if len(splits) != 1 or not all(splits[0]):
                raise CaselockError(
                    f'"{text}" does not name two columns.\nWrite it as in --interaction treatment:subtype.'
                )
            pairs.append(splits[0])
        return pairs


def _parse_assignments(texts: Sequence[str], flag: str, example: str) -> dict[str, str]:
    values: dict[str, str] = {}
    for text in texts:
        name, _, value = (part.strip() for part in text.partition("="))
        if not name or not value or values.setdefault(name, value) != value:
            raise CaselockError(
                f'"{text}" does not give a column one value.\nWrite it once, as in {flag} {example}.'
            )
    return values
