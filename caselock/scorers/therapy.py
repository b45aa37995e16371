"""The therapy scorer. Its score is the leading plan's probability of pCR, or minus its RCB score."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache, partial
from itertools import compress
from typing import Literal, Self

import numpy as np
import polars as pl
from pydantic import Field, model_validator

from caselock.errors import CaselockError, IntegrityError
from caselock.intake.plans import fill_rcb_at_pcr
from caselock.runtime.progress import create_progress_bar
from caselock.schemas.columns import Column
from caselock.schemas.evidence.report import Report
from caselock.schemas.frozen import Frozen
from caselock.schemas.policy import Outcome
from caselock.schemas.settings import EndpointSettings
from caselock.schemas.therapy import Advice, HeldOutAnalysis, TherapyEvaluation, TherapySettings
from caselock.scorers.protocol import Context, Predictor, Training
from caselock.stats.arrays import Floats
from caselock.stats.policy.cohort import Cohort
from caselock.tabular.json_array import JsonArray
from caselock.tabular.therapy.advice import build_advice
from caselock.tabular.therapy.counterfactuals import Runtime, prepare_runtime
from caselock.tabular.therapy.evaluation import (
    FOLDS,
    MAX_PATIENTS,
    MIN_PATIENTS,
    HeldOut,
    count_repeats,
    cross_validate_recommendations,
    evaluate_choices,
)
from caselock.tabular.therapy.inputs import MAX_FEATURES, UNKNOWN_PLAN, Inputs, list_declared_columns
from caselock.tabular.therapy.recommender import REVISION, Recommender

_CHECKED_ROWS, _TOLERANCE, _BATCH_SIZE = 5, 1e-3, 500
_NO_PLAN = "no plan is both eligible and supported by similar patients"


class TherapyModelFile(Frozen):
    """The training rows, without identifiers. Every learner is fitted again from them, so none is pickled."""

    inputs: Inputs
    features: JsonArray
    eligible: list[list[bool]]
    received: list[int]
    outcome: JsonArray
    weights_sha256: str | None
    typical_error: float | None
    check: JsonArray
    """The first rows' predictions, which a later fit must repeat."""
    revision: int = Field(1, ge=1, le=REVISION)
    """The recommender's `REVISION` at training. Files of revision 1 lack this field."""

    @model_validator(mode="after")
    def _check_shapes(self) -> Self:
        """A file from outside a workspace may be consistent with its digest, but not with itself."""
        row_count, plan_count = len(self.received), len(self.inputs.plans)
        is_consistent = (
            0 < row_count <= MAX_PATIENTS
            and self.features.shape == (row_count, len(self.inputs.names))
            and len(self.inputs.names) <= MAX_FEATURES
            and self.outcome.shape == (row_count,)
            and self.check.shape == (min(row_count, _CHECKED_ROWS), plan_count)
            and [len(row) for row in self.eligible] == [plan_count] * row_count
            and set(self.received) <= set(range(plan_count))
            and np.isfinite(self.features).all()
            and np.isfinite(self.outcome).all()
        )
        if not is_consistent:
            raise ValueError("the training rows do not match the inputs and the plans")
        return self


