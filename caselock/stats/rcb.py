"""Residual cancer burden (Symmans and others 2007)."""

import numpy as np
from numpy.typing import ArrayLike

from caselock.errors import CaselockError
from caselock.stats.arrays import Ints

RCB_CLASSES = ("pCR", "RCB-I", "RCB-II", "RCB-III")
_UPPER_LIMITS = (0, 1.36, 3.28)


def classify_rcb(scores: ArrayLike) -> Ints:
    """Return each score's index in `RCB_CLASSES`. A score equal to a limit is in the lower class.

    Raises:
        CaselockError: If a score is negative or not finite.
    """
    values = np.asarray(scores, dtype=np.float64)
    if not (np.isfinite(values) & (values >= 0)).all():
        raise CaselockError("Every RCB score must be a finite number of at least 0.")
    return np.searchsorted(_UPPER_LIMITS, values, "left")
