"""Readers of files that name genes: GMT sets, gene lists and edge lists."""

import re
from collections.abc import Collection, Iterator, Mapping
from functools import cache, partial
from pathlib import Path

import numpy as np

from caselock.errors import FileError
from caselock.intake.lines import Lines, prefix_file_errors, read_lines
from caselock.intake.table import format_file_name
from caselock.tabular.omics.genes import resolve_symbol

MAX_SETS = 50_000
MAX_LINES = 2_000_000
_LINES_PER_CHUNK = 20_000
# A bar or colon before an integer belongs to an id, as in TP53|7157 and HGNC:11998.
_WEIGHTED_GENE = re.compile(
    r"([^,;]+?) *(?:[,;] *[-+]?(?:\d+[.,]?\d*|\.\d+)|[:| ][-+]?\d*\.\d+)(?:[eE][-+]?\d+)?"
)
_SYMBOL = re.compile(r"[A-Z][A-Z\d]{1,9}(orf\d+|-[A-Z\d]{1,4})?")


def read_gene_sets(
    path: Path, gene_map: Mapping[str, str] | None = None, notes: list[str] | None = None
) -> dict[str, list[str]]:
    """Read a GMT file, which has on each line a set's name, a description and its genes.

    Args:
        path: The file.
        gene_map: Symbols by other id.
        notes: Receives a sentence if the genes have weights, as in TP53,1.0, or the descriptions are missing.

    Returns:
        Gene symbols by set name, normalised as a matrix's genes are.

    Raises:
        FileError: If a line is malformed, a name is reused, or there are no sets or too many.
    """
    with prefix_file_errors(path):
        raw_sets, remarks = _parse_sets(read_bounded_lines(path).lines)
    if notes is not None:
        notes.extend(f"In {format_file_name(path)}, {remark}." for remark in remarks)
    symbols = {name: resolve_symbol(name, gene_map) for name in set().union(*raw_sets.values())}
    return {name: list(filter(None, map(symbols.get, genes))) for name, genes in raw_sets.items()}


def read_symbols(path: Path, gene_map: Mapping[str, str] | None = None) -> set[str]:
    """Return every word of the file `path` as a gene symbol, translating ids by `gene_map`."""
    with prefix_file_errors(path):
        words = {word for line in read_bounded_lines(path).lines for word in re.findall(r"[^\s,;\"']+", line)}
    return {name for word in words if (name := resolve_symbol(word, gene_map))}


def read_edges(path: Path, known: Collection[str], gene_map: Mapping[str, str]) -> list[tuple[str, str]]:
    """Read an edge from each line, in the two columns that hold the most known genes.

    Args:
        path: The edge list.
        known: The symbols by which the two columns are recognised.
        gene_map: Symbols by other id.

    Raises:
        FileError: If fewer than two columns hold known genes.
    """
    with prefix_file_errors(path):
        file, to_symbol = read_bounded_lines(path), cache(partial(resolve_symbol, gene_map=gene_map))
        sampled_rows = file.split_cells(
            range(0, len(file.lines), 1 + len(file.lines) // _LINES_PER_CHUNK)
        ).to_list()
        columns = [
            index
            for row in sampled_rows
            for index, cell in enumerate(row)
            if to_symbol(cell.strip(' "')) in known
        ]
        gene_counts = np.bincount(np.array(columns, np.int64), minlength=2)
        first, second = np.argsort(-gene_counts, kind="stable")[:2]
        if not gene_counts[second]:
            raise FileError(
                "no two columns hold the seeds' or the data's genes.\nGive two gene symbols on each line."
            )
        edges = [
            (to_symbol(one), to_symbol(other))
            for one, other in iter_column_pairs(file, int(first), int(second))
        ]
    return [(one, other) for one, other in edges if one and other]


def read_bounded_lines(path: Path) -> Lines:
    """Read `path` as lines, and raise `FileError` if it has more than `MAX_LINES`."""
    file = read_lines(path)
    if len(file.lines) > MAX_LINES:
        raise FileError(f"it has more than {MAX_LINES:,} lines, which is the limit.")
    return file


def iter_column_pairs(file: Lines, first: int, second: int) -> Iterator[tuple[str, str]]:
    """Yield the cells of the columns `first` and `second`, from each line that has both."""
    for start in range(0, len(file.lines), _LINES_PER_CHUNK):
        rows = file.split_cells(range(len(file.lines))[start : start + _LINES_PER_CHUNK])
        one, other = (
            rows.list.get(index, null_on_oob=True).str.strip_chars(' "') for index in (first, second)
        )
        yield from filter(all, zip(one, other, strict=True))


def _lacks_descriptions(lines: list[str]) -> bool:
    """Return whether the second cell of every set is a gene, which would be lost as its description."""
    heads = [line.split("\t", 2)[:2] for line in lines if "\t" in line and not line.startswith("#")]
    return all(
        _SYMBOL.fullmatch(gene := _WEIGHTED_GENE.sub(r"\1", cell.strip(' "')))
        and gene not in ("NA", "NULL", "NONE")
        and gene not in name.upper()
        for name, cell in heads
    )


def _parse_sets(lines: list[str]) -> tuple[dict[str, list[str]], list[str]]:
    """Return the genes of each set, and remarks on how the lines were read."""
    sets: dict[str, list[str]] = {}
    first_gene_index, has_weights = 0 if _lacks_descriptions(lines) else 1, False
    for number, line in enumerate(lines, 1):
        name, *cells = (cell.strip(' "') for cell in line.split("\t"))
        genes = []
        for cell in filter(None, cells[first_gene_index:]):
            if cell.isalnum():  # the fast path, which nearly every gene takes
                genes.append(cell)
            elif match := _WEIGHTED_GENE.fullmatch(cell):
                genes.append(match[1])
                has_weights = True
            else:
                genes += filter(None, re.split(" *[,;] *", cell))
        if not (name or genes) or name.startswith("#"):
            continue
        if not name or not genes:
            raise FileError(f"line {number} is not a name, a description and genes, with tabs between them.")
        if set(sets.setdefault(name, genes)) != set(genes):
            raise FileError(
                f'line {number} gives "{name[:60]}" again, with other genes.\nRename one of them.'
            )
        if len(sets) > MAX_SETS:
            raise FileError(f"it has more than {MAX_SETS:,} sets, which is the limit.")
    if not sets:
        raise FileError("it has no gene sets.")
    remarks = {
        "the genes' weights were not used": has_weights,
        "each set's second cell was read as a gene, and not as a description": not first_gene_index,
    }
    return sets, [remark for remark, applies in remarks.items() if applies]
