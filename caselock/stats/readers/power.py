"""The power of the primary test, for numbers of readers and cases."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from scipy.special import chdtri, nctdtr, stdtrit

from caselock.errors import CaselockError
from caselock.runtime.names import join_names
from caselock.runtime.step_logging import log_step
from caselock.schemas.reader_models import Panel, Power, PowerPoint, RoeMetz, Sizing
from caselock.schemas.readers import Accuracy, Components, ReaderAnalysis
from caselock.stats.arrays import Flags, Floats, Ints
from caselock.stats.readers import generation
from caselock.stats.readers.analysis import TaskReads, select_primary_metric, split_by_task
from caselock.stats.readers.grid import check_grid_size
from caselock.stats.readers.obuchowski import (
    UNSEEN_CASE_FRACTION,
    Block,
    Contrast,
    compute_contrast,
    estimate_components,
)
from caselock.stats.readers.performance import Performance, compute_auc, compute_class_mean
from caselock.stats.readers.validation import validate_reads
from caselock.stats.wald import NEGLIGIBLE_VARIANCE

MAX_SEARCHED_CASES = 20_000
MAX_SIMULATED_READS = 20_000_000_000
_READS_PER_BATCH = 200_000  # to stay in the processor's cache
_VARIANCE_CONFIDENCE, _EFFECT_CONFIDENCE = 0.8, 0.975  # both one-sided
_SECOND_MINUS_FIRST = np.array([-1.0, 1.0])


@log_step("estimate power")
def power_from_pilot(
    pilot: Any, sizing: Sizing | None = None, analysis: ReaderAnalysis | None = None
) -> Power:
    """Estimate the power of a fully crossed study with the case mix of a pilot study.

    The method is that of Hillis, Obuchowski and Berbaum (2011), applied to the pilot's first two conditions.
    Unless `sizing.plug_in` is set, it uses an upper confidence limit of the variance and, if no effect is
    stated, a lower confidence limit of the effect. The point estimates give too few cases on average.

    Args:
        pilot: Reads, as `analyze_readers` takes them.
        sizing: The reader and case counts, target power and effect.
        analysis: How to interpret the pilot's reads.

    Raises:
        CaselockError: The pilot gives no variance estimate, or the effect is out of range.
    """
    sizing, analysis = sizing or Sizing(), analysis or ReaderAnalysis()
    reads = validate_reads(pilot, analysis)
    task = _select_task(split_by_task(reads, analysis), sizing.task)
    metric = select_primary_metric(
        list(task.performances), [task.grid], analysis.model_copy(update={"metric": sizing.metric})
    )
    if metric == "absolute_error":
        raise CaselockError(
            "The pilot's truth is a measurement, and sizing from a pilot needs classes.\n"
            "`caselock readers create` estimates the power of a study of measurements."
        )
    performance = task.performances[metric]
    performance = Performance(performance.value[:2], performance.contributions[:2], performance.case_weight)
    terms = estimate_components(performance)
    if terms is None or terms.error + terms.ms_condition_reader <= NEGLIGIBLE_VARIANCE:
        raise CaselockError(
            "A pilot needs two readers who read under two conditions, and some variation in their results.\n"
            "Leave it out to size the study by simulation."
        )
    notes = [*reads.notes, f"The pilot's {reads.conditions[1]} is compared with {reads.conditions[0]}."]
    difference = compute_contrast([Block(performance, task.grid.units)], _SECOND_MINUS_FIRST)
    effect = sizing.effect
    if effect is None and sizing.margin is None:
        effect = float(difference.estimate) if sizing.plug_in else _bound_effect(difference)
        notes.append(
            f"The pilot's difference is {float(difference.estimate):.3f}, which is uncertain."
            + ("" if sizing.plug_in else " The value nearest zero in its 95% interval is used.")
            + " Give the smallest difference that would matter with --effect."
        )
    variance_factor = 1.0
    if not sizing.plug_in:
        variance_factor = _compute_variance_factor(difference, task.grid.units.size)
        notes.append(
            f"The pilot's variance is multiplied by {variance_factor:.2f}, to its upper "
            f"{_VARIANCE_CONFIDENCE:.0%} confidence limit. --plug-in uses the point estimate."
        )
    effect, baseline = effect or 0.0, float(np.nanmean(performance.value[0]))
    if sizing.effect is not None and not 0 <= baseline + effect <= 1:
        raise CaselockError(
            f"The pilot's readers start at {baseline:.3f}, so they cannot change by {effect:g}."
        )
    if terms.condition_reader <= 0:
        notes.append(
            "The pilot shows no difference between readers in the effect, which favours few readers."
        )

    read = task.grid.read_mask[:2, ~np.isnan(performance.value).any(0)]

    def compute_power(readers: int, cases: Ints) -> Floats:
        return _compute_pilot_power(terms, read, readers, cases, effect, sizing, variance_factor, difference)

    return Power(
        method="pilot",
        data_note=reads.data_note,
        metric=metric,
        effect=effect,
        grid=tuple(
            PowerPoint(readers=r, cases=c, power=compute_power(r, np.array([c]))[0])
            for r, c in _list_sizes(sizing)
        ),
        cases_needed={
            r: _find_min_case_count(partial(compute_power, r), sizing) for r in sorted(set(sizing.readers))
        },
        notes=tuple(notes),
        sizing=sizing,
    )


@log_step("simulate power")
def power_by_simulation(model: Panel | RoeMetz, sizing: Sizing | None = None) -> Power:
    """Estimate power as the fraction of studies simulated from `model` in which the primary test rejects.

    Each size in `sizing` is a prefix of the same largest studies, so that the power curves are smooth.

    Raises:
        CaselockError: `sizing.effect` is set, `model` is unsuitable, or the simulation is too large.
    """
    sizing = sizing or Sizing()
    rated = isinstance(model, RoeMetz) or model.ratings
    metric = sizing.metric or ("auc" if rated else "balanced_accuracy")
    if sizing.effect is not None:
        raise CaselockError(
            "In a simulation the effect follows from the model.\nChange its settings instead."
        )
    if isinstance(model, Panel) and (len(model.tasks) > 1 or model.typical):
        raise CaselockError("Power needs one task, and random readers and cases.\nUse --preset panel.")
    sizes = _list_sizes(sizing)
    if 2 * sizing.studies * sum(r * c for r, c in sizes) > MAX_SIMULATED_READS:
        raise CaselockError(
            f"That is over {MAX_SIMULATED_READS:,} reads, which is the limit.\nReduce --studies or the sizes."
        )
    rejected, effects = np.zeros(len(sizes)), []
    for ratings, truth in simulate_batches(model, *sizes[-1], sizing.studies, sizing.seed):
        for index, (readers, cases) in enumerate(sizes):
            difference = compute_primary_contrast(ratings[..., :readers, :cases], truth[:cases], metric)
            rejected[index] += is_significant(difference, sizing.alpha, sizing.margin).sum()
        effects.append(difference.estimate)
    grid = tuple(
        PowerPoint(
            readers=r, cases=c, power=float(p), monte_carlo_se=float(np.sqrt(p * (1 - p) / sizing.studies))
        )
        for (r, c), p in zip(sizes, rejected / sizing.studies, strict=True)
    )
    return Power(
        method="simulation",
        data_note=f"Simulated readers and cases (seed {sizing.seed}): the power depends on the model.",
        metric=metric,
        effect=np.nanmean(np.concatenate(effects)),
        grid=grid,
        cases_needed={
            r: min((p.cases for p in grid if p.readers == r and p.power >= sizing.power), default=None)
            for r in sorted(sizing.readers)
        },
        notes=tuple(_describe_model_limitations(model, sizing)),
        sizing=sizing,
        model=model,
    )


def simulate_batches(
    model: Panel | RoeMetz, readers: int, cases: int, studies: int, seed: int
) -> Iterator[tuple[Floats, Flags]]:
    """Yield batches of ratings under the first two conditions, with the truth that all `studies` share."""
    check_grid_size(2, readers, cases)
    random, batch_size = np.random.default_rng(seed), max(_READS_PER_BATCH // (2 * readers * cases), 1)
    model = model.model_copy(update={"readers": readers})
    for start in range(0, studies, batch_size):
        size = min(batch_size, studies - start)
        if isinstance(model, RoeMetz):
            truth = generation.make_spaced_mask(cases, model.prevalence)
            ratings = generation.draw_roe_metz_ratings(model, truth, size, random)[:, :2]
        else:
            task = model.tasks[0].model_copy(update={"cases": cases})
            simulated_cases = generation.generate_cases(model, task, size, random)
            ratings = generation.draw_panel_ratings(
                model, task, simulated_cases, generation.draw_readers(model, size, random), random
            )
            truth = simulated_cases.truth
        yield generation.mask_random_reads(ratings, model.missing, random), truth


def compute_primary_contrast(ratings: Floats, truth: Flags, metric: Accuracy) -> Contrast:
    """Return the second condition's `metric` minus the first's, for each simulated study in `ratings`.

    Raises:
        CaselockError: A class of `truth` has fewer than two cases.
    """
    performance = compute_simulated_performance(ratings, truth, metric)
    return compute_contrast([Block(performance, np.arange(truth.size))], _SECOND_MINUS_FIRST)


def compute_simulated_performance(ratings: Floats, truth: Flags, metric: Accuracy) -> Performance:
    """Return each reader's `metric` in simulated `ratings`, in which a value above 0 is a positive call."""
    if min(truth.sum(), (~truth).sum()) < 2:
        raise CaselockError(f"With {truth.size} cases, one class has fewer than two.\nAsk for more cases.")
    if metric == "auc":
        performance = compute_auc(ratings, truth, "jackknife")
    else:
        correct = ((ratings > 0) == truth).astype(np.float64)
        correct[np.isnan(ratings)] = np.nan
        classes = {
            "balanced_accuracy": (0, 1),
            "sensitivity": (-1, 0),
            "specificity": (0, -1),
            "accuracy": (0, 0),
        }
        performance = compute_class_mean(
            correct, np.array(classes[metric])[truth.astype(np.intp)], "jackknife"
        )
    return performance


