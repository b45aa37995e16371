"""Support: whether enough similar training patients received a plan."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial.distance import cdist

from caselock.stats.arrays import Flags, Floats, Ints
from caselock.stats.policy.assignment_terms import AssignmentTerms
from caselock.stats.policy.cohort import Cohort, encode_one_hot
from caselock.stats.policy.models import PropensityModel

MIN_NEIGHBOURS, NEIGHBOUR_FRACTION = 60, 0.2
_BATCH_ROWS = 500
_RADIUS_QUANTILE = 0.99


@dataclass(frozen=True)
class Support:
    """The evidence for each patient and plan. `similar` is each patient's number of similar patients."""

    similar: Ints
    recipients: Ints
    """For each patient and plan: how many of the similar patients received it."""
    propensity: Floats
    """By patient and plan. Unlike distance, it is sensitive to the few features that decide the plan."""


class SimilarPatients:
    """An index of training patients by eligible plans and by distance in standardised features.

    From `revision` 2, a neighbour beyond the stratum's radius is not similar, however few are nearer.
    """

    def __init__(self, cohort: Cohort, revision: int) -> None:
        self._strata, propensity = [], np.zeros(cohort.allowed.shape)
        for eligible_plans in np.unique(cohort.allowed, axis=0):
            members = cohort[inside := (cohort.allowed == eligible_plans).all(axis=1)]
            propensity_model = PropensityModel.fit(members.features, members.received, len(cohort.plans))
            radius = _compute_radius(propensity_model.scaling(members.features)) if revision > 1 else np.inf
            self._strata.append((eligible_plans, members, propensity_model, radius))
            propensity[inside] = propensity_model.predict(members.features)
        # Not `cohort.strata`: a model file does not store the groups, and a later fit must repeat this one.
        strata = np.unique(cohort.allowed, axis=0, return_inverse=True)[1] if revision > 1 else None
        self.assignment_terms = AssignmentTerms.fit(
            cohort.features,
            encode_one_hot(cohort.received, len(cohort.plans)),
            propensity,
            strata,
            revision > 2,
        )

    def measure_support(self, features: Floats, eligible: Flags) -> Support:
        """Return the support of each plan for the rows of `features`, whose `eligible` plans select the
        stratum.
        """
        recipients, propensity = np.zeros(eligible.shape, np.int64), np.zeros(eligible.shape)
        for eligible_plans, members, propensity_model, radius in self._strata:
            inside = np.flatnonzero((eligible == eligible_plans).all(axis=1))
            assigned, training_propensity = (
                encode_one_hot(members.received, len(members.plans)),
                propensity_model.predict(members.features),
            )
            for rows in np.split(inside, range(_BATCH_ROWS, inside.size, _BATCH_ROWS)):
                distances = cdist(
                    propensity_model.scaling(features[rows]), propensity_model.scaling(members.features)
                )
                recipients[rows] = (_mask_nearest(distances) & (distances <= radius)) @ assigned
                for plan, predicted in enumerate(propensity_model.predict(features[rows]).T):
                    # A regression smooths over a hard limit, such as an age. The observed rate does not.
                    neighbours = _mask_nearest(np.abs(predicted[:, None] - training_propensity[:, plan]))
                    propensity[rows, plan] = np.minimum(
                        predicted, neighbours @ assigned[:, plan] / neighbours.sum(axis=1)
                    )
        return Support(recipients.sum(axis=1), recipients, propensity)


def _compute_radius(scaled: Floats) -> float:
    """Return the distance within which 99% of the rows of `scaled` have their whole neighbourhood."""
    # A sample spread evenly from the centre outwards bounds the cost, and ignores the order of the rows.
    order = np.lexsort((*scaled.T, np.square(scaled).sum(axis=1).round(9)))
    sample = order[np.linspace(0, order.size - 1, min(order.size, _BATCH_ROWS)).astype(np.int64)]
    distances = cdist(scaled[sample], scaled)
    return float(np.quantile((distances * _mask_nearest(distances)).max(axis=1), _RADIUS_QUANTILE)) + 1e-9


def _mask_nearest(distances: Floats) -> Flags:
    """Include all ties, so that the order of the training rows has no effect."""
    training_count = distances.shape[1]
    last = min(max(MIN_NEIGHBOURS, round(NEIGHBOUR_FRACTION * training_count)), training_count) - 1
    return distances <= np.partition(distances, last, axis=1)[:, [last]] + 1e-9
