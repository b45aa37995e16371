"""Training the slide scorer on a cohort."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from caselock.errors import CaselockError, UnusableSlideError
from caselock.runtime.isolation import call_isolated
from caselock.schemas.mil import Extraction
from caselock.schemas.settings import EndpointSettings
from caselock.schemas.slides import FeatureOrigin
from caselock.scorers.protocol import Context, Training
from caselock.scorers.slides.bags import FeatureLoader, build_bag
from caselock.scorers.slides.embedder import Embedder, build_embedding_config, run_probe
from caselock.scorers.slides.files import SlideFinder, SlideNotReadyError
from caselock.scorers.slides.loading import Case
from caselock.slides.formats.features import SUFFIXES, read_features, read_origin
from caselock.slides.inference.adapters import Adapter
from caselock.slides.mil.model import Bag
from caselock.slides.training import TrainingResult, train_classifier, train_survival

if TYPE_CHECKING:
    from caselock.scorers.slides import SlideScorer

BAGS_IN_MEMORY_BYTES = 4 << 30
_FILE_SAMPLE_SIZE = 25


class _TrainingBags(Sequence[Bag]):
    """Holds up to `BAGS_IN_MEMORY_BYTES` of bags in memory, and reads the others again in each epoch."""

    def __init__(self, loader: FeatureLoader, cases: Sequence[Case]) -> None:
        self.loader = loader
        self.failures: list[str | None] = []
        self._bags: list[Bag | Case] = []
        self.patients_by_digest: dict[str, set[str]] = {}
        remaining_bytes = BAGS_IN_MEMORY_BYTES
        for case, case_slides in zip(cases, loader.load_cases(cases), strict=True):
            cause = case_slides.failure or case_slides.waiting
            self.failures.append(cause and re.sub(r"slide \d+: ", "", cause))
            if not cause:
                remaining_bytes -= (bag := build_bag(case_slides)).nbytes
                self._bags.append(
                    bag
                    if remaining_bytes > 0
                    else {**case, "details": json.dumps({"slides": case_slides.records})}
                )
                for record in case_slides.records:
                    self.patients_by_digest.setdefault(record["sha256"], set()).add(case["patient_id"])

    def __len__(self) -> int:
        return len(self._bags)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(entry := self._bags[index], np.ndarray):
            return entry
        if not (reloaded := self.loader.load_recorded(entry)).slides:
            raise CaselockError("A slide's features went missing during training.\nTrain again.")
        return build_bag(reloaded)


def train_on_slides(
    scorer: SlideScorer, cases: pl.DataFrame, endpoint: EndpointSettings, context: Context
) -> Training:
    """Embed the training cases, and fit the MIL model. Cases with an unusable slide are excluded.

    Args:
        scorer: The encoder, tiling and training settings.
        cases: The scorer's columns, `patient_id` and the outcome.
        endpoint: Says whether the outcome is binary, one of several classes, or a survival time.
        context: Where the slides are, and where to compute.

    Raises:
        CaselockError: If two patients have the same slide, or too few cases are usable.
    """
    rows = cases.with_columns(pl.col(scorer.column).fill_null("")).to_dicts()
    loader, probe = _create_loader(SlideFinder(scorer, context), rows)
    bags = _TrainingBags(loader, rows)
    failure = pl.Series(bags.failures, dtype=pl.String)
    if shared_slide_patients := [
        patients for patients in bags.patients_by_digest.values() if len(patients) > 1
    ]:
        patient_names = " and ".join(sorted(shared_slide_patients[0])[:2])
        raise CaselockError(
            f"Patients {patient_names} have the same slide, "
            "which could then be on both sides of a split.\nCorrect the case file, and ingest it again."
        )
    try:
        fitted = _fit_model(scorer, bags, cases.filter(failure.is_null()), endpoint, context)
    except CaselockError as error:
        causes = Counter(failure.drop_nulls()).most_common(5)
        exclusions = "".join(
            f"Left out {count:,} of {len(rows):,} cases: {cause}.\n" for cause, count in causes
        )
        raise CaselockError(
            exclusions + (str(error) if bags else f"Slides are read from {context.files}")
        ) from None

    extraction, held_out, folds = loader.extraction, fitted.held_out, scorer.training.folds
    fixed = extraction.model_dump(mode="json") | {"probe_score": fitted.model.predict(probe).score}
    digests = {"slides": sorted(bags.patients_by_digest), "adapted_on": _list_adapter_slides(loader)}
    return Training(
        replace(fitted.model, notes=fixed | digests | {"probe": probe.tolist()}).to_bytes(),
        description=_describe_model(extraction, folds),
        measured_by=f"{folds}-fold cross-validation over patients"
        if folds
        else f"the {held_out.cases:,} test cases of a 7:1:2 split over patients",
        cv_auc=held_out.auc,
        macro_auc=held_out.macro_auc,
        c_index=held_out.c_index,
        fixed=fixed
        | {"attention_precision": fitted.model.precision}
        | {name: version(name) for name in ("torch", "timm")},
        failure=failure,
    )


def _create_loader(finder: SlideFinder, cases: Sequence[Case]) -> tuple[FeatureLoader, Bag]:
    """Return a loader for slides or for feature files, whichever most cases list, and the probe features."""
    feature_file_cases = [
        case
        for case in cases
        if any(name.lower().endswith(SUFFIXES) for name in finder.get_slide_names(case))
    ]
    if 2 * len(feature_file_cases) <= len(cases):
        extraction, probe = run_probe(build_embedding_config(finder), finder.context)
        finder = SlideFinder.from_extraction(finder.scorer, finder.context, extraction)
        return FeatureLoader(finder, extraction, Embedder(finder, probe)), probe

    origin, width_counts = _find_common_origin(finder, feature_file_cases), Counter[int]()
    for case in feature_file_cases:
        with suppress(SlideNotReadyError, UnusableSlideError):
            features = call_isolated(read_features, finder.find_slide(case, 0).path)
            if not features.origin.describe_conflict(origin):
                width_counts[features.values.shape[1]] += 1
        if width_counts.total() == _FILE_SAMPLE_SIZE:
            break
    if not width_counts:
        raise CaselockError(
            f"None of the feature files can be read.\nThey are looked for in {finder.context.files}"
        )
    [(width, _)] = width_counts.most_common(1)
    probe = np.sin(np.arange(4 * width, dtype=np.float32)).reshape(4, width)
    return FeatureLoader(finder, Extraction(encoder=origin.encoder, width=width, origin=origin), None), probe


def _find_common_origin(finder: SlideFinder, cases: Sequence[Case]) -> FeatureOrigin:
    """Return the encoder and scale that most files state. Compatible files supply any unstated values."""
    origin_counts = Counter[FeatureOrigin]()
    for case in cases:
        with suppress(SlideNotReadyError, UnusableSlideError):
            origin_counts.update([call_isolated(read_origin, file.path) for file in finder.find_all(case)])
    common = FeatureOrigin()
    for origin, _ in origin_counts.most_common():
        if not origin.describe_conflict(common):
            common = origin.model_copy(update=common.model_dump(exclude_none=True))
    return common


def _list_adapter_slides(loader: FeatureLoader) -> Sequence[str]:
    """The digests of the slides that the encoder's adapter saw."""
    encoder = loader.embedder.config.settings if loader.embedder else None
    return Adapter.read(str(encoder.name)).provenance.slides if encoder and encoder.is_adapter else ()


