"""Newton's method for a concave log likelihood whose maximum may be at infinity."""

from collections.abc import Callable

import numpy as np

from caselock.stats.arrays import Floats

type Derivatives = tuple[float, Floats, Floats]
"""A log likelihood, its gradient and its information matrix."""
_MAX_STEP = 2.0


def find_maximum(
    evaluate: Callable[[Floats], Derivatives], start: Floats, fixed_column: int | None = None
) -> tuple[Floats, Floats, float]:
    """Return the standardised coefficients, the inverse information and the log likelihood at the maximum.

    A coefficient with no finite maximum stops where the likelihood is flat, with a very large variance.

    Args:
        evaluate: The function from coefficients to the derivatives.
        start: The initial coefficients.
        fixed_column: The index of a coefficient that keeps its initial value.
    """
    current, free = start, np.arange(start.size) != fixed_column
    value, gradient, information = evaluate(current)
    for _ in range(100 if free.any() else 0):
        step = np.zeros(start.size)
        step[free] = invert_information(information[np.ix_(free, free)]) @ gradient[free]
        if step @ gradient < 1e-11:
            break
        step /= max(1.0, np.abs(step).max() / _MAX_STEP)
        for _ in range(30):
            if (trial := evaluate(current + step))[0] >= value - 1e-13 * abs(value):
                break
            step /= 2
        else:
            break
        current, (value, gradient, information) = current + step, trial
    return current, invert_information(information), value


def invert_information(information: Floats) -> Floats:
    """Return the inverse of `information`, with a very large variance in each unidentified direction."""
    eigenvalues, eigenvectors = np.linalg.eigh(information)
    inverse: Floats = (eigenvectors / eigenvalues.clip(1e-13 * max(eigenvalues.max(), 1))) @ eigenvectors.T
    return inverse
