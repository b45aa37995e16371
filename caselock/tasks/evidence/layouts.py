"""The layouts in which REDCap, the GDC and TCGA export patients, read as one row for each observation."""

import re
from collections.abc import Sequence
from dataclasses import replace

import polars as pl

from caselock.errors import FileError
from caselock.intake.cells import ROW
from caselock.intake.headers import ColumnRequest, normalize_header
from caselock.intake.table import Table, read_headers, read_table
from caselock.schemas.columns import Column
from caselock.tasks.evidence.events import EventCodes, Status
from caselock.tasks.ingestion.source import Source, check_mapping, read_source

_PATIENT_HEADERS = ("case_submitter_id", "cases.submitter_id", "bcr_patient_barcode", "cases.case_id")
_EVENT, _INSTANCE, _RECORD = "#redcap_event_name", "#redcap_repeat_instance", "#record"
# REDCap's export with labels has headers that other tables may have too, so they count only beside Record ID.
_LABEL_HEADERS = {_EVENT: "#Event Name", _INSTANCE: "#Repeat Instance", _RECORD: "#Record ID"}
_FOLLOW_UP = re.compile(r"(?i)follow|contact|alive|censor|death|(?<![a-z])fu(?![a-z])")
_MAX_SEARCHED_COLUMNS = 1_000


def read_patient_table(
    source: Source, columns: Sequence[Column], labelled: Sequence[str], event_codes: EventCodes | None = None
) -> Table:
    """Read `columns` as `read_source` does, and resolve the layout of the file. `Table.notes` says how.

    With `event_codes`, the column `event` is converted to `Status` values.

    Raises:
        CaselockError: The table cannot be read, or a REDCap record has conflicting values.
    """
    check_mapping(source, names := [column.name for column in columns])
    time_headers = _split_time_headers(source)
    time_mapping = {f"#time {header}": header for header in time_headers[1:]}
    if time_headers:
        source = replace(source, mapping={**source.mapping, "time": time_headers[0], **time_mapping})
    # Header matching ignores "#", which keeps these names apart from those of the analysis.
    markers = [_EVENT, _INSTANCE, *_LABEL_HEADERS.values(), *(f"#{name}" for name in _PATIENT_HEADERS)]
    all_columns = [
        *columns,
        *(Column(name=name, kind="number") for name in time_mapping),
        *(Column(name=name, kind="text", optional=True) for name in markers),
    ]
    table = read_source(source, all_columns, labelled)
    if event_codes:
        table = event_codes.classify_events(table)
    if "patient_id" in names:
        table = _fill_patient_ids(table)
    table = _merge_redcap_rows(table, source, columns, [*names, *time_mapping])
    return _combine_times(table, ["time", *time_mapping], time_headers) if time_headers else table


def _split_time_headers(source: Source) -> list[str]:
    """Return the headers in a mapping such as time=A,B, or none if it names a single column."""
    parts = [part.strip() for part in source.mapping.get("time", "").split(",")]
    if len(parts) < 2:
        return []
    headers = read_headers(source.path, [*parts, *source.mapping.values()], source.conventions)
    is_one_header = normalize_header(source.mapping["time"]) in map(normalize_header, headers)
    return [] if is_one_header else list(dict.fromkeys(parts))


def _combine_times(table: Table, names: Sequence[str], headers: Sequence[str]) -> Table:
    """Take each row's first time, trying first the column that censored patients lack: the event's."""
    censored = (
        table.values.filter(pl.col("event") == Status.CENSORED.value)
        if "event" in table.values
        else table.values
    )
    ordered = sorted(zip(names, headers, strict=True), key=lambda pair: censored[pair[0]].count())
    time = pl.coalesce(name for name, _ in ordered)
    note = f"time is {', or else '.join(header for _, header in ordered)}."
    text, values = (frame.with_columns(time=time) for frame in (table.text, table.values))
    return replace(table, text=text, values=values, notes=(*table.notes, note))


def find_other_time_column(source: Source, row_numbers: pl.Series) -> str | None:
    """Return the header of the column that probably holds the time of the rows `row_numbers`, if any."""
    likely_headers = ["patient_id", "score", "time", "event", *source.mapping.values()]
    headers = read_headers(source.path, likely_headers, source.conventions)[:_MAX_SEARCHED_COLUMNS]
    mapping = {f"#{index}": header for index, header in enumerate(headers) if header}
    columns = [Column(name=name, kind="text") for name in mapping]
    request = ColumnRequest(columns, mapping, positions={name: int(name[1:]) for name in mapping})
    text = read_table(source.path, request, source.conventions).text
    is_selected = text[ROW].is_in(row_numbers.implode())
    ranks = {}
    for name, header in mapping.items():
        is_time = text[name].str.contains(r"^\d+(?:[.,]\d+)?$").fill_null(False)
        is_complement = 2 * (is_time & ~is_selected).sum() < (~is_selected).sum()
        is_named = bool(_FOLLOW_UP.search(header))
        if 2 * (filled_count := (is_time & is_selected).sum()) > is_selected.sum() and (
            is_named or is_complement
        ):
            ranks[header] = (is_named, text[name].n_unique() > 2, is_complement, filled_count)
    return max(ranks, key=ranks.__getitem__, default=None)


