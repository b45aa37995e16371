"""Training, validation and test partitions that keep all of a patient's cases together."""

from typing import NamedTuple

import numpy as np

from caselock.stats.arrays import Ints

_VALIDATION_DIVISOR = 8


class Split(NamedTuple):
    """The case indices of each partition."""

    train: Ints
    validation: Ints
    test: Ints


def split_by_patient(classes: Ints, patients: Ints, folds: int, seed: int) -> list[Split]:
    """Return one split for each fold, so that each patient is tested once. Five folds give 7:1:2.

    Args:
        classes: Each case's class code. Patients are stratified by the rarest class that they have.
        patients: Each case's patient, numbered from 0.
        folds: The number of splits.
        seed: The random seed.
    """
    rarity = np.argsort(np.argsort(np.bincount(classes), kind="stable"))[classes]
    stratum = np.full(patients.max() + 1, rarity.max())
    np.minimum.at(stratum, patients, rarity)
    random = np.random.default_rng(seed)
    fold = np.argsort(np.lexsort((random.random(stratum.size), stratum))) % folds
    splits = []
    for fold_index in range(folds):
        partition = np.where(fold == fold_index, 2, 0)
        for stratum_code in np.unique(stratum):
            candidates = random.permutation(np.flatnonzero((stratum == stratum_code) & (fold != fold_index)))
            if candidates.size > 1:
                partition[candidates[: max(round(candidates.size / _VALIDATION_DIVISOR), 1)]] = 1
        splits.append(Split(*(np.flatnonzero(partition[patients] == code) for code in range(3))))
    return splits
