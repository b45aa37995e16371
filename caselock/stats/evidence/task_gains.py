"""The gain in AUC of one model over the others, task by task, as BRAVE compares encoders."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from caselock.schemas.estimates import Estimate
from caselock.schemas.evidence.comparison import CohortComparison, TaskGain, find_ranked_indices
from caselock.stats.evidence.delong import AucStatistic, compute_paired_difference
from caselock.stats.evidence.inference import adjust_holm


def compute_task_gains(
    cohorts: Sequence[CohortComparison],
    tasks: Sequence[str],
    compute_areas: Callable[[int], Sequence[AucStatistic]] | None = None,
) -> tuple[TaskGain, ...]:
    """Return the first model's mean AUC minus each other model's, over each task's ranked cohorts.

    The variance is that of the mean of the patients' influences, so cohorts may share patients, as the
    one-versus-rest classes of a multi-class task do.

    Args:
        cohorts: The models' AUCs in each cohort.
        tasks: The task of each cohort.
        compute_areas: Returns each model's AUC with its influences, for a cohort's index. It is called for
            one task at a time, to bound the memory. Without it there is no interval.
    """
    indices_by_task: dict[str, list[int]] = defaultdict(list)
    for index in find_ranked_indices(cohorts):
        indices_by_task[tasks[index]].append(index)
    gains = []
    for task, indices in indices_by_task.items():
        aucs = np.array([[row.auc.estimate for row in cohorts[index].models] for index in indices]).mean(0)
        areas = map(compute_areas, indices) if compute_areas else ()
        means = [AucStatistic.from_mean(model_areas) for model_areas in zip(*areas, strict=True)]
        gains += [
            TaskGain(
                task=task,
                model=row.model,
                cohorts=len(indices),
                first_auc=aucs[0],
                auc=aucs[model_index],
                gain=compute_paired_difference(means[0], means[model_index])
                if means
                else Estimate(estimate=aucs[0] - aucs[model_index]),
                p_value_holm=None,
            )
            for model_index, row in enumerate(cohorts[0].models[1:], 1)
        ]
    adjusted = adjust_holm([row.gain.p_value for row in gains])
    return tuple(row.model_copy(update={"p_value_holm": p}) for row, p in zip(gains, adjusted, strict=True))