class TherapyScorer(TherapySettings):
    """A scorer that recommends a therapy plan."""

    kind: Literal["therapy"]

    @property
    def columns(self) -> list[Column]:
        """The input columns, including those that the rules read."""
        return list_declared_columns(self)

    def train(self, cases: pl.DataFrame, endpoint: EndpointSettings, context: Context) -> Training:
        """Cross-validate the recommender on `cases`, and store their rows as the model file.

        Raises:
            CaselockError: If too few cases are usable, or a feature leaks the outcome.
        """
        runtime = prepare_runtime(self, context.root, context.device)
        inputs, cases = Inputs.fit(self, cases), cases.with_columns(fill_rcb_at_pcr("label"))
        failure = self._find_training_failures(cases, inputs)
        usable = cases.filter(failure.is_null())
        outcomes: dict[Outcome, str] = {"pcr": "label"}
        cohort = inputs.build_cohort(usable, outcomes | ({"rcb": "rcb"} if usable["rcb"].count() else {}))
        repeat_count, batched = count_repeats(self, len(cohort)), replace(runtime, predict_singly=False)
        with create_progress_bar("folds", repeat_count * FOLDS, enabled=context.progress) as bar:
            runs = [
                HeldOut(cross_validate_recommendations(cohort, self, batched, FOLDS, repeat, bar.update), {})
                for repeat in range(repeat_count)
            ]
        tested = evaluate_choices(cohort, runs, self, cross_validated=True)
        evaluation = TherapyEvaluation(
            method=self.method,
            plans=self.plans,
            features=tuple(column.name for column in inputs.columns),
            weights_sha256=runtime.weights.sha256 if runtime.weights else None,
            folds=FOLDS,
            cross_validated=tested,
            external=None,
        )
        training = self.build_training(inputs, cohort, runtime, tested)
        return replace(training, failure=failure, report=_build_report(evaluation, failure, context))

    def build_training(
        self, inputs: Inputs, cohort: Cohort, runtime: Runtime, tested: HeldOutAnalysis
    ) -> Training:
        """Return the model file of a recommender, with its held-out performance.

        Args:
            inputs: The encoding and the rules.
            cohort: The training patients.
            runtime: From `prepare_runtime`.
            tested: The result of cross-validation on `cohort`.
        """
        sha256 = runtime.weights.sha256 if runtime.weights else None
        stored = TherapyModelFile(
            inputs=inputs,
            features=cohort.features,
            eligible=cohort.allowed.tolist(),
            received=cohort.received.tolist(),
            outcome=cohort.outcomes[self.outcome],
            weights_sha256=sha256,
            typical_error=tested.typical_error,
            check=Recommender(cohort, self, runtime).predict(cohort.features[:_CHECKED_ROWS]),
            revision=REVISION,
        )
        return Training(
            stored.model_dump_json().encode(),
            self.description,
            "doubly robust cross-validation",
            tested.auc,
            gain=tested.difference,
            fixed={"tabpfn_weights_sha256": sha256, "tabpfn_precision": "float32"} if sha256 else {},
        )

    def load(self, model_file: bytes | None, context: Context) -> Predictor:
        """Return a predictor that fits the recommender from `model_file` on first use.

        Raises:
            IntegrityError: If TabPFN's weights differ from those used in training.
        """
        stored = TherapyModelFile.model_validate_json(model_file or b"")
        # Fitted only when a case waits: most scheduled runs have none.
        get_recommender = self._prepare_recommender(model_file or b"", stored, context)
        return Predictor(
            stored.inputs.columns,
            partial(self._predict_cases, stored, get_recommender),
            batch_size=_BATCH_SIZE,
            tolerance=_TOLERANCE,
        )

    def predict_outcomes(self, model_file: bytes, context: Context, cases: pl.DataFrame) -> Floats:
        """Return the outcomes that `model_file` predicts for the valid `cases`, by case and plan."""
        stored = TherapyModelFile.model_validate_json(model_file)
        recommender = self._prepare_recommender(model_file, stored, context)()
        return recommender.predict(stored.inputs.encode_features(cases))

    def read_status_spellings(self, model_file: bytes) -> dict[str, dict[str, bool]]:
        """Return, for each status column of `model_file`, whether each spelling is positive."""
        return TherapyModelFile.model_validate_json(model_file).inputs.statuses

    def _prepare_recommender(
        self, model_file: bytes, stored: TherapyModelFile, context: Context
    ) -> Callable[[], Recommender]:
        runtime = prepare_runtime(self, context.root, context.device, stored.weights_sha256)
        return partial(
            _restore_recommender, model_file, self.model_dump_json(), replace(runtime, cache=context.cache)
        )

    def _find_training_failures(self, cases: pl.DataFrame, inputs: Inputs) -> pl.Series:
        if self.outcome == "rcb" and not cases["rcb"].count():
            raise CaselockError(
                'No training outcome has an RCB score.\nIngest their rcb column, or set outcome = "pcr".'
            )
        input_failure = pl.coalesce(
            inputs.failure,
            pl.when(~pl.col("received").is_in(list(self.plans)).fill_null(False)).then(pl.lit(UNKNOWN_PLAN)),
            pl.when(pl.col("rcb").is_null() & (self.outcome == "rcb")).then(pl.lit("rcb is missing")),
        )
        when_repeated = pl.when(~pl.struct("patient_id", input_failure.is_null()).is_first_distinct())
        failure = cases.select(
            pl.coalesce(input_failure, when_repeated.then(pl.lit("the patient has another case")))
        ).to_series()
        if failure.null_count() < MIN_PATIENTS <= cases.height:
            raise CaselockError(
                f"Only {failure.null_count()} training cases can be used. In most of the others, "
                f"{failure.drop_nulls().mode().sort()[0]}.\nCorrect that, or change the settings."
            )
        return failure

    def _predict_cases(
        self, stored: TherapyModelFile, get_recommender: Callable[[], Recommender], cases: pl.DataFrame
    ) -> pl.DataFrame:
        inputs, sign = stored.inputs, 1 if self.outcome == "pcr" else -1
        failures = cases.select(inputs.failure).to_series()
        usable = cases.filter(failures.is_null())
        advice: Iterator[Advice] = iter(())
        if usable.height:
            features = inputs.encode_features(usable)
            choices = get_recommender().choose_plans(features, inputs.compute_eligibility(usable))
            out_of_range = (features < stored.features.min(axis=0)) | (features > stored.features.max(axis=0))
            advice = (
                case_advice.model_copy(update={"outside_training": tuple(compress(inputs.names, row))})
                for case_advice, row in zip(
                    build_advice(choices, usable, inputs, self, stored.typical_error),
                    out_of_range,
                    strict=True,
                )
            )
        rows: list[tuple[float | None, str | None, str | None, str]] = []
        for failure in failures:
            if failure:
                rows.append((None, failure, None, "{}"))
                continue
            case_advice = next(advice)
            leading = next(
                (plan.predicted.estimate for plan in case_advice.plans if plan.plan == case_advice.leading),
                None,
            )
            score, reason = (None, _NO_PLAN) if leading is None else (sign * leading, None)
            rows.append(
                (score, reason, case_advice.recommended, case_advice.model_dump_json(exclude_defaults=True))
            )
        schema = {"score": pl.Float64} | dict.fromkeys(("failure", "recommended", "details"), pl.String)
        return pl.DataFrame(rows, schema, orient="row")


