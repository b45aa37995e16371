"""Verifying the audit chain, the rows that it seals and the files that they name."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import polars as pl

from caselock.errors import IntegrityError
from caselock.schemas.records import Verification
from caselock.storage import faults
from caselock.storage.derived_files import delete_derived_files
from caselock.storage.digests import GENESIS, digest_event, digest_row_groups
from caselock.storage.ledger import Ledger
from caselock.storage.locks import load_model_file
from caselock.storage.outbox import recall_releases
from caselock.storage.profiles import build_profile_checks

if TYPE_CHECKING:
    from caselock.storage.workspace import Workspace

Seals = dict[int, dict[str, int | str]]
"""For one table, by event: the number of `rows` written and their `sha256`."""
RESEALABLE_TABLES = frozenset(
    """access_log batches cancellations cases changes decisions early_inputs erasures members
    outcome_dismissals outcomes patient_merges profiles quarantine reader_protocol_cases readmissions reads
    releases shadow_decisions skipped_results withdrawals""".split()  # noqa: SIM905
)
"""The tables that an erasure may change. Models, locks and settings are not among them."""


class DamagedCopyError(Exception):
    """A copy of the ledger fails verification. Only a holder of the ledger's lock may report damage."""


def list_sealed_tables(ledger: Ledger) -> list[str]:
    """Return the tables whose rows the audit chain seals: all but the chain itself and the format."""
    sql = """SELECT table_name FROM duckdb_tables() WHERE NOT temporary AND database_name = current_database()
             AND table_name NOT IN ('audit', 'format') AND table_name SIMILAR TO '[a-z_]+' ORDER BY ALL"""
    return ledger.query(sql).to_series().to_list()


def get_head_after(ledger: Ledger, event: int) -> str:
    """Return the digest of `event`, which was the chain's head after it."""
    return str(ledger.value("SELECT max(digest) FROM audit WHERE event = $event", event=event))


def read_audit_log(ledger: Ledger) -> pl.DataFrame:
    """Return the events in order. If any time was corrected, `clock_time` has the times as sealed."""
    clock_time = ", stored.recorded_at AS clock_time" if ledger.timeline.corrections else ""
    return ledger.query(
        f"""SELECT event, audit.recorded_at, audit.actor, audit.action, audit.seals, audit.digest,
                audit.uptime {clock_time}
            FROM audit JOIN {ledger.qualify_table("audit")} stored USING (event) ORDER BY event"""
    )


def verify_ledger(ledger: Ledger, earlier_head: str | None = None, until: int | None = None) -> Verification:
    """Recompute every digest. A failure raises an alarm and recalls every release.

    Args:
        ledger: The ledger, which may have been opened with `allow_damaged`.
        earlier_head: A head stored elsewhere, which exposes a chain that was rewritten entirely. Since it
            may be mistyped, a mismatch is reported but recalls nothing.
        until: Check only the events up to this one, and their rows.

    Raises:
        DamagedCopyError: `ledger` is a copy, and it or a file that it names fails verification.
    """
    workspace, chain = ledger.workspace, verify_rows(ledger, until)
    # The head files were checked when a copy was made, and may have advanced since.
    problems = [*chain.problems, *(() if ledger.is_copy else find_head_problems(ledger)), *ledger.problems]
    if problems:
        if ledger.is_copy:
            raise DamagedCopyError
        ledger.problems = tuple(problems)
        report_damage(workspace, problems[0])
    problems += check_files(ledger, until)
    if earlier_head is not None and not ledger.contains_digest(earlier_head.strip().lower()):
        problems.append("The head that you gave is not in the audit log: it has been cut off or rewritten.")
    if until is None and not problems:
        with suppress(OSError):
            workspace.verification_time_file.touch(mode=0o600)
    erasure_events = _list_erasure_events(ledger, earlier_head and earlier_head.strip().lower())
    return chain.model_copy(
        update={
            "ok": not problems,
            "problems": tuple(dict.fromkeys(problems)),
            "erasure_events": tuple(event for event in erasure_events if until is None or event <= until),
        }
    )


