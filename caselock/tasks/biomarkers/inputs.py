"""Supply biomarkers as inputs to any scorer, by measuring them before the scorer receives a case."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import polars as pl

from caselock.errors import CaselockError
from caselock.runtime.extras import require_extra
from caselock.runtime.names import join_names
from caselock.runtime.threads import count_cores
from caselock.schemas.biomarkers import BIOMARKERS, TITLES, Biomarker, Biomarkers, BiomarkerSettings
from caselock.schemas.columns import Column
from caselock.schemas.lock import Lock
from caselock.scorers.protocol import Context, Predictor
from caselock.storage.files import write_private

if TYPE_CHECKING:
    from caselock.schemas.segmentation import Card
    from caselock.tasks.biomarkers.measurer import Measurer

_CLUSTER_BATCH_SIZE, _MASK_BATCH_SIZE = 64, 8
_MAX_DRAWING_THREADS = 4
# Once the cache is cleared, a mask is recomputed, and rounding on another machine may change a few pixels.
_TOLERANCE = 1e-4
_STATUS_SCHEMA = {"failure": pl.String, "waiting": pl.String, "details": pl.String}
VARIABLES = (*BIOMARKERS, "tumour_mm2")
_RECORDED_FIELDS = {*VARIABLES, "scant_tumour", "mitoses", "cores", "excluded_mm2"}


def split_details(details: str | None) -> tuple[dict[str, Any], dict[str, float | None]]:
    """Split a decision's JSON `details` into the scorer's fields and the measured `VARIABLES`, if any."""
    scorer_details = json.loads(details or "{}")
    scorer_details.pop("slides", None)
    scorer_details.pop("quality_version", None)
    scorer_details.pop("scored_fraction", None)
    measured = scorer_details.pop("biomarkers", {})
    return scorer_details, {name: measured[name] for name in VARIABLES if measured}


@dataclass(frozen=True)
class BiomarkerInputs:
    """The biomarker measurement of one endpoint, with fixed settings and weights."""

    settings: BiomarkerSettings
    digests: Mapping[str, str]
    """The digest of each role's weights."""
    context: Context

    @classmethod
    def from_settings(cls, settings: BiomarkerSettings, context: Context) -> Self:
        """Pin the current weights for a new model or lock, and copy them into the workspace.

        Raises:
            CaselockError: If a weights file in `settings` is missing or invalid.
        """
        require_extra("slides")
        from caselock.slides.digests import digest_files
        from caselock.slides.segmentation.cards import read_card
        from caselock.tasks.biomarkers.measurer import get_stored_weights_path, get_weights_paths

        files = get_weights_paths(settings, context)
        for role, path in files.items():
            read_card(path, role)
        digests = {role: digest_files([path]) for role, path in files.items()}
        for role, path in files.items():
            write_private(get_stored_weights_path(context, digests[role]), path.read_bytes())
        return cls(settings, digests, context)

    @classmethod
    def from_lock(cls, lock: Lock, context: Context) -> Self | None:
        """Return the measurement that `lock` records, or None if it measures no biomarkers."""
        return (
            cls(lock.settings.biomarkers, lock.measured_with, context) if lock.settings.biomarkers else None
        )

    @property
    def pinned_settings(self) -> dict[str, Any]:
        """The settings and weight digests on which a model trained on these biomarkers depends."""
        return self.settings.model_dump(mode="json") | dict(self.digests)

    @cached_property
    def measurer(self) -> Measurer:
        """The measurer, created on first use because most scheduled runs have no new cases."""
        require_extra("slides")
        from caselock.tasks.biomarkers.measurer import Measurer

        return Measurer.from_settings(self.settings, self.digests, self.context)

    def measure_cases(self, cases: pl.DataFrame, columns: Sequence[Column]) -> pl.DataFrame:
        """Measure the biomarkers among `columns`. If `cases` has `details`, recompute those stored decisions.

        Returns:
            For each case, its biomarkers or else its `failure` or `waiting`, and its JSON `details`.
        """
        from caselock.slides.biomarkers import pool
        from caselock.slides.preprocessing.coverage import QUALITY_VERSION

        names = [name for name in BIOMARKERS if any(column.name == name for column in columns)]
        rows, results = cases.to_dicts(), []
        is_recomputation = "details" in cases
        gathered_cases = (
            map(self.measurer.load_recorded, rows) if is_recomputation else self.measurer.load_cases(rows)
        )
        for row, gathered in zip(rows, gathered_cases, strict=True):
            # A stored decision is recomputed with the quality checks that it was made with.
            version = (
                json.loads(row["details"]).get("quality_version", 1) if is_recomputation else QUALITY_VERSION
            )
            details: dict[str, Any] = {"slides": gathered.records}
            if version > 1:
                details["quality_version"] = version
            result: dict[str, Any] = {"failure": gathered.failure, "waiting": gathered.waiting}
            if gathered.slides:
                case = pool(gathered.distinct, self.settings)
                details["biomarkers"] = case.model_dump(include=_RECORDED_FIELDS)
                result["failure"] = self._get_review_reason(case, names, version)
                if not result["failure"]:
                    result |= {name: getattr(case, name) for name in names}
            results.append(result | {"details": json.dumps(details)})
        return pl.DataFrame(results, dict.fromkeys(names, pl.Float64) | _STATUS_SCHEMA)

    def _get_review_reason(
        self, case: Biomarkers, names: Sequence[Biomarker], quality_version: int
    ) -> str | None:
        for name in names:
            if name in case.not_evaluable:
                return f"{TITLES[name]} is not evaluable: {case.not_evaluable[name]}"
        if case.tumour_mm2 < (minimum_mm2 := self.settings.min_tumour_mm2):
            return f"there is under {minimum_mm2:g} mm2 of tumour"
        if set(names) - {"mtr"} and not (case.lymphocytes_mm2 or self.settings.allow_no_lymphocytes):
            return "there are no lymphocytes at all, so they may not have been labelled"
        return case.caution if case.caution_version <= quality_version else None

    def add_biomarkers(
        self, cases: pl.DataFrame, columns: Sequence[Column]
    ) -> tuple[pl.DataFrame, pl.Series]:
        """Add the biomarkers among `columns` to `cases`.

        Returns:
            The measurable cases with their biomarkers, and for every input case the reason if it is not
            measurable.
        """
        measured = self.measure_cases(cases, columns)
        cause = measured["failure"].fill_null(measured["waiting"])
        return cases.with_columns(measured.drop(_STATUS_SCHEMA)).filter(cause.is_null()), cause

    def get_report_variables(self, cases: pl.DataFrame) -> pl.DataFrame:
        """Return the `VARIABLES` of `cases` from their `details`, measuring any that are not recorded."""
        details = cases["details"].cast(pl.String).clone()
        if (
            is_unmeasured := details.is_null() & ~cases["held"] & cases[self.settings.column].is_not_null()
        ).any():
            details.scatter(
                is_unmeasured.arg_true(),
                self.measure_cases(cases.filter(is_unmeasured).drop("details"), [])["details"],
            )
        return pl.DataFrame(
            [split_details(case_details)[1] for case_details in details], dict.fromkeys(VARIABLES, pl.Float64)
        )

    def wrap_predictor(self, inner: Predictor, infer: Callable[[pl.DataFrame], pl.DataFrame]) -> Predictor:
        """Return a predictor that measures the biomarkers and then scores.

        Args:
            inner: The scorer's predictor.
            infer: Runs `inner` with its input checks, such as the ranges that it was trained on.
        """

        def predict_cases(cases: pl.DataFrame) -> pl.DataFrame:
            measured = self.measure_cases(cases, inner.inputs)
            is_blocked = measured["failure"].is_not_null() | measured["waiting"].is_not_null()
            scored = infer(cases.with_columns(*measured.drop(_STATUS_SCHEMA), held=is_blocked)).cast(
                pl.Schema(_STATUS_SCHEMA)
            )
            detail_pairs = zip(scored["details"], measured["details"], strict=True)
            details = [
                json.dumps(json.loads(scorer_details or "{}") | json.loads(measurement_details))
                for scorer_details, measurement_details in detail_pairs
            ]
            return scored.drop(pl.selectors.by_dtype(pl.Null)).with_columns(
                *(measured[name].zip_with(is_blocked, scored[name]) for name in ("failure", "waiting")),
                details=pl.Series(details),
            )

        def is_outdated(case: Mapping[str, Any]) -> bool:
            return self.measurer.finder.has_replaced_files(case) or bool(
                inner.outdated and inner.outdated(case)
            )

        def explain_case(case: Mapping[str, Any], output_directory: Path) -> None:
            self.measurer.draw_case(case, output_directory)
            if inner.explain:
                inner.explain({**case, **split_details(case["details"])[1]}, output_directory)

        slide_batch_size = _CLUSTER_BATCH_SIZE if self.context.cluster else 1
        return Predictor(
            self.settings.substitute_file_columns(inner.inputs),
            predict_cases,
            batch_size=slide_batch_size if self.digests else _MASK_BATCH_SIZE,
            tolerance=max(inner.tolerance, _TOLERANCE if self.digests else 0),
            outdated=is_outdated,
            trained_on=lambda details: any(
                slide["sha256"] in card.trained_on
                for card in self._cards
                for slide in json.loads(details)["slides"]
            ),
            explain=explain_case,
            # A missing segmentation is computed while drawing, which only one thread may do.
            explain_threads=1 if self.digests or inner.explain else min(count_cores(), _MAX_DRAWING_THREADS),
        )

    def find_training_patients(self, patient_ids: pl.Series) -> list[str]:
        """Return, in order, those of `patient_ids` that the segmenter or the detector was trained on."""
        if not self.digests:
            return []
        from caselock.slides.segmentation.provenance import find_training_patients

        distinct_ids = patient_ids.drop_nulls().unique().to_list()
        return sorted(set().union(*(find_training_patients(card, distinct_ids) for card in self._cards)))

    def reject_training_patients(self, patient_ids: pl.Series) -> None:
        """Raise `CaselockError` if a network was trained on any of the calibration `patient_ids`."""
        if shared_ids := self.find_training_patients(patient_ids):
            raise CaselockError(
                f"Calibration patients that the segmenter or detector was trained on: {len(shared_ids):,} "
                f"({join_names(shared_ids, 5)}). Thresholds chosen on them would look safer than they are.\n"
                "Move their cases with `caselock ingest cases FILE --cohort training --move`, "
                "or train the network without them."
            )

    @cached_property
    def _cards(self) -> list[Card]:
        """The cards of the weights in `digests`. The file that the settings name may have been replaced."""
        require_extra("slides")
        from caselock.slides.segmentation.cards import read_card
        from caselock.tasks.biomarkers.measurer import get_stored_weights_path, get_weights_paths

        cards = []
        for role, configured_path in get_weights_paths(self.settings, self.context).items():
            stored_path = get_stored_weights_path(self.context, self.digests[role])
            cards.append(read_card(stored_path if stored_path.is_file() else configured_path, role))
        return cards
