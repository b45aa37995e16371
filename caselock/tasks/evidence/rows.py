"""The fields that an analysis requests, and the rows that it receives, with counts of dropped rows."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol, Self

import polars as pl
from numpy.typing import NDArray

from caselock.errors import CaselockError
from caselock.schemas.columns import Labels
from caselock.schemas.evidence.validation import Thresholds
from caselock.schemas.frozen import Frozen
from caselock.schemas.lock import Lock
from caselock.stats.evidence.cohorts import find_cohorts

PATIENT, COHORT, INTERNAL, COMPETING = "#patient", "#cohort", "#internal", "#competing"
NO_PATIENTS_REMARK = "There is no patient_id column, so each case is taken as a different patient's."
Outcome = Literal["class", "time", "any"]
_RESERVED_NAMES = ("patient_id", "case_id", "data_note")


class CommonOptions(Frozen):
    """The options that every analysis has. `cohort` selects cohorts by name."""

    cohort: tuple[str, ...] = ()


@dataclass(frozen=True)
class Field:
    """A column that an analysis requests from its `Data`."""

    name: str
    kind: Literal["number", "label", "event", "category", "variable"]
    """A label or an event is boolean. A variable is numeric if possible, and otherwise a category."""
    gaps: bool = False
    """Whether rows without a value are retained."""
    optional: bool = False
    """Whether the source may lack the column. The rows then lack it too."""
    strict: bool = True
    """Whether a measurement with a stray word is an error. Otherwise that variable is a category."""
    competing: tuple[str, ...] = ()
    """The codes of an event that mark a competing event. The rows then have the flag `COMPETING`."""


@dataclass(frozen=True)
class Rows:
    """The rows of an analysis, and the number dropped for each cause.

    `frame` has the fields, `PATIENT` as an index, `INTERNAL`, and `COHORT` if there are cohorts.
    """

    frame: pl.DataFrame
    received: int
    dropped: dict[str, int] = field(default_factory=dict)
    remarks: tuple[str, ...] = ()

    def __contains__(self, name: str) -> bool:
        return name in self.frame

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self.frame[name].to_numpy()

    def get(self, name: str | None) -> NDArray[Any] | None:
        """Return the column `name` as an array, or None if there is no such column."""
        return self[name] if name and name in self else None

    def drop(self, where: pl.Expr | pl.Series, cause: str) -> Self:
        """Remove the rows for which `where` is true, and count them under `cause`.

        Raises:
            CaselockError: No row remains.
        """
        remaining = self.frame.remove(where)
        if remaining.height == self.frame.height:
            return self
        dropped = self.dropped | {cause: self.dropped.get(cause, 0) + self.frame.height - remaining.height}
        if remaining.is_empty():
            causes = "; ".join(f"{row_count:,} because {reason}" for reason, row_count in dropped.items())
            raise CaselockError(f"No row is left to analyse. Left out: {causes}.\nCheck those columns.")
        return replace(self, frame=remaining, dropped=dropped)

    def drop_incomplete(self, fields: Sequence[Field]) -> Self:
        """Drop the rows that lack a value in any of `fields` that does not allow `gaps`."""
        for name in (requested.name for requested in fields if not requested.gaps and requested.name in self):
            self = self.drop(self.frame[name].is_null(), f"{name} is missing")
        return self

    def keep_first_per_patient(self) -> Self:
        """Keep each patient's first row: in file order for a table, and by accession time in the ledger."""
        return self.drop(~pl.col(PATIENT).is_first_distinct(), "the patient has an earlier row")

    def list_cohorts(self, internal: bool | None = None) -> list[str]:
        """Return the sorted cohort names: all, or only the `internal` or only the held-out ones."""
        if COHORT not in self:
            return []
        rows = self.frame if internal is None else self.frame.filter(pl.col(INTERNAL) == internal)
        return rows[COHORT].unique().sort().to_list()

    def select_cohorts(self, names: Sequence[str]) -> Self:
        """Select the cohorts `names`, or all rows if there are no names.

        Raises:
            CaselockError: A name matches no cohort.
        """
        if not names:
            return self
        return replace(
            self, frame=self.frame.filter(pl.col(COHORT).is_in(find_cohorts(self.list_cohorts(), names)))
        )

    def held_out(self, names: Sequence[str]) -> Self:
        """Select the cohorts `names`. The default is the held-out cohorts, or all if there are none."""
        return self.select_cohorts(names or self.list_cohorts(internal=False))

    def merge_small_groups(self, name: str, min_group_size: int, max_groups: int | None = None) -> pl.Series:
        """Return the column `name`, with its small categories merged into "smaller groups".

        Those with under `min_group_size` patients, or beyond the `max_groups` largest, are merged. So is
        the next smallest if necessary, so that no subtraction from a total reveals a small group.
        """
        sizes = self.frame.drop_nulls(name).group_by(name).agg(pl.col(PATIENT).n_unique())
        names, patients = sizes.sort(PATIENT, name, descending=True)
        retained_count = int((patients[:max_groups] >= min_group_size).sum())
        if retained_count and 0 < patients[retained_count:].sum() < min_group_size:
            retained_count -= 1
        if retained_count == names.len():
            return self.frame[name]
        merged = names[retained_count:].cast(pl.String).to_list()
        return self.frame[name].cast(pl.String).replace(merged, "smaller groups")

    def add_remarks(self, *sentences: str) -> Self:
        """Return these rows with `sentences` appended to the report's remarks."""
        return replace(self, remarks=(*self.remarks, *sentences))

    def summarise_counts(self) -> dict[str, Any]:
        """Return the row counts, cohorts and remarks as fields of `Report`."""
        dropped = sum(self.dropped.values())
        return {
            "rows": self.received,
            "analysed_rows": self.frame.height,
            "dropped_rows": dropped,
            "dropped": self.dropped,
            "other_cohort_rows": self.received - self.frame.height - dropped,
            "analysed_cohorts": self.list_cohorts(),
            "remarks": self.remarks,
        }


