"""Ingestion of a table of outcomes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import polars as pl

from caselock.errors import CaselockError, FileError
from caselock.intake.cells import ROW
from caselock.intake.frames import TableInput, resolve_table
from caselock.intake.headers import ColumnRequest, MissingColumnsError
from caselock.intake.table import Table, quote_cell, read_table, require_closed_file, select_problems
from caselock.intake.validation import build_suite
from caselock.policies import build_policy
from caselock.reports.formats import format_count
from caselock.runtime.names import join_names
from caselock.runtime.step_logging import BATCH_COUNTS, log_step
from caselock.schemas.columns import Column
from caselock.schemas.records import BatchSummary
from caselock.storage import batches, locks, outcomes
from caselock.storage.controls import read_controls
from caselock.storage.ledger import Ledger
from caselock.storage.unmatched import count_unmatched_rows, read_unmatched_outcomes
from caselock.tasks.ingestion.batch import AMENDS, IDENTITY_COLUMNS, Batch
from caselock.tasks.monitoring.stopping_rule import apply_stopping_rule
from caselock.tasks.scoring.outbox_deferral import request_outbox_refresh
from caselock.tasks.scoring.worklist import refresh_outbox
from caselock.tasks.signature import validate_signature
from caselock.tasks.study import Study

_CONTENT = ("label", "label_class", "time", "received", "rcb")
_POLICY_COLUMNS = {"time": pl.Float64(), "received": pl.String(), "rcb": pl.Float64()}
_REPORT = (*IDENTITY_COLUMNS["outcomes"], "reported_at")
_DISAGREES = "Another new row says something else about this case. Send the report that stands by itself."


@log_step("ingest outcomes", *BATCH_COUNTS, skipped_on=(MissingColumnsError,))
def ingest_outcomes(
    study: Study,
    path: TableInput,
    *,
    by: str | None = None,
    before_append: Callable[[Ledger, Batch], None] | None = None,
) -> BatchSummary:
    """Validate a table of outcomes, and store those that are new or amended.

    An outcome may arrive before its case. Until then it raises the `unmatched-outcome` alarm.

    Args:
        study: The study that receives the outcomes.
        path: A file, or a pandas or polars frame.
        by: The name under which the event is recorded. Default: the system's user.
        before_append: Called with the ledger held, just before the commit. If it raises, no row is stored.

    Returns:
        The counts of accepted, repeated, quarantined and unmatched rows.

    Raises:
        FileError: The table cannot be read, or is still being written.
        CaselockError: The settings give a locked endpoint's labels another meaning.
    """
    batch = _validate_outcomes(study, path)
    with study.workspace.ledger() as ledger:
        unmatched_count = _compare_outcomes(study, ledger, batch)
        rows = batch.accepted_rows.select(*_REPORT, "case_id", *_CONTENT, "ranked_at", file_row=ROW)
        if before_append:
            before_append(ledger, batch)
        summary = batch.append_to_ledger(ledger, {"outcomes": rows}, by)
        # A released rule-out is acted on at once, so its recall cannot wait for the next scoring.
        if read_controls(ledger).mode == "live":
            for name in batch.valid_rows["endpoint"].unique().sort():
                apply_stopping_rule(study, ledger, name)
        request_outbox_refresh(study, ledger)
    return summary.model_copy(update={"unmatched_outcomes": unmatched_count})


@log_step("preview outcomes", skipped_on=(FileError,))
def preview_outcomes(study: Study, path: TableInput) -> tuple[Batch, BatchSummary]:
    """Return the batch and the summary that `ingest_outcomes` gives for `path`, and store nothing."""
    batch = _validate_outcomes(study, path)
    with study.workspace.ledger(read_only=True) as ledger:
        unmatched_count = _compare_outcomes(study, ledger, batch)
        return batch, batch.predict_summary(ledger).model_copy(update={"unmatched_outcomes": unmatched_count})


def _validate_outcomes(study: Study, path: TableInput) -> Batch:
    require_closed_file(path := resolve_table(path))
    return Batch.validate_rows(
        "outcomes", _read_outcomes(study, path), build_suite(_build_outcome_columns(study))
    )


def _compare_outcomes(study: Study, ledger: Ledger, batch: Batch) -> int:
    """Set the `accepted_rows` of `batch`, and return how many of them match no case."""
    _check_label_meaning(study, ledger)
    batch.discard_erased_rows(ledger)
    stored = outcomes.read_outcome_versions(ledger, batch.valid_rows["match_id"])
    same_report = stored.unique(_REPORT, keep="last").select(*_REPORT, pl.col(_CONTENT).name.prefix("old_"))
    changed = pl.any_horizontal(pl.col(name).ne_missing(pl.col(f"old_{name}")) for name in _CONTENT)
    latest_reports = stored.group_by(IDENTITY_COLUMNS["outcomes"]).agg(
        pl.col("event").max(), latest=pl.col("ranked_at").max()
    )
    new = (
        batch.valid_rows.join(same_report, on=_REPORT, how="left", nulls_equal=True, maintain_order="left")
        .join(latest_reports, on=IDENTITY_COLUMNS["outcomes"], how="left", maintain_order="left")
        .filter(changed)
    )
    new = _refuse_disagreeing(ledger, batch, _refuse_ambiguous(ledger, batch, new))
    batch.drop_known_invalid_rows(ledger)
    accepted = new.filter(~batch.is_amended_since(pl.col("event"))).with_columns(
        ranked_at=_compute_ranking_time(study.settings.study.time_zone, ledger.get_current_time())
    )
    if older_count := accepted.filter(pl.col("ranked_at") < pl.col("latest")).height:
        batch.notes.append(
            f"{older_count:,} outcomes are older than a stored report, and the later one stands."
        )
    if unmatched_count := count_unmatched_rows(ledger, accepted["match_id"]):
        batch.notes.append(
            f"Matching no stored case: {format_count(unmatched_count, 'outcome')}. Each counts once its "
            "case arrives. `caselock export unmatched FILE.csv` lists likely matches."
        )
    batch.accepted_rows = accepted.with_columns(pl.col("event").is_not_null().alias(AMENDS))
    return unmatched_count


@log_step("dismiss outcomes", count_name="rows")
def dismiss_outcomes(study: Study, outcome_ids: Sequence[int] | None, by: str, reason: str) -> int:
    """Close stored outcomes that will never match a case. One still counts if its case arrives after all.

    Args:
        study: The study that holds the outcomes.
        outcome_ids: Values of `outcome_id` in the export of unmatched outcomes, or None for all of them.
        by: The name of the person responsible.
        reason: Why they will not match.

    Returns:
        The number of outcomes that were closed.

    Raises:
        CaselockError: `by` or `reason` is empty, or an id is not that of an unmatched outcome.
    """
    by, reason = validate_signature(by, reason)
    with study.workspace.ledger() as ledger:
        open_ids = set(read_unmatched_outcomes(ledger, outcomes.get_last_event(ledger))["outcome_id"])
        requested_ids = open_ids if outcome_ids is None else set(outcome_ids)
        if unknown_ids := requested_ids - open_ids:
            raise CaselockError(
                f"No unmatched outcome has the outcome_id {min(unknown_ids)}.\n"
                "The ids are in the first column of `caselock export unmatched FILE.csv`."
            )
        if requested_ids:
            rows = pl.DataFrame({"outcome_key": sorted(requested_ids), "note": reason})
            ledger.append("dismiss outcomes", {"outcome_dismissals": rows}, actor=by)
            refresh_outbox(study, ledger)
    return len(requested_ids)


def _refuse_ambiguous(ledger: Ledger, batch: Batch, new: pl.DataFrame) -> pl.DataFrame:
    """Quarantine the `new` outcomes whose case_id has two patients, and return the others."""
    reused_ids = batches.find_reused_ids(ledger, outcomes.get_last_event(ledger))
    is_ambiguous = pl.col("match_id").is_in(reused_ids.implode())
    if (ambiguous := new.filter(is_ambiguous)).height:
        reason = "Two patients have this case_id. Resolve the quarantined case, then send this outcome again."
        batch.quarantine_rows(ambiguous[ROW], "ambiguous-outcome", "case_id has one patient", reason)
    return new.filter(~is_ambiguous)


def _refuse_disagreeing(ledger: Ledger, batch: Batch, new: pl.DataFrame) -> pl.DataFrame:
    """Quarantine new reports of one case that disagree, and return the other `new` rows.

    A cumulative export may repeat a stored report beside its amendment. Once a person has sent the valid
    report alone, the next export must not bring the other one as its amendment.
    """
    if batch.valid_rows["match_id"].n_unique() == batch.valid_rows.height:
        return new
    disagree = pl.struct(_CONTENT).n_unique().over(IDENTITY_COLUMNS["outcomes"]) > 1
    quarantined_reports = batches.find_quarantined_reports(ledger, "disagreeing-reports")
    repeated = batch.valid_rows.filter(disagree).join(
        quarantined_reports, on=_REPORT, how="semi", nulls_equal=True
    )
    agreeing = new.join(repeated, on=ROW, how="anti", maintain_order="left").filter(~disagree)
    if agreeing.height < new.height:
        batch.quarantine_rows(
            new.join(agreeing, on=ROW, how="anti")[ROW],
            "disagreeing-reports",
            "a case's new reports agree",
            _DISAGREES,
        )
    return agreeing


def _check_label_meaning(study: Study, ledger: Ledger) -> None:
    """Outcomes outlive locks, so a label with a changed meaning would be counted against earlier
    decisions.
    """
    for name, stored in locks.read_current_locks(ledger).items():
        question = build_policy(stored.lock.settings).question
        if name in study.policies and study.policies[name].question != question:
            raise CaselockError(
                f"{name} was locked as '{question}', so no outcome was taken.\n"
                "Change it back in caselock.toml. Another question needs an endpoint of its own."
            )


def _compute_ranking_time(time_zone: str, now: datetime) -> pl.Expr:
    """Return the time by which a report is ranked against the `latest` stored one.

    It is capped at the time of arrival, so that a mistyped year cannot outrank later amendments. A date
    without a time ties with an earlier file's report of the same day.
    """
    reported = pl.min_horizontal("reported_at", pl.lit(now))
    local, latest = (time.dt.convert_time_zone(time_zone) for time in (reported, pl.col("latest")))
    bare_date_of_same_day = (local.dt.time() == pl.time(0)) & (local.dt.date() == latest.dt.date())
    return pl.when(bare_date_of_same_day).then("latest").otherwise(reported)


def _build_outcome_columns(study: Study) -> list[Column]:
    undated = study.settings.intake.undated
    endpoints = study.settings.endpoints
    declared = [column for policy in study.policies.values() for column in policy.outcome_columns]
    return [
        Column(name="case_id", kind="id", required=True),
        Column(name="endpoint", kind="category", required=True, optional=len(endpoints) == 1),
        Column(name="label", kind="category", required=True),
        Column(name="reported_at", kind="time", required=not undated, optional=undated),
        # A file may lack a column that only some endpoints have.
        *(
            column
            if declared.count(column) == len(endpoints)
            else column.model_copy(update={"optional": True})
            for column in dict.fromkeys(declared)
        ),
    ]


def build_outcome_request(study: Study) -> ColumnRequest:
    """Return the columns to read from an outcome file, with the study's header mapping."""
    remedy = (
        'Map it under [intake.outcomes] in caselock.toml, as in label = "Diagnosis". If the file has no '
        "dates, set undated = true under [intake]."
    )
    mapping = {str(name): header for name, header in study.settings.intake.outcomes.items()}
    return ColumnRequest(_build_outcome_columns(study), mapping, remedy)


