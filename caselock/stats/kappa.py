"""Agreement beyond chance."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from caselock.errors import CaselockError
from caselock.schemas.estimates import Estimate
from caselock.stats.arrays import Floats, Ints
from caselock.stats.wald import build_wald_estimate

Weights = Literal["linear", "quadratic"]
_ONE_CATEGORY = "Every answer is the same category, so agreement beyond chance is undefined."
_NO_PAIRS = "No case has two answers."
_MIN_WALD_CASES, _POSTERIOR_DRAWS = 10, 4_000
_BYTES_IN_CACHE, _DRAWS_PER_BATCH = 4_000_000, 32_000
# Drawing one count pattern's multinomial frequency costs about as much as drawing this many single cases.
_CASES_PER_PATTERN = 20


def cohen_kappa(
    first: ArrayLike, second: ArrayLike, weights: Weights | None = None, confidence: float = 0.95
) -> Estimate:
    """Compute Cohen's kappa, with the large-sample interval of Fleiss, Cohen and Everitt (1969).

    That interval covers only about 90% of the time when disagreements, or agreements outside the commonest
    category, are few. The equal-tailed Jeffreys interval then replaces it.

    Args:
        first: One rater's answer for each case.
        second: The other rater's answers, in the same order.
        weights: For numeric answers. Weights use numeric distance, so an unused grade still counts as a step.
        confidence: The level of the interval.

    Raises:
        CaselockError: `first` and `second` are not vectors of equal length.
    """
    if np.shape(first) != np.shape(second) or np.ndim(first) != 1:
        raise CaselockError("Each rater needs one answer for each case.")
    levels, codes = np.unique(np.stack([np.asarray(first), np.asarray(second)]), return_inverse=True)
    if levels.size < 2:
        return Estimate(estimate=None, note=_ONE_CATEGORY if levels.size else _NO_PAIRS)
    table = np.zeros((levels.size, levels.size))
    np.add.at(table, tuple(codes.reshape(2, -1)), 1)
    penalty, fractions = 1 - _build_weight_matrix(levels, weights), table / table.sum()

    def compute_kappa(cells: Floats) -> Floats:
        by_chance = (cells.sum(-1) @ penalty * cells.sum(-2)).sum(-1)
        return np.asarray(1 - (cells * penalty).sum((-2, -1)) / by_chance)

    kappa, by_row, by_column = (
        float(compute_kappa(fractions)),
        penalty @ fractions.sum(0),
        fractions.sum(1) @ penalty,
    )
    influence = ((by_row[:, None] + by_column) * (1 - kappa) - penalty) / (fractions.sum(1) @ by_row)
    variance = (fractions * (influence - (fractions * influence).sum()) ** 2).sum() / table.sum()
    wald_estimate, agreed = (
        build_wald_estimate(kappa, variance, confidence=confidence, within=(-1, 1)),
        table.diagonal(),
    )
    if min(table.sum() - agreed.sum(), agreed.sum() - agreed.max()) >= _MIN_WALD_CASES:
        return wald_estimate
    posterior = np.random.default_rng(0).dirichlet(table.ravel() + 2 / table.size, _POSTERIOR_DRAWS)
    tails = (1 - confidence) / 2, (1 + confidence) / 2
    lower, upper = np.quantile(compute_kappa(posterior.reshape(-1, *table.shape)), tails)
    return Estimate(estimate=kappa, lower=min(lower, kappa), upper=max(upper, kappa), se=wald_estimate.se)


def fleiss_kappa(
    counts: ArrayLike,
    weights: Weights | None = None,
    levels: ArrayLike | None = None,
    confidence: float = 0.95,
    resamples: int = 5_000,
    seed: int = 0,
) -> Estimate:
    """Compute Fleiss's kappa, with a percentile bootstrap interval over cases. Raters are treated as fixed.

    Args:
        counts: Rater counts by case and category. All cases with two or more raters have equal weight.
        weights: Gives partial agreement to nearby categories.
        levels: The numeric value of each category, for `weights`. Default: 0, 1, 2 and so on.
        confidence: The level of the interval.
        resamples: The number of bootstrap resamples; 0 omits the interval.
        seed: The seed of the bootstrap.
    """
    return compare_kappas([counts], weights, levels, confidence, resamples, seed)[0][0]


def compare_kappas(
    tables: Sequence[ArrayLike],
    weights: Weights | None = None,
    levels: ArrayLike | None = None,
    confidence: float = 0.95,
    resamples: int = 5_000,
    seed: int = 0,
) -> tuple[list[Estimate], list[Estimate]]:
    """Compare Fleiss's kappa between `tables`, in all of which row i is the same case.

    The other parameters are those of `fleiss_kappa`.

    Returns:
        The kappa of each table, and each later kappa minus the first.

    Raises:
        CaselockError: A table is not a matrix of non-negative counts.
    """
    counts = np.stack([np.asarray(table, np.float64) for table in tables], axis=1)
    if counts.ndim != 3 or not counts.size or not (counts >= 0).all():
        raise CaselockError("Kappa needs a table of counts, with a row for each case.")
    weight_matrix = _build_weight_matrix(
        np.asarray(range(counts.shape[2]) if levels is None else levels), weights
    )
    rows = np.ascontiguousarray(counts.reshape(len(counts), -1))
    _, first, frequencies = np.unique(
        rows.view(f"V{rows.shape[1] * 8}").ravel(), return_index=True, return_counts=True
    )
    terms = _compute_case_terms(counts[first], weight_matrix)
    resampled = _resample_totals(terms, frequencies, max(counts.sum(-1).max(), 1), resamples, seed)
    totals = np.vstack([frequencies @ terms.reshape(len(terms), -1), resampled])
    # Tables, terms and then resamples, so that the steps below access contiguous memory.
    totals = np.ascontiguousarray(totals.T).reshape(*terms.shape[1:], -1)

    agreeing, paired, fractions = totals[:, 0], totals[:, 1], totals[:, 2:]
    with np.errstate(invalid="ignore", divide="ignore"):
        fractions = fractions / fractions.sum(1, keepdims=True)
        chance = (weight_matrix @ fractions * fractions).sum(1)
        kappas = np.where(chance < 1 - 1e-12, (agreeing / paired - chance) / (1 - chance), np.nan)
    causes = [_ONE_CATEGORY if pairs else _NO_PAIRS for pairs in paired[:, 0]]
    return (
        [
            _build_percentile_estimate(replicates, confidence, cause)
            for replicates, cause in zip(kappas, causes, strict=True)
        ],
        [
            _build_percentile_estimate(replicates - kappas[0], confidence, "A kappa is undefined.", test=True)
            for replicates in kappas[1:]
        ],
    )


def compute_observed_agreement(counts: Floats) -> float | None:
    """Return the mean fraction of agreeing rater pairs per case in `counts`; None without pairs."""
    agreeing, paired = _compute_case_terms(counts, np.eye(counts.shape[-1])).sum(0)[:2]
    return float(agreeing / paired) if paired else None


def _build_weight_matrix(levels: Floats, weights: Weights | None) -> Floats:
    if weights is None or levels.size < 2:
        return np.eye(levels.size)
    values = levels.astype(np.float64)
    distance = np.abs(values[:, None] - values) / np.ptp(values)
    matrix: Floats = 1 - distance ** {"linear": 1, "quadratic": 2}[weights]
    return matrix


def _compute_case_terms(counts: Floats, weight_matrix: Floats) -> Floats:
    """Return each case's contribution to the sums from which kappa is computed."""
    raters = counts.sum(-1, keepdims=True)
    agreeing = (counts * (counts @ weight_matrix - 1)).sum(-1, keepdims=True) / np.maximum(
        raters * (raters - 1), 1
    )
    return np.concatenate([agreeing, raters > 1, counts * (raters > 1) / np.maximum(raters, 1)], axis=-1)


