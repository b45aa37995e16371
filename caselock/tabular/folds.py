"""Cross-validation folds that never split a patient's cases."""

import numpy as np

from caselock.stats.arrays import Flags, Ints

Folds = list[tuple[Ints, Ints]]


def count_minority_patients(truth: Flags, patients: Ints) -> int:
    """Return the number of distinct `patients` in the smaller class of `truth`."""
    return min(np.unique(patients[truth]).size, np.unique(patients[~truth]).size)


def make_patient_folds(truth: Flags, patients: Ints, seed: int, fold_count: int = 5) -> Folds:
    """Assign shuffled patients to folds in turn, stratified by the classes of their cases.

    Args:
        truth: Whether each case is positive.
        patients: Each case's patient.
        seed: The seed for the shuffle.
        fold_count: The number of folds.

    Returns:
        The training and test rows of each fold that is not empty.
    """
    _, codes = np.unique(patients, return_inverse=True)
    positives, cases = np.bincount(codes, weights=truth), np.bincount(codes)
    stratum = (positives > 0).astype(int) + (positives == cases)
    order = np.lexsort((np.random.default_rng(seed).random(cases.size), stratum))
    fold = (np.argsort(order) % fold_count)[codes]
    return [(np.flatnonzero(fold != k), np.flatnonzero(fold == k)) for k in np.unique(fold)]
