"""One simulated reader study, as a table that `analyze_readers` takes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
from numpy.random import Generator
from scipy.special import ndtr, ndtri

from caselock.errors import CaselockError
from caselock.schemas.reader_models import Panel, RoeMetz, Task
from caselock.stats.arrays import Floats
from caselock.stats.readers import generation
from caselock.stats.readers.grid import check_grid_size
from caselock.stats.readers.sampling import sample_one_case_per_patient, take_cases_by_class
from caselock.stats.readers.table import SIMULATED_PREFIX
from caselock.stats.readers.validation import NEGATIVE, POSITIVE

_CONDITIONS = np.array(["unassisted", "assisted"])
# Standard deviations of log time, and the reduction for seniors.
_TIME_READER, _TIME_CASE, _TIME_READ, _TIME_SENIOR = 0.15, 0.2, 0.25, 0.2
# Effects on confidence, in points of its scale.
_CONFIDENCE_READER, _CONFIDENCE_READ, _CONFIDENCE_CLARITY, _CONFIDENCE_SENIOR = 0.3, 0.7, 0.5, 0.8


@dataclass(frozen=True)
class ScoredCases:
    """Real cases for simulated readers."""

    table: Any
    """With `case_id`, `truth` (0 or 1) and `score`, and perhaps `patient_id`."""
    threshold: float = 0.5
    """The AI calls a case positive at or above it."""


def simulate_readers(model: Panel | RoeMetz, seed: int = 0, cases: ScoredCases | None = None) -> pl.DataFrame:
    """Simulate one study, marking every row as simulated in `data_note` and in `reader_id`.

    Args:
        model: The model of the readers and cases.
        seed: The same seed gives the same reads.
        cases: Real cases to sample in place of generated ones. Requires a `Panel` with one task.

    Returns:
        One row per read, as `analyze_readers` takes it.

    Raises:
        CaselockError: `cases` does not suit `model`, or the study exceeds the size limit.
    """
    random = np.random.default_rng(seed)
    if isinstance(model, RoeMetz):
        if cases:
            raise CaselockError("The Roe-Metz model makes its own cases.")
        reads = _simulate_roe_metz(model, random)
    else:
        if cases and len(model.tasks) > 1:
            raise CaselockError("Real cases are one task, and this model has several.\nUse --preset panel.")
        check_grid_size(2, model.readers, sum(task.cases for task in model.tasks))
        readers = generation.draw_readers(model, 1, random)
        time_effects, confidence_effects = random.standard_normal((2, model.readers, 1))
        reads = pl.concat(
            _simulate_task(model, task, readers, time_effects, confidence_effects, cases, random)
            for task in model.tasks
        )
    case_origin = "the study's" if cases else "generated"
    note = f"Simulated readers on {case_origin} cases (seed {seed}): no person made these reads."
    return reads.filter(random.random(reads.height) >= model.missing).with_columns(data_note=pl.lit(note))


def _simulate_roe_metz(model: RoeMetz, random: Generator) -> pl.DataFrame:
    check_grid_size(len(model.auc), model.readers, model.cases)
    truth = generation.make_spaced_mask(model.cases, model.prevalence)
    names = _CONDITIONS if len(model.auc) == 2 else _make_ids("condition-", len(model.auc))
    return _build_long_table(
        reader_id=_make_ids(SIMULATED_PREFIX, model.readers)[:, None],
        case_id=_make_ids("case-", model.cases),
        condition=names[:, None, None],
        truth=truth.astype(np.int8),
        rating=generation.draw_roe_metz_ratings(model, truth, 1, random)[0].round(6),
    )


def _simulate_task(
    panel: Panel,
    task: Task,
    readers: generation.SimulatedReaders,
    time_effects: Floats,
    confidence_effects: Floats,
    scored_cases: ScoredCases | None,
    random: Generator,
) -> pl.DataFrame:
    if scored_cases:
        cases, ids, scores = _sample_scored_cases(scored_cases, task, random)
    else:
        cases, ids = generation.generate_cases(panel, task, 1, random), _make_ids(f"{task.name}-", task.cases)
        scores = ndtr(np.where(cases.truth, 1.0, -1.0) * cases.ai_margin[0]).round(6)
    [ratings] = generation.draw_panel_ratings(panel, task, cases, readers, random)
    assisted = np.arange(2)[:, None, None]
    period = np.where(readers.assisted_first[:, None], 2 - assisted, 1 + assisted)
    seniority = readers.senior[:, None] - readers.senior.mean()

    seconds = task.seconds * np.exp(
        _TIME_READER * time_effects
        + _TIME_CASE * random.standard_normal(task.cases)
        + _TIME_READ * random.standard_normal(ratings.shape)
        - (_TIME_READER**2 + _TIME_CASE**2 + _TIME_READ**2) / 2
        - _TIME_SENIOR * seniority
        + np.log(panel.time_ratio) * assisted
        + np.log(panel.practice_time_ratio) * (period - 1.5)
    )
    limit = task.time_limit or np.inf
    latent_confidence = (
        _CONFIDENCE_READER * confidence_effects
        + _CONFIDENCE_READ * random.standard_normal(ratings.shape)
        + _CONFIDENCE_CLARITY * (np.abs(ratings) - np.abs(ratings).mean((1, 2), keepdims=True))
        + _CONFIDENCE_SENIOR * seniority
    )
    confidence = [
        _discretize_confidence(latent_confidence[index], panel.confidence + index * panel.confidence_gain)
        for index in range(2)
    ]
    reads = _build_long_table(
        reader_id=_make_ids(SIMULATED_PREFIX, panel.readers)[:, None],
        experience=np.where(readers.senior, "senior", "junior")[:, None],
        sequence=np.where(readers.assisted_first, "assisted_first", "unassisted_first")[:, None],
        period=period,
        task=np.array([task.name]),
        case_id=ids,
        condition=_CONDITIONS[:, None, None],
        truth=cases.truth.astype(np.int8),
        decision=(ratings > 0).astype(np.int8),
        **({"rating": (100 * ndtr(ratings / 2)).round(1)} if panel.ratings else {}),
        confidence=np.array(confidence, np.int8),
        seconds=np.clip(seconds.round(1), 0.1, limit),
        timed_out=(seconds > limit).astype(np.int8),
        ai_decision=((cases.ai_margin[0] > 0) == cases.truth).astype(np.int8),
        ai_score=scores,
    )
    answers = [name for name in ("decision", "rating", "confidence") if name in reads.columns]
    return reads.with_columns(pl.when(timed_out=0).then(pl.col(answers)))


def _sample_scored_cases(
    scored_cases: ScoredCases, task: Task, random: Generator
) -> tuple[generation.SimulatedCases, np.ndarray, Floats]:
    """The AI's margin is its rank distance from the threshold, so the scale of the scores is irrelevant."""
    table = pl.DataFrame(scored_cases.table).drop_nulls(["truth", "score"])
    table = sample_one_case_per_patient(
        table.with_columns(pl.col("truth").cast(pl.Int8).cast(pl.String)), random
    )
    positives = int(generation.make_spaced_mask(task.cases, task.prevalence).sum())
    table = take_cases_by_class(table, {POSITIVE: positives, NEGATIVE: task.cases - positives})
    truth, score = (table["truth"] == POSITIVE).to_numpy(), pl.col("score")
    predicted_positive = score >= scored_cases.threshold
    distance = (pl.when(predicted_positive).then(score).otherwise(-score).rank() / (pl.len() + 1)).over(
        predicted_positive
    )
    signed = (
        table.select(pl.when(predicted_positive).then(distance).otherwise(-distance)).to_series().to_numpy()
    )
    margin = np.where(truth, signed, -signed) * 3
    ease = ndtri(pl.Series(margin).rank().to_numpy() / (task.cases + 1))
    ids = table["case_id"].cast(pl.String).to_numpy().astype(str)
    return generation.SimulatedCases(truth, margin[None], ease[None]), ids, table["score"].to_numpy()


def _discretize_confidence(latent: Floats, mean: float) -> Floats:
    """Round `latent` to integers from 1 to 10, shifted to have expectation `mean` after clipping."""
    steps, standard_deviation = np.arange(1.5, 10), latent.std()
    centres = np.linspace(-5, 16, 421)
    shift = np.interp(mean, 1 + ndtr((centres[:, None] - steps) / standard_deviation).sum(1), centres)
    return np.asarray(np.clip((latent + shift).round(), 1, 10))


def _make_ids(prefix: str, count: int) -> np.ndarray:
    return np.array([f"{prefix}{number:0{len(str(count))}}" for number in range(1, count + 1)])


def _build_long_table(**columns: np.ndarray) -> pl.DataFrame:
    """Broadcast `columns` over condition, reader and case, with rows sorted by reader, condition and case."""
    shape = np.broadcast_shapes(*(values.shape for values in columns.values()))

    def broadcast_column(values: np.ndarray) -> pl.Series:
        positions = np.broadcast_to(np.arange(values.size).reshape(values.shape), shape)
        return pl.Series(values.ravel()).gather(positions.swapaxes(0, 1).ravel())

    return pl.DataFrame({name: broadcast_column(values) for name, values in columns.items()})
