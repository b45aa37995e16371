"""The measures of Vu and others (2025), which compare patients who followed with those who did not."""

import math
from collections.abc import Sequence

import numpy as np

from caselock.schemas.estimates import Estimate
from caselock.schemas.policy import Following, Group
from caselock.stats.arrays import Flags, Floats
from caselock.stats.binomial import proportion
from caselock.stats.wald import build_wald_estimate

_EMPTY = Estimate(estimate=None, note="No patient is in this group.")
_ONE_GROUP = Estimate(estimate=None, note="This needs patients who followed and patients who did not.")


def compare_following(advised: Flags, followed: Flags, pcr: Floats, rcb: Floats | None = None) -> Following:
    """Compute the coverage-adjusted uplift (CAU) and the recovery ratio.

    Both reward agreement with the care of likely responders, so neither is evidence of benefit. The ratio has
    Katz's interval on the log scale, with half a response added to each group. The CAU has Agresti and
    Caffo's, with the variance of the coverage added.

    Args:
        advised: Whether each patient had a recommendation.
        followed: Whether each patient received the recommended plan.
        pcr: 1 for a pathological complete response, and otherwise 0.
        rcb: RCB scores, with NaN for a missing one.
    """
    masks = {"following": followed, "not_following": advised & ~followed, "no_recommendation": ~advised}
    groups = {
        name: _summarise_group(pcr[rows], None if rcb is None else rcb[rows]) for name, rows in masks.items()
    }
    sizes = np.array([followed.sum(), masks["not_following"].sum()])
    if not sizes.all():
        return Following(**groups, cau=_ONE_GROUP, recovery_ratio=_ONE_GROUP)

    responses = np.array([pcr[followed].sum(), pcr[masks["not_following"]].sum()])
    (rate, other_rate), coverage, smoothed_rates = (
        responses / sizes,
        followed.mean(),
        (responses + 1) / (sizes + 2),
    )
    variance = coverage**2 * (smoothed_rates * (1 - smoothed_rates) / (sizes + 2)).sum()
    variance += (rate - other_rate) ** 2 * coverage * (1 - coverage) / pcr.size
    logs = np.log((responses + 0.5) / (sizes + 0.5))
    ratio = build_wald_estimate(
        logs[0] - logs[1], (1 / (responses + 0.5) - 1 / (sizes + 0.5)).sum(), transform=math.exp
    )
    if other_rate:
        ratio = ratio.model_copy(update={"estimate": rate / other_rate} | ({} if rate else {"lower": 0.0}))
    else:
        ratio = Estimate(estimate=None, note="No patient responded without following.")
    return Following(
        **groups, cau=build_wald_estimate((rate - other_rate) * coverage, variance), recovery_ratio=ratio
    )


def _summarise_group(pcr: Floats, rcb: Floats | None) -> Group:
    rate = proportion(pcr)
    return Group(
        patients=pcr.size,
        pcr=Estimate(estimate=rate.estimate, lower=rate.lower, upper=rate.upper) if rate else _EMPTY,
        rcb=None if rcb is None else _estimate_mean_score(rcb[~np.isnan(rcb)]),
    )


def _estimate_mean_score(scores: Floats) -> Estimate:
    if scores.size < 2:
        return Estimate(estimate=scores[0]) if scores.size else _EMPTY
    return build_wald_estimate(
        scores.mean(), scores.var(ddof=1) / scores.size, scores.size - 1, within=(0, math.inf)
    )


def average_estimates(estimates: Sequence[Estimate]) -> Estimate:
    """Average the points and limits of `estimates`. Runs repeat the same patients, so no interval narrows."""
    if len(estimates) == 1 or not (
        known := [estimate for estimate in estimates if estimate.estimate is not None]
    ):
        return estimates[0]
    columns = {
        key: [getattr(estimate, key) for estimate in known] for key in ("estimate", "lower", "upper", "se")
    }
    means = {key: None if None in values else float(np.mean(values)) for key, values in columns.items()}
    return Estimate(**means, note=next((estimate.note for estimate in estimates if estimate.note), None))


def average_following(runs: Sequence[Following]) -> Following:
    """Average every measure over `runs`, as `average_estimates` does."""

    def average_groups(groups: list[Group]) -> Group:
        scores = [group.rcb for group in groups if group.rcb]
        return Group(
            patients=float(np.mean([group.patients for group in groups])),
            pcr=average_estimates([group.pcr for group in groups]),
            rcb=average_estimates(scores) if scores else None,
        )

    return Following(
        following=average_groups([run.following for run in runs]),
        not_following=average_groups([run.not_following for run in runs]),
        no_recommendation=average_groups([run.no_recommendation for run in runs]),
        cau=average_estimates([run.cau for run in runs]),
        recovery_ratio=average_estimates([run.recovery_ratio for run in runs]),
    )
