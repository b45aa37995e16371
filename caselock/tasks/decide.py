"""Applying the current locks, and then any shadow locks, to every undecided case."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import zip_longest

import polars as pl

from caselock.errors import CaselockError
from caselock.runtime.progress import create_progress_bar
from caselock.runtime.step_logging import describe_error, log_event, log_step
from caselock.schemas.records import Scoring
from caselock.storage import locks
from caselock.storage.controls import Controls, read_controls, record_settings
from caselock.storage.ledger import Ledger
from caselock.tasks.scoring.lock_check import require_locked_settings
from caselock.tasks.scoring.lock_run import ZONES, LockRun, ShadowRun
from caselock.tasks.scoring.outbox_deferral import request_outbox_refresh
from caselock.tasks.scoring.worklist import refresh_outbox
from caselock.tasks.study import Study

_RECORD_INTERVAL_S = 30

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Backlog:
    """The undecided cases of a slow scorer, and its recent decisions, whose files may have changed."""

    run: LockRun
    pending: pl.DataFrame
    recent: pl.DataFrame


@log_step("score", "mode")
def score(study: Study, require_lock: bool = True) -> Scoring:
    """Decide each version of a case, and of its files, once. Outside silent mode, refresh the outbox.

    Args:
        study: The study.
        require_lock: Raise an error if no endpoint is locked.

    Returns:
        The mode, and the counts of each endpoint and shadow lock.

    Raises:
        CaselockError: No endpoint is locked, or the wait for the ledger timed out.
        IntegrityError: The ledger, a model file or the settings differ from what was recorded.
    """
    with study.workspace.ledger() as ledger:
        roles = {name: r for name, r in locks.read_lock_roles(ledger).items() if name in study.scorers}
        not_locked = tuple(name for name in study.scorers if name not in roles)
        if require_lock and not roles:
            raise CaselockError(
                f"No endpoint is locked.\nRun `caselock lock {not_locked[0]} --by NAME` first."
            )
        ordered = [roles[name] for name in study.scorers if name in roles]
        try:
            runs = [LockRun(study, r.current) for r in ordered if r.current]
            shadows = [ShadowRun(study, r.shadow, r.shadow_event) for r in ordered if r.shadow]
            # Every lock and model is checked before any decides.
            for r in ordered:
                if active := [stored.lock for stored in (r.current, r.shadow) if stored]:
                    require_locked_settings(study, active)
            for run in runs:
                _ = run.predictor
            record_settings(ledger, study.settings)
            backlogs = [_decide_or_defer(ledger, run) for run in runs]
        finally:
            # If scoring fails, its cases are on the worklist as not scored.
            request_outbox_refresh(study, ledger, is_urgent=True)
        for run in shadows:
            with _contain_shadow_failure(run):
                backlogs.append(_decide_or_defer(ledger, run))
        controls = read_controls(ledger)

    for backlog in filter(None, backlogs):
        with _contain_shadow_failure(backlog.run):
            controls = _decide_backlog(study, backlog) or controls
    results = tuple(run.build_summary(controls) for run in runs)
    for result in results:
        counts = result.model_dump(include={"endpoint", "decided", *ZONES, "second_review", "unscored"})
        log_event("cases decided", **counts, waiting=sum(result.waiting.values()))
    return Scoring(
        mode=controls.mode,
        endpoints=results,
        not_locked=not_locked,
        shadows=tuple(run.build_summary(controls) for run in shadows),
    )


@contextmanager
def _contain_shadow_failure(run: LockRun) -> Iterator[None]:
    """A shadow lock whose model cannot run must not stop the released one."""
    try:
        yield
    except CaselockError as error:
        if not isinstance(run, ShadowRun):
            raise
        _logger.warning("The shadow lock of %s could not decide (%s).", run.endpoint, describe_error(error))
        run.waiting["its model could not run"] = max(run.pending_count - run.counts["decided"], 0)


def _decide_or_defer(ledger: Ledger, run: LockRun) -> _Backlog | None:
    """Decide the pending cases of a fast scorer now. Return those of a slow one, which must not hold the
    ledger.
    """
    pending, backlog = run.select_pending(ledger), None
    if run.predictor.batch_size:
        backlog, pending = _Backlog(run, pending, run.read_recent(ledger)), pending.clear()
    run.record_decisions(ledger, pending, run.infer_scores(pending), run.waiting.total() > 0)
    return backlog


def _decide_backlog(study: Study, backlog: _Backlog) -> Controls | None:
    """Score `backlog` while the ledger is free, and commit it in steps. Return the controls after the
    last.
    """
    run, is_outdated, controls = backlog.run, backlog.run.predictor.outdated, None
    outdated = backlog.recent.filter(
        [bool(is_outdated and is_outdated(case)) for case in backlog.recent.iter_rows(named=True)]
    )
    for inferred in _infer_incrementally(
        run, _concat_case_versions(backlog.pending, outdated), study.progress
    ):
        with study.workspace.ledger() as ledger:
            _record_if_still_undecided(ledger, run, inferred)
            if not isinstance(run, ShadowRun):
                refresh_outbox(study, ledger)
            controls = read_controls(ledger)
    return controls


def _concat_case_versions(undecided: pl.DataFrame, decided: pl.DataFrame) -> pl.DataFrame:
    """Concatenate the versions, with the `decision_id` that each would supersede: null for the undecided."""
    return pl.concat([undecided, decided.drop("details")], how="diagonal").sort("case_key")


def _infer_incrementally(run: LockRun, waiting: pl.DataFrame, progress: bool) -> Iterator[pl.DataFrame]:
    """Yield predictions every `_RECORD_INTERVAL_S` seconds, prospective cases first, to commit a backlog in
    steps.
    """
    parts, last_yield_time = [], time.monotonic()
    with create_progress_bar("cases", waiting.height, enabled=progress) as bar:
        batches = list(waiting.sort("external", "case_key").iter_slices(run.predictor.batch_size or 1))
        for part, next_part in zip_longest(batches, batches[1:]):
            if run.predictor.announce_next and next_part is not None:
                run.predictor.announce_next(next_part)
            inferred = run.infer_scores(part).with_columns(part.select("case_key", "decision_id"))
            run.waiting.update(inferred["waiting"].drop_nulls())
            parts.append(inferred.filter(pl.col("waiting").is_null()))
            bar.update(part.height)
            if time.monotonic() - last_yield_time > _RECORD_INTERVAL_S:
                yield pl.concat(parts, how="vertical_relaxed")
                parts, last_yield_time = [], time.monotonic()
    if parts:
        yield pl.concat(parts, how="vertical_relaxed")


def _record_if_still_undecided(ledger: Ledger, run: LockRun, inferred: pl.DataFrame) -> None:
    """While the ledger was free, a case may have been amended or decided, or the lock replaced."""
    if not run.is_active(ledger):
        run.waiting.update({"the lock was replaced during this run": inferred.height})
        return
    undecided = run.read_undecided(ledger)
    still_open = _concat_case_versions(undecided, run.read_recent(ledger))
    ready = still_open.join(inferred, ["case_key", "decision_id"], "semi", nulls_equal=True).sort("case_key")
    inferred = inferred.join(ready, "case_key", "semi").sort("case_key")
    run.record_decisions(ledger, ready, inferred, ready["decision_id"].null_count() < undecided.height)