def check_ledger(ledger: Ledger) -> None:
    """Verify the chain, rows and head, and set `ledger.problems`.

    A head that is behind an intact chain, as after a kill between the commit and its write, is updated.
    """
    chain = verify_rows(ledger)
    ledger.problems = (*chain.problems, *find_head_problems(ledger))
    if ledger.problems:
        report_damage(ledger.workspace, ledger.problems[0])
        return
    ledger.write_head(chain.head)
    if faults.has_fault(ledger.workspace, "damaged-ledger"):
        if any(ledger.workspace.outbox.glob("*.csv")):
            faults.record_fault(ledger.workspace, "outbox")
        faults.clear_fault(ledger.workspace, "damaged-ledger")


def report_damage(workspace: Workspace, problem: str) -> None:
    """Recall every release and raise an alarm that cites `problem`. The next opening verifies all rows."""
    workspace.fingerprint_file.unlink(missing_ok=True)
    recall_releases(workspace)
    delete_derived_files(workspace)
    faults.record_fault(workspace, "damaged-ledger", problem)


def verify_rows(ledger: Ledger, until: int | None = None) -> Verification:
    """Check the chain and the rows of every sealed table, up to the event `until`. It changes nothing.

    An erasure reseals earlier rows, so the chain is always checked as far as the last erasure.
    """
    reseals = _read_reseals(ledger)
    last_checked = until and max([until, *reseals["event"]])
    log = ledger.query(
        f"""SELECT event, recorded_at, actor, action, seals, uptime, digest
            FROM {ledger.qualify_table("audit")} WHERE $until IS NULL OR event <= $until ORDER BY event""",
        until=last_checked,
    )
    problems = [] if log.height else ["The audit log is empty."]
    seals: defaultdict[str, Seals] = defaultdict(dict)
    head, last_event = GENESIS, 0
    for event, recorded_at, actor, action, seals_json, uptime, digest in log.iter_rows():
        if event != last_event + 1:
            problems.append(f"The audit log goes from event {last_event} to event {event}.")
        elif digest != digest_event(head, event, recorded_at, actor, action, seals_json, uptime):
            problems.append(f"Audit event {event} has been changed.")
        else:
            for table, seal in json.loads(seals_json).items():
                seals[table][event] = seal
        head, last_event = digest, event
    for _, table, event, sha256 in reseals.iter_rows():
        if table in RESEALABLE_TABLES and event in seals[table]:
            seals[table][event]["sha256"] = sha256
    for table in dict.fromkeys([*list_sealed_tables(ledger), *seals]):
        try:
            problems += _find_table_problems(ledger, table, seals[table], last_checked)
        except pl.exceptions.PolarsError, TypeError, ValueError:
            problems.append(f"{table}: its columns have been changed.")
    if until != last_checked and (log := log.filter(pl.col("event") <= until)).height:
        head = log["digest"][-1]
    sealed = (item for table_seals in seals.values() for item in table_seals.items())
    return Verification(
        ok=not problems,
        head=head,
        events=log.height,
        rows=sum(int(seal["rows"]) for event, seal in sealed if until is None or event <= until),
        model_files=_read_digests(ledger, "models", until).len(),
        problems=tuple(problems),
    )


def _read_reseals(ledger: Ledger) -> pl.DataFrame:
    """Their own seals are checked like any others, and cannot be replaced."""
    sql = "SELECT event, table_name, sealed_event, sha256 FROM reseals WHERE event IS NOT NULL ORDER BY key"
    if "reseals" in list_sealed_tables(ledger):
        return ledger.query(sql)
    return pl.DataFrame(schema=["event", "table_name", "sealed_event", "sha256"])


def _list_erasure_events(ledger: Ledger, after_digest: str | None) -> list[int]:
    """Return the events that resealed rows, or only those after the event whose digest is `after_digest`."""
    sql = "SELECT coalesce(max(event), 0) FROM audit WHERE digest = $digest"
    after_event = ledger.value(sql, digest=after_digest) if after_digest else 0
    return sorted({event for event in _read_reseals(ledger)["event"] if event > after_event})


