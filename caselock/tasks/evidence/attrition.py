"""The check that the rows left out of an analysis are not selected by their outcome."""

from collections.abc import Sequence

import polars as pl

from caselock.errors import CaselockError

_MIN_ROWS = 5
_MAX_P_VALUE = 0.001
_MAX_CLASSES = 30
_REMARK_DIFFERENCE, _ERROR_DIFFERENCE = 0.1, 0.5


class BiasedAttritionError(CaselockError):
    """The rows that would be left out are mostly those of one outcome."""


def check_attrition(outcomes: Sequence[pl.Series], is_dropped: pl.Series, cause: str) -> list[str]:
    """Compare the fraction of each class that is dropped with that of the other classes.

    Args:
        outcomes: The outcome columns, before the rows are dropped.
        is_dropped: True for each row that is dropped.
        cause: Why they are dropped, as in "time is missing".

    Returns:
        A remark for each class that loses 10 percentage points more, at p < 0.001 in Fisher's one-sided test.

    Raises:
        BiasedAttritionError: A class loses 50 percentage points more, and at least five rows.
    """
    remarks: list[str] = []
    for outcome in outcomes if is_dropped.sum() >= _MIN_ROWS else ():
        rows = pl.DataFrame({"level": outcome, "dropped": is_dropped}).drop_nulls("level")
        counts = rows.group_by("level").agg(pl.col("dropped").sum(), pl.len()).sort("level")
        total_dropped = int(rows["dropped"].sum())
        for level, dropped_count, row_count in counts.rows() if 1 < counts.height <= _MAX_CLASSES else ():
            other_dropped, other_count = total_dropped - dropped_count, rows.height - row_count
            difference = dropped_count / row_count - other_dropped / other_count
            if dropped_count < _MIN_ROWS or difference < _REMARK_DIFFERENCE:
                continue
            from scipy.stats import hypergeom  # slow to import, and rarely needed

            if hypergeom.sf(dropped_count - 1, rows.height, row_count, total_dropped) >= _MAX_P_VALUE:
                continue
            sentence = (
                f"{dropped_count:,} of the {row_count:,} {_describe_class(outcome.name, level)} are left out "
                f"because {cause}, against {other_dropped:,} of the {other_count:,} others"
            )
            if difference >= _ERROR_DIFFERENCE:
                raise BiasedAttritionError(
                    f"{sentence}, which would bias the result.\n"
                    "Supply their values. If they were left out by design, remove those rows from the file."
                )
            remarks.append(f"{sentence}, which may bias the result.")
    return remarks


def check_blank_class(outcome: pl.Series) -> None:
    """Raise `BiasedAttritionError` if `outcome` has one class and many gaps, which may be the other class."""
    missing_count = outcome.null_count()
    if missing_count >= max(_MIN_ROWS, outcome.len() / 10) and outcome.drop_nulls().n_unique() == 1:
        raise BiasedAttritionError(
            f"{outcome.name} is missing in {missing_count:,} rows, and has the same value in the other "
            f"{outcome.count():,}, so the missing cells may stand for the other class.\n"
            "Fill them in. If they are really unknown, remove those rows from the file."
        )


def _describe_class(column: str, level: object) -> str:
    if not isinstance(level, bool):
        return f'rows whose {column} is "{str(level)[:60]}"'
    if column == "event":
        return "rows with an event" if level else "censored rows"
    return f"rows whose {column} is {'positive' if level else 'negative'}"
