"""The BRAVE study's generalised estimating equations, clustered by reader.

They treat the cases as fixed, so they reject a true null too often when readers share cases, and most when
they share an AI. The correction here is for having few readers, and does not repair that.
"""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl

from caselock.schemas.estimates import Estimate
from caselock.schemas.readers import Correlation, Gee, GeeEffect, Outcome, ReaderAnalysis
from caselock.stats.arrays import Floats
from caselock.stats.readers.table import encode_levels, list_levels
from caselock.stats.wald import build_wald_estimate

OUTCOMES: dict[Outcome, str] = {"accuracy": "correct", "time": "log_seconds", "confidence": "confidence"}
_MAX_LEVELS = 50
_MAX_LOG_ODDS = 15
_TOLERANCE_PER_READ = 1e-8


def fit_gee(
    reads: pl.DataFrame,
    outcome: Outcome,
    term: str,
    order: Sequence[str],
    adjust: Sequence[str],
    analysis: ReaderAnalysis,
) -> Gee:
    """Estimate the effect of each level of `term` on `outcome`, relative to the first level.

    Args:
        reads: One row per read, with the derived outcome columns.
        outcome: Accuracy has a logistic model; log time and confidence have linear models.
        term: The column whose effect is estimated.
        order: The levels of `term`, reference first.
        adjust: The columns to adjust for.
        analysis: The working correlation and confidence level.

    Returns:
        The fit. If the model cannot be fitted, it has no effects and its notes give the cause.
    """
    frame = reads.select("reader_id", term, *adjust, y=OUTCOMES[outcome]).drop_nulls(["y", term])
    notes: list[str] = []
    if outcome == "accuracy":
        frame = _drop_constant_levels(frame, adjust, notes)
    present = [name for name in order if name in frame[term]]
    readers = frame["reader_id"].n_unique()

    def build_empty_result(cause: str) -> Gee:
        return Gee(effects=(), reference=order[0], reads=frame.height, notes=(*notes, cause))

    if len(present) < 2 or present[0] != order[0] or readers < 2:
        return build_empty_result(f"It needs two readers, and reads under the reference and another {term}.")
    constant = frame.group_by(term).agg(pl.col("y").n_unique() == 1)
    if constant["y"].all() or (outcome == "accuracy" and constant["y"].any()):
        name = min(constant.filter("y")[term])
        return build_empty_result(
            f"Every read under {name} has the same result, so there is no finite estimate."
        )

    design, adjusted = _build_design_matrix(frame, term, present, adjust, notes)
    data = frame["y"].to_numpy(), design, frame["reader_id"].rank("dense").to_numpy()
    correlations: list[Correlation] = [analysis.correlation, "independence"]
    for correlation in dict.fromkeys(correlations):
        if result := _fit_statsmodels(*data, outcome == "accuracy", correlation):
            break
        notes.append(f"The fit with {correlation} working correlation did not converge.")
    else:
        return build_empty_result(
            "The adjustments predict the result almost perfectly, so there is no estimate."
        )

    corrected = _compute_mancl_derouen_covariance(result)
    scale: dict[str, Any] = {"confidence": analysis.confidence, "null": 0}
    if outcome != "confidence":
        scale |= {"transform": math.exp, "within": (-700, 700)}
    effects = []
    for index, name in enumerate(present[1:], 1):
        published = build_wald_estimate(result.params[index], result.cov_robust[index, index], **scale)
        if corrected is None:
            small_sample = Estimate(
                estimate=published.estimate, note="A coefficient is determined by a single reader."
            )
        else:
            small_sample = build_wald_estimate(
                result.params[index], corrected[index, index], readers - 1, **scale
            )
        effects.append(GeeEffect(level=name, published=published, corrected=small_sample))
    return Gee(
        effects=tuple(effects),
        reference=order[0],
        adjusted_for=adjusted,
        correlation=correlation,
        reads=frame.height,
        notes=tuple(notes),
    )


