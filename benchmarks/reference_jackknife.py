"""The Obuchowski-Rockette test as its papers write it, with a jackknife that refits."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import fdtrc
from scipy.stats import rankdata


@dataclass(frozen=True)
class Result:
    """The difference between two conditions, and its test."""

    difference: float
    variance: float
    df: float
    p_value: float


def compute_reader_aucs(ratings: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Return the AUC along the last axis of `ratings`, where NaN marks a case that was not read."""
    read = ~np.isnan(ratings)
    ranks = rankdata(np.where(read, ratings, np.inf), axis=-1)
    positives, negatives = (read & truth).sum(-1), (read & ~truth).sum(-1)
    return np.asarray(
        ((ranks * (read & truth)).sum(-1) - positives * (positives + 1) / 2) / (positives * negatives)
    )


def compute_balanced_accuracies(ratings: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Return the balanced accuracy along the last axis of `ratings`, where a positive rating is a call."""
    return np.asarray(((ratings[..., truth] > 0).mean(-1) + (ratings[..., ~truth] <= 0).mean(-1)) / 2)


def run_obuchowski_rockette(
    ratings: np.ndarray, truth: np.ndarray, metric: Callable[[np.ndarray, np.ndarray], np.ndarray]
) -> Result:
    """Test `metric` for `ratings` by condition (two), reader and case. Each refit takes all readers at
    once.
    """
    _, readers, cases = ratings.shape
    values = metric(ratings, truth)
    masks = ~np.eye(cases, dtype=np.bool_)
    left_out = np.array([metric(ratings[..., mask], truth[mask]).ravel() for mask in masks])
    covariance = np.cov(left_out.T, bias=True).reshape(2, readers, 2, readers) * (cases - 1)
    others = ~np.eye(readers, dtype=np.bool_)
    cov2 = (covariance[0, :, 0][others].mean() + covariance[1, :, 1][others].mean()) / 2
    cov3 = covariance[0, :, 1][others].mean()
    interaction = (values[1] - values[0]).var(ddof=1) / 2
    denominator = interaction + readers * max(cov2 - cov3, 0)
    difference = (values[1] - values[0]).mean()
    df = (readers - 1) * (denominator / interaction) ** 2 if interaction > 1e-20 else np.inf
    variance = 2 * denominator / readers
    return Result(difference, variance, df, fdtrc(1, min(df, 1e7), difference**2 / variance))
