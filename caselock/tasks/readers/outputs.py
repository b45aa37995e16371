"""Writing reads and power curves."""

from pathlib import Path

import polars as pl

from caselock.errors import CaselockError
from caselock.reports.spreadsheet import to_csv
from caselock.schemas.reader_models import Power
from caselock.stats.readers.table import SIMULATED_PREFIX
from caselock.storage.files import write_private
from caselock.tasks.report_files import publish_report

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def write_reads(reads: pl.DataFrame, file: Path, data_note: str | None = None) -> None:
    """Write `reads` to `file` as CSV, with `data_note` if given.

    Raises:
        CaselockError: The name of `file` does not end with .csv.
    """
    if file.suffix.lower() != ".csv":
        raise CaselockError(f"{file.name}: reads are written as CSV.\nEnd its name with .csv.")
    write_private(file, to_csv(reads, data_note))


def check_simulation_output(file: Path) -> None:
    """Raise `CaselockError` if `file` has content other than simulated reads.

    Other commands take their input in the argument where `simulate` takes its output, so overwriting real
    reads is a likely mistake.
    """
    if file.is_file():
        with file.open("rb") as existing:
            start = existing.read(1 << 14)
        if start and SIMULATED_PREFIX.encode() not in start:
            raise CaselockError(f"{file} exists, and does not hold simulated reads.\nName a new file.")


def write_power(power: Power, page: Path | None, plot: Path | None, pilot: Path | None) -> None:
    """Write the report `page` and the `plot` of `power`, if given, without replacing `pilot`."""
    if not (page or plot):
        return
    from caselock.reports.readers.pages import render_power, render_power_plot

    if plot:
        if plot.suffix.lower() not in _PLOT_SUFFIXES:
            raise CaselockError(f"{plot.name}: a plot is one of {', '.join(_PLOT_SUFFIXES)}.")
        write_private(plot, render_power_plot(power, plot.suffix.lower()[1:]))
    if page:
        publish_report(page, power, render_power(power), pilot or page)
