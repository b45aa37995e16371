"""Comparison of a recommendation policy with observed care and with simple policies."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from caselock.errors import CaselockError
from caselock.schemas.estimates import Estimate
from caselock.schemas.policy import Following, Outcome, Policy, PolicyAnalysis, PolicyVerdict, Value
from caselock.stats.arrays import Ints
from caselock.stats.policy.cohort import NO_PLAN, encode_one_hot
from caselock.stats.policy.comparisons import SupportRule, compare_plans
from caselock.stats.policy.diagnostics import compute_balance, compute_overlap, count_plans
from caselock.stats.policy.doubly_robust import MIN_RECIPIENTS, CrossFit, Moments, ScoreWeights
from caselock.stats.policy.following import average_following, compare_following
from caselock.stats.policy.runs import RECOMMENDED, Run, count_splits
from caselock.stats.wald import build_wald_estimate

MIN_PATIENTS, MAX_ROWS = 2, 200_000
MAX_CROSS_FITS = 5
MAX_UNSUPPORTED_FRACTION, _MAX_UNSUPPORTED_CHANGE_FRACTION = 0.05, 0.2
_RANGES: dict[Outcome, tuple[float, float]] = {"pcr": (0, 1), "rcb": (0, math.inf)}


def analyse_policy(
    runs: Sequence[Run],
    outcome: Outcome = "pcr",
    randomised: bool = False,
    made_elsewhere: bool = False,
    seed: int = 0,
    support_rule: SupportRule | None = None,
) -> PolicyAnalysis:
    """Estimate the value of each policy, and give a verdict on the recommendations against observed care.

    Args:
        runs: Repeats on the same patients. Their results are averaged.
        outcome: The outcome that decides the verdict.
        randomised: Whether plans were assigned at random.
        made_elsewhere: Whether the recommendations may use more than the features. If so, both models adjust
            for the recommendation too.
        seed: Seeds the folds of the cross-fit.
        support_rule: The rule behind the runs' `available`, if they have it.

    Raises:
        CaselockError: If a run has fewer than `MIN_PATIENTS` patients, or all have over `MAX_ROWS` rows.
    """
    if (patient_count := min(len(run.cohort) for run in runs)) < MIN_PATIENTS:
        raise CaselockError(
            f"A policy analysis needs {MIN_PATIENTS} patients with a plan and an outcome, "
            f"and there are {patient_count}.\n"
            "Add patients, or wait for more outcomes."
        )
    if (row_count := sum(len(run.cohort) for run in runs)) > MAX_ROWS:
        raise CaselockError(
            f"There are {row_count:,} rows, and the limit is {MAX_ROWS:,}.\nUse a sample, or fewer runs."
        )
    fits = fit_runs(runs, randomised, seed, made_elsewhere)
    pairs, first = list(zip(runs, fits, strict=True)), runs[0].cohort
    policies = [evaluate_policy(name, pairs) for name in runs[0].policies]
    value = policies[0].get_value(outcome)
    cautions = list(_list_cautions(runs, policies[0], randomised))
    observed = [fit.estimate_mean(_compute_observed_weights(fit), outcome) for fit in fits]
    supported = [fit.supported if run.available is None else run.available for run, fit in pairs]
    return PolicyAnalysis(
        **dict(compare_following_over_runs(runs, RECOMMENDED)),
        verdict="cannot_answer" if cautions else _decide_verdict(value.minus_observed, outcome),
        outcome=outcome,
        cautions=tuple(cautions),
        policy_value=value.value,
        observed_value=_pool_moments(observed, _RANGES[outcome]),
        difference=value.minus_observed,
        patients=float(np.mean([len(run.cohort) for run in runs])),
        runs=len(runs),
        grouped_by=first.grouped_by if first.groups else None,
        randomised=randomised,
        adjusted_for=first.feature_names,
        policies=tuple(policies),
        plans=tuple(count_plans(runs)),
        overlap=compute_overlap(pairs),
        balance=compute_balance(pairs),
        comparisons=tuple(compare_plans(fits, supported, outcome, support_rule or SupportRule())),
    )


def fit_runs(
    runs: Sequence[Run], randomised: bool, seed: int, made_elsewhere: bool = False
) -> list[CrossFit]:
    """Cross-fit each of `runs`, on more splits if they are few. The arguments are as in `analyse_policy`."""
    split_count = math.ceil(count_splits(len(runs[0].cohort), MAX_CROSS_FITS) / len(runs))
    return [
        CrossFit.fit(
            run.cohort, randomised, (seed, index), run.recommended if made_elsewhere else None, split_count
        )
        for index, run in enumerate(runs)
    ]


def compare_following_over_runs(runs: Sequence[Run], name: str) -> Following:
    """Return the paper's measures for the policy `name`, as means over `runs`."""
    policies = [(run.cohort, run.policies[name]) for run in runs]
    return average_following(
        [
            compare_following(
                plan != NO_PLAN, plan == cohort.received, cohort.outcomes["pcr"], cohort.outcomes.get("rcb")
            )
            for cohort, plan in policies
        ]
    )


def _compute_observed_weights(fit: CrossFit) -> ScoreWeights:
    return fit.compute_score_weights(np.full(len(fit.cohort), NO_PLAN))