def _resample_totals(terms: Floats, frequencies: Ints, raters: float, resamples: int, seed: int) -> Floats:
    """The bootstrap's sums of `terms[row, table, term]`. A row stands for all cases with the same counts."""
    random, cases = np.random.default_rng(seed), int(frequencies.sum())
    flat = terms.reshape(len(terms), -1)
    if len(flat) * _CASES_PER_PATTERN <= cases:
        return random.multinomial(cases, frequencies / cases, resamples) @ flat
    # With the same number of raters throughout, these are counts, and narrow integers add faster.
    scale = np.resize([max(raters * (raters - 1) / 2, 1), 1, *[raters] * (terms.shape[2] - 2)], flat.shape[1])
    singles = np.repeat(flat * scale, frequencies, axis=0)
    if np.abs(singles - singles.round()).max() < 1e-9:
        narrowest = np.min_scalar_type(round(singles.max()) * cases)
        singles = np.pad(singles.round(), ((0, 0), (0, -scale.size % 4))).astype(narrowest)
    totals: Floats = _sum_resampled_rows(singles, resamples, random)[:, : scale.size] / scale
    return totals


def _sum_resampled_rows(rows: NDArray[Any], resamples: int, random: np.random.Generator) -> NDArray[Any]:
    size, width = rows.shape
    sources = [(rows, size)]
    # One draw from the sums of all pairs is two draws of a row.
    if resamples and rows.nbytes * size <= _BYTES_IN_CACHE:
        pairs = np.tile(rows, size)
        pairs += rows.ravel()
        sources = [(pairs.reshape(-1, width), size // 2), (rows, size % 2)]
    totals = np.zeros((resamples, width), rows.dtype)
    for table, draws in sources:
        batch_size = max(_DRAWS_PER_BATCH // max(draws, 1), 1)
        for start in range(0, resamples if draws else 0, batch_size):
            batch = totals[start : start + batch_size]
            sample = table.take(random.integers(len(table), size=(draws, len(batch))), axis=0)
            batch += sample.sum(0, dtype=rows.dtype)
    return totals


def _build_percentile_estimate(values: Floats, confidence: float, cause: str, test: bool = False) -> Estimate:
    """`values` is the estimate followed by its resamples."""
    if np.isnan(values[0]):
        return Estimate(estimate=None, note=cause)
    replicates = values[1:][~np.isnan(values[1:])]
    if not values[1:].size:
        return Estimate(estimate=values[0])
    if not replicates.size or np.ptp(replicates) < 1e-12:
        return build_wald_estimate(values[0], 0.0)
    lower, upper = np.quantile(replicates, [(1 - confidence) / 2, (1 + confidence) / 2])
    tail_count = min((replicates <= 1e-12).sum(), (replicates >= -1e-12).sum())
    p_value = min(2 * (tail_count + 1) / (replicates.size + 1), 1) if test else None
    return Estimate(estimate=values[0], lower=lower, upper=upper, se=replicates.std(), p_value=p_value)
