"""Sequential evidence about an error rate, valid however often it is read.

Evidence of harm is a Shiryaev-Roberts e-detector (Shin, Ramdas and Rinaldo, 2023). After each observation
it is multiplied by a factor whose mean is at most 1 at the tolerated rate, and a weight is added to it. Its
mean is therefore at most the sum of the weights, and it reaches `1 / alpha` with probability at most `alpha`
times that sum (Doob's inequality). Every weight starts a new test, so a late change is found as quickly as
an early one.
"""

from dataclasses import dataclass

import numpy as np

from caselock.stats.arrays import Flags, Floats, Ints

# The alternatives, as odds ratios against the tolerated rate, and their prior probabilities.
_HARM_ODDS_RATIOS = np.array([2.5, 1.6, 5])
_HARM_PRIOR = np.array([0.65, 0.15, 0.2])
_SAFETY_ODDS_RATIOS = np.array([0.8, 0.6, 0.4, 0.2, 0.05])
MAX_LOG_EVIDENCE = 200.0


@dataclass(frozen=True)
class Bets:
    """The factors of one test: it multiplies its evidence by `1 + size * gain` at each observation.

    Attributes:
        gains: One value of at least -1 for each observation, with a mean of at most 0 at the tolerated rate.
        tolerated: The tolerated error rate, above 0 and below 1.
    """

    gains: Floats
    tolerated: float

    @classmethod
    def from_errors(cls, errors: Flags, observed: Flags, tolerated: float) -> "Bets":
        """Return the bets whose factors are the Bernoulli likelihood ratios of the `observed` `errors`."""
        return cls(np.where(errors, (1 - tolerated) / tolerated, -1.0) * observed, tolerated)

    def compute_log_factors(self, odds_ratios: Floats) -> Floats:
        """Return the logarithm of each factor, with one row for each of the alternative `odds_ratios`."""
        sizes = 1 - 1 / (1 - self.tolerated + odds_ratios * self.tolerated)
        changes = np.outer(sizes, self.gains)
        return np.log1p(changes, out=changes)

    def compute_cusum(self) -> float:
        """Return Page's CUSUM statistic after the last observation, against the main alternative."""
        steps = Bets(self.gains.compress(self.gains != 0), self.tolerated)
        log_factors = steps.compute_log_factors(_HARM_ODDS_RATIOS[:1])
        return float(log_factors[0, ::-1].cumsum().max(initial=0))


def compute_harm_evidence(bets: Bets, weights: Floats, initial_weight: float, indices: Ints) -> Floats:
    """Return the e-detector just after each of the observations at `indices`.

    Args:
        bets: The factor of each observation.
        weights: What is added after each observation. A weight may depend on that observation.
        initial_weight: The evidence before the first observation.
        indices: In ascending order, and not empty. They must include every observation with a positive gain,
            which is where the evidence peaks.
    """
    is_step = bets.gains[: indices[-1] + 1] != 0
    is_step[indices] = True
    steps = np.flatnonzero(is_step)
    step_weights = np.diff(np.append(initial_weight, weights[: steps[-1]]).cumsum()[steps], prepend=0)
    log_factors = Bets(bets.gains[steps], bets.tolerated).compute_log_factors(_HARM_ODDS_RATIOS)
    totals = log_factors.cumsum(axis=1)

    # Between two of `indices` no factor exceeds 1, so each segment can be summed without logarithms.
    ends = np.searchsorted(steps, indices)
    end_totals, starts = totals[:, ends], np.append(0, ends[:-1] + 1)
    terms = np.repeat(end_totals, ends + 1 - starts, axis=1)
    terms -= totals
    terms += log_factors
    np.exp(terms, out=terms)
    terms *= step_weights
    with np.errstate(divide="ignore"):
        log_segments = np.log(np.add.reduceat(terms, starts, axis=1))
    log_evidence = end_totals + np.logaddexp.accumulate(log_segments - end_totals, axis=1)
    return np.asarray(_HARM_PRIOR @ np.exp(np.minimum(log_evidence, MAX_LOG_EVIDENCE)))


def compute_safety_evidence(errors: Flags, tolerated: float, min_trials: int) -> float:
    """Return the highest e-value for "the error rate is below `tolerated`" from `min_trials` trials on.

    It is a mixture of Bernoulli likelihood ratios over all trials so far. By Ville's inequality it ever
    reaches `1 / alpha` at the tolerated rate with probability at most `alpha`.
    """
    # The evidence peaks just before an error, or at the end.
    trials = np.append(np.flatnonzero(errors), errors.size)
    error_counts = np.flatnonzero(trials >= min_trials)
    scale = (1 - tolerated + _SAFETY_ODDS_RATIOS * tolerated)[:, None]
    log_ratios = error_counts * np.log(_SAFETY_ODDS_RATIOS)[:, None] - trials[error_counts] * np.log(scale)
    log_evidence = np.logaddexp.reduce(log_ratios).max() - np.log(scale.size)
    return float(np.exp(min(log_evidence, MAX_LOG_EVIDENCE)))
