"""Missing values in the categorical inputs of a case file."""

from collections.abc import Sequence
from dataclasses import replace

from caselock.intake.missing import mask_missing_values
from caselock.intake.table import Table
from caselock.schemas.columns import Column


def mask_missing_categories(table: Table, constraints: Sequence[Column]) -> Table:
    """Return `table` with null for words such as "[Not Available]" in the categories among `constraints`.

    A level that the settings or a lock declare stays a level, so a locked model sees the inputs that it was
    trained on. So does a dash, whose meaning must not depend on the other rows of one day's file.
    """
    levels: dict[str, set[str]] = {}
    for column in constraints:
        if column.kind == "category" and column.name in table.values:
            levels.setdefault(column.name, {"-"}).update(column.levels or ())
    masked = (mask_missing_values(table.values[name], declared) for name, declared in levels.items())
    return replace(table, values=table.values.with_columns(masked))
