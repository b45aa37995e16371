"""Which amendments, late outcomes and new cases moved the monitoring figures between two moments."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import get_args

import polars as pl
from pydantic import AwareDatetime, BaseModel, ValidationError

from caselock.errors import CaselockError
from caselock.policies import build_policy
from caselock.runtime.step_logging import log_step
from caselock.schemas.change_attribution import (
    Cause,
    ChangeAttribution,
    EndpointAttribution,
    Figures,
    LockAttribution,
    Rates,
    Step,
)
from caselock.schemas.lock import StoredLock
from caselock.schemas.monitoring import Evidence
from caselock.storage.ledger import Ledger
from caselock.tasks.governance.export import log_access
from caselock.tasks.monitoring.counting import read_counted_decisions
from caselock.tasks.monitoring.performance import estimate_rates
from caselock.tasks.monitoring.report import build_monitoring
from caselock.tasks.monitoring.snapshot import (
    Snapshot,
    find_event_span,
    format_timestamp,
    parse_time,
    take_snapshot,
)
from caselock.tasks.report_files import publish_report
from caselock.tasks.study import Study

_COUNTED = pl.col("counted_as") != "replaced"


class Baseline(BaseModel):
    """The moment to compare with. An earlier report's JSON has these fields, an audit's with its period."""

    as_of: AwareDatetime
    start: AwareDatetime | None = None
    end: AwareDatetime | None = None
    ledger_head: str | None = None


def read_baseline(study: Study, text: str) -> Baseline:
    """Return the time to compare with, from `text`: a time, or the path of a monitoring or audit report.

    Raises:
        CaselockError: It is neither.
    """
    path = Path(text)
    if path.suffix.lower() not in (".json", ".html", ".htm"):
        if (time := parse_time(study, text)) is None:
            raise CaselockError("Nothing to compare with.\nGive a time or an earlier report with --since.")
        return Baseline(as_of=time)
    try:
        earlier = Baseline.model_validate_json(path.with_suffix(".json").read_bytes())
    except ValidationError, FileNotFoundError:
        raise CaselockError(
            f"{path.with_suffix('.json')} is not the JSON of a monitoring or audit report.\n"
            "Give the time at the top of that report instead."
        ) from None
    # An audit without an end runs up to its own moment, and is followed by new cases.
    return earlier.model_copy(update={"end": None}) if earlier.end == earlier.as_of else earlier


def attribute_changes(study: Study, earlier: Baseline, as_of: datetime | None = None) -> ChangeAttribution:
    """Return what changed the monitoring figures between `earlier` and `as_of`, which defaults to now.

    Raises:
        CaselockError: `earlier` is the later time or from another ledger, or nothing was locked.
    """
    with study.workspace.ledger() as ledger:
        then, now = _take_snapshots(study, ledger, earlier, as_of)
        verdicts = {
            endpoint.endpoint: endpoint.verdict
            for endpoint in build_monitoring(ledger, then).endpoints
            if endpoint.periods
        }
        report = build_monitoring(ledger, now)
        locks = [
            (comparison.stored.lock.endpoint, comparison.apply_steps())
            for comparison in _compare_locks(ledger, then, now, earlier)
        ]
    return ChangeAttribution(
        **report.model_dump(include={"study", "data_note", "time_zone", "mode", "as_of", "ledger_head"}),
        since=then.time,
        start=earlier.start,
        end=earlier.end,
        endpoints=tuple(
            EndpointAttribution(
                endpoint=endpoint.endpoint,
                verdict_before=verdicts.get(endpoint.endpoint),
                verdict=endpoint.verdict,
                locks=tuple(movement for name, movement in locks if name == endpoint.endpoint),
            )
            for endpoint in report.endpoints
            if endpoint.periods
        ),
        changes=tuple(change for change in now.controls.changes if change.event > then.event),
    )


@log_step("report changes")
def write_attribution(
    study: Study, earlier: Baseline, as_of: datetime | None = None
) -> tuple[ChangeAttribution, Path]:
    """Write `attribute_changes`'s report as a page with its JSON beside it. Return the report and the
    page.
    """
    from caselock.reports.change_attribution import render_attribution

    report = attribute_changes(study, earlier, as_of)
    page = (
        study.workspace.reports
        / f"changes-since-{format_timestamp(report.since)}-as-of-{format_timestamp(report.as_of)}.html"
    )
    return report, publish_report(page, report, render_attribution(report))


@log_step("export changed cases", count_name="rows")
def list_changed_cases(
    study: Study,
    earlier: Baseline,
    as_of: datetime | None = None,
    by: str | None = None,
    reason: str | None = None,
) -> pl.DataFrame:
    """Return the cases behind each step of `attribute_changes`, except withdrawn ones. The access is
    logged.
    """
    with study.workspace.ledger() as ledger:
        then, now = _take_snapshots(study, ledger, earlier, as_of)
        log_access(ledger, "export of changes", by, reason)
        return pl.concat(
            comparison.causes.filter(pl.col("cause") != "withdrawals").select(
                "case_id",
                pl.lit(comparison.stored.lock.endpoint).alias("endpoint"),
                pl.lit(comparison.stored.lock_id).alias("lock_id"),
                *("cause", "zone_before", "zone", "label_before", "label", "counted_as_before", "counted_as"),
            )
            for comparison in _compare_locks(ledger, then, now, earlier)
        )


def _take_snapshots(
    study: Study, ledger: Ledger, earlier: Baseline, as_of: datetime | None
) -> tuple[Snapshot, Snapshot]:
    if earlier.ledger_head and not ledger.contains_digest(earlier.ledger_head):
        raise CaselockError("That report was not made from this workspace's ledger.\nCheck -w and --since.")
    then, now = take_snapshot(study, ledger, earlier.as_of), take_snapshot(study, ledger, as_of)
    if earlier.as_of > now.time:
        raise CaselockError("--since is the later of the two moments.\nGive an earlier one.")
    if not now.locks:
        raise CaselockError("Nothing was locked by then, so there are no figures to compare.")
    return then, now


@dataclass(frozen=True)
class _Comparison:
    """One lock's decisions as they were counted at each moment, and the `cause` of each case that differs."""

    stored: StoredLock
    is_new: bool
    before: pl.DataFrame
    after: pl.DataFrame
    causes: pl.DataFrame

    def apply_steps(self) -> LockAttribution:
        steps, rows = [], self.before
        for cause in get_args(Cause):
            if (cases := self.causes.filter(cause=cause)["match_id"]).len():
                moved = pl.col("match_id").is_in(cases.implode())
                rows = pl.concat([rows.filter(~moved), self.after.filter(moved)])
                steps.append(Step(cause=cause, cases=cases.len(), figures=self._compute_figures(rows)))
        return LockAttribution(
            lock_id=self.stored.lock_id,
            before=None if self.is_new else self._compute_figures(self.before),
            steps=tuple(steps),
            after=self._compute_figures(self.after),
        )

    def _compute_figures(self, decisions: pl.DataFrame) -> Figures:
        cases = decisions.filter(_COUNTED).with_columns(patient=pl.col("patient_id").rank("dense"))
        largest = decisions.select(pl.col("weight").max()).item()
        return Figures(
            cases=cases.height,
            pending=cases.filter(counted_as="pending").height,
            missed_positives=decisions.filter("label", zone="rule_out")["match_id"].n_unique(),
            rates={
                kind: Rates(**estimate_rates(group, 1 if kind == "external" else largest))
                for kind in get_args(Evidence)
                if (group := cases.filter(counted_as=kind)).height
                and build_policy(self.stored.lock.settings).sorts_cases
            },
        )


