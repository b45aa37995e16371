"""The table of cohort characteristics of a file or a frame."""

from __future__ import annotations

from typing import Unpack

from caselock.api.arguments import Data, Names, expand_keywords
from caselock.api.evidence import AnalysisOptions, analyze
from caselock.api.result import Result


@expand_keywords(AnalysisOptions)
def analyze_characteristics(
    data: Data,
    *,
    variable: Names | None = None,
    categorical: Names | None = None,
    by: str | None = None,
    min_group_size: int | None = None,
    **options: Unpack[AnalysisOptions],
) -> Result:
    """Describe the patients by group, with standardised differences and tests. Internal cohorts are included.

    Args:
        data: A path or a frame. `patient_id` and `cohort` are optional.
        variable: The columns to describe. Default: all, other than identifiers and free text.
        categorical: The variables whose numbers are categories.
        by: The column of the groups to compare. Default: "cohort".
        min_group_size: Suppress cells with fewer patients than this. Default: 1, which suppresses none.
        **options: See `AnalysisOptions`.

    Returns:
        The `variables`. The main table has a row for each variable, group and level.

    Raises:
        CaselockError: An option is invalid, or `data` does not allow the analysis.
    """
    return analyze(
        "characteristics",
        data,
        variable=variable,
        categorical=categorical,
        by=by,
        min_group_size=min_group_size,
        **options,
    )
