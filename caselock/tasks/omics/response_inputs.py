"""The training and external cohorts of a response model, read from users' files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import polars as pl

from caselock.errors import CaselockError
from caselock.intake.gene_maps import read_gene_map
from caselock.intake.gene_sets import read_gene_sets, read_symbols
from caselock.runtime.names import join_names
from caselock.schemas.layers import CLINICAL, MATRIX_LAYERS, MatrixLayer
from caselock.tabular.leakage import SELECTION_BIAS_NOTE, find_copied_genes
from caselock.tabular.omics.column_names import strip_layer_affix
from caselock.tabular.omics.genes import Expression, build_expression, resolve_symbol
from caselock.tabular.omics.pathways import MIN_SIZE, GeneSets
from caselock.tabular.response import Cohort, map_by_quantile
from caselock.tabular.response.overlap import TrainingRows
from caselock.tasks.ingestion.source import Source
from caselock.tasks.omics.expression import MatrixReader
from caselock.tasks.omics.feature_table import (
    FeatureTable,
    Layout,
    match_columns,
    read_external_table,
    read_training_table,
)
from caselock.tasks.omics.patients import PatientTable


@dataclass(frozen=True)
class Files:
    """The input files of `evaluate` other than the training table, named as the command's options are."""

    matrices: Mapping[MatrixLayer, Path] = field(default_factory=dict)
    gene_sets: Path | None = None
    gene_map: Path | None = None
    impute_from: Path | None = None
    external: Sequence[Path] = ()
    external_matrices: Mapping[MatrixLayer, Path] = field(default_factory=dict)
    stand_in_reference: Path | None = None


@dataclass(frozen=True)
class ResponseInputs:
    """Everything that `evaluate` reads, with the `notes` on how it was interpreted."""

    training: FeatureTable
    cohort: Cohort
    layers: dict[str, str]
    """The feature columns of `cohort`, without those that became a matrix."""
    externals: list[tuple[PatientTable, Cohort]]
    stand_ins: list[str]
    gene_sets: GeneSets | None
    imputation_genes: set[str]
    notes: list[str]


def read_inputs(source: Source, layout: Layout, files: Files, stand_ins: Sequence[str]) -> ResponseInputs:
    """Read and check every file, so that an error in one is reported before the slow training.

    The arguments and errors are those of `evaluate`.
    """
    if not files.external and (stand_ins or files.external_matrices):
        raise CaselockError("--stand-in and --external-matrix need --external.")
    if unknown := files.external_matrices.keys() - files.matrices.keys():
        raise CaselockError(f"--external-matrix {min(unknown)} needs --matrix {min(unknown)} to train on.")
    if files.external and files.matrices and not files.external_matrices:
        raise CaselockError("The model reads matrices.\nGive the external cohort's with --external-matrix.")
    training = read_training_table(source, layout)
    patients, notes = training.patients, _describe_columns(training)
    if SELECTION_BIAS_NOTE in (patients.data_note or "") and not files.external:
        raise CaselockError(
            f"The features of {patients.name} were chosen on its outcomes, so a cross-validated AUC would be "
            "too high.\nAdd --external TABLE, or give the original table with --matrix, so that features are "
            "chosen inside each fold."
        )
    gene_map = read_gene_map(files.gene_map, notes)
    gene_sets = read_gene_sets(files.gene_sets, gene_map, notes) if files.gene_sets else None
    reader = MatrixReader(source.conventions.model_copy(update={"sheet": None}), gene_map, notes)
    gene_columns = (
        _find_gene_columns(training, gene_sets, gene_map) if gene_sets and not files.matrices else {}
    )
    layers = {name: layer for name, layer in training.layers.items() if layer not in gene_columns}

    def read_cohort(patients: PatientTable, matrices: Mapping[MatrixLayer, Path]) -> Cohort:
        expression = {
            layer: reader.read_for_patients(path, layer, patients.ids) for layer, path in matrices.items()
        }
        expression |= {
            layer: _convert_to_matrix(patients, columns) for layer, columns in gene_columns.items()
        }
        return Cohort(patients.table, expression)

    declared = match_columns(stand_ins, list(training.layers), "--stand-in")
    externals = [read_external_table(replace(source, path=path), training) for path in files.external]
    reference = files.stand_in_reference and read_external_table(
        replace(source, path=files.stand_in_reference), training, with_outcome=False
    )
    training_cohort = _drop_outcome_genes(read_cohort(patients, files.matrices), training, notes)
    cohorts = [read_cohort(external, files.external_matrices) for external in externals]
    training_rows = TrainingRows(training_cohort, list(training.layers), patients.ids if training.ids else ())
    for index, external in enumerate(externals):
        # validate_externally checks too, but only after training, and after stand-ins replace the values.
        if reused_count := training_rows.check_disjoint(cohorts[index], external.ids, external.name):
            notes.append(
                f"{reused_count:,} ids of {external.name} are also in the training table, with other values."
            )
        cohorts[index] = replace(
            cohorts[index], table=_apply_stand_ins(external, reference or external, training, declared)
        )
    imputation_genes = read_symbols(files.impute_from, gene_map) if files.impute_from else set()
    pairs = list(zip(externals, cohorts, strict=True))
    return ResponseInputs(
        training, training_cohort, layers, pairs, declared, gene_sets, imputation_genes, notes
    )


