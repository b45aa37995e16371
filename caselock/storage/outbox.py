"""Writing the outbox's lists, and recalling released cases without reading the ledger.

A recall moves cases from `ruled-out.csv` to the worklist. It precedes every commit that could end a
release, so that the outbox never releases more than the ledger does, wherever a process is killed.
"""

import os
import shutil
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import polars as pl

from caselock.runtime.xlsx import build_workbook
from caselock.storage import case_index, faults
from caselock.storage.file_lock import hold_lock_if_free
from caselock.storage.files import write_private

if TYPE_CHECKING:
    from caselock.storage.ledger import Ledger
    from caselock.storage.workspace import Workspace

WORKLIST, WORKBOOK, RULED_OUT, RANKED = "worklist.csv", "worklist.xlsx", "ruled-out.csv", "ranked.csv"
RECALLED = "recalled*.csv"
"""The pattern of the former lists of rule-outs, where the worklist could not be rewritten."""
HAS_DETAILS = "SELECT EXISTS (FROM decisions WHERE details IS NOT NULL)"
"""Whether a file-reading scorer has decided any case. Only those decide the same case version twice."""
_RECOMMENDATIONS, _BOARD_PAGES = "recommendations.csv", "board"
_STAGED_SUFFIX = ".staged"
# Any table that is not listed here, including a future one, is assumed to affect the outbox.
_UNRELATED_TABLES = {
    "reader_protocols",
    "reader_protocol_cases",
    "erased_ids",
    "readmissions",
    "messages",
    "access_log",
    "shadow_decisions",
    "batches",
    "models",
    "members",
    "locks",
    "settings",
    "reader_studies",
    "reads",
}
_UNRELATED_CHANGES = ("unblinding", "audit", "retire")
_NEVER_RECALLING_TABLES = {"releases", "carried", "not_applicable", "outcome_dismissals"}


class SuspensionPendingError(Exception):
    """A suspension was requested after the content of a list had been computed."""


def list_rule_out_files(workspace: Workspace) -> list[Path]:
    """Return the outbox's lists of rule-outs: that of the reading, and one for each spared test."""
    return sorted(workspace.outbox.glob("ruled-out*.csv"))


def read_lists(workspace: Workspace) -> dict[str, bytes]:
    """Return the content of each CSV file in the outbox, by name."""
    lists = {}
    for path in workspace.outbox.glob("*.csv"):
        with suppress(FileNotFoundError):
            lists[path.name] = path.read_bytes()
    return lists


def digest_lists(lists: Mapping[str, bytes]) -> bytes:
    """Return a checksum of the names and contents of `lists`, which shows whether one was changed."""
    return repr(sorted((name, len(data), zlib.crc32(data)) for name, data in lists.items())).encode()


