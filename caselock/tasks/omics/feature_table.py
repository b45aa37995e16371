"""The choice of a table's feature columns: all that could be known before treatment."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

import polars as pl

from caselock.errors import CaselockError
from caselock.intake.headers import normalize_header
from caselock.intake.table import read_headers
from caselock.runtime.names import join_names
from caselock.schemas.frozen import Frozen
from caselock.tabular.leakage import find_copied_columns, is_post_treatment_column
from caselock.tabular.omics.column_names import infer_layer, strip_layer_affix
from caselock.tabular.omics.genes import is_read_tally
from caselock.tabular.response.training import MAX_COHORTS
from caselock.tasks.ingestion.source import DATA_NOTE, Source
from caselock.tasks.omics.patients import PatientTable, read_patients

_PATIENT = re.compile(r"(?i)(patient|subject|donor|participant)([\W_]*(id|no|number|barcode))?|mrn|pid")
_ID = re.compile(
    r"(?i:(sample|case|specimen)([\W_]*(id|no|number|name))?|(.*[\W_])?(id|accession|barcode))|.*[a-z]I[dD]"
)
_ROW_NUMBER = re.compile(r"(?i)index|unnamed: \d+")
_COHORT = re.compile(r"(?i)(cohort|study|trial|data[\W_]*set|series)([\W_]*name)?")
_NO_COHORT = "none"
_MAX_LEVELS = 20


class Layout(Frozen):
    """The roles of a table's columns. A name may contain * and ?, and is otherwise matched as a header."""

    outcome: str
    id: str | None = None
    subtype: tuple[str, ...] = ()
    feature: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()
    """Columns to use as features, even if their names suggest that they follow treatment."""
    categorical: tuple[str, ...] = ()
    layer: tuple[tuple[str, str], ...] = ()
    cohort: str | None = None
    """The column of each row's cohort, or "none". Default: one named cohort, study, trial or the like."""


@dataclass(frozen=True)
class FeatureTable:
    """A training table, with the role of each column and the layer of each feature."""

    patients: PatientTable
    outcome: str
    ids: list[str]
    subtype: list[str]
    layers: dict[str, str]
    unused: dict[str, list[str]]
    """The columns that are not features, by cause."""
    cohort: str | None = None
    """The column that names two or more cohorts, if there is one."""

    def list_near_spellings(self) -> list[str]:
        """Return a sentence for each level of a feature or subtype column that is probably misspelt."""
        names = dict.fromkeys([*self.subtype, *self.layers])
        return [sentence for name in names for sentence in self.patients.near_spellings.get(name, ())]


def match_columns(patterns: Sequence[str], names: Sequence[str], option: str) -> list[str]:
    """Return the `names` that match one of `patterns`, in their original order.

    Raises:
        CaselockError: If a pattern matches none. The message names `option`.
    """
    matched, exact = set[str](), set(names)
    for pattern in patterns:
        matches = (
            {pattern} if pattern in exact else {name for name in names if _matches_pattern(name, pattern)}
        )
        if not matches:
            raise CaselockError(f'{option}: no column is "{pattern}". There are: {join_names(names, 20)}.')
        matched |= matches
    return [name for name in names if name in matched]


def _matches_pattern(name: str, pattern: str) -> bool:
    if "*" in pattern or "?" in pattern:
        return fnmatchcase(name.casefold(), pattern.casefold())
    return normalize_header(name) == normalize_header(pattern)


