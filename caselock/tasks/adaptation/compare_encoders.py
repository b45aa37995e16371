"""Compare encoders over a study's slide endpoints. No model is stored, and no case is decided."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import polars as pl

from caselock.errors import CaselockError
from caselock.policies import build_policy
from caselock.runtime.extras import require_extra
from caselock.runtime.progress import create_progress_bar
from caselock.runtime.step_logging import log_step
from caselock.schemas.evidence.report import Report
from caselock.schemas.mil import MIN_PATIENTS_PER_CLASS
from caselock.schemas.settings import EndpointSettings
from caselock.schemas.slides import EncoderSettings
from caselock.scorers.slides import SlideScorer
from caselock.stats import compare_models
from caselock.storage.cases import match_patients
from caselock.tasks.adaptation.adapt import get_slide_scorers, resolve_encoder
from caselock.tasks.evidence.rows import COHORT, PATIENT, Rows
from caselock.tasks.locking.cohorts import read_cohort
from caselock.tasks.scoring.inference import HELD, infer_scores
from caselock.tasks.study import Study

_FOLDS = 5
_CASE, _ENDPOINT, _CAUSE, _CLASS, _TRUTH = "#case", "#endpoint", "#cause", "#class", "#truth"
_LEAKAGE_CAUSE = "a model or an adapter was trained on the case's patient or slide"
_REMARKS = {
    "training": f"Training cases are scored in {_FOLDS} folds by patient. An adapter has seen their slides, "
    "though not their outcomes, which may flatter it.",
    "calibration": "If this chooses the encoder, thresholds set on the same calibration cases are a little "
    "optimistic, more so with many encoders.",
    "external": "An external cohort that helps to choose the encoder is no longer an independent test.",
}


@log_step("compare encoders", "rows", "analysed_rows")
def compare_encoders(
    study: Study,
    names: Sequence[str],
    endpoints: Sequence[str] = (),
    cohorts: Sequence[str] = (),
) -> tuple[Report, Path]:
    """Train every slide endpoint with each encoder, and compare the first encoder with each of the others.

    Args:
        study: The workspace.
        names: Presets, hub repositories, directories or adapters. A single adapter is compared with its base.
        endpoints: If empty, all slide endpoints.
        cohorts: The cohorts to evaluate on. If empty, the training cohort is cross-validated, unless an
            encoder is an adapter and there are calibration outcomes.

    Returns:
        The report, and the path to write its page to.

    Raises:
        CaselockError: If an endpoint is unknown, only one encoder is given, or no endpoint can be compared.
    """
    require_extra("slides")
    encoders, scorers = (
        _add_base_encoder({name: resolve_encoder(study, name) for name in names}),
        get_slide_scorers(study),
    )
    for name in (name for name in endpoints if name not in scorers):
        raise CaselockError(f'There is no slide endpoint "{name}". There are: {", ".join(scorers)}.')
    frames, skipped, descriptions = list[pl.DataFrame](), dict[str, list[str]](), dict[str, str]()
    endpoint_names = list(dict.fromkeys(endpoints or scorers))
    with create_progress_bar("endpoints", len(endpoint_names), enabled=study.progress) as bar:
        for name in endpoint_names:
            comparison = _EndpointComparison(study, name, scorers[name], encoders)
            if cause := comparison.find_skip_reason(cohorts):
                skipped.setdefault(cause, []).append(name)
            else:
                frames += comparison.score_cohorts(cohorts)
                descriptions = comparison.descriptions | descriptions
            bar.update()
    remarks = [f"Not compared, {cause}: {', '.join(names)}." for cause, names in skipped.items()]
    if not frames:
        raise CaselockError("\n".join([*remarks, "Ingest cases and outcomes for a slide endpoint first."]))

    cases = pl.concat(frames, how="diagonal_relaxed")
    rows = Rows(cases, cases.height)
    for cause in cases[_CAUSE].drop_nulls().unique().sort():
        rows = rows.drop(pl.col(_CAUSE).eq_missing(cause), cause)
    rows = rows.add_remarks(
        "A row is one case of one endpoint. All encoders had the same cases, splits, seed and training.",
        *(f"{name}: {text}." for name, text in descriptions.items()),
        *(_REMARKS[name] for name in rows.list_cohorts()),
        *remarks,
    )
    # Each class of a multi-class endpoint is scored one-versus-rest, so the endpoint's mean is its macro-AUC.
    scored = rows.frame.explode(_CLASS, _TRUTH, *encoders)
    result = compare_models(
        {name: scored[name] for name in encoders},
        scored[_TRUTH],
        scored[PATIENT].rank("dense"),
        cohorts=scored.select(pl.concat_str(COHORT, _CLASS, separator=", ", ignore_nulls=True)).to_series(),
        tasks=scored[_ENDPOINT],
        internal=(),  # every score is out of fold
    )
    study_settings = study.settings.study
    report = Report(
        kind="compare",
        source=study_settings.name,
        ledger=None,
        data_note=study_settings.data_note,
        result=result,
        **rows.summarise_counts(),
    )
    return report, study.workspace.reports / "compare-encoders.html"


def _add_base_encoder(encoders: Mapping[str, EncoderSettings]) -> Mapping[str, EncoderSettings]:
    if len(encoders) > 1:
        return encoders
    for settings in (encoder for encoder in encoders.values() if encoder.is_adapter):
        from caselock.slides.inference.adapters import Adapter

        base = Adapter.read(str(settings.name)).get_base_settings(settings)
        return {**encoders, str(base.name): base.model_copy(update={"precision": settings.precision})}
    raise CaselockError("A comparison needs two encoders, or an adapter.\nName another.")


def _get_class_scores(score: float | None, details: str, classes: Sequence[str | None]) -> list[float] | None:
    if score is None:
        return None
    return [json.loads(details)["classes"][name] if name else score for name in classes]


class _EndpointComparison:
    """One endpoint, trained once with each encoder."""

    def __init__(
        self, study: Study, endpoint: str, scorer: SlideScorer, encoders: Mapping[str, EncoderSettings]
    ) -> None:
        self.study, self.name = study, endpoint
        self.endpoint: EndpointSettings = study.get_endpoint(endpoint)
        self.scorers = {
            name: scorer.model_copy(update={"encoder": encoder}) for name, encoder in encoders.items()
        }
        self.descriptions: dict[str, str] = {}
        with study.workspace.ledger(read_only=True) as ledger:
            cohorts = {name: read_cohort(study, ledger, name, endpoint) for name in _REMARKS}
        self.trained_patients = cohorts["training"]["patient_id"]
        self.cohorts = {name: cases.drop_nulls("label") for name, cases in cohorts.items()}

    def find_skip_reason(self, cohorts: Sequence[str]) -> str | None:
        """Return why the endpoint cannot be evaluated on `cohorts`, or None if it can."""
        if build_policy(self.endpoint).has_censoring:
            return "since a survival endpoint has no AUC"
        if self.cohorts["training"].is_empty():
            return "for want of training outcomes"
        if self._count_smallest_class() < MIN_PATIENTS_PER_CLASS:
            return f"for want of {MIN_PATIENTS_PER_CLASS} training patients in each class"
        if cohorts and all(self.cohorts[name].is_empty() for name in cohorts):
            return "for want of outcomes to judge by"
        return None

    def _count_smallest_class(self) -> int:
        by_class = self.cohorts["training"].group_by("label", "label_class").agg(pl.n_unique("patient_id"))
        return (
            0 if by_class.height < max(len(self.endpoint.labels.classes), 2) else min(by_class["patient_id"])
        )

    def score_cohorts(self, cohorts: Sequence[str]) -> Iterator[pl.DataFrame]:
        """Yield the scores of each held-out cohort in `cohorts`, and of each cross-validation fold."""
        from caselock.slides.mil.splits import split_by_patient

        # Selecting on the calibration cohort biases its thresholds, so by default it is used only where the
        # training cohort cannot give a fair comparison: an adapter has seen those slides.
        has_adapter = any(scorer.encoder.is_adapter for scorer in self.scorers.values())
        use_calibration = has_adapter and self.cohorts["calibration"].height
        cohorts = cohorts or ["calibration" if use_calibration else "training"]
        training = self.cohorts["training"]
        if held_out := [name for name in _REMARKS if name in cohorts and name != "training"]:
            models = self._train_models(training)
            yield from (self._score_cases(models, self.cohorts[name], name) for name in held_out)
        if "training" in cohorts:
            classes = training.select(pl.struct("label", "label_class").rank("dense") - 1).to_series()
            patients = training["patient_id"].rank("dense") - 1
            for split in split_by_patient(classes.to_numpy(), patients.to_numpy(), _FOLDS, seed=0):
                fold_training = (
                    training.with_row_index(_CASE).remove(pl.col(_CASE).is_in(split.test)).drop(_CASE)
                )
                yield self._score_cases(self._train_models(fold_training), training[split.test], "training")

    def _train_models(self, cases: pl.DataFrame) -> dict[str, bytes]:
        """Train with each encoder on only the cases that all can use, so that their splits are equal."""
        cases, context = cases.filter(HELD.is_null()), self.study.context
        try:
            trained = {
                name: scorer.train(cases, self.endpoint, context) for name, scorer in self.scorers.items()
            }
        except CaselockError as error:
            raise type(error)(f"{self.name}: {error}") from None
        if any(training.fixed["identity"] is None for training in trained.values()):
            raise CaselockError(f"{self.name} reads feature files.\nComparing encoders needs the slides.")
        usable = pl.DataFrame({name: training.failure for name, training in trained.items()}).select(
            pl.all().is_null()
        )
        usable_by_all, usable_by_any = (
            usable.select(combine(pl.all())).to_series() for combine in (pl.all_horizontal, pl.any_horizontal)
        )
        if not usable_by_all.equals(usable_by_any):
            return self._train_models(cases.filter(usable_by_all))
        self.descriptions = {name: training.description for name, training in trained.items()}
        return {name: training.model_file for name, training in trained.items()}

    def _score_cases(self, models: Mapping[str, bytes], cases: pl.DataFrame, cohort: str) -> pl.DataFrame:
        """Return one row for each case, with lists of its classes, its labels and each encoder's scores."""
        classes: list[str | None] = [*self.endpoint.labels.classes]
        classes = classes if len(classes) > 2 else [None]
        truths = [pl.col("label_class") == name if name else pl.col("label") for name in classes]
        held_out, causes, scores = cohort != "training", [], {}
        is_leaked = cases.select(
            match_patients(pl.col("patient_id"), self.trained_patients) & held_out
        ).to_series()
        for name, scorer in self.scorers.items():
            predictor = scorer.load(models[name], self.study.context)
            inferred = infer_scores(predictor, cases)
            causes.append(inferred.select(pl.coalesce("failure", "waiting").cast(pl.String)).to_series())
            if held_out and (trained_on := predictor.trained_on):
                is_leaked |= pl.Series(
                    [bool(case_details and trained_on(case_details)) for case_details in inferred["details"]],
                    dtype=pl.Boolean,
                )
            results = inferred.select("score", "details").iter_rows()
            scores[name] = pl.Series(
                [_get_class_scores(score, details, classes) for score, details in results],
                dtype=pl.List(pl.Float64),
            )
        return cases.select(
            pl.col("patient_id").alias(PATIENT),
            pl.lit(cohort).alias(COHORT),
            pl.lit(self.name).alias(_ENDPOINT),
            pl.coalesce(*causes, pl.when(is_leaked).then(pl.lit(_LEAKAGE_CAUSE))).alias(_CAUSE),
            pl.lit(classes, pl.List(pl.String)).alias(_CLASS),
            pl.concat_list(truths).alias(_TRUTH),
            *(series.alias(name) for name, series in scores.items()),
        )
