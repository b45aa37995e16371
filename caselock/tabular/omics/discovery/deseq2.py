"""DESeq2 for read counts, through pydeseq2. It needs the `omics` extra.

pydeseq2 fits one gene at a time, through an inference interface that callers may replace.
`VectorisedInference` solves the same equations for all genes of a two-group design, in this process, and
leaves every other step to the library.
"""

import warnings
from typing import Any

import numpy as np
import pandas as pd
from pydeseq2.dds import DeseqDataSet
from pydeseq2.default_inference import DefaultInference
from pydeseq2.ds import DeseqStats
from scipy.optimize.elementwise import find_root
from scipy.special import digamma, ndtr, stdtr

from caselock.runtime.threads import map_in_threads
from caselock.stats.arrays import Flags, Floats, Ints
from caselock.tabular.omics.discovery.univariate import compute_q_values

_VALUES_PER_CHUNK = 1 << 16
_RIDGE = 1e-6 * np.eye(2)
_GRADIENT_TOLERANCE = 1e-5
"""The gradient at which pydeseq2's optimiser stops."""


def run_deseq2(
    counts: Floats, responded: Flags, fdr: float = 0.05, inference: Any = None
) -> dict[str, Floats]:
    """Test each gene's counts for a difference between responders and the others.

    Args:
        counts: Patients by genes, without NaN.
        responded: Whether each patient responded.
        fdr: The false discovery rate that pydeseq2's independent filtering optimises for.
        inference: A pydeseq2 inference object. The default is `VectorisedInference`.

    Returns:
        Arrays by gene: `effect` (the log2 fold change), Wald's `statistic`, and two sets of p- and q-values.
        Those that end in `_deseq2` are pydeseq2's, which treat each dispersion as known and do not control
        the FDR. The others refer the same statistic to the t distribution, on the residual degrees of freedom
        plus the dispersion prior's.
    """
    inference = inference or VectorisedInference(n_cpus=1)
    patients = pd.Index(map(str, range(responded.size)))
    design = pd.DataFrame({"intercept": 1.0, "responded": responded * 1.0}, index=patients)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # it warns of each fallback, such as a flat trend for few genes
        data = DeseqDataSet(
            counts=pd.DataFrame(counts, index=patients, columns=map(str, range(counts.shape[1]))),
            metadata=design,
            design=design,
            size_factors_fit_type="ratio" if (counts > 0).all(0).any() else "poscounts",
            inference=inference,
            quiet=True,
            low_memory=True,
        )
        data.deseq2()
        tests = DeseqStats(data, np.array([0.0, 1.0]), alpha=fdr, inference=inference, quiet=True)
        tests.summary()
    effect, statistic, normal, adjusted = tests.results_df[
        ["log2FoldChange", "stat", "pvalue", "padj"]
    ].T.values
    # The logarithm of a chi-square on d degrees of freedom has a variance of about 2 / d.
    df = responded.size - 2 + np.nan_to_num(2 / data.uns["prior_disp_var"])
    # A gene with an outlier that could not be replaced has no p-value.
    p_values = np.where(np.isnan(normal), np.nan, 2 * stdtr(df, -np.abs(statistic)))
    return {
        "effect": effect,
        "statistic": statistic,
        "p_value": p_values,
        "q_value": compute_q_values(p_values),
        "p_value_deseq2": normal,
        "q_value_deseq2": adjusted,
    }


