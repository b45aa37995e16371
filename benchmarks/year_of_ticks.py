"""A workspace after a simulated year of ticks, each of which has a case file, an outcome file and a scoring.

python -m benchmarks.year_of_ticks WORKSPACE ROWS silent|live [archive]

One tick is run by caselock. Its rows are the templates of the others, which are generated and sealed in bulk.
"""

import hashlib
import json
import sys
from collections import defaultdict
from datetime import UTC, datetime, timedelta
from pathlib import Path

import polars as pl

from benchmarks.cohort import CASE_COLUMNS, create_locked_workspace, simulate_cases, write_simulated_file
from caselock.storage.audit import list_sealed_tables
from caselock.storage.controls import read_audit_secret, read_controls
from caselock.storage.digests import GENESIS, digest_event, digest_row_groups
from caselock.storage.engine import open_database
from caselock.storage.ledger import Ledger
from caselock.storage.locks import read_all_locks
from caselock.tasks.decide import score
from caselock.tasks.governance.control import set_mode
from caselock.tasks.ingest_cases import ingest_cases
from caselock.tasks.ingestion.outcomes import ingest_outcomes
from caselock.tasks.scoring.decision_rule import decide_cases
from caselock.tasks.study import Study

TICKS_PER_YEAR = 365 * 96
FIRST_CASE = 100_000
_MIN_CASES_PER_TICK = 28
_MIN_CASES_PER_FILE = 2  # so that the archive of 100,000 cases has two files for every tick of the year
_YEAR = timedelta(days=365)
_OUTCOME_DELAY = timedelta(days=3)
_ACTIONS = ("ingest cases", "ingest outcomes", "score")
_TICK = pl.col("tick")

type Tables = dict[str, pl.DataFrame]


def create_year_workspace(root: Path, row_count: int, is_live: bool, has_archive: bool) -> None:
    """Create a workspace in `root` with `row_count` received cases, and with their files if `has_archive`.

    If `is_live`, a rule-out outside the audit sample has no outcome.
    """
    create_locked_workspace(root)
    study = Study.open(root)
    if is_live:
        set_mode(study, "live", "benchmark", "A simulated year.", override=True)
    ingest_cases(study, write_simulated_file("cases", root / "template.csv", 5_000, 10_000))
    score(study)
    ingest_outcomes(study, write_simulated_file("outcomes", root / "template.csv", 5_000, 10_000))

    tick_count = min(
        TICKS_PER_YEAR, row_count // (_MIN_CASES_PER_FILE if has_archive else _MIN_CASES_PER_TICK)
    )
    start, interval = datetime.now(UTC) - _YEAR, _YEAR / tick_count
    tick_time = pl.lit(start) + _TICK * interval
    received = simulate_cases(row_count, FIRST_CASE).with_columns(
        tick=pl.int_range(row_count) * tick_count // row_count
    )
    received = received.with_columns(accessioned_at=tick_time - timedelta(minutes=5))
    with study.workspace.ledger() as ledger:
        stored = {name: ledger.query(f"FROM {name}") for name in list_sealed_tables(ledger)}
        setup = ledger.query(
            f"SELECT actor, action FROM audit WHERE event <= {stored['decisions']['event'][0] - 2}"
        )
        templates = {name: rows.tail(1) for name, rows in stored.items()}
        templates["case batches"] = stored["batches"].filter(kind="cases").tail(1)
        tables = {name: rows.filter(pl.col("event") <= setup.height) for name, rows in stored.items()}
        generated = _generate_rows(
            study, ledger, received, tables["cases"].height, templates, interval, start
        )

    for name, rows in generated.items():
        rows = rows.with_columns(event=setup.height + 1 + _TICK * len(_ACTIONS) + pl.col("step"))
        rows = rows.sort("event", maintain_order=True).select(
            pl.selectors.by_name(tables[name].columns, require_all=False)
        )
        tables[name] = pl.concat([tables[name], rows], how="diagonal_relaxed").with_columns(
            key=pl.int_range(1, pl.len() + 1)
        )
    events = [
        (start - timedelta(days=1, seconds=-index), actor, action)
        for index, (actor, action) in enumerate(setup.iter_rows())
    ]
    events += [
        (start + tick * interval + timedelta(seconds=step), "benchmark", action)
        for tick in range(tick_count)
        for step, action in enumerate(_ACTIONS)
    ]
    tables["locks"] = _backdate_lock(tables["locks"], events[tables["locks"]["event"].item() - 1][0])
    _replace_ledger(study, tables, events)
    if has_archive:
        _write_archive(study, received, start, interval)
    score(study)  # verifies every row, and writes the outbox