def is_significant(difference: Contrast, alpha: float, margin: float | None = None) -> Flags:
    """Return whether each study rejects at two-sided `alpha`, or shows non-inferiority at `margin`.

    A study with zero variance has no test and is not significant.
    """
    if margin is not None:
        return np.asarray(difference.compute_non_inferiority_p(margin) < alpha / 2)
    return np.asarray(difference.compute_corrected_p() < alpha)


def _describe_model_limitations(model: Panel | RoeMetz, sizing: Sizing) -> Iterator[str]:
    if isinstance(model, RoeMetz) and model.auc[0] == model.auc[1] and not sizing.margin:
        yield "The model has no effect, so these are error rates. Give it one, as in --set auc=[0.8,0.85]."
    if isinstance(model, Panel) and 0 < model.senior_share < 1:
        yield (
            "Every simulated panel has the same share of seniors. The test counts what they gain differently "
            "from juniors as noise, which limits the power of few readers however many the cases."
        )


def _list_sizes(sizing: Sizing) -> list[tuple[int, int]]:
    return list(product(sorted(set(sizing.readers)), sorted(set(sizing.cases))))


def _select_task(tasks: dict[str, TaskReads], name: str | None) -> TaskReads:
    matches = [
        task for task_name, task in tasks.items() if name is None or task_name.casefold() == name.casefold()
    ]
    if len(matches) != 1:
        raise CaselockError(f"The pilot's tasks are: {join_names(tasks) or 'none'}.\nName one with --task.")
    return matches[0]


