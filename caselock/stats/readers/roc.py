"""Average ROC curves."""

import numpy as np

from caselock.schemas.readers import Roc
from caselock.stats.arrays import Flags, Floats
from caselock.stats.sweep import count_by_threshold

_DIAGONALS = np.linspace(0, 2, 201)


def average_roc_curves(ratings: Floats, truth: Flags) -> Roc | None:
    """Average the curves of `ratings[reader, case]` over readers who rated both classes; None if none did."""
    sensitivities = []
    for row in ratings:
        read = ~np.isnan(row)
        if truth[read].any() and not truth[read].all():
            counts = count_by_threshold(-row[read], truth[read])
            true_positive_rate, false_positive_rate = (
                np.append(0, n / n[-1]) for n in (counts.events, counts.cases - counts.events)
            )
            sensitivities.append(
                np.interp(_DIAGONALS, true_positive_rate + false_positive_rate, true_positive_rate)
            )
    if not sensitivities:
        return None
    sensitivity = np.mean(sensitivities, 0)
    return Roc(
        false_positive_rate=(_DIAGONALS - sensitivity).round(6).tolist(),
        sensitivity=sensitivity.round(6).tolist(),
    )