def _compare_locks(ledger: Ledger, then: Snapshot, now: Snapshot, earlier: Baseline) -> Iterator[_Comparison]:
    span = find_event_span(ledger, earlier.start, earlier.end, now.event)
    within = pl.col("event").is_between(*span, closed="right")
    for stored in now.locks:
        before, after = (
            read_counted_decisions(ledger, stored, snapshot.event).filter(within) for snapshot in (then, now)
        )
        yield _Comparison(stored, stored.event > then.event, before, after, _assign_causes(before, after))


def _assign_causes(before: pl.DataFrame, after: pl.DataFrame) -> pl.DataFrame:
    """A case that changed in several ways has the first cause that fits."""

    def group_by_case(decisions: pl.DataFrame) -> pl.DataFrame:
        # In a period's figures, the decision that counts may lie outside the period.
        last = pl.col("case_id", "zone", "label", "counted_as", "outcome_event", "decision_id").last()
        return decisions.sort(_COUNTED).group_by("match_id").agg(last, newest=pl.max("decision_id"))

    def has_changed(name: str) -> pl.Expr:
        return pl.col(name).ne_missing(pl.col(f"{name}_before"))

    tests: list[tuple[Cause, pl.Expr]] = [
        ("new_cases", pl.col("newest_before").is_null()),
        ("withdrawals", pl.col("newest").is_null()),
        ("late_outcomes", has_changed("label") & pl.col("outcome_event_before").is_null()),
        ("outcomes_in_doubt", has_changed("label") & pl.col("label").is_null()),
        ("amended_outcomes", has_changed("label")),
        ("decided_again", has_changed("newest") | has_changed("counted_as") & ~_COUNTED),
        (
            "amended_outcomes",
            has_changed("counted_as") | has_changed("decision_id"),
        ),  # it has an earlier date
    ]
    return (
        group_by_case(after)
        .join(group_by_case(before), on="match_id", how="full", coalesce=True, suffix="_before")
        .with_columns(cause=pl.coalesce(pl.when(test).then(pl.lit(cause)) for cause, test in tests))
        .drop_nulls("cause")
        .sort(pl.col("cause").cast(pl.Enum(get_args(Cause))), "match_id")
    )
