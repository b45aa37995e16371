"""A table, with any others joined to it, as the data of an analysis."""

import shlex
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import polars as pl

from caselock.errors import CaselockError, FileError
from caselock.intake.cells import ROW
from caselock.intake.headers import MissingColumnsError, normalize_header
from caselock.intake.numbers import detect_decimal_marks
from caselock.intake.spelling import describe_near_spellings
from caselock.intake.table import format_file_name, read_headers
from caselock.runtime.names import join_names
from caselock.schemas.columns import Column, Labels
from caselock.schemas.evidence.validation import Thresholds
from caselock.stats.evidence.cohorts import LEAKED_PATIENT, find_internal_cohorts, find_leaked_cases
from caselock.stats.evidence.time_axis import find_time_unit
from caselock.tasks.evidence.attrition import BiasedAttritionError, check_attrition, check_blank_class
from caselock.tasks.evidence.events import EventCodes, Status
from caselock.tasks.evidence.layouts import find_other_time_column, read_patient_table
from caselock.tasks.evidence.rows import (
    COHORT,
    COMPETING,
    INTERNAL,
    NO_PATIENTS_REMARK,
    PATIENT,
    Field,
    Rows,
    deduplicate_fields,
)
from caselock.tasks.evidence.variables import parse_category, parse_variable
from caselock.tasks.ingestion.source import Source, get_data_note

_JOIN_KEY_PREFIX = "join key"


@dataclass(frozen=True)
class Join:
    """Another file, with one row for each value of `key`, which the first file has as `first_key`."""

    path: Path
    first_key: str = "patient_id"
    key: str = "patient_id"


