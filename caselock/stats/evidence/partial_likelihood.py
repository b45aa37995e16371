"""Cox's partial likelihood: its maximum, and the test of proportional hazards.

lifelines is not used for these. Its Newton steps diverge on a rare category, such as TCGA's two indeterminate
ER results, and its test is the older approximation, which takes the covariates' variance as constant.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from caselock.schemas.evidence.association import ChiSquare
from caselock.stats.arrays import Floats, Ints
from caselock.stats.evidence.follow_up import FollowUp, RiskTable, shift_down
from caselock.stats.evidence.inference import compute_chi_square_test
from caselock.stats.evidence.newton import Derivatives, find_maximum, invert_information
from caselock.stats.evidence.risk_sets import RiskSets


@dataclass(frozen=True)
class Stratum:
    """The patients of one stratum: their row indices, covariates and risk sets, in order of time."""

    rows: Ints
    matrix: Floats
    risk_sets: RiskSets

    def compute_moments(self, coefficients: Floats) -> tuple[Floats, Floats, Floats]:
        """Return each patient's log relative risk, and each event's total risk and mean covariates."""
        linear = self.matrix @ coefficients
        risk = np.exp(linear := linear - linear.max())
        sums = self.risk_sets.sum_over_patients(np.vstack([risk, self.matrix.T * risk]))
        return linear, sums[0], sums[1:] / sums[0]

    def evaluate_likelihood(self, coefficients: Floats, weights: Floats) -> Derivatives:
        """Return the derivatives, with each event's term multiplied by its row's value in `weights`."""
        events = self.risk_sets.event_indices
        (linear, total, mean), weight = self.compute_moments(coefficients), weights[self.rows[events]]
        expected_events = np.exp(linear) * self.risk_sets.sum_over_events(weight / total)
        return (
            float(weight @ (linear[events] - np.log(total))),
            (self.matrix[events].T - mean) @ weight,
            (self.matrix.T * expected_events) @ self.matrix - (mean * weight) @ mean.T,
        )


class PartialLikelihood:
    """The partial likelihood of a `matrix` of standardised covariates. An evaluation takes linear time.

    `ridge` is the precision of a normal prior on each coefficient. `build_risk_sets` is called with each
    stratum's sorted follow-up. By default, competing events are censored and ties follow Efron's method.
    """

    def __init__(
        self,
        follow_up: FollowUp,
        matrix: Floats,
        ridge: float = 0.0,
        build_risk_sets: Callable[[FollowUp], RiskSets] = RiskSets,
    ) -> None:
        self._follow_up, self._ridge, self._size = follow_up, ridge, matrix.shape[1]
        self.strata = [
            Stratum(rows, matrix[rows], build_risk_sets(follow_up.select_patients(rows)))
            for rows in follow_up.iterate_strata()
        ]

    def find_maximum(self) -> tuple[Floats, Floats, float]:
        """Return the coefficients, the inverse information and the log likelihood at the maximum."""
        ones = np.ones(self._follow_up.time.size)
        return find_maximum(lambda trial: self._evaluate_likelihood(trial, ones), np.zeros(self._size))

    def check_proportional_hazards(
        self, coefficients: Floats, columns: Mapping[str, Sequence[int]]
    ) -> tuple[dict[str, ChiSquare], ChiSquare]:
        """Test whether effects change with Kaplan-Meier time, at the fitted `coefficients`.

        This is the score test of Grambsch and Therneau (1994), as R's survival 3 computes it.

        Returns:
            A test for each named set of `columns`, and the global test.
        """
        follow_up = self._follow_up
        table = RiskTable.from_follow_up(follow_up.replace_event(follow_up.event))
        time_indices = np.searchsorted(table.time, follow_up.time)
        transformed_time = shift_down(table.compute_survival(), 1)[time_indices, 0]
        transformed_time -= transformed_time[follow_up.event].mean()
        (_, _, information), (_, time_gradient, cross_information), (_, _, time_information) = (
            self._evaluate_likelihood(coefficients, transformed_time**power) for power in range(3)
        )
        # The information about the time interaction, conditional on the fitted coefficients.
        variance = time_information - cross_information @ invert_information(information) @ cross_information

        def run_score_test(column_indices: list[int]) -> ChiSquare:
            inverse = np.linalg.pinv(variance[np.ix_(column_indices, column_indices)], 1e-10, hermitian=True)
            return compute_chi_square_test(
                float(time_gradient[column_indices] @ inverse @ time_gradient[column_indices]),
                len(column_indices),
            )

        all_columns = [column for column_indices in columns.values() for column in column_indices]
        return {
            name: run_score_test(list(column_indices)) for name, column_indices in columns.items()
        }, run_score_test(all_columns)

    def _evaluate_likelihood(self, coefficients: Floats, weights: Floats) -> Derivatives:
        """Return the log likelihood, its gradient and the information, with each event's term weighted."""
        with np.errstate(all="ignore"):  # an overlong step gives NaN, and is halved
            values, gradients, informations = zip(
                *(stratum.evaluate_likelihood(coefficients, weights) for stratum in self.strata), strict=True
            )
        finite = np.isfinite(informations).all()
        ridge_gradient = self._ridge * coefficients
        return (
            sum(values) - float(ridge_gradient @ coefficients) / 2 if finite else -np.inf,
            np.sum(gradients, axis=0) - ridge_gradient,
            np.sum(informations, axis=0) + self._ridge * np.eye(self._size),
        )