def _build_report(evaluation: TherapyEvaluation, failure: pl.Series, context: Context) -> Report:
    dropped = dict(failure.drop_nulls().value_counts(sort=True).iter_rows())
    return Report.from_single_cohort(
        "therapy", evaluation, "The training cohort", context.data_note, failure.null_count(), dropped
    )


@lru_cache(maxsize=2)
def _restore_recommender(model_file: bytes, settings: str, runtime: Runtime) -> Recommender:
    stored, scorer = (
        TherapyModelFile.model_validate_json(model_file),
        TherapyScorer.model_validate_json(settings),
    )
    cohort = Cohort(
        plans=tuple(stored.inputs.plans),
        received=np.array(stored.received),
        outcomes={scorer.outcome: stored.outcome},
        features=stored.features,
        feature_names=stored.inputs.names,
        eligible=np.array(stored.eligible),
    )
    recommender = Recommender(cohort, scorer, runtime, stored.revision)
    predicted = recommender.predict(cohort.features[:_CHECKED_ROWS])
    if not np.allclose(predicted, stored.check, rtol=0, atol=_TOLERANCE, equal_nan=True):
        raise IntegrityError(
            "The therapy model no longer gives the predictions that it was trained with, so nothing was "
            "recommended.\nRestore the libraries and the kind of device, or train and lock again."
        )
    return recommender
