"""Pathway scores from files."""

import re
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from caselock.errors import CaselockError
from caselock.intake.gene_maps import read_gene_map
from caselock.intake.gene_sets import read_gene_sets
from caselock.reports.spreadsheet import to_csv
from caselock.runtime.names import join_names
from caselock.runtime.step_logging import log_step
from caselock.schemas.settings import Conventions
from caselock.storage.files import write_private
from caselock.tabular.omics.normalisation import ExpressionReference
from caselock.tabular.omics.pathways import compute_ssgsea
from caselock.tasks.omics.expression import MatrixReader

_RESERVED_HEADER = re.compile(r"sample|\*|\^.*\$")
"""The name of the sample column, and the names that polars treats as patterns."""


@dataclass(frozen=True)
class PathwayTable:
    """The scores of a matrix, with its number of `genes` and each scored set's size in it."""

    scores: pl.DataFrame
    """`sample`, and a column for each set."""
    genes: int
    sizes: dict[str, int]
    notes: list[str]

    def write_csv(self, file: Path) -> None:
        """Write the scores to `file`.

        Raises:
            CaselockError: If its name does not end in .csv.
        """
        if file.suffix.lower() != ".csv":
            raise CaselockError(f"{file.name}: scores are written as CSV.\nEnd its name with .csv.")
        write_private(file, to_csv(self.scores))


@log_step("score pathways", "genes")
def score_pathways(
    matrix: Path,
    gene_sets: Path,
    reference: Path | None = None,
    gene_map: Path | None = None,
    min_size: int = 15,
    conventions: Conventions | None = None,
) -> PathwayTable:
    """Compute each sample's ssGSEA score for each gene set.

    Args:
        matrix: The expression file, in either orientation.
        gene_sets: A GMT file.
        reference: A matrix whose means and standard deviations first standardise each gene.
        gene_map: A file of other ids and their symbols.
        min_size: The number of a set's genes that the matrix must have.
        conventions: The decimal mark and the sheet.

    Raises:
        CaselockError: If a file cannot be read, no set can be scored, or the scales differ.
    """
    notes: list[str] = []
    reader = MatrixReader(conventions or Conventions(), read_gene_map(gene_map, notes), notes)
    sets = read_gene_sets(gene_sets, reader.gene_map, notes)
    known = set().union(*sets.values())
    for name in filter(_RESERVED_HEADER.fullmatch, sets):
        raise CaselockError(f'A gene set is called "{name[:60]}", which cannot head its scores.\nRename it.')
    expression = reader.read_expression(matrix, genes=known)
    if reference:
        is_same_file = reference.samefile(matrix)
        cohort = expression if is_same_file else reader.read_expression(reference, genes=known)
        expression = ExpressionReference.fit(cohort).compute_z_scores(expression)
    result = compute_ssgsea(expression, sets, min_size)
    if left_out := [name for name in sets if name not in result.sizes]:
        notes.append(
            f"Sets left out, with under {min_size} genes in the matrix: "
            f"{len(left_out):,} ({join_names(left_out, 3)})."
        )
    scores = pl.DataFrame(result.values, list(result.sizes), orient="row").fill_nan(None)
    scores.insert_column(0, pl.Series("sample", expression.samples))
    return PathwayTable(scores, len(expression.genes), result.sizes, notes)
