"""The minimum sample size for developing a model of a binary outcome (Riley and others 2019, 2020)."""

import math

import numpy as np
import scipy

from caselock.errors import CaselockError
from caselock.schemas.response import SampleSize

DEFAULT_NAGELKERKE_R2 = 0.15
"""Riley and others' (2020) assumption when no earlier model shows what to expect."""
_SHRINKAGE, _MAX_OPTIMISM, _RISK_MARGIN = 0.9, 0.05, 0.05
_QUADRATURE_NODES = 60


def compute_max_r2(prevalence: float) -> float:
    """Return the largest possible Cox-Snell R-squared for an outcome of this `prevalence`."""
    return 1 - math.exp(-2 * _compute_entropy(prevalence))


def convert_auc_to_r2(auc: float, prevalence: float) -> float:
    """Return the Cox-Snell R-squared of a model with this `auc`, for an outcome of this `prevalence`.

    The linear predictor is normal within each class (Riley, Van Calster and Collins 2021). Quadrature
    replaces their simulation.
    """
    separation = math.sqrt(2) * scipy.special.ndtri(auc)
    nodes, weights = np.polynomial.hermite_e.hermegauss(_QUADRATURE_NODES)
    likelihood_ratios, prior = separation * nodes + separation**2 / 2, scipy.special.logit(prevalence)
    log_likelihoods = prevalence * scipy.special.log_expit(likelihood_ratios + prior)
    log_likelihoods += (1 - prevalence) * scipy.special.log_expit(likelihood_ratios - prior)
    return 1 - math.exp(-2 * (weights @ log_likelihoods / weights.sum() + _compute_entropy(prevalence)))


def compute_sample_size(parameter_count: int, prevalence: float, r2: float | None = None) -> SampleSize:
    """Return the number of patients that each of Riley's three criteria requires, as pmsampsize does.

    Args:
        parameter_count: The number of candidate predictor parameters, before any selection.
        prevalence: The fraction of patients with the outcome.
        r2: The anticipated Cox-Snell R-squared. The default is 15% of its maximum.

    Raises:
        CaselockError: If `prevalence` is not between 0 and 1, or `r2` is not between 0 and its maximum.
    """
    if not 0 < prevalence < 1:
        raise CaselockError(f"prevalence is {prevalence}, and must be between 0 and 1.")
    max_r2 = compute_max_r2(prevalence)
    r2 = DEFAULT_NAGELKERKE_R2 * max_r2 if r2 is None else r2
    if not 0 < r2 < max_r2:
        raise CaselockError(f"r2 is {r2}, and must be between 0 and {max_r2:.3f} at this prevalence.")
    for_shrinkage, for_optimism = (
        math.ceil(parameter_count / ((shrinkage - 1) * math.log(1 - r2 / shrinkage)))
        for shrinkage in (_SHRINKAGE, r2 / (r2 + _MAX_OPTIMISM * max_r2))
    )
    for_overall_risk = math.ceil((1.96 / _RISK_MARGIN) ** 2 * prevalence * (1 - prevalence))
    return SampleSize(
        parameters=parameter_count,
        prevalence=prevalence,
        nagelkerke_r2=r2 / max_r2,
        for_shrinkage=for_shrinkage,
        for_optimism=for_optimism,
        for_overall_risk=for_overall_risk,
        required=max(for_shrinkage, for_optimism, for_overall_risk),
    )


def _compute_entropy(prevalence: float) -> float:
    return -prevalence * math.log(prevalence) - (1 - prevalence) * math.log(1 - prevalence)
