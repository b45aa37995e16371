"""Running any evidence analysis on a table. `Study.report` runs the same analyses on a workspace's cases."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

from caselock.api.arguments import (
    Data,
    Names,
    PathInput,
    TableOptions,
    build_source,
    convert_to_names,
    convert_to_tuple,
    normalise_options,
    resolve_input,
    resolve_optional_path,
)
from caselock.api.result import Result
from caselock.errors import OptionError

if TYPE_CHECKING:
    import polars as pl

    from caselock.intake.frames import TableInput
    from caselock.schemas.evidence.report import Report
    from caselock.tasks.evidence.table_data import Join


class OutputOptions(TypedDict, total=False):
    """The files to write. By default there are none.

    Attributes:
        report: The path of an .html page to write, with its JSON beside it.
        figures: A directory in which to write each figure as SVG.
    """

    report: PathInput | None
    figures: PathInput | None


class AnalysisOptions(TableOptions, OutputOptions, total=False):
    """The options of every evidence analysis of a table.

    Attributes:
        cohort: Analyse only these cohorts. Default: the held-out ones, or all if none is held out.
        internal: The cohorts that were used in development. Their patients are removed from the other
            cohorts. Default: those named "training", "calibration", "internal" and the like.
        join: Other paths or frames that have more columns.
        on: The id column to join by, or "FIRST=OTHER" if the two tables name it differently. Give one, or
            one for each of `join`. Default: "patient_id".
    """

    cohort: Names | None
    internal: Names | None
    join: TableInput | Iterable[TableInput] | None
    on: Names | None


def analyze(kind: str, data: Data, **options: Any) -> Result:
    """Run the evidence analysis `kind` on `data`, as `caselock analyze KIND` does.

    Each kind also has a function that documents its options, such as `analyze_survival`.

    Args:
        kind: The analysis, such as "validation" or "survival".
        data: A path, or a pandas or polars frame.
        **options: The options of that kind, and those of `AnalysisOptions`.

    Raises:
        CaselockError: `kind` or an option is invalid, or `data` does not allow the analysis.
    """
    from caselock.tasks.evidence import run_analysis
    from caselock.tasks.evidence.kinds import load_kind
    from caselock.tasks.evidence.table_data import TableData

    model, source = load_kind(kind).options, build_source(data, options)
    table = TableData(
        source,
        _build_joins(options.get("join"), options.get("on")),
        convert_to_names(options.get("internal")),
    )
    shared_names = AnalysisOptions.__annotations__.keys() - {"cohort"}
    kind_options = normalise_options(
        model, {name: options[name] for name in options if name not in shared_names}
    )
    report = run_analysis(kind, table, kind_options)
    return build_report_result(report, options.get("report"), options.get("figures"), source.path)


def _build_joins(tables: Any, on: Names | None) -> list[Join]:
    from caselock.tasks.evidence.table_data import Join

    paths, keys = [resolve_input(table) for table in convert_to_tuple(tables)], convert_to_names(on)
    if not keys:
        return [Join(path) for path in paths]
    if len(keys) not in (1, len(paths)):
        raise OptionError("Give --on once, or once for each --join.")
    pairs = [key.partition("=") for key in keys] * (len(paths) if len(keys) == 1 else 1)
    return [Join(path, first, other or first) for path, (first, _, other) in zip(paths, pairs, strict=True)]


def build_report_result(
    report: Report,
    page: PathInput | None,
    figures: PathInput | None,
    source: Path | None = None,
    tables: Mapping[str, pl.DataFrame] | None = None,
) -> Result:
    """Write an evidence `report` as `write_report` does, and return it as a result that also has `tables`."""
    from caselock.reports.evidence import describe_row_counts
    from caselock.tasks.evidence import build_report_page, write_report

    page_path, figure_directory = resolve_optional_path(page), resolve_optional_path(figures)
    figure_paths = write_report(report, page_path, figure_directory, source)
    content = build_report_page(report)
    return Result(
        report.kind,
        {**report.model_dump(), "report": page_path, "figures": figure_paths},
        [
            content.headline,
            *(f"  {sentence}" for sentence in content.sentences),
            *describe_row_counts(report),
            *([f"Report: {page_path}"] if page_path else []),
            *([f"Figures: {figure_directory}"] if figure_paths else []),
        ],
        raw=report,
        data_note=report.data_note,
        source=source,
        tables=tables,
    )