@dataclass
class TableData:
    """Implements `Data` for files. `internal` overrides the recognition of internal cohorts by name."""

    source: Source
    joins: Sequence[Join] = ()
    internal: Sequence[str] = ()
    lock: None = None
    min_group_size: int = 1
    classes: Sequence[str] = ()
    subgroups: Sequence[str] = ()
    _requested_names: dict[str, None] = field(default_factory=dict)
    _data_notes: dict[str | None, None] = field(default_factory=dict)
    _remarks: dict[str, None] = field(default_factory=dict)

    @property
    def labels(self) -> Labels:
        """The spellings of the positive and negative classes."""
        return self.source.labels

    @property
    def time_unit(self) -> str | None:
        """The unit that the header of `time` names, as OS_MONTHS does."""
        return find_time_unit(self._get_header("time"))

    def list_variables(self, likely: Sequence[str]) -> Sequence[str]:
        """Return the unambiguous headers of every file, other than those that are mapped or joined by."""
        mapping, paths = self.source.mapping, [self.source.path, *(join.path for join in self.joins)]
        used = [*mapping.values(), *(key for join in self.joins for key in (join.first_key, join.key))]
        variables: dict[str, None] = {}
        for path in paths:
            headers = read_headers(path, [*likely, *used, "patient_id", "cohort"], self.source.conventions)
            keys = Counter(map(normalize_header, [*headers, *used, ""]))
            variables |= dict.fromkeys(header for header in headers if keys[normalize_header(header)] == 1)
        return [*mapping, *variables]

    def select_models(self, names: Sequence[str]) -> dict[str, Thresholds | None]:
        """Select the score columns `names` for comparison. A table has no thresholds.

        Raises:
            CaselockError: There are fewer than two distinct names.
        """
        if len(set(names)) < 2:
            raise CaselockError("A comparison needs two models.\nName each one's column with --model.")
        return dict.fromkeys(names)

    def read(self, fields: Sequence[Field]) -> Rows:
        """Read and join `fields`, dropping incomplete rows and internal patients' rows in other cohorts.

        Raises:
            CaselockError: A column is missing, a cell is unreadable, a join fails, no row remains, or
                the incomplete rows are mostly those of one outcome.
        """
        fields = deduplicate_fields([*fields, Field("cohort", "category", gaps=True, optional=True)])
        self._requested_names |= dict.fromkeys([*(column.name for column in fields), "patient_id", "case_id"])
        self._remarks = {}
        keys = {
            f"{_JOIN_KEY_PREFIX} {join_index}": self._get_header(join.first_key)
            for join_index, join in enumerate(self.joins)
        }
        needs_patient = self.source.conventions.patient_id_pattern is not None
        ids = {
            "patient_id": not needs_patient,
            "patient": True,
            "case_id": True,
            **dict.fromkeys(keys, False),
        }
        if any(
            normalize_header(name) == "patient"
            for name in [*self._requested_names, *self.source.mapping.values()]
        ):
            del ids["patient"]  # the analysis uses this column as a variable
        frame = self._read_file(self.source.path, fields, ids, keys, require_all_fields=not self.joins)
        by_patient = [
            key for key, join in zip(keys, self.joins, strict=True) if join.first_key == "patient_id"
        ]
        rows = Rows(frame.with_columns(pl.col("patient_id").alias(key) for key in by_patient), frame.height)
        for join, key in zip(self.joins, keys, strict=True):
            rows = self._join_file(rows, join, key, fields)
        rows = self._add_cohorts(
            self._add_patient_indices(self._drop_incomplete(rows, fields, list(ids)), list(ids))
        )
        for name in (column.name for column in fields if column.name in rows):
            if rows.frame[name].dtype == pl.String:
                self._remarks |= dict.fromkeys(describe_near_spellings(rows.frame[name], name))
        return rows.add_remarks(*self._remarks)

    def get_origin(self) -> dict[str, Any]:
        """Return the report's `source`, `ledger` and `get_data_note` fields.

        Raises:
            CaselockError: The column mapping names a field that was never read.
        """
        for name in self.source.mapping.keys() - self._requested_names.keys():
            raise CaselockError(
                f'--column: "{name}" is not one of {join_names(list(self._requested_names))}.\n'
                "Write it as OURS=THEIRS."
            )
        names = [format_file_name(path) for path in (self.source.path, *(join.path for join in self.joins))]
        return {
            "source": " + ".join(names),
            "ledger": None,
            "data_note": " ".join(filter(None, self._data_notes)) or None,
        }

    def _get_header(self, name: str) -> str:
        return self.source.mapping.get(name, name)

    def _drop_incomplete(self, rows: Rows, fields: Sequence[Field], ids: Sequence[str]) -> Rows:
        """Drop the rows that lack a required field, after checking that no gap depends on the outcome."""
        required = [column for column in fields if not column.gaps and column.name in rows]
        for column in required:
            if column.kind in ("label", "event"):
                check_blank_class(rows.frame[column.name])
        # Rows without an id or a cohort are dropped later, if other rows have one.
        grouping = [name for name in ids if rows.frame[name].count()][:1] + ["cohort"] * ("cohort" in rows)
        for name in dict.fromkeys([*(column.name for column in required), *grouping]):
            is_missing = rows.frame[name].is_null()
            try:
                rows = _check_outcomes(rows, fields, is_missing, f"{name} is missing")
            except BiasedAttritionError as error:
                if name != "time":
                    raise
                other = find_other_time_column(self.source, rows.frame[ROW].filter(is_missing))
                option = shlex.quote(f"time={self._get_header('time')},{other or 'OTHER'}")
                location = (
                    f"Their time seems to be in {other}" if other else "Their time may be in another column"
                )
                cause = str(error).partition("\n")[0]
                raise BiasedAttritionError(f"{cause}\n{location}. Use both with --column {option}.") from None
        return rows.drop_incomplete(fields)

    def _read_file(
        self,
        path: Path,
        fields: Sequence[Field],
        ids: dict[str, bool],
        keys: dict[str, str],
        require_all_fields: bool,
    ) -> pl.DataFrame:
        """Read `fields` and `ids`, which maps each identifier column to whether it is optional."""
        columns = [
            *(
                Column(name=f.name, kind="number" if f.kind == "number" else "category", optional=f.optional)
                for f in fields
            ),
            *(Column(name=name, kind="id", optional=optional) for name, optional in ids.items()),
        ]
        mapping = {c.name: self._get_header(c.name) for c in columns if c.name in self.source.mapping} | keys
        source = replace(self.source, path=path, mapping=mapping)
        event = next((column for column in fields if column.kind == "event"), None)
        event_codes = EventCodes(self._get_header("event"), self.labels, event.competing) if event else None
        try:
            table = read_patient_table(
                source, columns, [f.name for f in fields if f.kind == "label"], event_codes
            )
        except MissingColumnsError as error:
            if set(error.missing) & keys.keys():
                cause = str(error).partition("\n")[0]
                raise FileError(f"{cause}\nName the columns to join by with --on FIRST=OTHER.") from None
            if require_all_fields or set(error.missing) & ids.keys():
                raise
            return self._read_file(path, [f for f in fields if f.name not in error.missing], ids, keys, True)
        if table.values.is_empty():
            raise FileError(f"{table.name}: it has a header and no rows.\nExport it again.")
        self._data_notes[get_data_note(table)] = None
        self._remarks |= dict.fromkeys(table.notes)

        detected_decimal_marks = detect_decimal_marks(
            table.text[column.name] for column in fields if column.kind == "number"
        )
        converters: dict[str, Callable[[Field], pl.Series]] = {
            "number": lambda column: table.values[column.name],
            "label": lambda column: table.values[column.name],
            "event": lambda column: table.values[column.name] == Status.EVENT.value,
            "category": lambda column: parse_category(table.text[column.name]),
            "variable": lambda column: parse_variable(
                table.text[column.name], detected_decimal_marks, source.conventions.decimal, column.strict
            ),
        }
        present = [column for column in fields if not column.optional or table.text[column.name].count()]
        return table.values.select(
            ROW,
            *(converters[column.kind](column) for column in present),
            *(
                [(pl.col("event") == Status.COMPETING.value).alias(COMPETING)]
                if event and event.competing
                else []
            ),
            *(pl.col(name).str.to_uppercase() for name in ids),
        )

    def _join_file(self, rows: Rows, join: Join, key: str, all_fields: Sequence[Field]) -> Rows:
        name, fields = (
            format_file_name(join.path),
            [column for column in all_fields if column.name not in rows],
        )
        other = self._read_file(
            join.path, fields, {key: False}, {key: join.key}, require_all_fields=join is self.joins[-1]
        )
        likely_headers = [join.key, *(self._get_header(column.name) for column in all_fields)]
        keys = set(map(normalize_header, read_headers(join.path, likely_headers, self.source.conventions)))
        earlier_headers = [self._get_header(column.name) for column in all_fields if column.name in rows]
        if repeated := [header for header in earlier_headers if normalize_header(header) in keys]:
            rows = rows.add_remarks(
                f"Taken from an earlier file, although also in {name}: {join_names(repeated)}."
            )
        other = other.drop_nulls(key)
        if (duplicates := other.filter(~pl.col(key).is_first_distinct())).height:
            raise FileError(
                f'{name}, row {duplicates[ROW][0]}: "{duplicates[key][0]}" in {join.key} is there twice.\n'
                "A joined file needs one row for each. Give this file first, or remove the repeats."
            )
        matched = rows.frame[key].is_in(other[key].implode()).fill_null(False)
        if not matched.any():
            raise FileError(
                f"{name}: no value of {join.key} is in {join.first_key} of the first file.\n"
                "Name columns that hold the same ids with --on FIRST=OTHER."
            )
        if unmatched_count := other.height - rows.frame[key].filter(matched).n_unique():
            rows = rows.add_remarks(
                f"{unmatched_count:,} of the rows of {name} match no row of the first file."
            )
        if any(not column.gaps and column.name in other for column in fields):
            cause = f"{name} has no row for it"
            rows = _check_outcomes(rows, all_fields, ~matched, cause).drop(~matched, cause)
        return replace(
            rows, frame=rows.frame.join(other.drop(ROW), on=key, how="left", maintain_order="left")
        )

    def _add_patient_indices(self, rows: Rows, ids: Sequence[str]) -> Rows:
        # Repeats of one case are no more independent than the cases of one patient.
        id_column = next((name for name in ids if rows.frame[name].count()), ROW)
        rows = rows.drop(pl.col(id_column).is_null(), f"{id_column} is missing")
        if id_column not in ("patient_id", "patient"):
            rows = rows.add_remarks(NO_PATIENTS_REMARK)
        if id_column == "case_id" and (
            duplicate_count := rows.frame.height - rows.frame[id_column].n_unique()
        ):
            rows = rows.add_remarks(
                f"Rows with the case_id of an earlier row, and so of its patient: {duplicate_count:,}."
            )
        return replace(rows, frame=rows.frame.with_columns(pl.col(id_column).rank("dense").alias(PATIENT)))

    def _add_cohorts(self, rows: Rows) -> Rows:
        if "cohort" in rows:
            rows = rows.drop(pl.col("cohort").is_null(), "cohort is missing")
            rows = replace(
                rows, frame=rows.frame.with_columns(parse_category(rows.frame["cohort"]).alias(COHORT))
            )
        internal = find_internal_cohorts(rows.list_cohorts(), self.internal or None)
        is_internal = pl.col(COHORT).is_in(internal) if internal else pl.lit(False)
        rows = replace(rows, frame=rows.frame.with_columns(is_internal.alias(INTERNAL)))
        leaked = find_leaked_cases(rows[PATIENT], rows[INTERNAL])
        return rows.drop(pl.Series(leaked), LEAKED_PATIENT)


def _check_outcomes(rows: Rows, fields: Sequence[Field], is_dropped: pl.Series, cause: str) -> Rows:
    """Return `rows` with the remarks of `check_attrition` on the outcomes among `fields`."""
    names = [column.name for column in fields if column.kind in ("label", "event") or column.name == "truth"]
    return rows.add_remarks(
        *check_attrition([rows.frame[name] for name in names if name in rows], is_dropped, cause)
    )
