"""What live mode releases: the cases to read, and the cases that need no reading."""

import logging
import shutil
from collections.abc import Container, Iterable
from contextlib import suppress
from datetime import datetime, timedelta
from itertools import chain

import polars as pl

from caselock.reports.spreadsheet import to_csv, to_xlsx
from caselock.runtime.step_logging import describe_error, log_event, log_step
from caselock.storage import faults
from caselock.storage.audit import check_files
from caselock.storage.controls import (
    Controls,
    read_controls,
    read_withdrawn_patients,
    record_pending_suspension,
)
from caselock.storage.derived_files import is_caching_enabled
from caselock.storage.derived_results import DerivedResult
from caselock.storage.ledger import Ledger, overwrite_small_file
from caselock.storage.locks import read_lock_roles
from caselock.storage.outbox import (
    RANKED,
    RECALLED,
    RULED_OUT,
    WORKBOOK,
    WORKLIST,
    SuspensionPendingError,
    digest_lists,
    list_rule_out_files,
    read_lists,
    recall_releases,
    write_list,
)
from caselock.storage.quarantine_history import read_quarantine_history
from caselock.storage.workspace import Workspace
from caselock.tasks.ingestion.withheld import list_withheld_cases
from caselock.tasks.monitoring.snapshot import Expiry
from caselock.tasks.scoring.removed_endpoints import find_removed_vetoes
from caselock.tasks.scoring.rule_out_lists import (
    CASE_COLUMNS,
    RECEIVED,
    get_list_name,
    get_spared,
    read_open_endpoint_cases,
    require_all_endpoints,
)
from caselock.tasks.study import Study
from caselock.tasks.therapy.board import release_recommendations

LISTS = pl.Enum(["rule_in", "review", "second_review", "not_scored", "quarantined"])

_logger = logging.getLogger(__name__)


@log_step("refresh outbox")
def refresh_outbox(study: Study, ledger: Ledger) -> None:
    """Rewrite the outbox from the ledger. A case leaves it when its outcome arrives.

    A pending suspension is recorded first. If the outbox cannot be written, every release is recalled and
    an alarm is raised, but no error: whatever the caller has committed stands.

    Raises:
        IntegrityError: The ledger fails verification.
    """
    ledger.require_intact()
    workspace = study.workspace
    while True:
        record_pending_suspension(ledger)
        try:
            _write_outbox(study, ledger)
        except SuspensionPendingError:
            continue
        except OSError as error:
            recall_releases(workspace)
            faults.record_fault(workspace, "outbox", f"It could not be written: {error.strerror}.")
            _logger.warning(
                "The ledger is up to date, but the outbox could not be written (%s), so nothing is released. "
                "Correct that, and run `caselock score`.",
                describe_error(error),
            )
            return
        if not faults.read_suspension_requests(workspace):
            break
    for fault in ("outbox", "ledger-lock", "ledger-write"):
        faults.clear_fault(workspace, fault)


def _write_outbox(study: Study, ledger: Ledger) -> None:
    workspace, outbox, controls = study.workspace, study.workspace.outbox, read_controls(ledger)
    with suppress(OSError):
        overwrite_small_file(workspace.mode_file, controls.mode.ljust(len("suspended")).encode())
    if controls.mode == "silent":
        _delete_other_lists(workspace, ())
        (outbox / WORKBOOK).unlink(missing_ok=True)
        _release_heatmaps(study, [])
        release_recommendations(study, ledger, [])
        return

    if file_problems := check_files(ledger, locked_only=True):
        _logger.warning(
            "Nothing is released, because a stored file is missing or changed. Run `caselock verify`."
        )
    is_releasing = controls.mode == "live" and not file_problems
    # Heatmaps and therapy advice depend on files outside the ledger.
    has_other_inputs = workspace.heatmaps.is_dir() or any(p.gives_advice for p in study.policies.values())
    is_stored = is_caching_enabled(ledger) and not has_other_inputs
    now, settings = ledger.get_current_time(), study.settings.model_dump_json()
    written = DerivedResult(ledger, "outbox", f"{is_releasing} {settings}", now)
    digest = written.read() if is_stored and (outbox / WORKBOOK).exists() else None
    if digest is None or digest != digest_lists(read_lists(workspace)):
        lists, expiry = _write_lists(study, ledger, controls, is_releasing, now)
        if is_stored:
            written.write(digest_lists(lists), expiry.time)


