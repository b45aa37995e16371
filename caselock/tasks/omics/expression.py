"""The reader of expression matrices in either orientation."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from caselock.errors import FileError
from caselock.intake.headers import normalize_header
from caselock.intake.matrix import Matrix, read_matrix
from caselock.intake.table import format_file_name
from caselock.runtime.names import join_names
from caselock.schemas.settings import Conventions
from caselock.stats.arrays import Floats
from caselock.tabular.leakage import is_outcome_in_matrix
from caselock.tabular.omics.genes import (
    GENE_MAP_HINT,
    Expression,
    build_expression,
    is_read_tally,
    normalise_gene_id,
    resolve_symbol,
)
from caselock.tasks.omics.sample_names import match_samples

_RNA_AFFIXES = ("_rna", "rna_")
_PHOSPHOSITE = re.compile(r"[-_: ]p?[STY]\d+.*")
_TOTAL = re.compile(r"(?i)(grand[ ._]|row[ ._]?)?(totals?|sums?|means?|average|median|variance|stdev)")
# cBioPortal names a protein GENE|ANTIBODY. An antibody to a phosphosite does not measure the total protein.
_COMPOSITE_NAME = re.compile(r"([^| ?]+)\|.*")
_TOTAL_PROTEIN_NAME = re.compile(r"([^| ?]+)\|(?!.*[-_][pP][STY]\d).*")
_MEASURES = ("tpm", "tpmunstranded", "unstranded", "expectedcount", "numreads", "estcounts", "fpkm")
"""The normalised headers in one sample's file from GDC, RSEM, Salmon or kallisto, in order of preference."""
_OTHER_MEASURE = re.compile(r"stranded(first|second)|fpkm(uq)?unstranded|isopct|coverage")
_SAMPLED_GENES, _MIN_POSITION, _POSITION_RATIO = 500, 1e6, 1_000