def _drop_constant_levels(frame: pl.DataFrame, adjust: Sequence[str], notes: list[str]) -> pl.DataFrame:
    """A level with no errors has an infinite coefficient, and in that limit its reads have no weight."""
    for name in adjust:
        varied = frame.filter(pl.col("y").n_unique().over(name) > 1)
        if name != "condition" and 0 < varied.height < frame.height:
            notes.append(
                f"Reads left out because every read at their level of {name} has the same result: "
                f"{frame.height - varied.height:,}."
            )
            frame = varied
    return frame


def _build_design_matrix(
    frame: pl.DataFrame, term: str, order: list[str], adjust: Sequence[str], notes: list[str]
) -> tuple[Floats, tuple[str, ...]]:
    """Return an intercept, `term`, and the adjustments that are not collinear with earlier columns."""

    def encode_indicators(column: pl.Series, names: list[str]) -> Floats:
        return np.eye(len(names))[encode_levels(column, names), 1:]

    design = np.column_stack([np.ones(frame.height), encode_indicators(frame[term], order)])
    adjusted = []
    for name in adjust:
        column = frame[name].fill_null("not given")
        names = list_levels(column)
        width = design.shape[1]
        for indicator in encode_indicators(column, names).T if len(names) <= _MAX_LEVELS else ():
            candidate = np.column_stack([design, indicator])
            if (
                np.linalg.matrix_rank(candidate.T @ candidate, hermitian=True, rtol=1e-10)
                == candidate.shape[1]
            ):
                design = candidate
        if design.shape[1] > width:
            adjusted.append(name)
        elif len(names) > 1:
            cause = "has too many levels" if len(names) > _MAX_LEVELS else "follows from the other terms"
            notes.append(f"Not adjusted for {name}, which {cause}.")
    return design, tuple(adjusted)


def _fit_statsmodels(
    y: Floats, design: Floats, readers: Any, logistic: bool, correlation: Correlation
) -> Any:
    from statsmodels.genmod import cov_struct, families
    from statsmodels.genmod.generalized_estimating_equations import GEE

    structure = cov_struct.Exchangeable() if correlation == "exchangeable" else cov_struct.Independence()
    family = families.Binomial() if logistic else families.Gaussian()
    with warnings.catch_warnings(action="ignore"):  # convergence is judged below
        model = GEE(y, design, readers, family=family, cov_struct=structure)
        # By default statsmodels starts from a full GLM fit, which doubles the run time.
        start = np.zeros(design.shape[1])
        start[0] = family.link(y.mean())
        try:
            # With ddof_scale=0, the working correlation is geepack's.
            result = model.fit(
                maxiter=100, ctol=_TOLERANCE_PER_READ * len(y), start_params=start, ddof_scale=0
            )
        except (np.linalg.LinAlgError, ValueError):
            return None
    if result is None or not result.converged or not np.isfinite(result.cov_robust).all():
        return None
    # A correlation at its lower limit makes the working covariance singular.
    alpha = structure.dep_params or 0.0
    valid = 1 + alpha * (np.bincount(readers).max() - 1) > 1e-3 and alpha < 1
    separated = logistic and np.abs(design @ result.params).max() > _MAX_LOG_ODDS
    return result if valid and not separated else None


def _compute_mancl_derouen_covariance(result: Any) -> Floats | None:
    """Equal to statsmodels' "bias_reduced" covariance, without its reads-by-reads matrix for each reader.

    By the Woodbury identity, a reader's corrected term is their score solved against the information matrix
    of the other readers.
    """
    model, information, scores = result.model, [], []
    for index, (mean, linear) in enumerate(model.cached_means):
        slope = model.mean_deriv(model.exog_li[index], linear)
        deviation = np.sqrt(model.family.variance(mean))
        [solved] = model.cov_struct.covariance_matrix_solve(mean, index, deviation, (slope,))
        information.append(solved.T @ slope)
        scores.append(solved.T @ (model.endog_li[index] - mean))
    leave_one_out_information = np.sum(information, 0) - np.array(information)
    if np.linalg.cond(leave_one_out_information).max() > 1e12:
        return None
    shifts = np.linalg.solve(leave_one_out_information, np.array(scores)[..., None])[..., 0]
    return shifts.T @ shifts
