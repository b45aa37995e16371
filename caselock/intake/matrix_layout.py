"""Detection of a matrix file's header, name columns and values, from its first lines."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median, mode

import polars as pl

from caselock.errors import FileError
from caselock.intake.headers import normalize_header
from caselock.intake.lines import HEAD_LINES, Lines
from caselock.intake.table import clean_cells

Rows = Sequence[Sequence[str]]
_HEAD_CELLS = 250_000
_NUMBER = re.compile(r"[+-]?[\d.,]+(e[+-]?\d+)?", re.IGNORECASE)
# These three are matched with `normalize_header`.
_NAMES = re.compile(
    r"((entrez|ensembl)(gene)?|gene|locus|probe|probeset|sample|patient|case)(id|name)?|id|name|idref|.*symbol"
)
_SYMBOLS = ("(gene|hgnc|hugo)?symbols?", "(external)?genenames?", "(pg)?genes?")
_ANNOTATIONS = re.compile(
    # Positions and lengths, as biomaRt, GenomicRanges, UCSC and featureCounts name them.
    r"(gene|tx|transcript|exon|exonic|cds|chr|chrom|chromosome|genomic|feature|eff|effective|merged|union)?"
    r"((start|end|stop)(position|pos|site|coord|coordinate)?|length|len|width|size|position|pos|tss)"
    r"(bp|kb|hg\d\d|grch\d\d)?"
    r"|chr|chrom|chromosome(scaffold)?(name)?|seqnames?|strand|mapinfo|genomiccoordinate|(gene)?version"
    r"|(percent(age)?|pct)?(gene)?%?gc(content|percent|pct|fraction|%)|(percent|pct|%)gc"
    r"|(n|num|numberof)(exons|transcripts|peptides)|(exon|transcript)count|entrez(gene)?|(ncbi|hgnc|tax)(gene)?id"
    # The statistics that DESeq2, edgeR and limma put beside the values.
    r"|basemean|log2?(fc|foldchange)|foldchange|lfcse|stat|logcpm|aveexpr|(adj)?[pq]val(ue)?|padj|fdr"
    r"|unnamed\d+|index"
)
_GENE_OR_TALLY = re.compile(r"ENS[A-Z]*[GT]\d+.*|N_unmapped")


@dataclass(frozen=True)
class MatrixLayout:
    """The positions of a matrix's parts within its file."""

    header: list[str]
    body: list[int]
    """The indices of the lines that hold values."""
    names: int
    """The column that names the rows."""
    symbols: int | None
    """A second name column, which gives each row's gene symbol."""
    candidates: list[bool]
    """The columns that may hold values, according to their headers."""
    skipped: list[str]
    """The names of the text rows around the header, and the numbers of the later lines without values."""


