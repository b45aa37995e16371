"""Recomputing stored decisions from their inputs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import polars as pl

from caselock.errors import CaselockError
from caselock.policies import build_policy
from caselock.policies.matching import match_ineligible
from caselock.schemas.audit import Recomputation
from caselock.schemas.columns import Column
from caselock.schemas.lock import Lock, StoredLock
from caselock.schemas.settings import Settings
from caselock.storage.controls import read_audit_secret, read_settings_history
from caselock.storage.decisions import read_decisions_with_inputs, read_not_applicable
from caselock.storage.ledger import Ledger
from caselock.storage.locks import resolve_locks
from caselock.tasks.monitoring.snapshot import Snapshot
from caselock.tasks.scoring.decision_rule import build_shadow_controls, decide_cases
from caselock.tasks.scoring.inference import infer_scores, load_locked_predictor
from caselock.tasks.study import SOURCE_COLUMNS, Study


@dataclass(frozen=True)
class StoredDecisions:
    """What `recompute_decisions` needs from the ledger.

    Attributes:
        stored: The lock.
        rows: Its decisions from `read_decisions_with_inputs`, by event. `#shadow` marks those made in shadow.
        wrongly_excluded_count: How many eligible versions it recorded as not applicable.
        settings: Each version of the settings, with its event.
        secret: The key of the audit draw.
    """

    stored: StoredLock
    rows: pl.DataFrame
    wrongly_excluded_count: int
    settings: list[tuple[int, Settings]]
    secret: bytes | None


def read_stored_decisions(
    study: Study, ledger: Ledger, moment: Snapshot, stored: StoredLock, span: tuple[int, int]
) -> StoredDecisions:
    """Return the decisions of the lock `stored` in the events `span`, with their inputs, as of `moment`."""
    lock, eligibility = stored.lock, stored.lock.settings.eligibility
    settings, frames, excluded_count = read_settings_history(ledger, moment.event), [], 0
    own_columns = [*lock.inputs, *build_policy(lock.settings).case_columns]
    own_names = {column.name for column in own_columns}
    as_text = [pl.col(name).cast(pl.String) for name in eligibility if name not in own_names]
    for part, eligibility_columns in _split_by_eligibility_columns(study, lock, settings, span):
        columns = [*own_columns, *eligibility_columns, *SOURCE_COLUMNS]
        frames += [
            read_decisions_with_inputs(
                ledger, stored.key, columns, part, moment.event, in_shadow
            ).with_columns(*as_text, pl.lit(in_shadow).alias("#shadow"))
            for in_shadow in (False, True)
        ]
        not_applicable = read_not_applicable(ledger, stored.key, eligibility_columns, part)
        excluded_count += not_applicable.filter(~match_ineligible(eligibility)).height
    rows = pl.concat(frames).sort("event", maintain_order=True)
    return StoredDecisions(stored, rows, excluded_count, settings, read_audit_secret(ledger))


def recompute_decisions(study: Study, moment: Snapshot, decisions: StoredDecisions) -> Recomputation:
    """Recompute `decisions`, and count those that differ.

    Each is made under the mode, suspensions and settings of its time, and its audit draw is replayed. Shadow
    decisions are included, and so is the eligibility of every case.
    """
    stored, rows, settings, secret = decisions.stored, decisions.rows, decisions.settings, decisions.secret
    lock, eligibility = stored.lock, stored.lock.settings.eligibility
    try:
        predictor = load_locked_predictor(study, lock)
        inferred = infer_scores(predictor, rows, eligibility)
    except CaselockError as error:
        failure = str(error).splitlines()[0]
        return Recomputation(lock_id=stored.lock_id, decisions=rows.height, differing=0, failure=failure)

    available = inferred["waiting"].is_null()
    change_events = {event for event, _ in settings} | {other.event for other in moment.locks}
    change_events |= {change.event for change in moment.controls.changes if change.kind != "unblinding"}
    differing = decisions.wrongly_excluded_count + rows.filter(match_ineligible(eligibility)).height
    for first, following in pairwise([*sorted(change_events), moment.event + 1]):
        part = slice(*rows["event"].search_sorted(pl.Series([first, following]), "left"))
        is_shadow = rows["#shadow"][part]
        for in_shadow in is_shadow.filter(available[part]).unique():
            within = available[part] & (is_shadow == in_shadow)
            cases, controls = rows[part].filter(within), moment.controls.truncate_before(first + 1)
            if in_shadow:
                roles = resolve_locks([other for other in moment.locks if other.event <= first], controls)
                controls = build_shadow_controls(controls, lock.endpoint, roles[lock.endpoint].current)
            study_then = Study.from_settings(
                study.workspace, [s for event, s in settings if event <= first][-1]
            )
            recomputed = decide_cases(
                study_then, lock, cases, inferred[part].filter(within), controls, secret
            )
            differing += _count_differing(cases["#stored"].struct.unnest(), recomputed, predictor.tolerance)
    return Recomputation(
        lock_id=stored.lock_id,
        decisions=int(available.sum()),
        differing=differing,
        unavailable=int((~available).sum()),
        failure=None,
    )


def _split_by_eligibility_columns(
    study: Study, lock: Lock, settings: Sequence[tuple[int, Settings]], span: tuple[int, int]
) -> Iterator[tuple[tuple[int, int], list[Column]]]:
    """Yield the parts of the events `span`, each with the eligibility columns of `lock` as they were stored.

    Such a column is stored as a number for as long as any endpoint's scorer reads it as one.
    """
    after, last = span
    columns: list[Column] = []
    for event, recorded in settings if lock.settings.eligibility else ():
        inputs = Study.from_settings(study.workspace, recorded).list_lock_inputs(lock)
        changed = [column for column in inputs if column.name in lock.settings.eligibility]
        if event > last and columns:
            break
        if columns and changed != columns and event > after:
            yield (after, event), columns
            after = event
        columns = changed
    yield (after, last), columns


def _count_differing(stored: pl.DataFrame, recomputed: pl.DataFrame, tolerance: float) -> int:
    is_different = ((stored["score"] - recomputed["score"]).abs() > tolerance).fill_null(False)
    is_different |= stored["score"].is_null() != recomputed["score"].is_null()
    for column in stored.drop("score"):
        differs = column.ne_missing(recomputed.get_column(column.name, default=None))
        # Decisions of ledger format 6 drew no second-review sample.
        is_different |= (
            differs & column.is_not_null() if column.name.startswith("second_review_audit") else differs
        )
    return int(is_different.sum())
