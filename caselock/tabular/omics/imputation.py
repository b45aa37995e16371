"""LASSO imputation of another layer's features from RNA, as in the MOPCR study."""

import warnings
from collections.abc import Collection, Mapping
from typing import Self

import numpy as np

from caselock.schemas.frozen import Frozen
from caselock.schemas.response import ImputationCheck
from caselock.stats.arrays import Floats, Ints
from caselock.tabular.blas_threads import limit_blas_threads
from caselock.tabular.omics.genes import Expression
from caselock.tabular.omics.normalisation import ExpressionReference

MIN_SPEARMAN = 0.1
_TEST_FRACTION, _MIN_PATIENTS, _MAX_GENES = 0.3, 20, 500


class GenePanel(Frozen):
    """The most expressed candidate genes, quantile-normalised and standardised."""

    reference: ExpressionReference
    genes: list[str]

    @classmethod
    def fit(cls, rna: Expression, candidates: Collection[str] = ()) -> Self:
        """Choose the 500 most expressed genes of `rna`, among the `candidates` if there are any."""
        reference = ExpressionReference.fit(rna, normalise=True)
        ranked = [reference.genes[index] for index in np.argsort(-reference.means, kind="stable")]
        chosen = [gene for gene in ranked if not candidates or gene in candidates]
        return cls(reference=reference, genes=sorted(chosen[:_MAX_GENES]))

    def compute_predictors(self, rna: Expression) -> Floats:
        """Return the z-scores of the panel's genes for each sample of `rna`."""
        return self.reference.compute_z_scores(rna).select_genes(self.genes).values


class Lasso(Frozen):
    """A fitted LASSO that imputes one feature."""

    intercept: float
    weights: dict[int, float]
    """The non-zero weights, by predictor. Predictors are standardised, so NaN counts as the mean."""

    def predict(self, predictors: Floats) -> Floats:
        """Return the imputed value for each row of `predictors`, or NaN for a patient without RNA."""
        imputed = np.where(np.isnan(predictors).all(1), np.nan, self.intercept)
        for index, weight in self.weights.items():
            imputed += weight * np.nan_to_num(predictors[:, index])
        return imputed


def fit_imputers(
    predictors: Floats, targets: Mapping[str, Floats], patients: Ints, seed: int = 0
) -> tuple[dict[str, Lasso], list[ImputationCheck]]:
    """Fit a LASSO for each target that can be predicted in held-out patients.

    Each target is tested on 30% of the patients. If Spearman's correlation there exceeds `MIN_SPEARMAN`, it
    is fitted again on all of them.

    Args:
        predictors: Cases by standardised RNA features.
        targets: The values of each feature to impute, by name.
        patients: Each case's patient number.
        seed: The seed for the split.

    Returns:
        The imputers that passed, by name, and every target's test result.
    """
    from scipy.stats import spearmanr

    patient_keys = np.random.default_rng(seed).random(patients.max() + 1)[patients]
    imputers, checks = {}, []
    for name, target in targets.items():
        rows = np.flatnonzero(~np.isnan(target) & ~np.isnan(predictors).all(1))
        if np.unique(patients[rows]).size < _MIN_PATIENTS:
            checks.append(ImputationCheck(feature=name, held_out=0, spearman=None, p_value=None, kept=False))
            continue
        held_out = patient_keys[rows] <= np.quantile(patient_keys[rows], _TEST_FRACTION)
        train, test = rows[~held_out], rows[held_out]
        predicted = _fit_lasso(predictors[train], target[train], patient_keys[train]).predict(
            predictors[test]
        )
        rho, p_value = (
            spearmanr(predicted, target[test]) if np.ptp(predicted) and np.ptp(target[test]) else (0, 1)
        )
        is_accurate = bool(rho > MIN_SPEARMAN)
        checks.append(
            ImputationCheck(feature=name, held_out=test.size, spearman=rho, p_value=p_value, kept=is_accurate)
        )
        if is_accurate:
            imputers[name] = _fit_lasso(predictors[rows], target[rows], patient_keys[rows])
    return imputers, checks


def _fit_lasso(predictors: Floats, target: Floats, patient_keys: Floats) -> Lasso:
    """Tune and fit a LASSO. A patient's rows share a random key, and therefore a fold."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LassoCV
    from sklearn.model_selection import PredefinedSplit

    folds = PredefinedSplit(np.unique(patient_keys, return_inverse=True)[1] % 5)
    with limit_blas_threads(), warnings.catch_warnings():
        warnings.simplefilter(
            "ignore", ConvergenceWarning
        )  # at the weakest penalties, which are seldom selected
        fit = LassoCV(eps=0.02, alphas=20, cv=folds, tol=1e-3).fit(np.nan_to_num(predictors), target)
    return Lasso(
        intercept=fit.intercept_, weights={int(index): fit.coef_[index] for index in fit.coef_.nonzero()[0]}
    )