def find_head_problems(ledger: Ledger) -> Iterator[str]:
    """Yield what the head files show to be wrong: a missing head, or a chain that has lost its end."""
    head, head_copy = map(read_head, (ledger.workspace.head_file, ledger.workspace.head_copy_file))
    if head is None:
        # The first head is written after the ledger is created.
        if head_copy or ledger.value(f"SELECT count(*) FROM {ledger.qualify_table('audit')}") > 1:
            yield "ledger.head is missing or invalid, so lost events could go unnoticed."
    elif not ledger.contains_digest(head):
        yield "The head in ledger.head is not in the audit log: its end has been cut off."
    if head_copy not in (None, head) and not ledger.contains_digest(str(head_copy)):
        yield "The head in state/head is not in the audit log: an older copy has replaced the ledger."


def read_head(path: Path) -> str | None:
    """Return the digest in the head file `path`, or None if it is missing or holds no digest."""
    text = path.read_text("ascii", "replace").strip() if path.is_file() else ""
    return text if re.fullmatch("[0-9a-f]{64}", text) else None


def check_files(ledger: Ledger, until: int | None = None, locked_only: bool = False) -> list[str]:
    """Check the model and profile files against their digests. A failure recalls every release.

    Args:
        ledger: The ledger that names the files.
        until: Check only the files of events up to this one.
        locked_only: Check only the models that a lock uses, unless an earlier check has failed.

    Returns:
        One sentence for each file that is missing or changed.
    """
    workspace = ledger.workspace
    checks: list[Callable[[], object]] = []
    if locked_only and not faults.has_fault(workspace, "damaged-file"):
        sql = "SELECT DISTINCT models.digest FROM models JOIN locks ON contains(locks.record, models.digest)"
        model_digests = ledger.query(sql).to_series()
    else:
        model_digests = _read_digests(ledger, "models", until)
        checks += build_profile_checks(workspace.profiles, _read_digests(ledger, "profiles", until))
    problems = []
    checks[:0] = [partial(load_model_file, workspace.models, digest) for digest in model_digests]
    for check in checks:
        try:
            check()
        except IntegrityError as error:
            problems.append(str(error).splitlines()[0])
    if problems:
        if ledger.is_copy:
            raise DamagedCopyError
        recall_releases(workspace)
        faults.record_fault(workspace, "damaged-file", problems[0])
    elif until is None:
        faults.clear_fault(workspace, "damaged-file")
    return problems


def _read_digests(ledger: Ledger, table: str, until: int | None) -> pl.Series:
    sql = f"""SELECT digest FROM {table} WHERE digest <> '' AND ($until IS NULL OR event <= $until)
              GROUP BY digest ORDER BY min(key)"""
    return ledger.query(sql, until=until).to_series()


def _find_table_problems(ledger: Ledger, table: str, seals: Seals, until: int | None) -> Iterator[str]:
    if not (seals or ledger.has_rows(table)):
        return
    sql = f"FROM {ledger.qualify_table(table)} WHERE $until IS NULL OR event <= $until"
    rows = ledger.query(sql, until=until)
    if (
        not (rows["event"].is_sorted() and (rows["key"].diff() > 0).all(ignore_nulls=True))
        or rows["key"].has_nulls()
    ):
        rows = rows.sort("event", "key")
    row_counts, events = (column.to_list() for column in rows["event"].rle().struct.unnest())
    for event, count, digest in zip(events, row_counts, digest_row_groups(rows, row_counts), strict=True):
        seal = seals.get(event)
        if seal is None:
            yield f"{table}: {count:,} rows claim event {event}, which did not write them."
        elif count != seal["rows"]:
            yield f"{table}: event {event} wrote {seal['rows']:,} rows, and there are now {count:,}."
        elif digest != seal["sha256"]:
            yield f"{table}: rows of event {event} have been changed."
    for event in sorted(seals.keys() - set(events)):
        yield f"{table}: the rows of event {event} have been deleted."
