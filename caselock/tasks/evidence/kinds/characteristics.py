"""The characteristics report: the table that describes a study's patients, by cohort or another group."""

from pydantic import Field as Setting

from caselock.reports.evidence.characteristics import build_page
from caselock.schemas.evidence.characteristics import Characteristics
from caselock.tasks.evidence.characteristics import describe_rows
from caselock.tasks.evidence.kinds import Kind
from caselock.tasks.evidence.rows import CommonOptions, Data, Rows


class Options(CommonOptions):
    """The options of `analyze characteristics` and `report characteristics`."""

    variable: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    by: str | None = None
    min_group_size: int = Setting(1, ge=1)


def run_characteristics(data: Data, options: Options) -> tuple[Characteristics, Rows]:
    """Describe the patients of `data`, and return the result with the rows used."""
    return describe_rows(
        data, options.variable, options.categorical, options.by, options.cohort, options.min_group_size
    )


KIND = Kind(Options, run_characteristics, build_page, outcome="any")
