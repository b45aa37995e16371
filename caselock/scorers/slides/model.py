"""Scoring cases and drawing heatmaps with a trained slide model."""

import hashlib
import json
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import polars as pl

from caselock.errors import UnusableSlideError
from caselock.runtime.allocator import retain_freed_memory
from caselock.runtime.blas_threads import use_one_blas_thread
from caselock.runtime.isolation import ReaderFailedError, call_isolated
from caselock.runtime.progress import create_progress_bar
from caselock.runtime.threads import map_in_threads
from caselock.schemas.mil import Extraction
from caselock.scorers.protocol import Context
from caselock.scorers.slides import FEATURE_FILE_BATCH_SIZE, SlideScorer, count_case_threads
from caselock.scorers.slides.attention import pop_attention, split_attention, store_attention
from caselock.scorers.slides.bags import FeatureLoader, build_bag
from caselock.scorers.slides.embedder import Embedder, run_probe
from caselock.scorers.slides.files import (
    SlideFinder,
    SlideNotReadyError,
    parse_slide_names,
    resolve_slide_path,
)
from caselock.scorers.slides.jobs import PROBE_TOLERANCE, build_probe_error
from caselock.scorers.slides.loading import Case, CaseSlides, join_slide_reasons
from caselock.slides.digests import digest_values
from caselock.slides.formats.features import Features, compute_scored_fraction
from caselock.slides.mil.heatmaps import write_heatmap, write_slide_heatmap
from caselock.slides.mil.model import MilModel, Prediction
from caselock.slides.preprocessing.coverage import QUALITY_VERSION

_ResultRow = tuple[float | None, str | None, str | None, str]
_MAX_PROBE_SCORE_ERROR = 0.02
_RESULT_SCHEMA = {"score": pl.Float64, "failure": pl.String, "waiting": pl.String, "details": pl.String}
# Drawing embeds a slide again if it has left the cache, and all threads share one encoder.
_loading_lock = threading.Lock()


