"""The checks of a response model's training data."""

from collections.abc import Sequence

import numpy as np

from caselock.errors import CaselockError
from caselock.stats.arrays import Flags, Ints
from caselock.tabular.folds import count_minority_patients
from caselock.tabular.leakage import (
    check_column_names,
    check_gene_names,
    find_copied_columns,
    find_copied_genes,
)
from caselock.tabular.learners import MIN_PATIENTS_PER_CLASS
from caselock.tabular.omics.column_names import Strings
from caselock.tabular.response.cohort import Cohort

_MAX_SUBTYPES = 20


def check_leakage(
    cohort: Cohort, truth: Flags, features: list[str], subtype: Sequence[str], known_beforehand: set[str]
) -> None:
    """Raise `CaselockError` if a column or gene of `cohort` copies `truth` or is named as post-treatment.

    `features` and `subtype` name the columns. Names in `known_beforehand` are exempt from the second check.
    """
    columns = cohort.table.to_dict()
    for name in (*features, *subtype):
        if name not in columns:
            raise CaselockError(f'The table has no column "{name}".\nCheck the names in layers and subtype.')
    if copied := find_copied_columns([columns[name] for name in (*features, *subtype)], truth):
        raise CaselockError(
            f"{copied[0]} all but copies the outcome.\nUse only what is known before treatment."
        )
    check_column_names(features, known_beforehand)
    for layer, matrix in cohort.matrices.items():
        if (indices := find_copied_genes(matrix.values, truth)).size:
            raise CaselockError(
                f"{matrix.genes[indices[0]]} in the {layer} matrix all but copies the outcome.\n"
                "Give the matrix again without it."
            )
        check_gene_names(matrix.genes, layer, known_beforehand)


def flag_trainable_cases(subtypes: Strings, truth: Flags, patients: Ints, pooled: bool) -> Flags:
    """Return the cases whose subtype has enough `patients` for a model, or for a `pooled` one.

    Raises:
        CaselockError: If there are over 20 `subtypes`, or too few patients with each value of `truth`.
    """
    names = set(subtypes) - {""}
    if len(names) > _MAX_SUBTYPES:
        raise CaselockError(
            f"There are {len(names):,} subtypes, and the limit is {_MAX_SUBTYPES}.\nGroup them."
        )
    usable = np.zeros(truth.size, np.bool_)
    for rows in (subtypes == name for name in names):
        patient_count = (
            np.unique(patients[rows]).size if pooled else count_minority_patients(truth[rows], patients[rows])
        )
        usable |= rows & (patient_count >= MIN_PATIENTS_PER_CLASS)
    if count_minority_patients(truth[usable], patients[usable]) < MIN_PATIENTS_PER_CLASS:
        raise CaselockError(
            f"A model needs {MIN_PATIENTS_PER_CLASS} patients who responded and as many who did not"
            + (", and no subtype has them.\nPool the subtypes" if len(names) > 1 else ".\nCheck the outcomes")
            + ", or add patients."
        )
    return usable


def check_matrix_sizes(cohort: Cohort) -> None:
    """Raise `CaselockError` if a matrix of `cohort` has too few of its patients."""
    for layer, matrix in cohort.matrices.items():
        if len(matrix.drop_empty_samples().samples) < 2 * MIN_PATIENTS_PER_CLASS:
            raise CaselockError(
                f"The {layer} matrix has under {2 * MIN_PATIENTS_PER_CLASS} of the training patients.\n"
                "Check that its samples are named by their ids, or leave it out."
            )
