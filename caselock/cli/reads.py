"""Commands that analyse reads."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from caselock.cli import reader_options as options
from caselock.cli.output import (
    add_json_option,
    open_study,
    print_api_result,
    print_result,
)
from caselock.cli.paths import NEW_FILE
from caselock.cli.tables import build_table_options

if TYPE_CHECKING:
    from caselock.tasks.ingestion.source import Source

_REPORT_HINT = "Add --report PAGE.html for the figures and every table."
_name = click.option("--name", help="The study's name in the ledger.")


@click.command("readers")
@options.report
@options.analysis_options
@build_table_options(allow_directory=True)
def analyze_readers(source: Source, arguments: dict[str, Any]) -> None:
    """Compare readers' accuracy, time and confidence between conditions.

    FILE has the columns reader_id, case_id, condition, truth, and decision or rating. It may have task,
    period, sequence, experience, confidence, seconds, timed_out, ai_decision and ai_score. It may instead
    have a column for each reader, or be an .imrmc file or the directory that `readers plan` made.
    """
    from caselock.api import readers

    result = readers.analyze_readers(source, **arguments)
    print_api_result(result, *([] if "report" in arguments else [_REPORT_HINT]))


@click.command("agreement")
@options.report
@click.option("--order", metavar="A,B,C", help="The categories from lowest to highest, for weighted kappa.")
@options.input_options
@options.interval_options
@build_table_options(allow_directory=True)
def analyze_agreement(source: Source, arguments: dict[str, Any]) -> None:
    """Cohen's, Fleiss's and weighted kappa, and the ICC.

    FILE has the columns reader_id, case_id, and decision or rating, and may have condition and task. It may
    instead have a row for each case and a column for each reader, with or without a header.
    """
    from caselock.api import readers

    print_api_result(readers.analyze_agreement(source, **arguments))


@click.command("reads")
@_name
@options.analysis_options
@build_table_options(allow_directory=True)
def ingest_reads(source: Source, arguments: dict[str, Any]) -> None:
    """Store a reader study with the options for its analysis, and report it.

    FILE is anything that `analyze readers` takes. The default name is "study". Using a name again stores a
    new version.
    """
    print_api_result(open_study().ingest_reads(source, **arguments))


@click.command("readers")
@_name
@click.option("--as-of", metavar="TIME", help="The version that was stored by then.")
@add_json_option
def report_readers(name: str | None, as_of: str | None) -> None:
    """Report a stored reader study."""
    print_api_result(open_study().report_readers(name, as_of=as_of))


@click.command("reads")
@click.argument("file", metavar="FILE.csv", type=NEW_FILE)
@_name
@click.option("--by", metavar="NAME", help="Who is looking, for the log.")
@add_json_option
def export_reads(file: Path, name: str | None, by: str | None) -> None:
    """Write a stored reader study's reads as CSV."""
    from caselock.tasks.readers.studies import export_reads as step

    rows = step(open_study(), name, file, by)
    print_result({"file": file, "rows": rows}, [f"Wrote {rows:,} reads to {file}"])
