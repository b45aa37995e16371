import numpy as np
import pytest
from scipy.stats import norm

from caselock.stats import SecondReviewTargets, select_second_review


def build_brave_cohort():
    """207 negative first calls that missed 50; the top 74 scores hold 22 of them. Then 60 right calls."""
    from_the_top = [1] * 21 + [0] * 52 + [1] + [0] * 20 + [1] * 28 + [0] * 85
    scores = np.concatenate([np.linspace(0.9, 0.1, 207), np.full(60, 0.95)])
    return scores, [*from_the_top, *[1] * 60], [0] * 207 + [1] * 60


def test_braves_22_rescued_in_74_reviews():
    selection = select_second_review(*build_brave_cohort(), SecondReviewTargets())
    chosen = selection.second_review
    assert (selection.initially_negative, selection.missed_positives) == (207, 50)
    assert (chosen.rescued, chosen.reviews, chosen.rescue_rate) == (22, 74, 0.44)
    assert (round(chosen.burden, 3), round(chosen.number_needed_to_review, 1)) == (0.357, 3.4)
    assert chosen.rescue_rate_lower_bound < 0.4


def test_that_cohort_cannot_certify_the_budget():
    selection = select_second_review(*build_brave_cohort(), SecondReviewTargets(method="certified"))
    assert selection.second_review is None
    assert selection.shortfall.cases_needed > 50
    assert selection.comparison.rescued == 22


def test_an_impossible_budget_says_what_is_possible():
    selection = select_second_review(*build_brave_cohort(), SecondReviewTargets(min_rescue_rate=0.8))
    assert selection.second_review is None
    assert "44.0%" in selection.shortfall.reason


def test_a_sensitivity_counts_all_positive_cases():
    selection = select_second_review(*build_brave_cohort(), SecondReviewTargets(sensitivity=0.98))
    assert selection.shortfall.cases_needed == 149
    assert selection.comparison.sensitivity == 108 / 110
    assert selection.comparison.rescued == 48


def test_certified_rates_hold_in_simulation():
    random = np.random.default_rng(0)
    budget = SecondReviewTargets(method="certified", min_rescue_rate=0.6, max_burden=0.3)
    wrong, selected = np.zeros(3), 0
    for _ in range(1500):
        truth = random.random(500) < 0.2
        data = random.normal(size=500) + 1.5 * truth, truth, np.zeros(500)
        sensitive = select_second_review(*data, SecondReviewTargets(sensitivity=0.9)).second_review
        wrong[0] += norm.sf(sensitive.threshold - 1.5) < 0.9
        if chosen := select_second_review(*data, budget).second_review:
            selected += 1
            rescue = norm.sf(chosen.threshold - 1.5)
            wrong[1:] += rescue < 0.6, 0.2 * rescue + 0.8 * norm.sf(chosen.threshold) > 0.3
    assert wrong.max() <= 75
    assert selected > 500


def test_tied_scores_are_flagged_together():
    scores, truth = [0.9] * 5 + [0.1] * 5, [1, 1, 0, 0, 0, 0, 0, 0, 0, 0]
    assert select_second_review(scores, truth, [0] * 10, SecondReviewTargets()).second_review is None
    assert (
        select_second_review(
            scores, truth, [0] * 10, SecondReviewTargets(max_burden=0.5)
        ).second_review.reviews
        == 5
    )


def test_two_kinds_of_target_are_refused():
    with pytest.raises(ValueError, match="not both"):
        SecondReviewTargets(sensitivity=0.9, max_burden=0.2)