def write_list(workspace: Workspace, name: str, content: bytes) -> None:
    """Atomically replace the outbox file `name`, unless a suspension is pending.

    The caller holds the ledger exclusively. The file is staged before the check, and `recall_releases`
    deletes staged files after storing its request, so no interleaving can undo a suspension.

    Raises:
        SuspensionPendingError: Nothing was replaced.
    """
    workspace.outbox.mkdir(mode=0o700, exist_ok=True)
    staged = workspace.outbox / f".{name}{_STAGED_SUFFIX}"
    try:
        with open(staged, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if faults.read_suspension_requests(workspace):
            raise SuspensionPendingError
        staged.replace(workspace.outbox / name)
    except FileNotFoundError:
        raise SuspensionPendingError from None
    finally:
        staged.unlink(missing_ok=True)


def recall_releases(workspace: Workspace, rebuild_workbook: bool = True) -> None:
    """Move every ruled-out case to the worklist, and remove rankings and therapy advice.

    It needs no lock and no free disk space.

    Args:
        workspace: The workspace.
        rebuild_workbook: Write `worklist.xlsx` again. Otherwise it is deleted for the next refresh to write.
    """
    outbox = workspace.outbox
    for path in (*outbox.glob(f".*{_STAGED_SUFFIX}"), outbox / RANKED, outbox / _RECOMMENDATIONS):
        path.unlink(missing_ok=True)
    for path in list_rule_out_files(workspace):
        try:
            ruled_out = _read_list(path)
            if ruled_out is not None and ruled_out.height:
                worklist = _extend_worklist(outbox, ruled_out)
                (outbox / WORKBOOK).unlink(missing_ok=True)
                write_private(outbox / WORKLIST, worklist.write_csv().encode())
                write_private(path, ruled_out.clear().write_csv().encode())
                if rebuild_workbook:
                    write_private(outbox / WORKBOOK, build_workbook(worklist))
        except OSError, pl.exceptions.PolarsError:
            with suppress(FileNotFoundError):
                if path.read_bytes().count(b"\n") > 1:
                    path.replace(outbox / path.name.replace("ruled-out", "recalled", 1))
    shutil.rmtree(outbox / _BOARD_PAGES, ignore_errors=True)


def prepare_commit(ledger: Ledger, rows: Mapping[str, pl.DataFrame]) -> None:
    """Mark the outbox as out of date, and recall the cases whose release `rows` could end.

    Args:
        ledger: The ledger, held exclusively.
        rows: The rows about to be committed, by table.
    """
    workspace = ledger.workspace
    if "withdrawals" in rows and rows["withdrawals"].height:
        case_index.hide_patients(workspace, rows["withdrawals"]["patient_id"])
    tables = {name: frame for name, frame in rows.items() if frame.height and name not in _UNRELATED_TABLES}
    if "changes" in tables and tables["changes"]["kind"].is_in(_UNRELATED_CHANGES).all():
        del tables["changes"]
    if not tables:
        return None
    if (workspace.outbox / WORKLIST).exists() or (
        "changes" in tables and _is_mode_with_outbox(tables["changes"])
    ):
        if not faults.has_fault(workspace, "outbox"):  # an earlier fault keeps its alarm
            ledger.resources.enter_context(hold_lock_if_free(workspace.outbox_commit_file))
        faults.record_fault(workspace, "outbox")
    tables = {name: frame for name, frame in tables.items() if name not in _NEVER_RECALLING_TABLES}
    try:
        if (workspace.outbox / RULED_OUT).exists() and _has_known_scope(ledger, tables):
            return _recall_matching(ledger, tables)
    except OSError, pl.exceptions.PolarsError, SuspensionPendingError:
        pass
    return recall_releases(workspace, rebuild_workbook=False)


def _has_known_scope(ledger: Ledger, tables: Mapping[str, pl.DataFrame]) -> bool:
    """Return whether the rows can affect only the cases or patients that they name."""
    for name, frame in tables.items():
        if "match_id" not in frame and name not in ("decisions", "withdrawals"):
            return False
        # An outcome that matches no case withholds the cases whose ids resemble its own.
        outcomes = frame.filter(kind="outcomes") if name == "quarantine" else frame
        if name in ("outcomes", "quarantine") and ledger.value(
            "SELECT EXISTS (FROM incoming ANTI JOIN cases USING (match_id))",
            incoming=outcomes.select("match_id"),
        ):
            return False
    return True


def _is_mode_with_outbox(changes: pl.DataFrame) -> bool:
    return not changes.filter(pl.col("value") != "silent", kind="mode").is_empty()


def _recall_matching(ledger: Ledger, tables: Mapping[str, pl.DataFrame]) -> None:
    workspace, outbox = ledger.workspace, ledger.workspace.outbox
    if "decisions" in tables and not ledger.value(HAS_DETAILS):
        tables = {name: frame for name, frame in tables.items() if name != "decisions"}
    if not tables:
        return
    rule_out_names = [path.name for path in list_rule_out_files(workspace)]
    for name in (*rule_out_names, RANKED, _RECOMMENDATIONS):
        try:
            content = (outbox / name).read_bytes()
        except FileNotFoundError:
            continue
        ids = pl.read_csv(content, columns=["case_id", "patient_id"], infer_schema=False)
        if ids.is_empty() or not (affected := _match_rows(ledger, ids, tables)).any():
            continue
        listed = pl.read_csv(content, infer_schema=False)
        if name in rule_out_names:
            (outbox / WORKBOOK).unlink(missing_ok=True)
            worklist = _extend_worklist(outbox, listed.filter(affected))
            write_list(workspace, WORKLIST, worklist.write_csv().encode())
        write_list(workspace, name, listed.filter(~affected).write_csv().encode())
        if name == _RECOMMENDATIONS:
            for page in listed.filter(affected)["page"]:
                (outbox / _BOARD_PAGES / Path(page).name).unlink(missing_ok=True)


def _match_rows(ledger: Ledger, listed: pl.DataFrame, tables: Mapping[str, pl.DataFrame]) -> pl.Series:
    """Return, for each row of an outbox list, whether the new rows concern its case or patient."""

    def match_ids(column: str, ids: pl.Series) -> pl.Expr:
        # The CSV writer prefixes an apostrophe to text that a spreadsheet would run as a formula.
        normalized = ids.cast(pl.String).str.to_uppercase().str.strip_chars_start("'")
        return pl.col(column).str.to_uppercase().str.strip_chars_start("'").is_in(normalized.implode())

    conditions = [pl.col("case_id").is_null()]
    for name, frame in tables.items():
        if name == "withdrawals":
            conditions.append(match_ids("patient_id", frame["patient_id"]))
        elif name != "decisions":
            conditions.append(match_ids("case_id", frame["match_id"]))
        else:
            decided = ledger.query(
                """SELECT match_id FROM incoming JOIN cases ON cases.key = case_key""",
                incoming=frame.select("case_key"),
            )
            conditions.append(match_ids("case_id", decided["match_id"]))
    return listed.select(pl.any_horizontal(conditions).fill_null(False)).to_series()


def _read_list(path: Path) -> pl.DataFrame | None:
    try:
        return pl.read_csv(path.read_bytes(), infer_schema=False)
    except FileNotFoundError:
        return None


def _extend_worklist(outbox: Path, recalled: pl.DataFrame) -> pl.DataFrame:
    additions = recalled.select(pl.lit("review").alias("list"), pl.exclude("spares"))
    worklist = _read_list(outbox / WORKLIST)
    if worklist is None:
        return additions
    additions = additions.join(worklist, on=["case_id", "endpoint"], how="anti", maintain_order="left")
    return pl.concat([worklist, additions], how="diagonal")