def _fill_patient_ids(table: Table) -> Table:
    values = table.values
    header = next((name for name in _PATIENT_HEADERS if values[f"#{name}"].count()), None)
    if header is None or any(values[name].count() for name in ("patient_id", "patient") if name in values):
        return table
    notes = (*table.notes, f"{header} is taken as patient_id.")
    return replace(table, values=values.with_columns(patient_id=f"#{header}"), notes=notes)


def _merge_redcap_rows(
    table: Table, source: Source, columns: Sequence[Column], names: Sequence[str]
) -> Table:
    """Merge the rows that REDCap writes for each event and repeating instrument of a record."""
    values = table.values
    if values[_LABEL_HEADERS[_RECORD]].count():
        values = values.with_columns(pl.coalesce(name, _LABEL_HEADERS[name]) for name in (_EVENT, _INSTANCE))
    if not values[_EVENT].count() and not values[_INSTANCE].count():
        return table
    values = values.with_columns(_read_record_ids(source, values).alias(_RECORD))
    if "patient_id" in values and not values["patient_id"].count():
        values = values.with_columns(patient_id=_RECORD)

    def count_distinct(name: str, *group: str) -> pl.Expr:
        return pl.col(name).drop_nulls().n_unique().over(_RECORD, *group)

    varying = [name for name in names if values.select((count_distinct(name) > 1).any()).item()]
    required = [column.name for column in columns if not column.optional and column.kind != "id"]
    # Events that each have all the values are separate observations, such as one biopsy for each visit.
    is_self_contained = all(
        values.select((pl.col(name).is_null() == pl.col(other).is_null()).mean() > 0.5).item()
        for name in required
        for other in varying
        if other in required
    )
    for name in varying:
        is_follow_up = name in ("time", "event") or name.startswith("#time")
        is_conflict = count_distinct(name) > (1 if is_follow_up else count_distinct(name, _EVENT))
        conflicts = values.filter(is_conflict, pl.col(name).is_not_null())
        if conflicts.height and (is_follow_up or not is_self_contained or name not in required):
            first = conflicts.filter(pl.col(_RECORD) == pl.col(_RECORD).first()).unique(
                name, keep="first", maintain_order=True
            )
            raise FileError(
                f"{table.name}, rows {first[ROW][0]} and {first[ROW][-1]}: REDCap record "
                f'"{first[_RECORD][0]}" has different values of {source.mapping.get(name, name)}.\n'
                "Export only the event or instance that holds the value to analyse."
            )
    has_observation = pl.any_horizontal(False, *(pl.col(name).is_not_null() for name in varying))
    is_first_row = pl.col(_RECORD).is_first_distinct()
    is_retained = values.select(
        has_observation | (is_first_row & ~has_observation.any().over(_RECORD))
    ).to_series()
    is_per_event = is_self_contained and bool(set(varying) & set(required))
    constant = [name for name in names if name not in varying and not (is_per_event and name in required)]
    filled = [pl.col(name).drop_nulls().first().over(values[_RECORD]) for name in constant]
    text, merged = (frame.with_columns(filled).filter(is_retained) for frame in (table.text, values))
    note = (
        f"The {values.height:,} rows of {table.name} are the events and instances of "
        f"{values[_RECORD].n_unique():,} REDCap records, and were merged into {merged.height:,} rows."
    )
    return replace(table, text=text, values=merged, notes=(*table.notes, note))


def _read_record_ids(source: Source, values: pl.DataFrame) -> pl.Series:
    """Return `record_id`, or else the column before REDCap's own, which is the record's id by any name."""
    record_ids = values[_LABEL_HEADERS[_RECORD]]
    if not record_ids.count():
        keys = list(
            map(
                normalize_header,
                headers := read_headers(source.path, [_EVENT, _INSTANCE], source.conventions),
            )
        )
        index = next(index for index, key in enumerate(keys) if key.startswith("redcap"))
        record_source = replace(source, mapping={_RECORD: headers[max(index - 1, 0)]})
        record_ids = read_source(record_source, [Column(name=_RECORD, kind="id")]).values[_RECORD]
        if not index:
            record_ids = values.get_column("patient_id", default=record_ids.clear(values.height))
    if record_ids.null_count():
        raise FileError(
            f"Row {values[ROW].filter(record_ids.is_null())[0]} of the REDCap export has no record id.\n"
            "Export it again with the record id as the first column."
        )
    return record_ids
