"""Ridge-penalised Cox regression, for time-to-event endpoints."""

from typing import Literal, Self

import numpy as np

from caselock.errors import CaselockError
from caselock.schemas.frozen import Frozen
from caselock.stats.arrays import Flags, Floats, Ints
from caselock.stats.evidence.c_index import c_index
from caselock.stats.evidence.follow_up import FollowUp
from caselock.stats.evidence.partial_likelihood import PartialLikelihood
from caselock.tabular.folds import make_patient_folds

_PRIOR_SD = 0.5  # of a log hazard ratio per standard deviation
MIN_PATIENTS_WITH_EVENT = 10


class CoxModel(Frozen):
    """A fitted Cox model, with a weight per unit of each feature and the medians that replace NaN."""

    learner: Literal["cox"] = "cox"
    medians: tuple[float, ...]
    weights: tuple[float, ...]

    @property
    def description(self) -> str:
        """The learner's name, for reports."""
        return "Cox regression (ridge)"

    def predict(self, features: Floats) -> Floats:
        """Return the log hazard ratio of each row of `features` against a case with median inputs."""
        risk = np.zeros(len(features))
        for column, median, weight in zip(features.T, self.medians, self.weights, strict=True):
            risk += np.nan_to_num(column - median) * weight
        return risk

    @classmethod
    def fit(cls, features: Floats, time: Floats, event: Flags) -> Self:
        """Fit the model, with a normal prior on each standardised coefficient.

        Args:
            features: Cases by features. NaN is replaced by the column's median.
            time: Each case's follow-up time, in any one unit.
            event: Whether follow-up ended in the event, as opposed to censoring.
        """
        from sklearn.impute import SimpleImputer

        imputer = SimpleImputer(strategy="median", keep_empty_features=True)
        filled = imputer.fit_transform(features)
        varies, deviations = np.ptp(filled, axis=0) > 0, filled.std(axis=0)
        weights = np.zeros(varies.size)
        if varies.any():
            standardised = (filled - filled.mean(axis=0))[:, varies] / deviations[varies]
            follow_up = FollowUp(time, event, np.zeros(time.size, np.int64))
            likelihood = PartialLikelihood(follow_up, standardised, ridge=_PRIOR_SD**-2)
            weights[varies] = likelihood.find_maximum()[0] / deviations[varies]
        return cls(medians=imputer.statistics_.tolist(), weights=weights.tolist())


def cross_validate_c_index(features: Floats, time: Floats, event: Flags, patients: Ints, seed: int) -> float:
    """Return Harrell's C-index, averaged over five held-out folds of patients.

    Args:
        features: Cases by features.
        time: Each case's follow-up time.
        event: Whether follow-up ended in the event.
        patients: Each case's patient number.
        seed: The seed for the folds.

    Raises:
        CaselockError: If fewer than 10 patients have an event, or no pair of cases is comparable.
    """
    if (event_count := np.unique(patients[event]).size) < MIN_PATIENTS_WITH_EVENT:
        raise CaselockError(
            f"Training needs {MIN_PATIENTS_WITH_EVENT} patients with an event, and there are {event_count}.\n"
            "Add cases, or check the label spellings."
        )
    indices = []
    for train, test in make_patient_folds(event, patients, seed):
        risk = CoxModel.fit(features[train], time[train], event[train]).predict(features[test])
        if (index := c_index(time[test], event[test], risk, resamples=0).estimate) is not None:
            indices.append(index)
    if not indices:
        raise CaselockError("No case was followed for longer than another's event.\nCheck the time column.")
    return float(np.mean(indices))