class VectorisedInference(DefaultInference):  # type: ignore[misc]
    """pydeseq2's per-gene fits, for all genes together. The methods and their arguments are pydeseq2's.

    Counts and means are patients by genes. The design's columns are the intercept and the group.
    """

    def lin_reg_mu(self, counts: Ints, size_factors: Floats, design_matrix: Floats, min_mu: float) -> Floats:
        """Return the means of a linear regression of the normalised `counts`, at least `min_mu`."""
        means = design_matrix @ np.linalg.pinv(design_matrix) @ (counts / size_factors[:, None])
        fitted: Floats = np.maximum(size_factors[:, None] * means, min_mu)
        return fitted

    def alpha_mle(
        self,
        counts: Ints,
        design_matrix: Floats,
        mu: Floats,
        alpha_hat: Floats,
        min_disp: float,
        max_disp: float,
        prior_disp_var: float | None = None,
        **_: Any,
    ) -> tuple[Floats, Flags]:
        """Return each dispersion, and whether it converged.

        The dispersion is the first stationary point of the Cox-Reid likelihood uphill from `alpha_hat`.
        """
        groups = np.column_stack([design_matrix[:, 1], 1 - design_matrix[:, 1]])
        observed, expected = (np.ascontiguousarray(matrix.T, np.float64) for matrix in (counts, mu))
        start, genes = np.log(alpha_hat), np.arange(alpha_hat.size)

        def compute_gradient(log_alpha: Floats, gene_indices: Ints) -> Floats:
            parts = _make_chunks(gene_indices.size, len(counts))
            return np.concatenate(
                [
                    *map_in_threads(
                        lambda part: compute_chunk_gradient(log_alpha[part], gene_indices[part]), parts
                    )
                ]
            )

        def compute_chunk_gradient(log_alpha: Floats, gene_indices: Ints) -> Floats:
            y, mean, size = observed[gene_indices], expected[gene_indices], np.exp(-log_alpha)[:, None]
            size_fraction = size / (size + mean)
            by_size = (
                digamma(y + size) - digamma(size) + np.log(size_fraction) + (mean - y) * size_fraction / size
            )
            weights = mean * size_fraction
            adjustment = (np.square(weights) @ groups / (weights @ groups)).sum(1) / size[:, 0] / 2
            prior = (log_alpha - start[gene_indices]) / prior_disp_var if prior_disp_var else 0
            total: Floats = size[:, 0] * by_size.sum(1) - adjustment + prior
            return total

        initial = compute_gradient(start, genes)
        solution, active = start.copy(), genes[np.abs(initial) > _GRADIENT_TOLERANCE]
        bound, stride = np.log(np.where(initial > 0, min_disp, max_disp)), 0.5
        inner_bound, outer_bound, searching = start.copy(), start.copy(), active
        while searching.size:
            inner_bound[searching] = outer_bound[searching]
            outer_bound[searching] += (bound - outer_bound)[searching].clip(-stride, stride)
            passed = compute_gradient(outer_bound[searching], searching) * initial[searching] <= 0
            searching, stride = searching[~passed & ~np.isclose(outer_bound, bound)[searching]], 2 * stride
        if active.size:
            brackets = (
                np.minimum(inner_bound, outer_bound)[active],
                np.maximum(inner_bound, outer_bound)[active],
            )
            roots = find_root(
                compute_gradient,
                brackets,
                args=(active,),
                tolerances={"xatol": 1e-5, "fatol": _GRADIENT_TOLERANCE},
            )
            solution[active] = np.where(roots.success, roots.x, outer_bound[active])
        return np.exp(solution), np.ones(genes.size, np.bool_)

    def irls(
        self, counts: Ints, size_factors: Floats, design_matrix: Floats, disp: Floats, min_mu: float, **_: Any
    ) -> tuple[Floats, Floats, Floats, Flags]:
        """Return the coefficients, the means, the leverages, and which genes converged."""
        beta, converged = np.empty((disp.size, 2)), np.empty(disp.size, np.bool_)
        mean, leverage = np.empty(counts.shape), np.empty(counts.shape)
        for part in _make_chunks(disp.size, len(counts)):
            beta[part], mean[:, part], leverage[:, part], converged[part] = self._fit_chunk(
                counts[:, part], size_factors, design_matrix, disp[part], min_mu
            )
        return beta, mean, leverage, converged

    def _fit_chunk(
        self, counts: Ints, size_factors: Floats, design_matrix: Floats, disp: Floats, min_mu: float
    ) -> tuple[Floats, Floats, Floats, Flags]:
        sizes = size_factors[:, None]
        beta = (np.linalg.pinv(design_matrix) @ np.log(counts / sizes + 0.1)).T.copy()
        active = np.arange(disp.size)
        for _step in range(250):
            mean = np.maximum(sizes * np.exp(design_matrix @ beta[active].T), min_mu)
            weights = mean / (1 + mean * disp[active])
            right_side = (weights * (np.log(mean / sizes) + counts[:, active] / mean - 1)).T @ design_matrix
            solved = np.linalg.solve(
                _compute_information(design_matrix, weights) + _RIDGE, right_side[..., None]
            )[..., 0]
            change = solved - beta[active]
            beta[active] += change.clip(-5, 5)
            if not (active := active[np.abs(change).max(1) > 1e-7]).size:
                break
        mean = sizes * np.exp(design_matrix @ beta.T)
        weights = 1 / (1 / np.maximum(mean, min_mu) + disp)
        inverse = np.linalg.inv(_compute_information(design_matrix, weights) + _RIDGE)
        leverage = weights * (_compute_outer_products(design_matrix) @ inverse.reshape(-1, 4).T)
        return beta, mean, leverage, ~np.isin(np.arange(disp.size), active)

    def wald_test(
        self, design_matrix: Floats, disp: Floats, lfc: Floats, mu: Floats, contrast: Floats, **_: Any
    ) -> tuple[Floats, Floats, Floats]:
        """Return the p-values, the Wald statistics and the standard errors of `contrast`."""
        information = _compute_information(design_matrix, mu / (1 + mu * disp))
        direction = np.linalg.inv(information + _RIDGE) @ contrast
        errors = np.sqrt(np.einsum("gp,gpq,gq->g", direction, information, direction))
        statistics = lfc @ contrast / errors
        return 2 * ndtr(-np.abs(statistics)), statistics, errors


def _make_chunks(gene_count: int, patient_count: int) -> list[slice]:
    """Split the genes into chunks whose arrays fit in the CPU cache."""
    step = max(_VALUES_PER_CHUNK // patient_count, 1)
    return [slice(start, start + step) for start in range(0, max(gene_count, 1), step)]


def _compute_outer_products(design: Floats) -> Floats:
    return (design[:, :, None] * design[:, None, :]).reshape(-1, 4)


def _compute_information(design: Floats, weights: Floats) -> Floats:
    return (weights.T @ _compute_outer_products(design)).reshape(-1, 2, 2)
