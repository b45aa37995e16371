"""The reader of tables that give the gene symbols of other ids, such as Ensembl's or probes."""

import re
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path
from statistics import mode

from caselock.errors import FileError
from caselock.intake.gene_sets import iter_column_pairs, read_bounded_lines
from caselock.intake.headers import normalize_header
from caselock.intake.lines import prefix_file_errors
from caselock.intake.table import format_file_name
from caselock.runtime.names import join_names
from caselock.tabular.omics.genes import normalise_gene_id, resolve_symbol

_SAMPLED_LINES = 2_000
_GENE_ID = re.compile(
    r"ENS[A-Z]*[GTP]\d{3}.*|cg\d+|\d+(\.0)?|.*_[as]t|ILMN_\d+|A_\d+_P\d+|[NX][MRP]_\d.*|HGNC:\d+"
)
# Biotypes, chromosomes, cytobands, strands and descriptions.
_ANNOTATION = re.compile(
    r"(?i:.*(coding|pseudogene|transcript).*|(lnc|linc|mi|sno?|nc|r|misc_)RNA|antisense|chr[\dXYM].*)"
    r"|(\d+|X|Y)[pq][\d.]+|[XY+*.-]|MT|[-+\d.e]+|(?!.*(//|[;,])).*\w \w.*"
)
# These are matched with `normalize_header`. The symbols' are in order of preference.
_SYMBOL_HEADERS = (
    "(gene|hgnc|hugo|approved|official|officialgene)?symbols?",
    "(external|ucscref)?genenames?",
    "genes?|hugo",
)
_ID_HEADER = re.compile(r"(ensembl|entrez|ncbi|probe|ilmn).*|.*id(version|ref)?")
_ENTREZ_HEADER = re.compile(r"(entrez|ncbi).*|geneid")
_NO_SYMBOL = frozenset({"", "NA", "N/A", "#N/A", "-", "--", "---", ".", "nan", "NaN", "null", "NULL", "None"})


def read_gene_map(path: Path | None, notes: list[str] | None = None) -> dict[str, str]:
    """Read a table with a column of symbols and one or more columns of ids, in any order.

    Args:
        path: The table, with or without a header.
        notes: Receives the choice of columns if there are over two, and the ids with several symbols.

    Returns:
        Symbols by normalised id. It is empty if `path` is None.

    Raises:
        FileError: If no column holds symbols, or no line has both an id and a symbol.
    """
    if path is None:
        return {}
    with prefix_file_errors(path):
        file = read_bounded_lines(path)
        indices = [index for index, line in enumerate(file.lines) if file.separator in line]
        rows = [
            [cell.strip(' "') for cell in row]
            for row in file.split_cells(indices[:100] + indices[100 :: 1 + len(indices) // _SAMPLED_LINES])
        ]
        width = mode(map(len, rows)) if rows else 0
        header, columns = _split_header([row for row in rows if len(row) >= width - 1], width)
        symbol_column, id_columns = _choose_columns(header, columns)
        pairs = [
            (normalise_gene_id(other), gene)
            for id_column in id_columns
            for other, name in iter_column_pairs(file, id_column, symbol_column)
            if other != header[id_column]
            and _NO_SYMBOL.isdisjoint((other.strip(), name))
            and (gene := resolve_symbol(name))
        ]
        if not pairs:
            raise FileError("a gene map needs a column of ids and a column of symbols.")
    gene_map, file_name = dict(pairs), format_file_name(path)
    if notes is not None and width > 2:
        notes.append(
            f"In {file_name}, the symbols were read from {header[symbol_column]}, and the ids from "
            f"{join_names(header[index] for index in id_columns)}."
        )
    if notes is not None and (conflicts := {other for other, gene in pairs if gene_map[other] != gene}):
        notes.append(
            f"Ids with several symbols in {file_name}, of which the last is used: {len(conflicts):,}."
        )
    return gene_map


def _split_header(rows: list[list[str]], width: int) -> tuple[list[str], list[list[str]]]:
    """Return each column's header, or else its number, and its cells that are not empty."""
    header, start = [""] * width, 0
    pattern = re.compile("|".join([*_SYMBOL_HEADERS, _ID_HEADER.pattern]))
    for index, row in enumerate(rows[:100]):
        if any(map(_GENE_ID.fullmatch, row)) and len(row) >= width:
            break
        # BID and MID are genes, and every line of a file without a header names one.
        if len(row) > 1 and any(
            pattern.fullmatch(normalize_header(cell)) and not re.fullmatch("[A-Z]+ID", cell) for cell in row
        ):
            # R omits the header of the row names.
            header, start = ([""] * (width - len(row)) + row)[:width], index + 1
    columns = list(zip_longest(*rows[start:], fillvalue=""))[:width]
    return (
        [name[:40] or f"column {index + 1}" for index, name in enumerate(header)],
        [[cell for cell in column if cell not in _NO_SYMBOL] for column in columns],
    )


def _choose_columns(header: Sequence[str], columns: Sequence[Sequence[str]]) -> tuple[int, list[int]]:
    """Return the index of the column of symbols, and those of the columns of ids."""

    def mostly_matches(index: int, pattern: re.Pattern[str]) -> bool:
        return 2 * sum(bool(pattern.fullmatch(cell)) for cell in columns[index]) > len(columns[index])

    keys, filled = (
        list(map(normalize_header, header)),
        [index for index, cells in enumerate(columns) if cells],
    )
    id_like = [index for index in filled if mostly_matches(index, _GENE_ID)]
    candidates = [
        index for index in filled if index not in id_like and not mostly_matches(index, _ANNOTATION)
    ]
    if not candidates or len(filled) < 2:
        raise FileError(
            f"a gene map needs a column of ids and a column of symbols, and it has: "
            f"{join_names(header) or 'no columns'}.\nAdd the symbols, under the header gene_name."
        )
    named = [
        index for pattern in _SYMBOL_HEADERS for index in candidates if re.fullmatch(pattern, keys[index])
    ]
    if len(filled) == 2 and not _ID_HEADER.fullmatch(keys[filled[1]]):
        named = candidates[-1:]  # as in a map from old symbols to new ones
    # Unnamed ids come first, and a category such as the biotype has fewer distinct values than the symbols.
    symbol_column = (
        named[0]
        if named
        else max(
            candidates, key=lambda index: (index != filled[0] or bool(id_like), len(set(columns[index])))
        )
    )
    others = [index for index in filled if index != symbol_column]
    numeric = [index for index in others if columns[index][0].isdecimal()]
    id_columns = [
        index
        for index in others
        if index not in numeric
        and (index in id_like or _ID_HEADER.fullmatch(keys[index]) or index == 0)
        and not mostly_matches(index, _ANNOTATION)
    ]
    # Row numbers, positions and other numbered ids would be taken for Entrez ids.
    id_columns += [index for index in numeric if _ENTREZ_HEADER.fullmatch(keys[index])][:1]
    if not id_columns:
        id_columns = [next((index for index in others if _ID_HEADER.fullmatch(keys[index])), others[0])]
    elif numeric[:1] == [0] and keys[0] in ("id", "probeid", "probesetid"):
        id_columns.append(0)
    return symbol_column, id_columns
