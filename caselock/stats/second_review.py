"""The threshold above which a case first called negative is read again."""

import numpy as np
from numpy.typing import ArrayLike

from caselock.errors import CaselockError
from caselock.schemas.evidence.thresholds import ReviewTradeOff
from caselock.schemas.targets import Method, SecondReviewTargets
from caselock.schemas.thresholds import SecondReview, SecondReviewSelection, Shortfall
from caselock.stats.arrays import Flags, Floats, Ints, as_flags, as_patients, as_scores
from caselock.stats.binomial import (
    compute_effective_size,
    compute_lower_bound,
    compute_min_trials,
    compute_p_value,
)
from caselock.stats.sweep import count_by_threshold, reject_reversed_score


class _Flagged:
    """How much of one group of cases each threshold flags."""

    def __init__(self, thresholds: Floats, scores: Floats, patients: Ints, members: Flags) -> None:
        self.total = int(members.sum())
        self.count = self.total - np.searchsorted(np.sort(scores[members]), thresholds)
        self.share = self.count / max(self.total, 1)
        self.size = compute_effective_size(patients[members]) if self.total else 0.0

    def test_at_least(self, target: float, method: Method, confidence: float) -> Flags:
        if method == "empirical":
            return self.share >= target
        return compute_p_value(self.share * self.size, self.size, target) <= 1 - confidence

    def test_at_most(self, target: float, method: Method, confidence: float) -> Flags:
        if method == "empirical" or target == 1:
            return self.share <= target
        return compute_p_value((1 - self.share) * self.size, self.size, 1 - target) <= 1 - confidence

    def get_lower_bound(self, index: int, confidence: float) -> float:
        return float(compute_lower_bound(self.share[index] * self.size, self.size, confidence))

    def get_upper_bound(self, index: int, confidence: float) -> float:
        return 1 - float(compute_lower_bound((1 - self.share[index]) * self.size, self.size, confidence))


def select_second_review(
    scores: ArrayLike,
    truth: ArrayLike,
    initial: ArrayLike,
    targets: SecondReviewTargets,
    patients: ArrayLike | None = None,
) -> SecondReviewSelection:
    """BRAVE's second review. `initial` is the pathologist's first call, 1 for positive.

    Under a budget: the most missed positives rescued within `max_burden`, with the fewest reviews, if
    that reaches `min_rescue_rate`. Under a `sensitivity`: the highest threshold that this share of all
    positive cases reaches. Every rate is monotone in the threshold, so exact binomial tests need no
    correction for trying them all. Several cases of one patient reduce the effective size.
    """
    values = as_scores(scores)
    positive = as_flags(truth, values.size, "truth")
    negative_call = ~as_flags(initial, values.size, "initial")
    groups = as_patients(patients, values.size)
    reject_reversed_score(count_by_threshold(values, positive))
    if not positive.any():
        raise CaselockError("No case is positive, so there is nothing for a second review to find.")

    # Lowering a threshold helps only when it takes in a positive case.
    by_budget = targets.sensitivity is None
    thresholds = np.unique(values[positive & negative_call if by_budget else positive])
    reviews = _Flagged(thresholds, values, groups, negative_call)
    rescued = _Flagged(thresholds, values, groups, negative_call & positive)
    detected = _Flagged(thresholds, values, groups, positive)
    confidence = targets.confidence

    def select_by_method(method: Method) -> SecondReview | None:
        if targets.sensitivity is None:
            passed = rescued.test_at_least(targets.min_rescue_rate, method, confidence)
            passed &= reviews.test_at_most(targets.max_burden, method, confidence)
        else:
            passed = detected.test_at_least(targets.sensitivity, method, confidence)
        if not passed.any():
            return None
        index = int(np.flatnonzero(passed)[0 if by_budget else -1])
        flagged, rescued_count = int(reviews.count[index]), int(rescued.count[index])
        return SecondReview(
            method=method,
            threshold=float(thresholds[index]),
            reviews=flagged,
            rescued=rescued_count,
            rescue_rate=rescued_count / rescued.total if rescued.total else None,
            rescue_rate_lower_bound=rescued.get_lower_bound(index, confidence) if rescued.total else None,
            burden=flagged / reviews.total if reviews.total else None,
            burden_upper_bound=reviews.get_upper_bound(index, confidence) if reviews.total else None,
            number_needed_to_review=flagged / rescued_count if rescued_count else None,
            sensitivity=float(detected.share[index]),
            sensitivity_lower_bound=detected.get_lower_bound(index, confidence),
            specificity=None if positive.all() else float((values[~positive] < thresholds[index]).mean()),
        )

    chosen = select_by_method(targets.rule)
    return SecondReviewSelection(
        targets=SecondReviewTargets(**targets.model_dump(include=set(SecondReviewTargets.model_fields))),
        initially_negative=reviews.total,
        missed_positives=rescued.total,
        second_review=chosen,
        shortfall=None if chosen else _explain_shortfall(targets, reviews, rescued, detected),
        comparison=select_by_method("empirical" if targets.rule == "certified" else "certified"),
    )