def _bound_effect(difference: Contrast) -> float:
    """Return the value nearest zero in the confidence interval of `difference`."""
    half_width = stdtrit(min(float(difference.df), 1e6), _EFFECT_CONFIDENCE) * np.sqrt(difference.variance)
    return float(np.clip(0, difference.estimate - half_width, difference.estimate + half_width))


def _compute_variance_factor(difference: Contrast, case_count: int) -> float:
    """Return the ratio of the upper chi-squared confidence limit of the variance to its estimate."""
    # Hillis's degrees of freedom treat the case covariances as known, so the case count must cap them.
    df = max(min(float(difference.df), case_count - 1), 1)
    return float(df / chdtri(df, _VARIANCE_CONFIDENCE))


def _compute_pilot_power(
    terms: Components,
    read: Flags,
    readers: int,
    cases: Ints,
    effect: float,
    sizing: Sizing,
    variance_factor: float,
    pilot: Contrast,
) -> Floats:
    # Variances scale with the cases that a reader read, and covariances with those that two readers shared.
    cases_per_reader = read.sum(2).mean()
    readers_per_case = read.sum(1)
    overlap = (readers_per_case * (readers_per_case - 1)).sum(1).mean() / (
        read.shape[1] * (read.shape[1] - 1)
    )
    pilot_covariance = max(terms.cov2 - terms.cov3, 0)
    shared = pilot_covariance * cases_per_reader**2 / overlap / cases if overlap else 0 * cases
    by_reader = max(terms.ms_condition_reader - terms.error + terms.cov1 + pilot_covariance, 0)
    error = np.maximum((terms.error - terms.cov1) * cases_per_reader / cases - shared, 0)
    mean_square = np.maximum(by_reader + error, NEGLIGIBLE_VARIANCE)
    denominator = mean_square + readers * shared
    df = np.minimum((readers - 1) * (denominator / mean_square) ** 2, 1e6)
    distance, variance = effect + (sizing.margin or 0), variance_factor * 2 * denominator / readers
    noncentrality = np.clip(distance / np.sqrt(variance), -35, 35)
    critical_value = stdtrit(df, 1 - sizing.alpha / 2)
    if sizing.margin:  # the test divides by the standard error at the margin, which is larger
        critical_value *= np.sqrt(
            1 + max(distance, 0) * pilot.loss_size * cases_per_reader / cases / variance
        )
    elif not sizing.plug_in:
        unseen_case = UNSEEN_CASE_FRACTION * pilot.case_weight * read.shape[2] / cases
        critical_value *= np.sqrt(1 + unseen_case**2 / variance)
    sides = [noncentrality] if sizing.margin else [noncentrality, -noncentrality]
    # SciPy gives NaN where a tail is too small for it to compute.
    return np.asarray(
        sum(
            np.where(np.isnan(p := nctdtr(df, -side, -critical_value)), side > critical_value, p)
            for side in sides
        )
    )


def _find_min_case_count(compute_power: Callable[[Ints], Floats], sizing: Sizing) -> int | None:
    """Return the fewest cases that reach `sizing.power`. The noncentral t is slow, so it uses two grids."""
    counts = np.unique(np.geomspace(4, max(MAX_SEARCHED_CASES, *sizing.cases), 64).round().astype(np.int64))
    has_power = compute_power(counts) >= sizing.power
    if not has_power.any():
        return None
    index = int(has_power.argmax())
    counts = np.arange(counts[max(index - 1, 0)], counts[index] + 1)
    return int(counts[(compute_power(counts) >= sizing.power).argmax()])