class Data(Protocol):
    """The source of an analysis: a table, or a lock's cases in the ledger."""

    @property
    def lock(self) -> Lock | None:
        """The lock that the report describes, or None for a table."""

    @property
    def labels(self) -> Labels:
        """The spellings of the outcome's classes."""

    @property
    def min_group_size(self) -> int:
        """The minimum number of patients in a group that is reported separately."""

    @property
    def classes(self) -> Sequence[str]:
        """The classes that are known, before reading, to have one score each."""

    @property
    def subgroups(self) -> Sequence[str]:
        """The columns to break results down by when none is named."""

    @property
    def time_unit(self) -> str | None:
        """The unit of `time`, if the lock or the column's header states it."""

    def list_variables(self, likely: Sequence[str]) -> Sequence[str]:
        """Return the columns that may describe a patient. `likely` names some, to find a table's header."""

    def read(self, fields: Sequence[Field]) -> Rows:
        """Return the rows that have `fields`. Raises `CaselockError` if there are none."""

    def select_models(self, names: Sequence[str]) -> dict[str, Thresholds | None]:
        """Select the models `names` for comparison, and return their thresholds by the names `read` takes."""

    def get_origin(self) -> dict[str, Any]:
        """Return the report's `source`, `ledger` and `data_note` fields. Call it after the last `read`."""


def build_variable_fields(
    names: Sequence[str], categorical: Sequence[str] = (), gaps: bool = True
) -> list[Field]:
    """Return a field for each of `names`. Those in `categorical` are categories even if numeric.

    Raises:
        CaselockError: A name in `categorical` is not in `names`.
    """
    for name in (name for name in categorical if name not in names):
        raise CaselockError(
            f'"{name}" is called categorical, but is not one of the variables.\nName it there too.'
        )
    return [
        Field(name, "category" if name in categorical else "variable", gaps) for name in dict.fromkeys(names)
    ]


def deduplicate_fields(fields: Sequence[Field]) -> list[Field]:
    """Return the first of `fields` with each name.

    Raises:
        CaselockError: A name is invalid or reserved, or already has another role in the analysis.
    """
    field_by_name: dict[str, Field] = {}
    for requested in fields:
        if not requested.name.strip() or requested.name.startswith(("#", "^", "*")):
            raise CaselockError(
                f'"{requested.name}" cannot name a column.\nMap it with --column NAME="{requested.name}".'
            )
        earlier = field_by_name.setdefault(requested.name, requested)
        if requested.name in _RESERVED_NAMES or (
            earlier is not requested and earlier.kind not in ("category", "variable")
        ):
            raise CaselockError(
                f'"{requested.name}" is already a part of this analysis.\nName another column.'
            )
    return list(field_by_name.values())