def _fit_model(
    scorer: SlideScorer,
    bags: Sequence[Bag],
    cases: pl.DataFrame,
    endpoint: EndpointSettings,
    context: Context,
) -> TrainingResult:
    patients, options = cases["patient_id"].to_numpy(), (scorer.training, context.device, context.progress)
    if endpoint.survival:
        return train_survival(bags, cases["time"], cases["label"], patients, *options)
    if not endpoint.labels.classes:
        return train_classifier(
            bags, np.where(cases["label"], "positive", "negative"), patients, "positive", *options
        )
    if absent := endpoint.labels.classes.keys() - set(cases["label_class"]):
        raise CaselockError(
            f"No training case is of the class {min(absent)}.\nAdd cases, or remove the class."
        )
    return train_classifier(
        bags, cases["label_class"].to_list(), patients, endpoint.labels.positive_class, *options
    )


def _describe_model(extraction: Extraction, folds: int | None) -> str:
    model = "attention MIL" + (f" (the mean of {folds} networks)" if folds else "")
    identity, tiling = extraction.identity, extraction.tiling
    if identity is None or tiling is None:
        origin = extraction.origin or FeatureOrigin()
        size = f"{origin.tile_px} px " if origin.tile_px else ""
        scale = f", with {size}tiles at {origin.mpp:.3g} um/px" if origin.mpp else ""
        return f"{model} on imported features, {extraction.width:,} wide{scale}"
    return (
        f"{model} on {extraction.encoder} (licence: {extraction.licence}; digest {identity.digest[:12]}; "
        f"{identity.precision}), with {tiling.tile_px} px tiles at {tiling.mpp:g} um/px"
    )