def _generate_rows(
    study: Study,
    ledger: Ledger,
    received: pl.DataFrame,
    stored_count: int,
    templates: Tables,
    interval: timedelta,
    start: datetime,
) -> Tables:
    """Return the year's rows by table, each with its `tick` and the index of its action as `step`."""

    def fill_template(name: str, rows: pl.DataFrame, step: int) -> pl.DataFrame:
        constants = templates[name].drop(rows.columns, strict=False)
        return rows.join(constants, how="cross", maintain_order="left").with_columns(step=step)

    file_row = pl.int_range(2, pl.len() + 2).over("tick")
    received = received.with_columns(file_row=file_row, match_id="case_id", is_valid=pl.col("score") <= 1)
    accepted = received.filter("is_valid")
    identifiers = ("tick", "file_row", "match_id", "case_id")
    cases = accepted.select(
        *identifiers,
        "patient_id",
        "accessioned_at",
        pl.col("score").name.prefix("number:"),
        pl.col("site", "scanner").name.prefix("text:"),
    )
    cells = pl.struct(pl.col(CASE_COLUMNS).cast(pl.String)).struct.json_encode()
    quarantine = received.filter(~pl.col("is_valid")).select(*identifiers, "patient_id", cells=cells)
    decisions = decide_cases(
        study,
        read_all_locks(ledger)[0].lock,
        accepted.select("patient_id", "site", "scanner", "score", external=False),
        accepted.select("score", failure=pl.lit(None, pl.String)),
        # The template's outcomes may have raised the audit sample, and their event is not retained.
        read_controls(ledger, templates["decisions"]["event"].item()),
        read_audit_secret(ledger),
    ).with_columns(accepted["tick"], case_key=stored_count + pl.int_range(1, pl.len() + 1))

    unread_ids = accepted["case_id"].filter(~decisions["audited"].fill_null(True))
    reported_at = pl.lit(start) + _TICK * interval - timedelta(minutes=1)
    outcomes = (
        received.filter(~pl.col("case_id").is_in(unread_ids.implode()))
        .with_columns(_TICK + max(_OUTCOME_DELAY // interval, 1))
        .filter(received["tick"].max() >= _TICK)
        .with_columns(file_row=file_row)
        .select(*identifiers, pl.col("label") == 1, reported_at=reported_at, ranked_at=reported_at)
    )
    case_batches = received.group_by("tick").agg(received=pl.len(), accepted=pl.sum("is_valid"))
    outcome_batches = outcomes.group_by("tick").agg(received=pl.len(), accepted=pl.len())
    batches = pl.concat(
        [fill_template("case batches", case_batches, 0), fill_template("batches", outcome_batches, 1)],
        how="diagonal_relaxed",
    )
    return {
        "batches": batches.with_columns(
            quarantined=pl.col("received") - pl.col("accepted"),
            file_name=pl.format("{}-{}.csv", "kind", "tick"),
            file_sha256=pl.Series(hashlib.sha256(b"%d" % i).hexdigest() for i in range(batches.height)),
        ),
        "cases": fill_template("cases", cases, 0),
        "quarantine": fill_template("quarantine", quarantine, 0),
        "outcomes": fill_template("outcomes", outcomes, 1),
        "decisions": fill_template("decisions", decisions.drop(pl.selectors.by_dtype(pl.Null)), 2),
    }


def _backdate_lock(locks: pl.DataFrame, locked_at: datetime) -> pl.DataFrame:
    record = json.dumps(json.loads(locks["record"].item()) | {"locked_at": locked_at.isoformat()})
    return locks.with_columns(
        record=pl.lit(record), digest=pl.lit(hashlib.sha256(record.encode()).hexdigest())
    )


def _replace_ledger(study: Study, tables: Tables, events: list[tuple[datetime, str, str]]) -> None:
    """Store `tables` under a new chain of `events`, each of which is a time, an actor and an action."""
    seals: defaultdict[int, dict[str, object]] = defaultdict(dict)
    for name, rows in tables.items():
        counts, numbers = (column.to_list() for column in rows["event"].rle().struct.unnest())
        for event, count, digest in zip(numbers, counts, digest_row_groups(rows, counts), strict=True):
            seals[event][name] = {"rows": count, "sha256": digest}
    chain, head = [], GENESIS
    for event, (time, actor, action) in enumerate(events, 1):
        sealed, uptime = json.dumps(seals[event]), f"simulated-boot {time.timestamp():.2f}"
        head = digest_event(head, event, time, actor, action, sealed, uptime)
        chain.append((event, time, actor, action, sealed, head, uptime))
    columns = ["event", "recorded_at", "actor", "action", "seals", "digest", "uptime"]
    workspace = study.workspace
    with open_database(workspace.ledger_file) as database:
        for name, rows in (tables | {"audit": pl.DataFrame(chain, columns, orient="row")}).items():
            database.query(
                f"DELETE FROM {name}; CHECKPOINT; INSERT INTO {name} BY NAME FROM rows", {"rows": rows}
            )
    for path in (workspace.head_file, workspace.head_copy_file):
        path.write_text(f"{head}\n")


def _write_archive(study: Study, received: pl.DataFrame, start: datetime, interval: timedelta) -> None:
    for step, columns in enumerate([CASE_COLUMNS, ("case_id", "endpoint", "label", "reported_at")]):
        header, *lines = received.select(columns).write_csv().splitlines(keepends=True)
        offset = 0
        for tick, count in enumerate(received["tick"].rle().struct.field("len")):
            time = start + tick * interval + timedelta(seconds=step)
            directory = study.workspace.archive / "processed" / f"{time:%Y%m%dT%H%M%S.%fZ}"
            directory.mkdir(parents=True)
            (directory / f"file-{tick}.csv").write_text(header + "".join(lines[offset : offset + count]))
            offset += count


if __name__ == "__main__":
    create_year_workspace(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3] == "live", len(sys.argv) > 4)
