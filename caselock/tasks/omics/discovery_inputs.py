"""The inputs of `omics discover`: patients and their layers, from files or from a workspace."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from caselock.errors import CaselockError, FileError
from caselock.intake.gene_maps import read_gene_map
from caselock.intake.headers import normalize_header
from caselock.runtime.names import join_names
from caselock.schemas.layers import LAYERS, Layer
from caselock.schemas.settings import Conventions
from caselock.stats.arrays import as_patients
from caselock.tabular.omics.column_names import infer_layer, is_receptor_status, strip_layer_affix
from caselock.tabular.omics.genes import Expression, build_expression, is_read_tally, resolve_symbol
from caselock.tasks.ingestion.source import DATA_NOTE, Source
from caselock.tasks.omics.expression import MatrixReader
from caselock.tasks.omics.feature_table import (
    FeatureTable,
    Layout,
    match_columns,
    read_column_names,
    read_training_table,
)
from caselock.tasks.omics.mutations import is_maf, read_maf
from caselock.tasks.omics.patients import NO_OUTCOME, PatientTable, read_patients

if TYPE_CHECKING:
    from caselock.tasks.study import Study

_MAX_LISTED_COLUMNS = 40
_MUTATED = {
    **dict.fromkeys(("1", "true", "yes", "mut", "mutant", "mutated"), 1.0),
    **dict.fromkeys(("0", "false", "no", "wt", "wild", "wildtype", "wild type", "wild-type"), 0.0),
}


@dataclass(frozen=True)
class DiscoveryInputs:
    """The patients to compare, the columns that give their subtype, and a matrix for each layer."""

    patients: PatientTable
    subtype: Sequence[str]
    layers: dict[Layer, Expression]
    gene_map: Mapping[str, str] = field(default_factory=dict)
    notes: Sequence[str] = ()
    gene_sets: Path | None = None
    """The workspace's GMT file, if the inputs came from a workspace."""
    maf: Path | None = None
    """The MAF file of the mutation layer, whose values are then classes. See `read_maf`."""
    conventions: Conventions = field(default_factory=Conventions)


def read_file_inputs(
    source: Source,
    layout: Layout,
    matrices: Mapping[Layer, Path],
    gene_map: Path | None = None,
    regions: Path | None = None,
    pooled: bool = False,
    needs_layers: bool = True,
) -> DiscoveryInputs:
    """Read a table of patients and their layers.

    Args:
        source: The table, with a row for each patient.
        layout: Its outcome, id and subtype columns, and any columns that are layers.
        matrices: A file for each layer. With neither these nor layers in `layout`, the table's columns are
            the layers.
        gene_map: A file of other ids and their symbols.
        regions: A file of methylation probes and their genes.
        pooled: Whether to ignore the subtypes.
        needs_layers: If false, a table without marked columns gives no layer, instead of RNA.

    Raises:
        CaselockError: If a file cannot be read, or a layer has no feature.
    """
    notes: list[str] = []
    conventions = source.conventions.model_copy(update={"sheet": None})
    reader = MatrixReader(conventions, read_gene_map(gene_map, notes), notes)
    subtype = () if pooled else layout.subtype or _find_subtype_columns(source, layout.outcome)
    layout = layout.model_copy(update={"subtype": subtype})
    table, layers = _read_table(source, layout, list(matrices), reader.notes, needs_layers)
    ids = table.patients.ids
    maf = matrices["mutation"] if "mutation" in matrices and is_maf(matrices["mutation"]) else None
    for layer, path in matrices.items():
        layers[layer] = (
            reader.align_samples(read_maf(path, notes), path, ids)
            if layer == "mutation" and maf
            else reader.read_for_patients(path, layer, ids)
        )

    clinical = {name.upper() for name in (table.outcome, *table.subtype)}  # which a matrix may repeat
    for layer, matrix in layers.items():
        probes = read_gene_map(regions, notes) if layer == "methylation" else {}
        names = [
            None if name in clinical else normalise_feature_name(name, reader.gene_map, probes)
            for name in matrix.genes
        ]
        if not any(names):
            raise CaselockError(
                f"No {layer} feature is left.\nCheck that --regions names the matrix's regions."
            )
        if probes and None in names:
            reader.notes.append(f"Methylation regions left out, for lack of a gene: {names.count(None):,}.")
        elif None in names:
            left_out = [header for header, name in zip(matrix.genes, names, strict=True) if name is None]
            notes.append(f"Left out of {layer}, because they are no genes: {join_names(left_out)}.")
        layers[layer] = matrix if names == matrix.genes else _rename_features(matrix, layer, names, notes)
    return DiscoveryInputs(
        table.patients, table.subtype, layers, reader.gene_map, reader.notes, maf=maf, conventions=conventions
    )


