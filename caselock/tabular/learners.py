"""Fitting a binary classifier, and estimating its AUC by nested cross-validation."""

from typing import Annotated, Literal

import numpy as np
import polars as pl
from numpy.typing import ArrayLike
from pydantic import Field

from caselock.errors import CaselockError
from caselock.stats.arrays import Flags, Floats, Ints, as_flags, as_patients
from caselock.stats.sweep import compute_auc
from caselock.tabular.boosting import BoostedModel
from caselock.tabular.folds import count_minority_patients, make_patient_folds
from caselock.tabular.leakage import check_label_encodings
from caselock.tabular.logistic import LogisticModel

Learner = Literal["logistic", "lightgbm"]
Model = Annotated[LogisticModel | BoostedModel, Field(discriminator="learner")]
_LEARNERS: dict[Learner, type[LogisticModel | BoostedModel]] = {
    "logistic": LogisticModel,
    "lightgbm": BoostedModel,
}
MIN_PATIENTS_PER_CLASS = 5


def fit(
    features: ArrayLike,
    truth: ArrayLike,
    learner: Learner,
    patients: ArrayLike | None = None,
    seed: int = 0,
    *,
    check_leakage: bool = True,
) -> Model:
    """Tune a classifier by five-fold cross-validation over patients, and then fit it on all cases.

    Args:
        features: Cases by features. NaN is a missing value.
        truth: Whether each case is positive.
        learner: "logistic" or "lightgbm".
        patients: Each case's patient. By default every case is a different patient.
        seed: The seed for the folds and the learner.
        check_leakage: Whether to refuse a column that encodes `truth`.

    Raises:
        CaselockError: If a class has fewer than five patients, or a column encodes the label.
    """
    return _tune_and_fit(*_validate_arrays(features, truth, patients, check_leakage), learner, seed)


def cross_validate_auc(
    features: ArrayLike,
    truth: ArrayLike,
    learner: Learner,
    patients: ArrayLike | None = None,
    seed: int = 0,
    *,
    check_leakage: bool = True,
) -> float:
    """Return the mean AUC over five held-out folds of patients, with all tuning repeated inside each.

    The arguments and errors are those of `fit`.
    """
    x, y, groups = _validate_arrays(features, truth, patients, check_leakage)
    areas = [
        compute_auc(_tune_and_fit(x[train], y[train], groups[train], learner, seed).predict(x[test]), y[test])
        for train, test in make_patient_folds(y, groups, seed)
    ]
    return float(np.mean([area for area in areas if area is not None]))


def _tune_and_fit(features: Floats, truth: Flags, patients: Ints, learner: Learner, seed: int) -> Model:
    return _LEARNERS[learner].fit(features, truth, make_patient_folds(truth, patients, seed), seed)


def _validate_arrays(
    features: ArrayLike, truth: ArrayLike, patients: ArrayLike | None, check_leakage: bool
) -> tuple[Floats, Flags, Ints]:
    x = np.asarray(features, dtype=np.float64)
    y, groups = as_flags(truth, len(x), "truth"), as_patients(patients, len(x))
    if (minority_count := count_minority_patients(y, groups)) < MIN_PATIENTS_PER_CLASS:
        raise CaselockError(
            f"Training needs {MIN_PATIENTS_PER_CLASS} patients in each class, and one has {minority_count}.\n"
            "Add cases, or check the label spellings."
        )
    if check_leakage:
        columns = (pl.Series(f"Column {index}", values, nan_to_null=True) for index, values in enumerate(x.T))
        check_label_encodings(columns, y, remedy="Leave it out, or pass check_leakage=False.")
    return x, y, groups
