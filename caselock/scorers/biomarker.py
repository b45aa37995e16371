"""The scorer that uses one biomarker as the score."""

from typing import Literal

import polars as pl

from caselock.schemas.biomarkers import Biomarker
from caselock.schemas.columns import Column
from caselock.schemas.frozen import Frozen
from caselock.scorers.protocol import Context, Predictor


class BiomarkerScorer(Frozen):
    """Scores by `biomarker`, which is measured under [biomarkers] or else read from the case file."""

    kind: Literal["biomarker"]
    biomarker: Biomarker = "ctils"

    @property
    def columns(self) -> list[Column]:
        """The biomarker's column, with its valid range."""
        maximum = None if self.biomarker == "mtr" else 1
        return [Column(name=self.biomarker, kind="number", required=True, minimum=0, maximum=maximum)]

    def load(self, model_file: bytes | None, context: Context) -> Predictor:
        """Return a predictor that copies the biomarker to `score`. It needs no `model_file`."""
        return Predictor(self.columns, lambda cases: cases.select(score=pl.col(self.biomarker)))
