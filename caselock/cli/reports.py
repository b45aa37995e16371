"""Commands that write a running study's reports."""

import click

from caselock.cli.output import (
    add_json_option,
    open_study,
    print_api_result,
    print_checked_result,
)

as_of_option = click.option("--as-of", metavar="TIME", help="Use only what had been recorded by then.")
start_option = click.option("--from", "start", metavar="TIME", help="The start of the period.")
end_option = click.option("--to", "end", metavar="TIME", help="Its end, which is not included.")
since_option = click.option(
    "--since", required=True, metavar="TIME|REPORT", help="A time, or an earlier monitoring or audit report."
)


@click.group()
def report() -> None:
    """Write a report, as one HTML file and as JSON."""


@report.command()
@as_of_option
@click.option("--identifiers", is_flag=True, help="Name the missed positives by case id. It is logged.")
@add_json_option
def monitoring(as_of: str | None, identifiers: bool) -> None:
    """The safety verdict, missed positives, performance, drift and validation."""
    print_api_result(open_study().report_monitoring(as_of=as_of, identifiers=identifiers))


@report.command()
@start_option
@end_option
@as_of_option
@add_json_option
def audit(start: str | None, end: str | None, as_of: str | None) -> None:
    """For a safety board: locks, changes, reconciliation, and every decision made again."""
    print_checked_result(open_study().report_audit(start=start, end=end, as_of=as_of, check=False))


@report.command("changes")
@since_option
@as_of_option
@add_json_option
def report_changes(since: str, as_of: str | None) -> None:
    """Which amendments, late outcomes and new cases moved the monitoring figures."""
    print_api_result(open_study().report_changes(since, as_of=as_of))
