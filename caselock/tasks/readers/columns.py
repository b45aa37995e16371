"""Finding a reader study's columns in a file."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from caselock.errors import FileError
from caselock.intake.headers import normalize_header
from caselock.intake.table import Table, format_file_name, read_headers
from caselock.runtime.names import join_names
from caselock.schemas.columns import Column, Kind
from caselock.stats.readers.table import CLASS_COLUMNS, NUMERIC_COLUMNS
from caselock.tasks.ingestion.source import DATA_NOTE, Source, check_mapping, read_source

# Common column names, including those of R's packages. An alias is used only if the standard name is absent.
_ALIASES = {
    "reader_id": ("reader", "rater_id", "rater", "observer", "pathologist", "radiologist"),
    "case_id": ("case", "slide_id", "slide", "subject", "sample", "image", "id"),
    "condition": ("modality_id", "modality", "treatment"),
    "truth": ("ground_truth", "gold_standard"),
    "rating": ("score",),
    "timed_out": ("timeout",),
    "seconds": ("time_s", "time_seconds", "reading_seconds"),
    "patient_id": ("patient",),
    "lesion_id": (
        "lesion",
        "lesion_no",
        "lesion_number",
        "finding_id",
        "roi_id",
        "roi",
        "side",
        "laterality",
    ),
}


@dataclass(frozen=True)
class ColumnLocations:
    """The headers of `source`, and the index of each standard column among them."""

    source: Source
    headers: list[str]
    positions: dict[str, int]

    def require_any(self, *names: str) -> None:
        """Raise `FileError` unless the file has at least one of the columns `names`."""
        if not self.positions.keys() & names:
            expected = " or ".join(self.source.mapping.get(name) or name for name in names)
            present = join_names([header[:40] for header in self.headers if header], 20) or "nothing"
            raise FileError(
                f"{format_file_name(self.source.path)}: no column {expected}. It has: {present}.\n"
                f"Name it with --column {names[0]}=THEIRS."
            )

    def describe_unused_columns(self) -> list[str]:
        """Return a note that lists the unmapped columns, which may be misnamed standard columns."""
        unused_headers = [
            text[:40]
            for index, text in enumerate(self.headers)
            if text and index not in self.positions.values()
        ]
        unused_headers = [
            text for text in unused_headers if normalize_header(text) != normalize_header(DATA_NOTE.name)
        ]
        return [f"Columns not used: {join_names(unused_headers)}."] if unused_headers else []

    def read_table(self) -> Table:
        """Read the located columns under their standard names."""
        mapping = {name: self.headers[index] for name, index in self.positions.items()}
        columns = [Column(name=name, kind=_get_column_kind(name)) for name in self.positions]
        source = replace(self.source, mapping=mapping)
        return read_source(source, columns, positions=self.positions, scales=("rating", "confidence"))


def locate_columns(source: Source, names: Sequence[str]) -> ColumnLocations:
    """Find the columns `names` in `source`, by its mapping or by alias. An empty mapping ignores a column.

    Raises:
        FileError: A mapped column is absent, or two headers match one name.
    """
    check_mapping(source, names)
    aliases = [alias for name in names for alias in _ALIASES.get(name, ())]
    expected_headers = [*filter(None, source.mapping.values()), *names, *aliases]
    headers = read_headers(source.path, expected_headers, source.conventions)
    keys = [normalize_header(header) for header in headers]
    positions: dict[str, int] = {}
    for name in sorted(names, key=lambda name: name not in source.mapping):
        spellings = [source.mapping[name]] if name in source.mapping else [name, *_ALIASES.get(name, ())]
        if name == "ai_score" and "rating" not in names and name not in source.mapping:
            spellings.append("score")  # in a list of cases it can only be the AI's
        if name == "rating" and name not in source.mapping and "decision" in positions:
            spellings = [name]  # beside a decision, a score may be the AI's
        for spelling in filter(None, spellings):
            matches = [index for index, key in enumerate(keys) if key == normalize_header(spelling)]
            matches = [index for index in matches if headers[index] == spelling] or matches
            if len(matches) > 1:
                raise FileError(
                    f"{format_file_name(source.path)}: columns {matches[0] + 1} and {matches[1] + 1} could "
                    "each be "
                    f'"{spelling}".\nRename or remove all but one.'
                )
            if matches and (name in source.mapping or matches[0] not in positions.values()):
                positions[name] = matches[0]
                break
        if source.mapping.get(name):
            ColumnLocations(source, headers, positions).require_any(name)
    return ColumnLocations(source, headers, positions)


def _get_column_kind(name: str) -> Kind:
    if name in NUMERIC_COLUMNS:
        return "number"
    if name in (*CLASS_COLUMNS, "timed_out") or name.startswith("#"):
        return "category"
    return "id" if name.endswith("_id") else "text"
