"""Agreement of biopsy with surgery, and a model's accuracy compared with the pathologist's."""

import re

import numpy as np
import scipy
from numpy.typing import ArrayLike

from caselock.errors import CaselockError
from caselock.schemas.evidence.concordance import (
    Concordance,
    DiagnosticAccuracy,
    ModelAgainstPathologist,
    ScoresInCell,
    SymmetryTest,
)
from caselock.stats.arrays import Flags, Floats, Ints
from caselock.stats.binomial import proportion
from caselock.stats.evidence.calibration import are_probabilities
from caselock.stats.evidence.covariates import check_level_count, encode_groups, find_known_values, is_numeric
from caselock.stats.evidence.delong import auc_difference, auc_interval
from caselock.stats.evidence.inference import compute_chi_square_test
from caselock.stats.kappa import cohen_kappa

BINARY_LABELS = ["negative", "positive"]
GRADE_PATTERN = r"\d+\+?"


def concordance(
    biopsy: ArrayLike, surgery: ArrayLike, scores: ArrayLike | None = None, threshold: float | None = None
) -> Concordance:
    """Measure the agreement of biopsy with surgery, which is the reference. One row is one patient.

    Args:
        biopsy: The result at biopsy: 0 or 1, or any categories.
        surgery: The result at surgery, in the same categories.
        scores: The model's scores, with NaN where missing. The model is compared with the pathologist
            on the patients whose two results are 0 or 1, or "negative" or "positive".
        threshold: The model calls a case positive at or above it. For probabilities the default is 0.5.

    Returns:
        The contingency table, agreement, kappa, a test of symmetry and the model's comparison.

    Raises:
        CaselockError: The lengths differ, a result is missing, or there are over 30 categories.
    """
    size = int(np.size(surgery))
    if not size or np.shape(biopsy) != (size,):
        raise CaselockError("biopsy and surgery must each hold one result for each patient.")
    all_results = np.concatenate([np.asarray(biopsy), np.asarray(surgery)])
    binary = is_numeric(all_results) and np.isin(all_results, (0, 1)).all()
    names, codes = (
        (BINARY_LABELS, all_results.astype(np.int64))
        if binary
        else encode_groups(all_results, 2 * size, "The result")
    )
    check_level_count(names, "The result")
    biopsy_codes, surgery_codes = codes[:size], codes[size:]
    table = _cross_tabulate(biopsy_codes, surgery_codes, len(names))
    ordered = len(names) > 2 and all(re.fullmatch(GRADE_PATTERN, name) for name in names)
    grades = np.array([int(name.rstrip("+")) for name in names]) if ordered else None

    model = None
    if scores is not None:
        values, scored = find_known_values(scores, size, "scores")
        definite, positive = np.isin(names, BINARY_LABELS), np.isin(names, BINARY_LABELS[1])
        if (included := scored & definite[biopsy_codes] & definite[surgery_codes]).any():
            model = _compare_with_pathologist(
                values[included],
                positive[biopsy_codes[included]],
                positive[surgery_codes[included]],
                threshold,
            )
    agreement = proportion(biopsy_codes == surgery_codes)
    assert agreement is not None
    return Concordance(
        cases=size,
        categories=names,
        table=table.tolist(),
        agreement=agreement,
        kappa=cohen_kappa(biopsy_codes, surgery_codes),
        weighted_kappa=None
        if grades is None
        else cohen_kappa(grades[biopsy_codes], grades[surgery_codes], "quadratic"),
        mcnemar=compute_symmetry_test(table),
        model=model,
    )


def compute_symmetry_test(table: Ints) -> SymmetryTest:
    """Return McNemar's (1947) test of a 2 by 2 `table` of pairs, or Bowker's (1948) of a larger one."""
    upper = np.triu_indices(len(table), 1)
    upper_counts, discordant_counts = table[upper], table[upper] + table.T[upper]
    non_zero = discordant_counts > 0
    test = compute_chi_square_test(
        float(((2 * upper_counts - discordant_counts)[non_zero] ** 2 / discordant_counts[non_zero]).sum()),
        int(non_zero.sum()),
    )
    p_value = test.p_value
    if test.df == 1:
        p_value = min(
            1,
            2
            * scipy.special.bdtr(
                min(upper_counts.sum(), (discordant_counts - upper_counts).sum()),
                discordant_counts.sum(),
                0.5,
            ),
        )
    return SymmetryTest(
        p_value=p_value, chi_square=test.chi_square, df=test.df, p_value_chi_square=test.p_value
    )


def _cross_tabulate(first: Ints | Flags, second: Ints | Flags, category_count: int = 2) -> Ints:
    return np.bincount(first * category_count + second, minlength=category_count**2).reshape(
        category_count, category_count
    )


def _compute_accuracy(called: Flags, truth: Flags) -> DiagnosticAccuracy:
    # The AUC of a yes-or-no call is its balanced accuracy, so DeLong's variance serves for that too.
    return DiagnosticAccuracy(
        sensitivity=proportion(called[truth]),
        specificity=proportion(~called[~truth]),
        balanced_accuracy=auc_interval(called, truth),
    )


def _compare_with_pathologist(
    scores: Floats, biopsy: Flags, truth: Flags, threshold: float | None
) -> ModelAgainstPathologist:
    if threshold is None and are_probabilities(scores):
        threshold = 0.5
    cells = [
        ScoresInCell(
            biopsy=BINARY_LABELS[biopsy_result],
            surgery=BINARY_LABELS[surgery_result],
            cases=cell.size,
            median_score=np.median(cell),
        )
        for surgery_result in (0, 1)
        for biopsy_result in (0, 1)
        if (cell := scores[(biopsy == biopsy_result) & (truth == surgery_result)]).size
    ]
    result = ModelAgainstPathologist(
        cases=scores.size,
        auc=auc_interval(scores, truth),
        scores=cells,
        threshold=threshold,
        pathologist=_compute_accuracy(biopsy, truth),
    )
    if threshold is None:
        return result
    called = scores >= threshold
    return result.model_copy(
        update={
            "model": _compute_accuracy(called, truth),
            "balanced_accuracy_difference": auc_difference(called, biopsy, truth),
            "mcnemar_sensitivity": compute_symmetry_test(_cross_tabulate(called[truth], biopsy[truth])),
            "mcnemar_specificity": compute_symmetry_test(_cross_tabulate(called[~truth], biopsy[~truth])),
            "rescued": proportion(called[truth & ~biopsy]),
        }
    )