class SlideModel:
    """The model in `model_file`, with the loader of features for `scorer` in `context`."""

    def __init__(self, scorer: SlideScorer, model_file: bytes, context: Context) -> None:
        self.model, self.context = MilModel.from_bytes(model_file), context
        notes = self.model.notes
        extraction = Extraction.model_validate(
            {name: value for name, value in notes.items() if name in Extraction.model_fields}
        )
        self.probe = np.array(notes["probe"], np.float32)
        finder = SlideFinder.from_extraction(scorer, context, extraction)
        embedder = Embedder(finder, self.probe) if extraction.identity else None
        self.loader = FeatureLoader(finder, extraction, embedder)
        self._training_digests, self._development_digests = (
            set(notes["slides"]),
            {*notes["slides"], *notes["adapted_on"]},
        )
        self._model_digest = hashlib.sha256(model_file).hexdigest()
        self._probed = False
        retain_freed_memory()

    def predict(self, cases: pl.DataFrame) -> pl.DataFrame:
        """Return `score`, `failure`, `waiting` and `details` for each of `cases`.

        If `cases` has a `details` column, the decisions that it records are recomputed.

        Raises:
            IntegrityError: If this machine does not reproduce the lock's probe.
        """
        rows = cases.to_dicts()
        if "details" in cases.columns:
            return pl.DataFrame(self._map_cases(self._recompute_case, rows), _RESULT_SCHEMA, orient="row")
        if self.loader.embedder:
            result_rows = list(map(self._score_case, rows, self.loader.load_cases(rows), strict=True))
        else:
            result_rows = self._map_cases(self._score_feature_files, rows)
        result = pl.DataFrame(result_rows, _RESULT_SCHEMA, orient="row")
        if result["score"].count() and not self._probed:
            self._check_probe()
        return result

    def announce_next(self, cases: pl.DataFrame) -> None:
        """Note the first slide of `cases`, to read it ahead during the call of `predict` before theirs."""
        case, scorer = cases.row(0, named=True), self.loader.finder.scorer
        if (embedder := self.loader.embedder) and (names := parse_slide_names(case[scorer.column] or "")):
            with suppress(SlideNotReadyError):
                path = resolve_slide_path(self.context.files, names[0])
                embedder.announced_slide = path, case[scorer.mpp_column]

    def was_trained_on(self, details: str) -> bool:
        """Return whether the model or its adapter was trained on a slide in a decision's `details`."""
        return any(slide["sha256"] in self._development_digests for slide in json.loads(details)["slides"])

    def write_heatmaps(self, case: Case, output_directory: Path) -> None:
        """Write the heatmaps of the decided `case`, or why it has none, to `output_directory`."""
        records, names = json.loads(case["details"])["slides"], self.loader.finder.get_slide_names(case)
        attention, notes = pop_attention(self._get_attention_key(case, records)), []
        if attention is None:
            with _loading_lock:
                case_slides = self.loader.load_recorded(case)
            if case_slides.slides:
                attention = split_attention(case_slides, self.model.predict(build_bag(case_slides)))
            else:
                notes.append(case_slides.waiting or case_slides.failure)
        for index, slide in enumerate(attention or ()):
            if slide.tiles is None:
                notes.append(f"slide {index + 1} has features without positions")
                continue
            stem = output_directory / f"slide-{index + 1}"
            captions = [*filter(None, [names[index], self.context.data_note or slide.data_note])]
            if self.loader.embedder and (
                file := self.loader.find_unchanged_file(case, index, records[index]["sha256"])
            ):
                with suppress(UnusableSlideError):
                    call_isolated(write_slide_heatmap, stem, slide.tiles, file.path, file.mpp, captions)
                    continue
            # Drawing holds the interpreter lock, so only child processes draw several cases at once.
            try:
                call_isolated(write_heatmap, stem, slide.tiles, captions)
            except ReaderFailedError as error:
                raise ChildProcessError("The process that drew a heatmap failed.") from error
        if notes:
            (output_directory / "no-heatmap.txt").write_text(
                "".join(f"No heatmap: {note}.\n" for note in notes)
            )

    def _map_cases(self, function: Callable[[Case], _ResultRow], cases: Sequence[Case]) -> list[_ResultRow]:
        """Feature files are hashed, read and scored in several threads, none of which holds the GIL long."""
        results = []
        thread_count = 1 if self.loader.embedder else min(count_case_threads(), len(cases))
        is_shown = self.context.progress and len(cases) > FEATURE_FILE_BATCH_SIZE
        with create_progress_bar("cases", len(cases), enabled=is_shown) as bar, use_one_blas_thread():
            for result in (
                map_in_threads(function, cases, thread_count) if thread_count > 1 else map(function, cases)
            ):
                results.append(result)
                bar.update()
        return results

    def _score_feature_files(self, case: Case) -> _ResultRow:
        return self._score_case(case, self.loader.load_case(case))

    def _score_case(self, case: Case, case_slides: CaseSlides[Features]) -> _ResultRow:
        prediction = self.model.predict(build_bag(case_slides)) if case_slides.slides else None
        if prediction:
            key = self._get_attention_key(case, case_slides.records)
            store_attention(key, split_attention(case_slides, prediction))
        return self._build_result_row(case_slides, prediction, QUALITY_VERSION)

    def _recompute_case(self, case: Case) -> _ResultRow:
        """A stored decision is recomputed with the `quality_version` that its details record."""
        case_slides = self.loader.load_recorded(case)
        prediction = self.model.predict(build_bag(case_slides)) if case_slides.slides else None
        quality_version = json.loads(case["details"]).get("quality_version", 1)
        return self._build_result_row(case_slides, prediction, quality_version)

    def _get_attention_key(self, case: Case, records: Sequence[Mapping[str, str]]) -> str:
        """The case's mpp places the tiles of a STAMP file."""
        return digest_values([self._model_digest, records, case[self.loader.finder.scorer.mpp_column]])

    def _check_probe(self) -> None:
        """Runs even if all features came from the cache, because this machine computes the score."""
        values, tolerance = self.probe, PROBE_TOLERANCE["float32"]
        if (embedder := self.loader.embedder) and embedder.config.identity:
            _, values = run_probe(embedder.config, self.context)
            tolerance = min(PROBE_TOLERANCE[embedder.config.identity.precision], _MAX_PROBE_SCORE_ERROR)
        score_error = abs(self.model.predict(values).score - self.model.notes["probe_score"])
        if not score_error <= tolerance:
            raise build_probe_error(f"the score is off by {score_error:.2g}")
        self._probed = True

    def _build_result_row(
        self, case_slides: CaseSlides[Features], prediction: Prediction | None, quality_version: int
    ) -> _ResultRow:
        details: dict[str, object] = {"slides": case_slides.records}
        if quality_version > 1:
            details["quality_version"] = quality_version
        score, failure = None, case_slides.failure
        if prediction:
            failure = join_slide_reasons(
                [
                    self._get_caution(features, record, quality_version)
                    for features, record in zip(case_slides.slides, case_slides.records, strict=True)
                ]
            )
            score = prediction.score
            if (scored_fraction := compute_scored_fraction(case_slides.distinct)) is not None:
                details["scored_fraction"] = scored_fraction
            if self.model.classes and self.model.classes != ("negative", "positive"):
                details["classes"] = prediction.classes
        return score, failure, case_slides.waiting, json.dumps(details)

    def _get_caution(self, features: Features, record: Mapping[str, str], quality_version: int) -> str | None:
        """A training slide in a later case is a mix-up of files, or at best no independent test."""
        if record["sha256"] in self._training_digests:
            return "the model was trained on this slide"
        return features.caution if features.caution_version <= quality_version else None
