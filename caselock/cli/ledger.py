"""Commands that export, inspect and verify the ledger."""

from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from caselock.cli.output import (
    add_json_option,
    open_study,
    print_api_result,
    print_checked_result,
    print_result,
)
from caselock.cli.paths import DIRECTORY, NEW_FILE
from caselock.cli.reports import as_of_option, end_option, since_option, start_option

if TYPE_CHECKING:
    import polars as pl

    from caselock.tasks.study import Study

_by_option = click.option("--by", metavar="NAME", help="Who looks, for the log. Default: the system's user.")
_reason_option = click.option("--reason", help="Why, for the log of an unblinding.")


@click.group()
def export() -> None:
    """Write a list as CSV. In silent mode, a list of decisions is logged as an unblinding."""


def _register_csv_export(command: Callable[..., pl.DataFrame]) -> click.Command:
    @click.argument("file", metavar="FILE.csv", type=NEW_FILE)
    @add_json_option
    @wraps(command)
    def write_export(file: Path, **options: Any) -> None:
        from caselock.reports.formats import format_count
        from caselock.tasks.governance.export import check_csv_name, write_csv

        study = open_study()
        check_csv_name(file)
        rows = command(study, **options)
        write_csv(study, rows, file)
        print_result(
            {"file": str(file), "rows": rows.height}, [f"Wrote {format_count(rows.height, 'row')} to {file}"]
        )

    return export.command(command.__name__.removeprefix("export_"))(write_export)


@_register_csv_export
@_by_option
@_reason_option
def export_decisions(study: Study, by: str | None, reason: str | None) -> pl.DataFrame:
    """Every decision."""
    from caselock.tasks.governance import export as step

    return step.list_decisions(study, by, reason)


@_register_csv_export
@start_option
@end_option
@as_of_option
@_by_option
@_reason_option
def export_cases(study: Study, by: str | None, reason: str | None, **times: str | None) -> pl.DataFrame:
    """The decisions behind a report, with their outcomes and how each was counted."""
    from caselock.tasks.governance import export as step
    from caselock.tasks.monitoring.snapshot import parse_time

    return step.list_cases(
        study, by=by, reason=reason, **{name: parse_time(study, text) for name, text in times.items()}
    )


@_register_csv_export
@since_option
@as_of_option
@_by_option
@_reason_option
def export_changes(
    study: Study, since: str, as_of: str | None, by: str | None, reason: str | None
) -> pl.DataFrame:
    """The cases behind `report changes`, each with its cause."""
    from caselock.tasks.monitoring.change_attribution import list_changed_cases, read_baseline
    from caselock.tasks.monitoring.snapshot import parse_time

    return list_changed_cases(study, read_baseline(study, since), parse_time(study, as_of), by, reason)


@_register_csv_export
@_by_option
@_reason_option
def export_tests(study: Study, by: str | None, reason: str | None) -> pl.DataFrame:
    """The prospective cases to send for a test, by the locked testing threshold."""
    from caselock.tasks.governance import export as step

    return step.list_cases_to_test(study, by, reason)


@_register_csv_export
def export_waiting(study: Study) -> pl.DataFrame:
    """The cases that have no decision yet."""
    from caselock.tasks.governance import export as step

    return step.list_waiting_cases(study)


@_register_csv_export
@click.option("--all", "include_closed", is_flag=True, help="Include rows that are no longer open.")
def export_quarantine(study: Study, include_closed: bool) -> pl.DataFrame:
    """Quarantined rows, with their file, row and reason."""
    from caselock.tasks.governance import export as step

    return step.list_quarantine(study, include_closed)


@_register_csv_export
def export_unmatched(study: Study) -> pl.DataFrame:
    """Outcomes that match no case, with their likely matches."""
    from caselock.tasks.governance.export import list_unmatched

    return list_unmatched(study)


@_register_csv_export
def export_log(study: Study) -> pl.DataFrame:
    """The audit log."""
    from caselock.tasks.governance import export as step

    return step.list_audit_events(study)


@export.command()
@click.argument("case_id")
@click.argument("directory", metavar="DIR", type=DIRECTORY)
@_by_option
@_reason_option
@add_json_option
def heatmaps(case_id: str, directory: Path, by: str | None, reason: str | None) -> None:
    """One case's attention maps and top tiles, as PNG and as GeoJSON for QuPath."""
    from caselock.tasks.scoring.heatmaps import export_heatmaps

    files = [str(file) for file in export_heatmaps(open_study(), case_id, directory, by, reason)]
    print_result({"files": files}, [f"Wrote {file}" for file in files])


@click.command()
@click.argument("case_id")
@_by_option
@add_json_option
def history(case_id: str, by: str | None) -> None:
    """Show everything that happened to one case."""
    print_api_result(open_study().get_history(case_id, by=by))


@click.command()
@click.option("--head", metavar="DIGEST", help="A head printed earlier, which the chain must still hold.")
@add_json_option
def verify(head: str | None) -> None:
    """Check that nothing stored has been edited or deleted."""
    print_checked_result(open_study().verify(head=head, check=False))
