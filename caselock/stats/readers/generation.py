"""Simulated readers' ratings, by study, condition, reader and case. A rating above 0 is a positive call."""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from scipy.special import ndtr, ndtri

from caselock.schemas.reader_models import Panel, RoeMetz, Task
from caselock.stats.arrays import Flags, Floats, Ints


@dataclass(frozen=True)
class SimulatedCases:
    """The truth of a task's simulated cases, and the AI's performance on them."""

    truth: Flags
    ai_margin: Floats
    """By study and case: the AI's margin on the probit scale, which is positive where it is correct."""
    ai_ease: Floats
    """`ai_margin`, standardised."""


@dataclass(frozen=True)
class SimulatedReaders:
    """Reader parameters, indexed by study and reader. They are constant across tasks."""

    skill: Floats
    bias: Floats
    reliance: Floats
    senior: Flags
    assisted_first: Flags


def make_spaced_mask(size: int, fraction: float) -> Flags:
    """Return a mask of `size` elements in which every prefix has about `fraction` of them set."""
    return np.diff(np.floor(np.arange(size + 1) * fraction + 0.5 - 1e-9)) > 0


def generate_cases(panel: Panel, task: Task, studies: int, random: Generator) -> SimulatedCases:
    """Draw the cases of `task` for `studies` independent studies."""
    ease = _draw_normal(panel, (studies, task.cases), random)
    return SimulatedCases(make_spaced_mask(task.cases, task.prevalence), ndtri(task.ai_accuracy) + ease, ease)


def draw_readers(panel: Panel, studies: int, random: Generator) -> SimulatedReaders:
    """Draw the readers of `panel` for `studies` studies. Sequences alternate within experience."""
    senior = make_spaced_mask(panel.readers, panel.senior_share)
    skill, bias, reliance_noise = _draw_normal(panel, (3, studies, panel.readers), random)
    # Scaled so that the mean reliance over readers equals the setting.
    mean_probit = ndtri(np.where(senior, panel.senior_reliance, panel.junior_reliance)) * np.hypot(
        1, panel.reliance_sd
    )
    index_in_level: Ints = np.where(senior, senior.cumsum(), (~senior).cumsum() + 1)
    reliance = ndtr(mean_probit + panel.reliance_sd * reliance_noise)
    return SimulatedReaders(
        panel.skill_sd * skill, panel.bias_sd * bias, reliance, senior, index_in_level % 2 == 1
    )


def draw_panel_ratings(
    panel: Panel, task: Task, cases: SimulatedCases, readers: SimulatedReaders, random: Generator
) -> Floats:
    """Draw ratings by study, condition (unassisted, then assisted), reader and case."""
    studies, size = cases.ai_margin.shape
    shape = (studies, 2, panel.readers, size)
    sign = np.where(cases.truth, 1, -1).astype(np.float32)
    rho = panel.shared_difficulty
    ease = rho * cases.ai_ease + np.sqrt(1 - rho**2) * random.standard_normal((studies, size))
    accuracy = np.where(readers.senior, task.senior_accuracy, task.junior_accuracy)
    skill = ndtri(accuracy) * np.sqrt(1 + panel.skill_sd**2 + panel.bias_sd**2) + readers.skill
    second_period = np.stack([readers.assisted_first, ~readers.assisted_first])

    reader_variance = 1 - panel.difficulty
    margin = _draw_normal(panel, shape, random)
    margin *= np.float32(np.sqrt(reader_variance * (1 - panel.habit)))
    persistent = _draw_normal(panel, (studies, panel.readers, size), random)
    persistent *= np.float32(np.sqrt(reader_variance * panel.habit))
    persistent += (np.sqrt(panel.difficulty) * ease).astype(np.float32)[:, None]
    persistent += readers.bias.astype(np.float32)[..., None] * sign
    margin += persistent[:, None]
    margin += (skill[:, None] + panel.learning * (second_period - 0.5)).astype(np.float32)[..., None]

    ai = cases.ai_margin.astype(np.float32)[:, None]
    reliance = readers.reliance.astype(np.float32)[..., None] * np.where(
        ai > 0, 1, np.float32(panel.follows_errors)
    )
    reliance_draw, carry_over_draw = random.random((2, *persistent.shape), np.float32)
    np.copyto(margin[:, 1], ai, where=reliance_draw < reliance)
    repeats = (carry_over_draw < panel.carry_over)[:, None] & second_period[..., None]
    return np.where(repeats, margin[:, ::-1], margin) * sign.astype(np.float64)


def draw_roe_metz_ratings(model: RoeMetz, truth: Flags, studies: int, random: Generator) -> Floats:
    """Draw ratings by study, condition, reader and case from the Roe-Metz `model`.

    Reader effects are drawn separately for each class, because a common effect would cancel in the AUC.
    """
    conditions, readers, size = len(model.auc), model.readers, truth.size

    def draw_effect(variance: float, *shape: int) -> np.ndarray:
        samples = random.standard_normal((studies, *shape), np.float32)
        samples *= np.float32(np.sqrt(variance))
        return samples

    total = sum(value for name, value in model if name.startswith("var_"))
    separation = ndtri(np.array(model.auc)) * np.sqrt(2 * total)
    by_class = draw_effect(model.var_reader, 1, readers, 2) + draw_effect(
        model.var_condition_reader, conditions, readers, 2
    )
    ratings = (by_class + separation[:, None, None] * [-0.5, 0.5])[..., truth.astype(np.intp)]
    ratings += draw_effect(model.var_case, 1, 1, size) + draw_effect(
        model.var_condition_case, conditions, 1, size
    )
    ratings += draw_effect(model.var_reader_case, 1, readers, size)
    ratings += draw_effect(model.var_error, conditions, readers, size)
    return np.ascontiguousarray(ratings)


def _draw_normal(panel: Panel, shape: tuple[int, ...], random: Generator) -> np.ndarray:
    """Draw float32 values, which is faster than float64. With `panel.typical`, shuffle fixed quantiles."""
    if not panel.typical:
        return random.standard_normal(shape, np.float32)
    quantiles = ndtri((np.arange(shape[-1]) + 0.5) / shape[-1]).astype(np.float32)
    return random.permuted(np.broadcast_to(quantiles, shape), axis=-1)


def mask_random_reads(ratings: Floats, fraction: float, random: Generator) -> Floats:
    """Return `ratings` with each element replaced by NaN with probability `fraction`."""
    return (
        np.where(random.random(ratings.shape, np.float32) < fraction, np.nan, ratings)
        if fraction
        else ratings
    )
