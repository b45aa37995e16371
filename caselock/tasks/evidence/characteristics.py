"""Selection of the patients and variables for a table of cohort characteristics."""

import re
from collections.abc import Sequence
from dataclasses import replace

import polars as pl

from caselock.intake.spelling import describe_near_spellings
from caselock.runtime.names import join_names
from caselock.schemas.evidence.characteristics import Characteristics
from caselock.stats.evidence.characteristics import describe_characteristics
from caselock.stats.evidence.covariates import MAX_LEVELS
from caselock.tasks.evidence.rows import COHORT, Data, Field, Rows, build_variable_fields

MAX_DEFAULT_VARIABLES = 40
_IDENTIFIER = re.compile(
    r"(?i)(?:^|[^a-z])(?:(?:p|pat|patient|case|sample|subject|record|study|uu)?id"
    r"|mrn|barcode|identifier|accession)(?![a-z])|^(?:patient|subject|sample|case|data_note)$|^[#^*]"
    r"|(?:^|first|last|sur|full|patient)[ _]?name$"
)


def describe_rows(
    data: Data,
    variables: Sequence[str] = (),
    categorical: Sequence[str] = (),
    by: str | None = None,
    cohorts: Sequence[str] = (),
    min_group_size: int = 1,
) -> tuple[Characteristics, Rows]:
    """Describe each patient's first row in `data`, and return the table with the rows used.

    Args:
        data: A table, or a lock's cases.
        variables: The columns to describe. Default: those of `data`, other than identifiers and free text.
        categorical: The variables whose numbers are categories.
        by: The column of the groups. Default: the cohort, if there is one.
        cohorts: Describe only these cohorts. Default: all, the internal ones too.
        min_group_size: The smallest count to show, if that is more than the minimum of `data`.

    Raises:
        CaselockError: A column is missing or unreadable, or a named category has too many levels.
    """
    minimum, remarks = max(min_group_size, data.min_group_size), []
    names = variables or [
        name
        for name in data.list_variables([*categorical, *filter(None, [by])])
        if not _IDENTIFIER.search(name) and name.casefold() not in ("cohort", (by or "").casefold())
    ]
    if not variables and len(names) > MAX_DEFAULT_VARIABLES:
        remarks.append(f"Only the first {MAX_DEFAULT_VARIABLES} of {len(names):,} columns are described.")
        names = names[:MAX_DEFAULT_VARIABLES]
    fields = build_variable_fields(names if variables else [*names, *categorical], categorical)
    if not variables:
        fields = [replace(field, optional=True, strict=False) for field in fields]
    rows = data.read([*([Field(by, "category")] if by else []), *fields])
    rows = rows.select_cohorts(cohorts).keep_first_per_patient()

    columns, free_text = {}, []
    for name in (field.name for field in fields if field.name in rows):
        column = rows.frame[name]
        if column.dtype == pl.String:
            level_count = column.drop_nulls().n_unique()
            if not variables and (level_count > MAX_LEVELS or 2 < level_count == column.count()):
                free_text.append(name)
                continue
            column = _merge_rare_levels(rows, name, minimum)
        columns[name] = column.to_numpy()
    if free_text:
        remarks.append(f"Not described, as text with too many different values: {join_names(free_text)}.")
    group_column = by or (COHORT if COHORT in rows else None)
    groups = _merge_rare_levels(rows, group_column, minimum).to_numpy() if group_column else None
    result = describe_characteristics(columns, groups, by=by or "cohort", min_group_size=minimum)
    if minimum > 1 or not variables:  # these remarks quote rare cells, of columns that nobody named too
        text_columns = rows.frame.select(pl.col(pl.String))
        omitted = {
            remark for column in text_columns for remark in describe_near_spellings(column, column.name)
        }
        rows = replace(rows, remarks=tuple(remark for remark in rows.remarks if remark not in omitted))
    return result, rows.add_remarks(*remarks)


def _merge_rare_levels(rows: Rows, name: str, minimum: int) -> pl.Series:
    """A frequent level that absorbs the rare ones, so that no subtraction reveals them, keeps its name."""
    original, merged = rows.frame[name], rows.merge_small_groups(name, minimum)
    absorbed = (
        original.filter(original != merged).alias("level").value_counts().filter(pl.col("count") >= minimum)
    )
    if absorbed.is_empty():
        return merged
    return merged.set((original != merged).fill_null(False), f"{absorbed['level'][0]} or rarer")


def describe_study_cohorts(data: Data, cohorts: Sequence[str] = ()) -> Characteristics | None:
    """Return the default table for a lock's `cohorts`, or for all. Return None if `data` has no lock."""
    return describe_rows(data, cohorts=cohorts)[0] if data.lock else None