def find_layout(file: Lines) -> MatrixLayout:
    """Find the header, the body and the name columns of `file`.

    Raises:
        FileError: If there is no header above rows of numbers, or its width does not match theirs.
    """
    filled_lines = [index for index, line in enumerate(file.lines) if line.strip(f' \t"{file.separator}')]
    widest = max((file.lines[index].count(file.separator) for index in filled_lines[:HEAD_LINES]), default=0)
    size = min(HEAD_LINES, 10 + _HEAD_CELLS // (widest + 1))

    def split_rows(lines: list[int]) -> list[list[str]]:
        return [[cell.strip(' "\ufeff') for cell in row] for row in file.split_cells(lines[:size]).to_list()]

    head = split_rows(filled_lines)
    top, description_columns, annotations = _parse_gct_counts(head) or (
        _find_table_start(head, filled_lines),
        0,
        0,
    )
    first = next(
        (index for index in range(top + 1 + annotations, len(head)) if _has_values(head[index])), len(head)
    )
    # A note under the table has no separator.
    body = [index for index in filled_lines[first:] if file.separator in file.lines[index].strip(" ")]
    if not body:
        raise FileError("it has no header with rows of numbers under it.")
    width = mode(map(len, sampled_rows := split_rows(body)))
    sampled_rows = [row for row in sampled_rows if len(row) == width]

    # Text rows, such as each sample's group, may come above or below the header.
    header_index = next((index for index in range(top, first) if _is_header(head[index])), top)
    header = _align_header(head[header_index], sampled_rows, filled_lines[header_index] + 1)
    last_name = file.lines[body[-1]].lstrip('"')
    if all(map(str.isdecimal, header[1:])) and (
        _GENE_OR_TALLY.fullmatch(header[0])
        or (last_name.startswith("__") and not _is_corner(header[0]) and header[0].isupper())
    ):  # HTSeq and STAR write no header, and the first gene's counts would become the samples' names
        raise FileError(
            f"row {filled_lines[header_index] + 1}: it holds values, not names.\nPut a header above it."
        )
    keys = list(map(normalize_header, header))
    names = _find_name_column(keys, sampled_rows)
    symbols = _find_symbol_column(keys, sampled_rows)
    candidates = [
        index != names
        and index >= description_columns
        and not (_ANNOTATIONS.fullmatch(key) or _NAMES.fullmatch(key))
        for index, key in enumerate(keys)
    ]
    candidates[0] &= bool(keys[0])  # row numbers
    skipped = [head[index][0] for index in range(top, first) if index != header_index and head[index][0]]
    skipped += [f"line {index + 1}" for index in sorted(set(filled_lines[first:]).difference(body))]
    return MatrixLayout(header, body, names, None if symbols == names else symbols, candidates, skipped)


def _parse_gct_counts(head: Rows) -> tuple[int, int, int] | None:
    """Return a GCT file's header index, and its numbers of annotation columns and rows, or None."""
    if len(head) < 3 or head[0][0] not in ("#1.2", "#1.3"):
        return None
    stated = [int(cell) for cell in head[1][2:4] if re.fullmatch("[0-9]{1,6}", cell)]
    return (2, 1 + stated[0], stated[1]) if len(stated) == 2 else (2, 1, 0)


def _find_table_start(head: Rows, lines: Sequence[int]) -> int:
    """Return the index of the first row that is not a title."""
    sizes = [sum(map(bool, row[1:])) for row in head]
    top = next((index for index, size in enumerate(sizes) if 2 * size > median(sizes)), len(head))
    if top == len(head) or _is_corner(head[top][0]) or not all(map(_NUMBER.fullmatch, head[top][1:])):
        return top
    if top and len(head[top - 1]) == len(head[top]) - 1:  # as R writes one sample
        return top - 1
    if any("." in cell for cell in head[top][1:]):
        raise FileError(f"row {lines[top] + 1}: it holds values, not names.\nPut a header above it.")
    return top


def _is_corner(cell: str) -> bool:
    return not cell or bool(_NAMES.fullmatch(normalize_header(cell)))


def _is_header(row: Sequence[str]) -> bool:
    return _is_corner(row[0]) and len(set(row[1:])) == len(row) - 1


def _has_values(row: Sequence[str]) -> bool:
    """Return whether `row` has a number, or a name and only empty cells. A header's numbers are ids."""
    if row[0] and _is_header(row):
        return False
    cells = clean_cells(pl.Series(row[1:], dtype=pl.String), "number").drop_nulls()
    return cells.str.contains(r"^[+\-\u2212]?[\d.,]").any() or (bool(row[0]) and cells.is_empty())


def _align_header(header: list[str], rows: Rows, line_number: int) -> list[str]:
    """Pad or trim `header` to the rows' width. Misaligned, it would give each sample its neighbour's
    values.
    """
    width = len(rows[0])
    if len(header) == width - 1 and any(row[-1] for row in rows):
        return ["", *header]  # R omits the header of the row names
    if len(header) == width - 1 and _is_corner(header[0]):
        return [*header, ""]  # each row ends with a separator
    if len(header) < width or any(header[width:]):
        raise FileError(
            f"row {line_number}: it has {len(header):,} cells, and most rows have {width:,}.\n"
            "Give every column a header."
        )
    return header[:width]


def _is_text(rows: Rows, column: int) -> bool:
    return 2 * sum(bool(row[column]) and not _NUMBER.fullmatch(row[column]) for row in rows) > len(rows)


def _find_name_column(keys: Sequence[str], rows: Rows) -> int:
    """Return the first column, unless it holds row numbers or values and another holds the names."""
    if _is_text(rows, 0) or _NAMES.fullmatch(keys[0]) or len(keys) == 1:
        return 0
    numbered = any(all(row[0] == str(index) for index, row in enumerate(rows, start)) for start in (0, 1))
    if numbered and _is_text(rows, 1) and 2 * len({row[1] for row in rows}) > len(rows):
        return 1
    return next((index for index, key in enumerate(keys) if _NAMES.fullmatch(key)), 0)


def _find_symbol_column(keys: Sequence[str], rows: Rows) -> int | None:
    """Return the column of gene symbols, if any. GTEx's GCT files have them under Description."""
    for pattern in map(re.compile, [*_SYMBOLS, *["description"] * rows[0][0].startswith("ENSG")]):
        for index in (
            index for index, key in enumerate(keys) if pattern.fullmatch(key) and _is_text(rows, index)
        ):
            if 2 * sum(" " in row[index] or row[index].lower() == "na" for row in rows) < len(rows):
                return index
    return None
