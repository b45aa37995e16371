"""The normal distribution without SciPy, whose import is a quarter of a short command."""

import math
from statistics import NormalDist


def compute_two_sided_z(confidence: float) -> float:
    """Return the standard normal critical value of a two-sided interval at level `confidence`."""
    return NormalDist().inv_cdf((1 + confidence) / 2)


def compute_two_sided_p(z: float) -> float:
    """Return the two-sided p-value of the standard normal statistic `z`."""
    return math.erfc(abs(z) / math.sqrt(2))