def _write_lists(
    study: Study, ledger: Ledger, controls: Controls, is_releasing: bool, now: datetime
) -> tuple[dict[str, bytes], Expiry]:
    """Write the lists as of `now`. Return them by name, and when the worklist's next case becomes overdue."""
    workspace, outbox, expiry = study.workspace, study.workspace.outbox, Expiry()
    roles, endpoints = read_lock_roles(ledger), study.settings.endpoints
    vetoed = set(chain(*find_removed_vetoes(study, ledger, controls, roles).values()))
    cases = pl.concat(
        read_open_endpoint_cases(study, ledger, controls, roles, name, is_releasing and name not in vetoed)
        for name in endpoints
    )
    endpoints_by_list: dict[str, list[str]] = {RULED_OUT: []}
    for name in endpoints:
        if spared := get_spared(study, roles, name):
            endpoints_by_list.setdefault(get_list_name(spared), []).append(name)
    cases = require_all_endpoints(ledger, cases, {n: e for n, e in endpoints_by_list.items() if e})
    if (withheld := list_withheld_cases(study, ledger)).height:
        cases = (
            cases.with_columns(match_id=pl.col("case_id").str.to_uppercase())
            .join(withheld, on="match_id", how="left", maintain_order="left")
            .with_columns(
                released=pl.col("released") & pl.col("note").is_null(), failure=pl.coalesce("failure", "note")
            )
        )
    advised = cases.filter("advised")["decision_id"].drop_nulls()
    release_recommendations(study, ledger, advised.to_list())
    zone = pl.col("zone")
    overdue_after = timedelta(study.settings.monitoring.overdue_days)
    overdue, unreleased = (
        now - overdue_after > RECEIVED,
        cases.filter(~pl.col("released"), ~pl.col("only_ranked")),
    )
    expiry.limit_to(unreleased.select(RECEIVED.filter(~overdue).min()).item(), overdue_after)
    to_read = unreleased.select(
        # No score and no reason: an audited rule-out must look like any other review.
        pl.when(zone.is_null())
        .then(pl.lit("not_scored"))
        .when(zone == "rule_in")
        .then(zone)
        .when("second_review")
        .then(pl.lit("second_review"))
        .otherwise(pl.lit("review"))
        .alias("list"),
        *CASE_COLUMNS,
        overdue=overdue,
        note=pl.when((zone == "rule_in") & pl.col("second_review"))
        .then(pl.lit("Also a second review."))
        .otherwise("failure"),
        heatmap=pl.col("decision_id").cast(pl.String),
    )
    released = _release_heatmaps(study, to_read["heatmap"].drop_nulls())
    link = pl.when(pl.col("heatmap").is_in(released)).then(pl.format("heatmaps/{}", "heatmap"))
    to_read = (
        to_read.with_columns(heatmap=link) if study.workspace.heatmaps.is_dir() else to_read.drop("heatmap")
    )
    worklist = (
        pl.concat([to_read, _list_quarantined_cases(ledger)], how="diagonal_relaxed")
        .sort(pl.col("list").cast(LISTS), "accessioned_at", "case_id", "endpoint", nulls_last=True)
        .with_columns(pl.col("accessioned_at").dt.convert_time_zone(study.settings.study.time_zone))
    )
    ruled_out = (
        cases.filter("released")
        .select(*CASE_COLUMNS, "spares", "list_name")
        .sort("accessioned_at", "case_id", "endpoint")
    )
    note, lists = study.settings.study.data_note, {}
    for name in endpoints_by_list:
        columns = CASE_COLUMNS if name == RULED_OUT else (*CASE_COLUMNS, "spares")
        lists[name] = to_csv(ruled_out.filter(list_name=name).select(columns), note)
    lists[WORKLIST] = to_csv(worklist, note)
    if is_releasing and any(policy.ranked_list is not None for policy in study.policies.values()):
        ranked = cases.drop_nulls("rank").select(*CASE_COLUMNS, list="rank")
        lists[RANKED] = to_csv(ranked.sort("endpoint", "list", "accessioned_at", "case_id"), note)
    # The workbook is slow to make, and most scheduled runs change nothing.
    workbook, plain = outbox / WORKBOOK, outbox / WORKLIST
    if not (plain.exists() and plain.read_bytes() == lists[plain.name]):
        workbook.unlink(missing_ok=True)
    for name, content in lists.items():
        write_list(workspace, name, content)
    _delete_other_lists(workspace, lists)
    if not workbook.exists():
        write_list(workspace, WORKBOOK, to_xlsx(worklist, note))
    log_event("outbox written", mode=controls.mode, worklist=worklist.height, ruled_out=ruled_out.height)
    return lists, expiry


def _delete_other_lists(workspace: Workspace, current_names: Container[str]) -> None:
    outbox = workspace.outbox
    for path in (*list_rule_out_files(workspace), *outbox.glob(RECALLED), outbox / RANKED, outbox / WORKLIST):
        if path.name not in current_names:
            path.unlink(missing_ok=True)


def _release_heatmaps(study: Study, decisions: Iterable[str]) -> list[str]:
    """Copy the heatmaps of `decisions`, audited rule-outs included, to the outbox, and delete any others."""
    source_directory, outbox = study.workspace.heatmaps, study.workspace.outbox / "heatmaps"
    selected = (
        [name for name in decisions if (source_directory / name).is_dir()]
        if source_directory.is_dir()
        else []
    )
    present = {directory.name for directory in outbox.glob("*") if directory.is_dir()}
    for name in present.difference(selected):
        shutil.rmtree(outbox / name)
    for name in set(selected) - present:
        shutil.copytree(source_directory / name, outbox / "copying", dirs_exist_ok=True).rename(outbox / name)
    return selected


def _list_quarantined_cases(ledger: Ledger) -> pl.DataFrame:
    if not ledger.has_rows("quarantine"):
        return pl.DataFrame(schema=dict.fromkeys(("case_id", "list", "patient_id", "note"), pl.String))
    patient = pl.col("cells").str.json_path_match("$.patient_id")
    withdrawn = patient.str.to_uppercase().is_in(read_withdrawn_patients(ledger).implode()).fill_null(False)
    return (
        read_quarantine_history(ledger, only_open=True)
        .filter(
            ~withdrawn,
            pl.col("cohort").fill_null("prospective") == "prospective",
            kind="cases",
        )
        .select(
            "case_id",
            list=pl.lit("quarantined"),
            patient_id=patient,
            note=pl.format("{}, row {}: {}", "file", "row", "reason"),
        )
    )