def _describe_columns(training: FeatureTable) -> list[str]:
    patient = (
        f"Patients are told apart by {training.ids[-1]}." if training.ids else "Each row is one patient."
    )
    unused = training.unused.items()
    notes = [
        patient,
        *(f"Columns not used, because {cause}: {join_names(names)}." for cause, names in unused),
    ]
    clinical = [name for name, layer in training.layers.items() if layer == CLINICAL]
    if 0 < len(clinical) < len(training.layers):
        notes.append(f"Columns counted as clinical (--layer assigns another layer): {join_names(clinical)}.")
    return notes + training.list_near_spellings()


def _find_gene_columns(
    training: FeatureTable, gene_sets: GeneSets, gene_map: Mapping[str, str]
) -> dict[MatrixLayer, dict[str, str | None]]:
    """Return the table's layers that can become pathway scores, with each column's gene."""
    schema, in_sets = training.patients.table.schema, set[str]().union(*gene_sets.values())
    gene_columns: dict[MatrixLayer, dict[str, str | None]] = {}
    for layer in (layer for layer in MATRIX_LAYERS if layer != "methylation"):
        names = [
            name
            for name, column_layer in training.layers.items()
            if column_layer == layer and schema[name] == pl.Float64
        ]
        genes = {name: resolve_symbol(strip_layer_affix(name), gene_map) for name in names}
        if len(in_sets.intersection(genes.values())) >= MIN_SIZE:
            gene_columns[layer] = genes
    if not gene_columns:
        raise CaselockError(
            "--gene-sets needs genes to score.\nGive --matrix rna=FILE, or name the table's genes, as in "
            "--layer 'rna=*' --layer clinical=age."
        )
    return gene_columns


def _convert_to_matrix(patients: PatientTable, genes: Mapping[str, str | None]) -> Expression:
    columns, missing_column = patients.table.to_dict(), np.full(patients.table.height, np.nan)
    values = np.column_stack(
        [columns[name].to_numpy() if name in columns else missing_column for name in genes]
    )
    return build_expression(patients.ids, list(genes.values()), values)


def _drop_outcome_genes(cohort: Cohort, training: FeatureTable, notes: list[str]) -> Cohort:
    """Drop the genes that are the outcome, under its own name or another, and append to `notes`."""
    matrices = {}
    for layer, matrix in cohort.matrices.items():
        copies = {
            matrix.genes[index] for index in find_copied_genes(matrix.values, training.patients.responded)
        }
        copies |= {resolve_symbol(training.outcome) or ""}.intersection(matrix.genes)
        if copies:
            notes.append(
                f"Not used of {layer}, because they all but copy the outcome: {join_names(sorted(copies))}."
            )
        matrices[layer] = matrix.select_genes([gene for gene in matrix.genes if gene not in copies])
    return replace(cohort, matrices=matrices)


def _apply_stand_ins(
    external: PatientTable, reference: PatientTable, training: FeatureTable, columns: Sequence[str]
) -> pl.DataFrame:
    mapped = []
    for name in (name for name in columns if name in external.table.columns):
        if name not in reference.table.columns or external.table.schema[name] == pl.String:
            raise CaselockError(f"--stand-in: {reference.name} has no numbers for {name}.")
        reverse = training.layers[name] == "methylation"
        mapped.append(
            map_by_quantile(
                external.table[name], reference.table[name], training.patients.table[name], reverse
            )
        )
    return external.table.with_columns(mapped)
