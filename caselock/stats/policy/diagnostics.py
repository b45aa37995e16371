"""The plans received and recommended, and the overlap and balance of the patients who followed."""

from collections.abc import Iterator, Sequence

import numpy as np

from caselock.schemas.policy import Balance, Overlap, PlanCount
from caselock.stats.arrays import Floats
from caselock.stats.policy.cohort import NO_PLAN
from caselock.stats.policy.doubly_robust import CrossFit
from caselock.stats.policy.runs import Run
from caselock.stats.policy.shrinkage import Scaling

_HISTOGRAM_EDGES = np.linspace(0, 1, 21)


def count_plans(runs: Sequence[Run]) -> Iterator[PlanCount]:
    """Yield each group's mean counts of each plan over `runs`."""
    first = runs[0].cohort
    for group in first.groups or ["all"]:
        selections = [run.cohort.groups.get(group, slice(None)) for run in runs]
        received = np.concatenate(
            [run.cohort.received[rows] for run, rows in zip(runs, selections, strict=True)]
        )
        advised = np.concatenate([run.recommended[rows] for run, rows in zip(runs, selections, strict=True)])
        for index, plan in (*enumerate(first.plans), (NO_PLAN, "none")):
            counts = [(plan_indices == index).sum() / len(runs) for plan_indices in (received, advised)]
            if any(counts):
                yield PlanCount(group=group, plan=plan, received=counts[0], recommended=counts[1])


def compute_overlap(pairs: Sequence[tuple[Run, CrossFit]]) -> Overlap:
    """Return the histograms of the recommended plan's propensity, summed over the runs of `pairs`."""
    counts = np.zeros((2, _HISTOGRAM_EDGES.size - 1), np.int64)
    for run, fit in pairs:
        rows = np.flatnonzero(run.recommended != NO_PLAN)
        propensity, followed = (
            fit.propensity[rows, run.recommended[rows]],
            (run.recommended == run.cohort.received)[rows],
        )
        counts += [
            np.histogram(propensity[group].clip(0, 1), _HISTOGRAM_EDGES)[0] for group in (followed, ~followed)
        ]
    return Overlap(
        edges=_HISTOGRAM_EDGES.tolist(), following=counts[0].tolist(), not_following=counts[1].tolist()
    )


def compute_balance(pairs: Sequence[tuple[Run, CrossFit]]) -> tuple[Balance, ...]:
    """Return each feature's standardised difference, least balanced first."""
    differences: list[Floats] = []
    for run, fit in pairs:
        advised = run.recommended != NO_PLAN
        weights, features = fit.compute_weights(run.recommended)[advised], run.cohort.features[advised]
        if weights.any():
            scaled = Scaling.fit(features)(features)
            differences.append(
                np.array([weighting @ scaled / weighting.sum() for weighting in (weights > 0, weights)])
            )
    if not differences:
        return ()
    balances = [
        Balance(feature=name, unweighted=before, weighted=after)
        for name, before, after in zip(
            pairs[0][0].cohort.feature_names, *np.mean(differences, axis=0), strict=True
        )
    ]
    return tuple(sorted(balances, key=lambda balance: -max(abs(balance.unweighted), abs(balance.weighted))))