@dataclass(frozen=True)
class MatrixReader:
    """A reader of matrices that collects `notes` on what it left out or merged."""

    conventions: Conventions = field(default_factory=Conventions)
    gene_map: Mapping[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    """What was left out or merged, in every file so far."""

    def read_expression(
        self, path: Path, layer: str = "rna", ids: Collection[str] = (), genes: Collection[str] = ()
    ) -> Expression:
        """Read a matrix, and detect whether its samples are the rows or the columns.

        The samples are on the axis that has more of the `ids` and fewer of the `genes`.

        Args:
            path: The file.
            layer: The kind of values, which decides how probes and phosphosites are named.
            ids: Known sample ids, in upper case.
            genes: Known gene symbols.

        Raises:
            FileError: If the orientation is unclear, a sample's name is empty or repeated, or there is no
                gene.
        """
        return self._orient_matrix(self._read_matrix(path), path, layer, ids, genes)

    def _orient_matrix(
        self, matrix: Matrix, path: Path, layer: str, ids: Collection[str], genes: Collection[str]
    ) -> Expression:
        name, row_names = format_file_name(path), self._choose_row_names(matrix, layer, genes)
        rows, columns = (self._resolve_symbols(labels, layer) for labels in (row_names, matrix.columns))
        # Fractions are compared, because a few of 20,000 Entrez ids always equal some patient's number.
        gene_axis_scores = [
            len({*side}.intersection(genes)) / max(len(genes), 1)
            - len({label.upper() for label in names}.intersection(ids)) / len(side)
            for names, side in ((matrix.rows, rows), (matrix.columns, columns))
        ]
        if gene_axis_scores[0] == gene_axis_scores[1]:
            expected = ["the patients' or cases' ids"] * bool(ids) + ["genes of the gene sets"] * bool(genes)
            raise FileError(
                f"{name}: neither its rows ({join_names(matrix.rows, 3)}) nor its columns "
                f"({join_names(matrix.columns, 3)}) are {' or '.join(expected)}.\n"
                + "Name each sample by its id, in the first row or column. " * bool(ids)
                + GENE_MAP_HINT * bool(genes)
            )
        genes_are_rows = gene_axis_scores[0] > gene_axis_scores[1]
        samples, labels, symbols, values = (
            (matrix.columns, row_names, rows, matrix.values.T)
            if genes_are_rows
            else (matrix.rows, matrix.columns, columns, matrix.values)
        )
        for sample, count in Counter(sample.upper() for sample in samples).items():
            if count > 1 or not sample:
                raise FileError(f'{name}: each sample needs a unique name, and "{sample[:40]}" is not one.')
        if not any(symbols):
            raise FileError(f"{name}: it names no gene.\nPut the genes in the first row or column.")
        expression = build_expression(samples, symbols, values)
        unnamed = [
            label or "(empty)" for label, symbol in zip(labels, symbols, strict=True) if symbol is None
        ]
        positions = _find_position_columns(values) if genes_are_rows else []
        non_samples = [
            index
            for index, sample in enumerate(samples)
            if _TOTAL.fullmatch(sample) or (index in positions and sample.upper() not in ids)
        ]
        ignored = [*(samples[index] for index in non_samples), *matrix.ignored]
        uses_symbols = genes_are_rows and layer != "methylation"
        self._add_notes(
            {
                f"The gene symbols of {name} were read from the column": matrix.symbol_header
                if uses_symbols
                else None,
                f"Columns or rows of {name} that hold no sample or gene": join_names(ignored),
                f"Names in {name} left out, as no gene or as a date that could be two": join_names(unnamed),
                f"Repeats of a gene in {name}, merged by the higher value": len(symbols)
                - len(unnamed)
                - len(expression.genes),
            }
        )
        return expression.drop_rows(non_samples) if non_samples else expression

    def read_for_patients(self, path: Path, layer: str, ids: Sequence[str]) -> Expression:
        """Read the `layer` matrix at `path`, and return a row for each of `ids`. See `match_samples`."""
        matrix, names = self._read_matrix(path), set[str]()
        for labels in (matrix.rows, matrix.columns):
            matches = match_samples(labels, ids)
            names.update(matches.ids, matches.ambiguous)
        return self.align_samples(self._orient_matrix(matrix, path, layer, names, ()), path, ids)

    def align_samples(self, matrix: Expression, path: Path, ids: Sequence[str]) -> Expression:
        """Return a row of `matrix` for each of `ids`, with NaN for an absent patient.

        Raises:
            FileError: If no sample matches. The message names `path`.
        """
        matches, name = match_samples(matrix.samples, ids), format_file_name(path)
        if matches.ambiguous and not matches.ids:
            raise FileError(
                f"{name}: each patient has several samples, such as {join_names(matches.ambiguous, 3)}.\n"
                "Keep one sample for each patient, or name the samples' ids with --id."
            )
        if not matches.ids:
            raise FileError(f"{name}: no sample is one of the patients.\nUse the same ids in both.")
        unmatched_count = len(matrix.samples) - len(matches.ids) - len(matches.ambiguous)
        affixes = (
            " and ".join(f'"{affix}"' for affix in matches.common_affixes if affix) or "a prefix or suffix"
        )
        self._add_notes(
            {
                f"Samples of {name} that match a patient once {affixes} is removed": matches.affixed_count,
                f"Samples of {name} left out, because their patient has another": len(matches.ambiguous),
                f"Samples of {name} that match no patient with an outcome": unmatched_count,
            }
        )
        samples = [matches.ids.get(sample.upper(), "") for sample in matrix.samples]
        return replace(matrix, samples=samples).select_samples(list(ids))

    def _add_notes(self, values: Mapping[str, int | str | None]) -> None:
        """Add a note for each subject in `values` whose count or text is not zero or empty."""
        self.notes.extend(
            f"{subject}: {f'{value:,}' if isinstance(value, int) else value}."
            for subject, value in values.items()
            if value
        )

    def _read_matrix(self, path: Path) -> Matrix:
        """Read `path`. A quantifier's file of one sample gives one column, which is named after the file."""
        matrix, name = read_matrix(path, self.conventions), format_file_name(path)
        keys = list(map(normalize_header, matrix.columns))
        if not all(key in _MEASURES or _OTHER_MEASURE.fullmatch(key) for key in keys):
            return matrix
        index = min(range(len(keys)), key=lambda index: (*_MEASURES, keys[index]).index(keys[index]))
        self.notes.append(f"{name} holds one sample, whose values were read from {matrix.columns[index]}.")
        return replace(
            matrix,
            columns=[name.partition(".")[0]],
            values=matrix.values[:, [index]],
            ignored=matrix.ignored + matrix.columns[:index] + matrix.columns[index + 1 :],
        )

    def _choose_row_names(self, matrix: Matrix, layer: str, genes: Collection[str]) -> list[str]:
        """Prefer symbols to ids, except for methylation, where a gene's probes are separate features."""
        # A study whose stored profiles have cBioPortal's composite names keeps them.
        if normalize_header(matrix.name_header) == "compositeelementref" and not any(
            "|" in gene for gene in genes
        ):
            pattern = _COMPOSITE_NAME if layer == "phosphoprotein" else _TOTAL_PROTEIN_NAME
            rows = [match[1] if (match := pattern.fullmatch(row)) else row for row in matrix.rows]
            matrix = replace(matrix, rows=rows)
        if not matrix.symbols or layer == "methylation":
            return matrix.rows
        pairs = zip(matrix.rows, matrix.symbols, strict=True)
        return [
            row if not gene or is_read_tally(row) or normalise_gene_id(row) in self.gene_map else gene
            for row, gene in pairs
        ]

    def _resolve_symbols(self, names: list[str], layer: str) -> list[str | None]:
        """Return each name's gene or None. If most names have an RNA affix, the others are clinical
        columns.
        """
        if layer == "phosphoprotein":
            names = [_PHOSPHOSITE.sub("", name) for name in names]
        for affix in _RNA_AFFIXES:
            stripped_names = [name.lower().removeprefix(affix).removesuffix(affix) for name in names]
            marked = [
                stripped if len(stripped) < len(name) else ""
                for stripped, name in zip(stripped_names, names, strict=True)
            ]
            if 2 * marked.count("") < len(names):
                names = marked
                break
        return [resolve_symbol(name, self.gene_map) if _is_gene_name(name) else None for name in names]


def _is_gene_name(name: str) -> bool:
    # TCGA writes ?|100130426 for an Entrez id without a symbol.
    return not (
        _TOTAL.fullmatch(name) or is_read_tally(name) or is_outcome_in_matrix(name) or name.startswith("?|")
    )


def _find_position_columns(values: Floats) -> list[int]:
    """Return the samples whose `values` are genomic positions: integers far above the other samples'."""
    head = np.nan_to_num(values[:, :_SAMPLED_GENES])
    threshold = max(_MIN_POSITION, _POSITION_RATIO * float(np.median(np.abs(head).mean(1))))
    is_position = (np.median(head, 1) > threshold) & (head == head.round()).all(1)
    return [int(index) for index in np.flatnonzero(is_position)]
