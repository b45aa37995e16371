"""The slide scorer: attention MIL over a case's slides, or over feature files made from them."""

from collections.abc import Mapping
from functools import cache
from typing import TYPE_CHECKING, Any, Literal

import polars as pl
from pydantic import field_serializer

from caselock.runtime.extras import require_extra
from caselock.runtime.threads import count_cores
from caselock.schemas.columns import Column
from caselock.schemas.frozen import Frozen
from caselock.schemas.mil import MilSettings, read_model_metadata
from caselock.schemas.settings import EndpointSettings, Name
from caselock.schemas.slides import EncoderSettings, Tiling
from caselock.scorers.protocol import Context, Predictor, Training

if TYPE_CHECKING:
    from caselock.scorers.slides.model import SlideModel

FEATURE_FILE_BATCH_SIZE, _CLUSTER_BATCH_SIZE = 128, 64
_MAX_CASE_THREADS = 4
# Features come from the cache or, once that is cleared, from a machine that passed the probe.
_SCORE_TOLERANCE = 1e-4


def count_case_threads() -> int:
    """Return how many cases to score or draw at once. Each holds its whole bag in memory.

    One thread more than there are cores keeps them busy while another waits for its child process.
    """
    return min(count_cores() + 1, _MAX_CASE_THREADS)


class SlideScorer(Frozen):
    """The `[scorer]` table with `kind = "slides"`."""

    kind: Literal["slides"]
    column: Name = "slides"
    mpp_column: Name = "mpp"
    encoder: EncoderSettings = EncoderSettings()
    tiling: Tiling = Tiling()
    training: MilSettings = MilSettings()

    @field_serializer("tiling")
    def _serialise_tiling(self, tiling: Tiling) -> dict[str, Any]:
        """An unset `tile_px` stays unset, because the encoder determines it and the model records it."""
        return tiling.model_dump(exclude={"tile_px"} - tiling.model_fields_set)

    @property
    def columns(self) -> list[Column]:
        """The case columns that hold the slide names and the optional resolution."""
        return [
            Column(name=self.column, kind="text", required=True),
            Column(name=self.mpp_column, kind="number", optional=True),
        ]

    def train(self, cases: pl.DataFrame, endpoint: EndpointSettings, context: Context) -> Training:
        """Embed the slides of `cases`, and train a model for `endpoint` on their outcomes."""
        require_extra("slides")
        from caselock.scorers.slides.training import train_on_slides

        return train_on_slides(self, cases, endpoint, context)

    def load(self, model_file: bytes | None, context: Context) -> Predictor:
        """Return the predictor for `model_file`. The model itself is loaded on first use."""

        @cache
        def load_model() -> SlideModel:
            """Deferred, because most scheduled runs have no work and need not import torch."""
            require_extra("slides")
            from caselock.scorers.slides.model import SlideModel

            return SlideModel(self, model_file or b"", context)

        def is_outdated(case: Mapping[str, Any]) -> bool:
            from caselock.scorers.slides.files import SlideFinder

            return SlideFinder(self, context).has_replaced_files(case)

        if model_file and not read_model_metadata(model_file)["notes"]["identity"]:
            batch_size = FEATURE_FILE_BATCH_SIZE
        else:
            batch_size = _CLUSTER_BATCH_SIZE if context.cluster else 1
        return Predictor(
            self.columns,
            lambda cases: load_model().predict(cases),
            batch_size=batch_size,
            tolerance=_SCORE_TOLERANCE,
            outdated=is_outdated,
            trained_on=lambda details: load_model().was_trained_on(details),
            explain=lambda case, directory: load_model().write_heatmaps(case, directory),
            explain_threads=1 if context.cluster else count_case_threads(),
            announce_next=lambda cases: load_model().announce_next(cases),
        )