def read_study_inputs(study: Study, endpoint: str | None = None, pooled: bool = False) -> DiscoveryInputs:
    """Read the training cohort alone, so that nothing is selected on the cases that will evaluate a model.

    Args:
        study: The workspace.
        endpoint: The response endpoint, if there are several.
        pooled: Whether to ignore the subtypes.

    Raises:
        CaselockError: Unless exactly one response endpoint with matrices matches.
    """
    from caselock.scorers.response import ResponseScorer
    from caselock.storage.profiles import load_profiles
    from caselock.tasks.locking.cohorts import read_cohort, select_usable_cases
    from caselock.tasks.omics.ingest import read_study_gene_map
    from caselock.tasks.scoring.inference import HELD

    scorers = {
        name: scorer
        for name, scorer in study.scorers.items()
        if isinstance(scorer, ResponseScorer) and scorer.matrices and endpoint in (None, name)
    }
    if len(scorers) != 1:
        raise CaselockError(
            "Discovery in a workspace needs one response endpoint with matrices.\n"
            "Name it with --endpoint, or give a table of patients as FILE."
        )
    [(endpoint, scorer)] = scorers.items()
    with study.workspace.ledger(read_only=True) as ledger:
        cases = read_cohort(study, ledger, "training", endpoint)
    taken, use = select_usable_cases(cases, cases.select(HELD).to_series(), "training", endpoint)
    cases = cases.filter(taken)
    patients = PatientTable(
        name="The training cohort",
        table=cases,
        ids=cases["patient_id"].to_list(),
        groups=as_patients(cases["patient_id"].to_list(), cases.height),
        responded=cases["label"].to_numpy(),
        rcb=None,
        left_out={cause: n for cause, n in {NO_OUTCOME: use.without_outcome, **use.unusable}.items() if n},
        data_note=study.settings.study.data_note,
    )
    layers: dict[Layer, Expression] = {
        layer: replace(load_profiles(study.workspace.profiles, cases[layer].to_list()), samples=patients.ids)
        for layer in scorer.matrices
    }
    notes: list[str] = []
    gene_map = read_study_gene_map(study, notes)
    return DiscoveryInputs(
        patients,
        () if pooled else scorer.subtype,
        layers,
        gene_map,
        notes,
        scorer.locate_gene_sets(study.context),
    )


def normalise_feature_name(header: str, gene_map: Mapping[str, str], probes: Mapping[str, str]) -> str | None:
    """Return `header` as a gene symbol, or as GENE@REGION, without its layer's prefix or suffix.

    `gene_map` translates other ids. If there are `probes`, one that they do not map to a gene gives None.
    """
    gene, separator, region = strip_layer_affix(header).strip().upper().partition("@")
    if is_read_tally(gene):
        return None
    if probes and not separator:
        gene, separator, region = probes.get(gene, "").partition(";")[0], "@", gene
    return (name := resolve_symbol(gene, gene_map)) and name + separator + region


def _rename_features(
    matrix: Expression, layer: Layer, names: list[str | None], notes: list[str]
) -> Expression:
    """Return `matrix` with the features `names`, and append to `notes` what became of repeated names.

    Columns such as tumour_rna_KIT and stroma_rna_KIT are different measurements, and keep their headers.
    """
    indices_by_name: dict[str, list[int]] = defaultdict(list)
    for index, name in enumerate(names):
        if name:
            indices_by_name[name].append(index)
    names, merged, separate = list(names), [], []
    for name, indices in indices_by_name.items():
        if len(indices) == 1:
            continue
        values = matrix.values[:, indices]
        is_one_spelling = len({strip_layer_affix(matrix.genes[index]) for index in indices}) == 1
        if is_one_spelling and (np.fmax.reduce(values, 1) > np.fmin.reduce(values, 1)).any():
            for index in indices:
                names[index] = matrix.genes[index]
                separate.append(matrix.genes[index])
        else:
            merged.append(name)
    if merged:
        notes.append(f"Genes with several {layer} columns, merged by the higher value: {join_names(merged)}.")
    if separate:
        notes.append(f"Columns of one gene that differ, tested under their headers: {join_names(separate)}.")
    return build_expression(matrix.samples, names, matrix.values)


