"""A trained model on another cohort, which may lack layers or measure them in another way."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import compress

import numpy as np
import polars as pl
from numpy.typing import ArrayLike

from caselock.errors import CaselockError
from caselock.schemas.response import ExternalResult
from caselock.stats.arrays import Floats, as_flags, as_patients
from caselock.stats.evidence.calibration import assess_calibration
from caselock.stats.evidence.curves import compute_precision_recall
from caselock.stats.evidence.delong import AucStatistic, compute_auc_interval, compute_paired_difference
from caselock.tabular.response.cohort import Cohort
from caselock.tabular.response.inputs import InputSchema
from caselock.tabular.response.learners import TabPFNRuntime
from caselock.tabular.response.model import Prediction, ResponseModel
from caselock.tabular.response.overlap import extract_ids
from caselock.tabular.response.training import TrainedResponse

_MIN_REFERENCE_SIZE = 5


def map_by_quantile(
    values: pl.Series, reference: pl.Series, training_values: pl.Series, reverse: bool
) -> pl.Series:
    """Convert a proxy measurement to a feature's scale, by matching quantiles.

    Args:
        values: The proxy's values.
        reference: The proxy's distribution, in which each value's quantile is found.
        training_values: The feature's values in the training cohort.
        reverse: Whether to reverse the order, as when RNA stands in for methylation.

    Returns:
        The training value at each quantile. All are null if `reference` has fewer than five values.

    Raises:
        CaselockError: If `reference` has fewer than five rows.
    """
    if reference.len() < _MIN_REFERENCE_SIZE:
        raise CaselockError(
            f"A stand-in is ranked among {_MIN_REFERENCE_SIZE} patients or more.\n"
            "Name them with --stand-in-reference."
        )
    levels, counts = np.unique(reference.drop_nulls().to_numpy(), return_counts=True)
    if counts.sum() < _MIN_REFERENCE_SIZE:
        return values.clear(values.len())
    quantiles = np.interp(
        values.fill_null(0).to_numpy(), levels, (counts.cumsum() - counts / 2) / counts.sum()
    )
    mapped = np.quantile(training_values.drop_nulls().to_numpy(), 1 - quantiles if reverse else quantiles)
    return pl.Series(values.name, mapped).set(values.is_null(), None)


def align_columns(
    inputs: InputSchema, table: pl.DataFrame, ranked_columns: Sequence[str]
) -> tuple[pl.DataFrame, list[str], list[str]]:
    """Make the columns of `inputs` that `table` lacks, or has on another scale, null.

    Returns:
        The table, the absent columns, and those on another scale. Any scale suits `ranked_columns`.
    """
    types = {column.name: pl.String if column.levels else pl.Float64 for column in inputs.columns}

    def blank_columns(frame: pl.DataFrame, names: Sequence[str]) -> pl.DataFrame:
        return frame.with_columns(pl.lit(None, types[name]).alias(name) for name in names)

    absent = [name for name in types if name not in table.columns or not table[name].count()]
    table = blank_columns(table, absent)
    off_scale = inputs.find_off_scale_columns(blank_columns(table, ranked_columns))
    return blank_columns(table, off_scale), absent, off_scale


def validate_externally(
    trained: TrainedResponse,
    cohort: Cohort,
    responded: ArrayLike,
    *,
    name: str = "external",
    patients: ArrayLike | None = None,
    stand_ins: Sequence[str] = (),
    left_out: Mapping[str, int] | None = None,
    machine: TabPFNRuntime | None = None,
) -> tuple[ExternalResult, list[Prediction]]:
    """Evaluate a trained model, unchanged, on a cohort that it was not trained on.

    A column that is absent or on another scale is imputed, or else counts as the training median.

    Args:
        trained: The result of `train_response`.
        cohort: The external cases.
        responded: Whether each case responded.
        name: The cohort's name, for the result and for errors.
        patients: Each case's patient. Text ids are also compared with the training patients'.
        stand_ins: The columns that hold proxy measurements, to be listed in the result.
        left_out: The numbers of rows that the caller dropped, by cause, to be listed in the result.
        machine: Where TabPFN runs.

    Returns:
        The cohort's discrimination and calibration, and each case's prediction.

    Raises:
        CaselockError: If the cohort contains training patients, or no patient can be scored.
    """
    table = cohort.table
    truth, groups = as_flags(responded, table.height, "responded"), as_patients(patients, table.height)
    trained.rows.check_disjoint(cohort, extract_ids(patients), name)
    _, absent, off_scale = align_columns(trained.model.inputs, table, trained.model.ranked_columns)

    def predict_cases(model: ResponseModel) -> list[Prediction]:
        aligned = align_columns(model.inputs, table, model.ranked_columns)[0]
        return model.predict(replace(cohort, table=aligned), machine)

    by_learner = {learner: predict_cases(model) for learner, model in trained.models.items()}
    predictions = by_learner[trained.evaluation.plan.learner]
    scored = ~np.isnan(_collect_probabilities(predictions))
    unscored = Counter(prediction.problem for prediction in predictions if prediction.probability is None)
    if not scored.any():
        cause = "its values are on another scale" if off_scale else unscored.most_common(1)[0][0]
        raise CaselockError(
            f"{name}: no patient can be scored, because {cause}.\n"
            "Check its columns, or train on the inputs that both cohorts have with --shared-inputs."
        )

    def compute_area(probabilities: Floats) -> AucStatistic | None:
        rows = ~np.isnan(probabilities)
        return (
            AucStatistic.from_scores(probabilities[rows], truth[rows], groups[rows]) if rows.any() else None
        )

    areas = {
        learner: compute_area(_collect_probabilities(learner_predictions))
        for learner, learner_predictions in by_learner.items()
    }
    chosen = areas[trained.evaluation.plan.learner]
    cases = _collect_probabilities(predictions)[scored], truth[scored], groups[scored]
    clinical = paired = None
    if trained.clinical_model:
        baseline = _collect_probabilities(predict_cases(trained.clinical_model))
        clinical = compute_area(np.where(scored, baseline, np.nan))
        paired = compute_area(np.where(np.isnan(baseline), np.nan, _collect_probabilities(predictions)))
    result = ExternalResult(
        clinical_auc=compute_auc_interval(clinical) if clinical else None,
        gain_over_clinical=compute_paired_difference(paired, clinical) if clinical else None,
        lacking_weight=np.mean([prediction.lacking_weight for prediction in compress(predictions, scored)]),
        ranked_cases=sum(bool(prediction.platform_warning) for prediction in predictions),
        name=name,
        rows=table.height + sum((left_out or {}).values()),
        cases=int(scored.sum()),
        responders=int(truth[scored].sum()),
        left_out={**(left_out or {}), **unscored},
        auc=compute_auc_interval(chosen),
        auc_by_learner={
            learner: compute_auc_interval(learner_area) for learner, learner_area in areas.items()
        },
        calibration=assess_calibration(*cases) if chosen else None,
        curves=compute_precision_recall(*cases)[0] if chosen else None,
        lacking_layer=Counter(layer for prediction in predictions for layer in prediction.incomplete_layers),
        absent=absent,
        off_scale=off_scale,
        stand_ins=[column for column in stand_ins if column not in absent],
        problems=Counter(
            prediction.problem
            for prediction in predictions
            if prediction.problem and prediction.probability is not None
        ),
        imputed=Counter(feature for prediction in predictions for feature in prediction.imputed),
    )
    return result, predictions


def _collect_probabilities(predictions: list[Prediction]) -> Floats:
    return np.array([prediction.probability for prediction in predictions], np.float64)