def read_training_table(source: Source, layout: Layout) -> FeatureTable:
    """Read the table `source`, and choose its features as `layout` says.

    Ids, post-treatment names, copies of the outcome, constants and free text are left out, with their causes.

    Raises:
        CaselockError: If a named column is absent, or a cell cannot be read.
    """
    names = [name for name in read_column_names(source, layout.outcome) if name != DATA_NOTE.name]
    outcome, subtype = (
        match_columns([layout.outcome], names, "--outcome")[0],
        match_columns(layout.subtype, names, "--subtype"),
    )
    named_ids = match_columns([layout.id], names, "--id") if layout.id else []
    cohorts = _find_cohort_column(
        layout, [name for name in names if name not in (outcome, *named_ids, *subtype)]
    )
    ids = _find_id_columns([name for name in names if name not in cohorts], named_ids)
    others = [name for name in names if name not in (outcome, *ids, *subtype, *cohorts)]
    requested, exempt = (
        match_columns(layout.feature, others, "--feature"),
        match_columns(layout.keep, others, "--keep"),
    )
    candidates = set(requested or others).union(exempt) - set(
        match_columns(layout.exclude, names, "--exclude")
    )
    causes = {
        name: None if requested or name in exempt else _find_exclusion_cause(name)
        for name in others
        if name in candidates
    }
    readable = [name for name, cause in causes.items() if not cause]
    categories = [*subtype, *cohorts, *match_columns(layout.categorical, names, "--categorical")]
    patients = read_patients(
        source, {name: name for name in [*readable, *subtype, *cohorts]}, outcome, ids, categories
    )
    columns = patients.table.to_dict()
    causes |= {name: _find_uninformative_cause(columns[name]) for name in readable}
    copied = find_copied_columns([columns[name] for name in readable if not causes[name]], patients.responded)
    causes |= dict.fromkeys(copied, "they all but copy the outcome")
    cohort = next((name for name in cohorts if 1 < columns[name].drop_nulls().n_unique() < MAX_COHORTS), None)
    if cohorts and not cohort:
        if layout.cohort:
            raise CaselockError(
                f"--cohort: {cohorts[0]} must have from 2 to {MAX_COHORTS - 1} different values.\n"
                "Name another column, or group its values."
            )
        causes[cohorts[0]] = f"they name one cohort, or over {MAX_COHORTS - 1}"

    layers = {name: infer_layer(name) for name, cause in causes.items() if not cause}
    for layer, pattern in layout.layer:
        layers |= {name: layer for name in match_columns([pattern], names, "--layer") if name in layers}
    unused = {
        cause: [name for name in causes if causes[name] == cause]
        for cause in dict.fromkeys(causes.values())
        if cause
    }
    return FeatureTable(patients, outcome, ids, subtype, layers, unused, cohort)


def read_external_table(source: Source, training: FeatureTable, with_outcome: bool = True) -> PatientTable:
    """Read those columns of `training` that the table `source` has. meth_KIT matches meth_KIT@REGION.

    Without `with_outcome`, the table needs no outcome column and every row is kept.
    """
    headers = read_column_names(source, training.outcome)
    keys = {normalize_header(name): name for name in headers} | {name: name for name in headers}

    def find_header(name: str) -> str | None:
        return (
            keys.get(name)
            or keys.get(normalize_header(name))
            or keys.get(normalize_header(name.split("@")[0]))
        )

    header_by_name = {name: header for name in training.layers if (header := find_header(name))}
    header_by_name |= {name: name for name in training.subtype}
    ids = _find_id_columns(headers, [header for name in training.ids[:1] if (header := find_header(name))])
    categories = [name for name in header_by_name if training.patients.table.schema[name] == pl.String]
    return read_patients(
        source, header_by_name, training.outcome if with_outcome else None, ids, categories, header_by_name
    )


def read_column_names(source: Source, outcome: str) -> list[str]:
    """Return the non-empty headers of `source`, from the row that has the column `outcome`."""
    return [name for name in read_headers(source.path, [outcome], source.conventions) if name]


def _find_cohort_column(layout: Layout, names: Sequence[str]) -> list[str]:
    """Return the column of cohorts among `names`, if any. By default a requested feature is not one."""
    if layout.cohort:
        return [] if layout.cohort == _NO_COHORT else match_columns([layout.cohort], names, "--cohort")[:1]
    requested = set(map(normalize_header, (*layout.feature, *layout.keep)))
    return [name for name in names if _COHORT.fullmatch(name) and normalize_header(name) not in requested][:1]


def _find_id_columns(names: Sequence[str], named: Sequence[str]) -> list[str]:
    """Return the column that identifies the rows, followed by the patient's if that is another."""
    rows = named or [name for name in names if _ID.fullmatch(name) or _PATIENT.fullmatch(name)]
    return list(dict.fromkeys([*rows[:1], *list(filter(_PATIENT.fullmatch, names))[:1]]))


def _find_exclusion_cause(name: str) -> str | None:
    if any(pattern.fullmatch(name) for pattern in (_ID, _PATIENT, _ROW_NUMBER)):
        return "they are ids"
    if is_read_tally(strip_layer_affix(name)):
        return "they count reads that map to no gene"
    return "they seem to follow treatment (--keep uses one)" if is_post_treatment_column(name) else None


def _find_uninformative_cause(values: pl.Series) -> str | None:
    if values.dtype != pl.String:
        return None if values.min() != values.max() else "they do not vary"
    if (level_count := values.drop_nulls().n_unique()) < 2:
        return "they do not vary"
    return f"they are text with over {_MAX_LEVELS} different values" if level_count > _MAX_LEVELS else None