def _read_table(
    source: Source, layout: Layout, matrices: Sequence[Layer], notes: list[str], needs_layers: bool
) -> tuple[FeatureTable, dict[Layer, Expression]]:
    """Return the patients, and the layers that are columns of their table."""
    headers = read_column_names(source, layout.outcome)
    layer_of = {} if matrices or layout.layer else {name: infer_layer(name) for name in headers}
    for layer, pattern in layout.layer:
        if layer in matrices:
            raise CaselockError(f"{layer} is given by both --matrix and --layer.\nLeave one out.")
        layer_of |= dict.fromkeys(match_columns([pattern], headers, "--layer"), layer)
    marked = [name for name, layer in layer_of.items() if layer in LAYERS]
    chosen = {"feature": marked} if marked else {"exclude": ["*"]} if matrices or not needs_layers else {}
    table = read_training_table(source, layout.model_copy(update=chosen))
    name, values = table.patients.name, table.patients.table
    notes += table.list_near_spellings()
    if (matrices or not needs_layers) and not table.ids:
        raise FileError(f"{name}: no column is named like an id.\nName the samples' with --id.")
    if not chosen:
        notes.append("No column has a layer's prefix or suffix, so every column of numbers is taken as RNA.")
        layer_of = {column.name: "rna" for column in values if column.dtype == pl.Float64}
        if not layer_of:
            raise CaselockError(f"{name} has no features.\nGive a layer, as in --matrix rna=FILE.")
    columns = {
        layer: [values[header] for header in layer_of if layer_of[header] == layer] for layer in LAYERS
    }
    used = {table.outcome, *table.ids, *table.subtype, DATA_NOTE.name}
    if untested := [
        header for header in headers if header not in used and layer_of.get(header) not in LAYERS
    ]:
        notes.append(
            f"Columns of {name} that were not tested, because they belong to no layer (--layer assigns one): "
            f"{len(untested):,} ({join_names(untested, _MAX_LISTED_COLUMNS)})."
        )
    return table, {
        layer: _build_layer(layer_columns, layer, table.patients)
        for layer, layer_columns in columns.items()
        if layer_columns
    }


def _find_subtype_columns(source: Source, outcome: str) -> list[str]:
    """Return the default subtype columns. Pooling would discover genes that only distinguish the subtypes."""
    headers = [
        name
        for name in read_column_names(source, outcome)
        if normalize_header(name) != normalize_header(outcome)
    ]
    keys = {normalize_header(name).removesuffix("status"): name for name in reversed(headers)}
    if "subtype" in keys:
        return [keys["subtype"]]
    if not (receptors := {keys[key]: keys[key] for key in ("er", "her2") if key in keys}):
        return []
    table = read_patients(source, receptors, None, [], receptors).table
    return [name for name in receptors if is_receptor_status(table[name])]


def _build_layer(columns: Sequence[pl.Series], layer: Layer, patients: PatientTable) -> Expression:
    """Return `columns` as a matrix whose genes are their headers."""
    values = []
    for column in columns:
        if column.dtype == pl.String:
            for word in sorted(
                set(column.drop_nulls()) - (_MUTATED.keys() if layer == "mutation" else set())
            ):
                expected = "mutant or wildtype, or 1 or 0" if layer == "mutation" else "a number"
                raise FileError(f'{patients.name}: "{word[:60]}" in {column.name} is not {expected}.')
            column = column.replace_strict(_MUTATED, return_dtype=pl.Float64)
        values.append(column.to_numpy())
    return Expression(patients.ids, [column.name for column in columns], np.column_stack(values))
