"""The bootstrap, expressed as weights on patients so that the cases are sorted only once."""

from collections.abc import Callable

import numpy as np

from caselock.errors import CaselockError
from caselock.runtime.threads import count_cores, map_in_threads
from caselock.stats.arrays import Floats, Ints

MAX_RESAMPLES = 100_000
_MAX_THREADS = 4


def resample_statistic(
    statistic: Callable[[Ints], Floats], patient_count: int, resamples: int, seed: int, batch_size: int
) -> Floats:
    """Return `statistic` for each bootstrap resample, omitting the resamples for which it is NaN.

    Args:
        statistic: A function of a weight matrix. Each row counts how often each patient was drawn.
        patient_count: The number of patients.
        resamples: The number of resamples, from 100 to `MAX_RESAMPLES`.
        seed: Each batch derives its own random stream from it, so the core count has no effect.
        batch_size: The number of rows in each weight matrix.

    Raises:
        CaselockError: `resamples` is out of range.
    """
    if not 100 <= resamples <= MAX_RESAMPLES:
        raise CaselockError(
            f"{resamples:,} bootstrap resamples were requested.\nChoose from 100 to {MAX_RESAMPLES:,}."
        )

    def evaluate_batch(start: int) -> Floats:
        size = min(batch_size, resamples - start)
        drawn = np.random.default_rng([seed, start]).integers(patient_count, size=(size, patient_count))
        if size > 1:
            drawn += np.arange(size)[:, None] * patient_count
        with np.errstate(invalid="ignore"):
            return statistic(np.bincount(drawn.ravel(), minlength=drawn.size).reshape(drawn.shape))

    batches = map_in_threads(
        evaluate_batch, range(0, resamples, batch_size), min(count_cores(), _MAX_THREADS)
    )
    values = np.concatenate(list(batches))
    defined: Floats = values[~np.isnan(values).reshape(resamples, -1).any(1)]
    return defined