def _pool_moments(runs: Sequence[Moments], bounds: tuple[float, float] | None = None) -> Estimate:
    """Average over `runs`, within `bounds`. Without bounds it is a difference, which is tested against zero.

    The runs repeat the same patients, so the variance is their mean, plus that of averaging finitely many.
    The interval and the p-value come from this one t statistic.
    """
    means, variances, dfs = np.array(runs).T
    variance = float(variances.mean() + means.var() / max(len(runs) - 1, 1))
    df = float(np.average(dfs, weights=variances)) if variances.any() else float(dfs.mean())
    if bounds is None:
        return build_wald_estimate(float(means.mean()), variance, df, null=0)
    return build_wald_estimate(float(np.clip(means.mean(), *bounds)), variance, df, within=bounds)


def evaluate_policy(name: str, pairs: Sequence[tuple[Run, CrossFit]]) -> Policy:
    """Return the value and the support of the policy `name`, over `pairs` of a run and its cross-fit."""
    fractions = np.mean([_compute_support_fractions(fit, run.policies[name]) for run, fit in pairs], axis=0)
    advised, changed, unsupported, ineligible, never_received, unsupported_changes, effective = (
        fractions.tolist()
    )
    caution = None
    if unsupported > MAX_UNSUPPORTED_FRACTION:
        caution = (
            f"For {unsupported:.0%} of the patients it names a plan that hardly any such patient received."
        )
    elif unsupported_changes > _MAX_UNSUPPORTED_CHANGE_FRACTION * changed:
        fraction = unsupported_changes / changed
        caution = f"In {fraction:.0%} of its changes, hardly any such patient received the new one."
    elif advised > MAX_UNSUPPORTED_FRACTION and effective < MIN_RECIPIENTS:
        caution = f"Once weighted, the patients who followed it are worth only {effective:.1f}."

    def pool_runs(runs: Sequence[Moments], bounds: tuple[float, float] | None = None) -> Estimate:
        pooled = _pool_moments(runs, bounds)
        if caution:
            return Estimate(
                estimate=None if never_received > MAX_UNSUPPORTED_FRACTION else pooled.estimate, note=caution
            )
        return pooled

    values = {}
    for outcome in set.intersection(*(set(fit.expected) for _, fit in pairs)):
        value, gain, contrast = zip(
            *(_estimate_values(run, fit, name, outcome) for run, fit in pairs), strict=True
        )
        gains = [mean for mean, _, _ in gain]
        values[outcome] = Value(
            value=pool_runs(value, _RANGES[outcome]),
            minus_observed=pool_runs(gain),
            minus_recommended=pool_runs(contrast),
            run_range=(min(gains), max(gains)) if len(gains) > 1 and not caution else None,
        )
    return Policy(
        name=name,
        simple=name != RECOMMENDED and name not in pairs[0][0].others,
        pcr=values["pcr"],
        rcb=values.get("rcb"),
        cau=compare_following_over_runs([run for run, _ in pairs], name).cau,
        changed_share=changed,
        unsupported_share=unsupported,
        ineligible_share=None if pairs[0][0].cohort.eligible is None else ineligible,
        effective_patients=effective,
        cannot_answer=caution,
    )


def _estimate_values(
    run: Run, fit: CrossFit, name: str, outcome: Outcome
) -> tuple[Moments, Moments, Moments]:
    weights, not_learnt = fit.compute_score_weights(run.policies[name]), np.zeros(len(run.cohort), np.bool_)
    learnt = run.learnt.get(name, not_learnt)
    return (
        fit.estimate_mean(weights, outcome, learnt),
        fit.estimate_mean(weights - _compute_observed_weights(fit), outcome, learnt),
        fit.estimate_mean(
            weights - fit.compute_score_weights(run.recommended),
            outcome,
            learnt | run.learnt.get(RECOMMENDED, not_learnt),
        ),
    )


def _compute_support_fractions(fit: CrossFit, policy: Ints) -> list[float]:
    cohort = fit.cohort
    named = encode_one_hot(policy, len(cohort.plans)) > 0
    assigned = encode_one_hot(cohort.received, len(cohort.plans)) > 0
    masks = (
        named,
        named & ~assigned,
        named & ~fit.supported,
        named & ~cohort.allowed,
        named & ~assigned.any(axis=0),
        named & ~assigned & ~fit.supported,
    )
    weights = fit.compute_weights(policy)
    effective = weights.sum() ** 2 / np.square(weights).sum() if weights.any() else 0
    return [*(mask.sum() / len(cohort) for mask in masks), effective]


def _list_cautions(runs: Sequence[Run], policy: Policy, randomised: bool) -> Iterator[str]:
    cohort = runs[0].cohort
    if all((run.recommended == NO_PLAN).all() for run in runs):
        yield "No patient has a recommendation, so care would stay as it was."
    if policy.cannot_answer:
        yield policy.cannot_answer
    if not randomised and not cohort.features.size:
        yield "Plans were not randomised, and nothing is known of why each was chosen."
    if not np.ptp(cohort.outcomes["pcr"]) and not np.ptp(cohort.outcomes.get("rcb", [0])):
        yield "Every patient has the same outcome."


def _decide_verdict(difference: Estimate, outcome: Outcome) -> PolicyVerdict:
    if difference.lower is None or difference.upper is None or difference.lower <= 0 <= difference.upper:
        return "inconclusive"
    return "better" if (difference.lower > 0) == (outcome == "pcr") else "worse"