def _read_outcomes(study: Study, path: Path) -> Table:
    """Read `path`, resolving endpoint names and converting labels to booleans by each endpoint's
    spellings.
    """
    settings = study.settings
    table = read_table(path, build_outcome_request(study), settings.intake, settings.study.time_zone)

    names = list(settings.endpoints)
    endpoint_text, spelling = pl.col("endpoint"), pl.col("label")
    if len(names) == 1 and not table.text["endpoint"].count():
        endpoint = pl.lit(names[0])
    else:
        known = {name: name for name in names} | {name.replace("_", ""): name for name in names}
        compact_name = endpoint_text.str.replace_all(r"[ _-]", "")
        endpoint = pl.coalesce(
            name.replace_strict(known, default=None) for name in (endpoint_text, compact_name)
        )
    values = table.values.with_columns(endpoint.alias("#endpoint"))

    unknown = quote_cell(endpoint_text, "endpoint") + pl.lit(f"is not one of: {join_names(names)}.")
    condition = endpoint_text.is_not_null() & pl.col("#endpoint").is_null()
    problems = [
        table.problems,
        select_problems(values, condition, "endpoint", "endpoint is a known value", unknown),
    ]
    truths = []
    for name, spellings in ((name, endpoint.labels.truth) for name, endpoint in settings.endpoints.items()):
        is_endpoint = pl.col("#endpoint") == name
        truths.append(pl.when(is_endpoint).then(spelling.replace_strict(spellings, default=None)))
        reason = quote_cell(spelling, "label") + pl.lit(
            f"is not one of: {join_names(list(spellings))}. "
            f"Add it under [endpoints.{name}.labels] if it is a result."
        )
        condition = is_endpoint & ~spelling.is_in(list(spellings))
        problems.append(select_problems(values, condition, "label", "label is a known value", reason))
    # A row whose endpoint is unknown is quarantined for that alone: its label is not missing.
    label = pl.coalesce(*truths, pl.when(pl.col("#endpoint").is_null() & spelling.is_not_null()).then(True))
    classes = (
        pl.when(pl.col("#endpoint") == name).then(spelling.replace_strict(class_of, default=None))
        for name, endpoint in settings.endpoints.items()
        if (class_of := endpoint.labels.class_of)
    )
    values = values.with_columns(
        endpoint="#endpoint", label=label, label_class=pl.coalesce(*classes, pl.lit(None, pl.String))
    )
    table = replace(table, values=values.drop("#endpoint"), problems=pl.concat(problems))
    return _parse_policy_columns(study, table)


def _parse_policy_columns(study: Study, table: Table) -> Table:
    """Let each endpoint's policy parse its rows. In any other endpoint's row, its cells are not read."""
    values, problems = table.values, table.problems
    for column, dtype in _POLICY_COLUMNS.items():
        readers = [
            name
            for name, policy in study.policies.items()
            if column in {c.name for c in policy.outcome_columns}
        ]
        if not readers:
            values = values.with_columns(pl.lit(None, dtype).alias(column))
            continue
        is_read = pl.col("endpoint").is_in(readers)
        read_rows = values.filter(is_read)[ROW].implode()
        problems = problems.filter(pl.col("column").ne_missing(column) | pl.col(ROW).is_in(read_rows))
        values = values.with_columns(pl.when(is_read).then(column))
    for name, policy in study.policies.items():
        values, policy_problems = policy.parse_outcomes(values, pl.col("endpoint") == name)
        problems = pl.concat([problems, *policy_problems])
    return replace(table, values=values, problems=problems)
