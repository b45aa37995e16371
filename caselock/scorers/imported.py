"""Scores made elsewhere, which arrive in the case file."""

from typing import Literal, Self

import polars as pl
from pydantic import Field, model_validator

from caselock.schemas.columns import Column, Spelling
from caselock.schemas.frozen import Frozen
from caselock.schemas.settings import Name
from caselock.scorers.protocol import Context, Predictor


class ImportedScorer(Frozen):
    """Reads each case's score from `column`. A score outside `minimum` and `maximum` is quarantined."""

    kind: Literal["imported"] = "imported"
    column: Name = "score"
    minimum: float = 0.0
    maximum: float = 1.0
    model: str | None = None
    """The name and version of whatever made the scores, to be fixed in the lock."""
    class_columns: dict[Spelling, Name] = Field(default_factory=dict)
    """Of a multi-class endpoint: the column with each class's score, to be kept with the decision."""

    @model_validator(mode="after")
    def _require_ordered_range(self) -> Self:
        if self.minimum >= self.maximum:
            raise ValueError("minimum must be below maximum")
        return self

    @property
    def columns(self) -> list[Column]:
        """The score column, and any class columns."""
        return [
            Column(name=name, kind="number", required=True, minimum=self.minimum, maximum=self.maximum)
            for name in dict.fromkeys([self.column, *self.class_columns.values()])
        ]

    def load(self, model_file: bytes | None, context: Context) -> Predictor:
        """Return a predictor that copies the score. There is no model file."""
        result = {"score": pl.col(self.column)}
        if self.class_columns:
            classes = pl.struct(pl.col(column).alias(name) for name, column in self.class_columns.items())
            result["details"] = pl.struct(classes=classes).struct.json_encode()
        return Predictor(self.columns, lambda cases: cases.select(**result))
