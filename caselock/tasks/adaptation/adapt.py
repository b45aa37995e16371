"""Adapt an encoder to a study's slides, excluding every slide of a held-out patient."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import polars as pl

from caselock.errors import CaselockError, UnusableSlideError
from caselock.reports.adaptation import render_adaptation
from caselock.runtime.extras import require_extra
from caselock.schemas.adapt import Adaptation, AdaptSettings, OnProgress, Resources
from caselock.schemas.slides import EncoderSettings, Tiling
from caselock.scorers.slides import SlideScorer
from caselock.storage.cases import read_labelled_cohort
from caselock.tasks.report_files import publish_report
from caselock.tasks.study import Study

if TYPE_CHECKING:
    from caselock.scorers.slides.files import SlideFile

_HELD_OUT_COHORTS = ("calibration", "external", "prospective")
_HELD_OUT_CAUSE = "the slide is of a calibration, external or prospective patient"


def get_slide_scorers(study: Study) -> dict[str, SlideScorer]:
    """Return the slide scorers of `study` by endpoint.

    Raises:
        CaselockError: If no endpoint reads slides.
    """
    scorers = {name: scorer for name, scorer in study.scorers.items() if isinstance(scorer, SlideScorer)}
    if not scorers:
        raise CaselockError(
            'No endpoint of this workspace reads slides.\nGive one a scorer with kind = "slides", '
            "or start from `caselock init DIR --template pre-operative`."
        )
    return scorers


def resolve_encoder(study: Study, name: str) -> EncoderSettings:
    """Return the settings of the encoder `name`. One that `study` already uses keeps its configured settings.

    A path is searched for in the workspace, in its adapters directory, and then in the working directory.
    """
    roots = study.workspace.root, study.workspace.adapters, Path.cwd()
    requested = EncoderSettings.from_name(
        name, next((root for root in roots if (root / name).exists()), roots[0])
    )
    configured = (scorer.encoder.resolve_paths(roots[0]) for scorer in get_slide_scorers(study).values())
    return next(
        (encoder for encoder in configured if _get_encoder_title(encoder) == _get_encoder_title(requested)),
        requested,
    )


def _get_encoder_title(encoder: EncoderSettings) -> str | None:
    return encoder.name or encoder.folder


def adapt_in_study(
    study: Study,
    settings: AdaptSettings,
    resources: Resources,
    *,
    encoder: EncoderSettings | None = None,
    tiling: Tiling | None = None,
    files: Sequence[tuple[Path, float | None]] = (),
    out: Path | None = None,
    restart: bool = False,
    on_progress: OnProgress | None = None,
) -> tuple[Adaptation, Path] | None:
    """Train an adapter in a workspace, excluding calibration, external and prospective patients.

    Args:
        study: The workspace.
        settings: The LoRA and DINO settings.
        resources: The device, process count and micro-batch size.
        encoder: The base encoder. None selects that of the first slide endpoint.
        tiling: None selects that of the first slide endpoint.
        files: Pairs of a slide and its microns per pixel. If empty, the training cohort is used.
        out: The adapter file. None selects models/adapters/adapter.safetensors.
        restart: Discard the checkpoint of an unfinished run.
        on_progress: Called after each training step.

    Returns:
        The result and the path of its report. Under torchrun, every rank but 0 returns None.

    Raises:
        CaselockError: If there is no slide endpoint or no training case, and as for `adapt_encoder`.
    """
    require_extra("adapt")
    from caselock.slides.adapt.run import adapt_encoder

    scorer, workspace = next(iter(get_slide_scorers(study).values())), study.workspace
    slides, left_out = _select_training_slides(study, files)
    result = adapt_encoder(
        slides,
        encoder or scorer.encoder.resolve_paths(workspace.root),
        out or workspace.adapters / "adapter.safetensors",
        settings,
        tiling or scorer.tiling,
        resources,
        cache=workspace.cache,
        restart=restart,
        left_out=left_out,
        data_note=study.settings.study.data_note,
        progress=study.progress,
        on_progress=on_progress,
    )
    if result is None:
        return None
    return result, write_adaptation_report(result, workspace.reports)


def write_adaptation_report(result: Adaptation, output_directory: Path) -> Path:
    """Write the report of `result` to `output_directory`, and return its path."""
    page = output_directory / f"{Path(result.source).stem}-training.html"
    return publish_report(page, result, render_adaptation(result))


def _select_training_slides(
    study: Study, files: Sequence[tuple[Path, float | None]]
) -> tuple[list[tuple[Path, float | None]], Counter[str]]:
    """Return the usable slides and the exclusions by cause. Held-out slides are matched by content."""
    from caselock.slides.cache import FeatureCache

    excluded_counts = Counter[str]()
    held_out = list(_iter_cohort_slides(study, _HELD_OUT_COHORTS))
    patients = {case["patient_id"] for case, _ in held_out}
    training = [] if files and not patients else list(_iter_cohort_slides(study, ["training"]))
    excluded_digests = {
        slide.sha256
        for case, slide in [*held_out, *training]
        if case["patient_id"] in patients and not isinstance(slide, str)
    }
    candidates, digests = list(files), FeatureCache(study.workspace.cache / "features")
    for case, slide in [] if files else training:
        if case["held"]:
            excluded_counts["a later row for the case is in quarantine"] += 1
        elif isinstance(slide, str):
            excluded_counts[slide] += 1
        else:
            candidates.append((slide.path, slide.mpp))
    if not (files or training):
        raise CaselockError(
            "There are no training cases.\nAdd them with `caselock ingest cases FILE --cohort training`."
        )
    selected = []
    for path, mpp in candidates:
        with suppress(UnusableSlideError):  # unusable slides are counted during sampling
            if digests.get_content_digest(path) in excluded_digests:
                excluded_counts[_HELD_OUT_CAUSE] += 1
                continue
        selected.append((path, mpp))
    return selected, excluded_counts


def _iter_cohort_slides(
    study: Study, cohorts: Sequence[str]
) -> Iterator[tuple[dict[str, object], SlideFile | str]]:
    """Yield each case with each of its slides, or with the reason why one is unavailable."""
    from caselock.scorers.slides.files import SlideFinder, SlideNotReadyError

    readers = {
        (slide_scorer.column, slide_scorer.mpp_column): (name, slide_scorer)
        for name, slide_scorer in get_slide_scorers(study).items()
    }
    for endpoint, scorer in readers.values():
        with study.workspace.ledger(read_only=True) as ledger:
            cases = pl.concat(
                [read_labelled_cohort(ledger, cohort, endpoint, scorer.columns) for cohort in cohorts]
            )
        finder = SlideFinder(scorer, study.context)
        for case in cases.with_columns(pl.col(scorer.column).fill_null("")).iter_rows(named=True):
            if not finder.get_slide_names(case):
                yield case, "the case lists no slide"
            for slide_index in range(len(finder.get_slide_names(case))):
                try:
                    yield case, finder.find_slide(case, slide_index)
                except (SlideNotReadyError, UnusableSlideError) as cause:
                    yield case, str(cause)