def compute_review_trade_off(
    scores: ArrayLike, truth: ArrayLike, initial: ArrayLike, points: int = 200
) -> ReviewTradeOff:
    """Return what a second review would do at up to `points` thresholds; at none if no positive was missed.

    The other arguments are as in `select_second_review`.
    """
    values = as_scores(scores)
    negative_call = ~as_flags(initial, values.size, "initial")
    missed = negative_call & as_flags(truth, values.size, "truth")
    thresholds = np.unique(values[missed])[::-1]
    thresholds = thresholds[
        np.linspace(0, thresholds.size - 1, min(points, thresholds.size)).round().astype(int)
    ]
    groups = as_patients(None, values.size)
    reviews, rescued = (_Flagged(thresholds, values, groups, cases) for cases in (negative_call, missed))
    return ReviewTradeOff(
        threshold=thresholds.tolist(),
        reviews=reviews.count.tolist(),
        rescued=rescued.count.tolist(),
        burden=reviews.share.tolist(),
        rescue_rate=rescued.share.tolist(),
        number_needed_to_review=(reviews.count / rescued.count).tolist(),
    )


def _explain_shortfall(
    targets: SecondReviewTargets, reviews: _Flagged, rescued: _Flagged, detected: _Flagged
) -> Shortfall:
    needed = None
    affordable = rescued.share[reviews.share <= targets.max_burden].max(initial=0)
    if targets.sensitivity == 1:
        reason = "No cohort of any size can certify a sensitivity of 1."
    elif targets.sensitivity is not None:
        needed = compute_min_trials(targets.sensitivity, targets.confidence)
        reason = (
            f"Certifying sensitivity {targets.sensitivity:g} takes at least {needed:,} positive cases from "
            f"different patients; this cohort is worth {int(detected.size):,}."
        )
    elif not rescued.total:
        reason = "No positive case was first called negative, so a rescue rate cannot be measured."
    elif affordable < targets.min_rescue_rate:
        reason = (
            f"Reviewing at most {targets.max_burden:.0%} of the initially negative cases rescues "
            f"{affordable:.1%} of the missed positives, short of {targets.min_rescue_rate:.0%}."
        )
    else:
        margin = affordable > targets.min_rescue_rate
        sizes = np.arange(rescued.total + 1, 100 * rescued.total) if margin else np.array([], dtype=int)
        enough = sizes[
            compute_p_value(sizes * affordable, sizes, targets.min_rescue_rate) <= 1 - targets.confidence
        ]
        needed = int(enough[0]) if enough.size else None
        reason = (
            f"The observed rescue rate of {affordable:.1%} rests on {rescued.total:,} missed positives, too "
            f"few to certify {targets.min_rescue_rate:.0%} within the burden"
            + (f"; at least {needed:,} would be needed." if needed else ".")
        )
    return Shortfall(zone="second_review", reason=reason, cases_needed=needed)
