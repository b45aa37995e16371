"""Expression matrices, and the normalisation of gene names to HGNC symbols."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date, timedelta

import numpy as np

from caselock.stats.arrays import Flags, Floats, Ints

GENE_MAP_HINT = "Genes named by other ids, such as Ensembl's, need --gene-map, or in a workspace gene_map."
_ENSEMBL = r"(?P<id>ENS[A-Z]*G\d+)(?:\.\d+)?(?:_PAR_Y)?"
_ENSEMBL_ID = re.compile(_ENSEMBL)
_SYMBOL_WITH_ID = (
    re.compile(rf"{_ENSEMBL}[|_ :]+\(?(?P<symbol>[^()]+)\)?"),
    re.compile(rf"(?P<symbol>.+?)[|_ :]+\(?{_ENSEMBL}\)?"),
    re.compile(r"(?P<symbol>.+?)(?:\|\d+| \(\d+\))"),
)
# R and other tools respell a name that starts with an underscore, as in X__no_feature.
_READ_TALLY = re.compile(
    r"(?i)X?__.*|X?[._]*(no.feature|ambiguous|too.low.aQual|not.aligned|alignment.not.unique)"
    r"|N.(unmapped|multimapping|noFeature|ambiguous)|Unassigned[._].*"
)
_HYPHEN_IN_R = re.compile(r"(?<=\w)\.(?=[A-Z])|(?<=^NKX\d)\.")
_MONTH = r"(?P<month>MAR(?:CH|S)?|MRZ|MÄRZ?|SEPT?|SEPTEMBER|DE[CZ](?:EMBER)?)"
_DATE_WITH_MONTH_NAME = (
    re.compile(rf"(?P<number>\d\d?)[-./ ]+{_MONTH}\.?(?:[-./ ]+\d+)?"),
    re.compile(rf"{_MONTH}[-./ ]+(?P<number>\d\d?)(?:, \d+)?"),
)
_YEAR_FIRST = re.compile(r"(20\d\d)-(\d\d)-(\d\d)(?:[T ]00:00:00)?")
_YEAR_LAST = re.compile(r"(\d\d?)[./](\d\d?)[./](?:20)?\d\d")
_DAY_NUMBER = re.compile(r"(3[7-9]|4\d)\d{3}")
"""Excel's serial numbers of the dates from 2001 to 2036."""
_FAMILIES = {3: ("MARCH", "MARC"), 9: ("SEPT",), 12: ("DEC",)}
# The genes that HGNC renamed so that spreadsheets would not convert them to dates.
_RENAMED = {
    **{f"SEPT{number}": f"SEPTIN{number}" for number in range(1, 15)},
    **{f"MARCH{number}": f"MARCHF{number}" for number in range(1, 12)},
    "MARC1": "MTARC1",
    "MARC2": "MTARC2",
    "DEC1": "DELEC1",
    "SEP15": "SELENOF",
    "SEPT15": "SELENOF",
}


@dataclass(frozen=True)
class Expression:
    """One omics layer: a matrix of `values`, with the names of its `samples` and `genes`."""

    samples: list[str]
    genes: list[str]
    values: Floats
    """By sample and gene. NaN where a gene was not measured."""

    @classmethod
    def create_missing(cls, sample_count: int) -> Expression:
        """Return a matrix of `sample_count` samples that have no values."""
        return cls([""] * sample_count, [""], np.full((sample_count, 1), np.nan))

    def drop_empty_samples(self) -> Expression:
        """Return the matrix without the samples that have no value."""
        is_empty = np.isnan(self.values).all(1)
        return self.select_rows(np.flatnonzero(~is_empty)) if is_empty.any() else self

    def select_rows(self, rows: Ints | Flags) -> Expression:
        """Return the samples at `rows`, which are indices or a mask."""
        return Expression(np.array(self.samples, object)[rows].tolist(), self.genes, self.values[rows])

    def drop_rows(self, rows: Sequence[int]) -> Expression:
        """Return the matrix without the samples at the indices `rows`."""
        return self.select_rows(np.delete(np.arange(len(self.samples)), rows))

    def select_samples(self, samples: list[str]) -> Expression:
        """Return a row for each of `samples`, matched in any letter case. An absent sample is NaN."""
        positions = {sample.upper(): index for index, sample in enumerate(self.samples)}
        rows = np.array([positions.get(sample.upper(), -1) for sample in samples], np.int64)
        values = self.values[rows].astype(np.float64, copy=False)
        values[rows < 0] = np.nan
        return Expression(samples, self.genes, values)

    def select_genes(self, genes: list[str]) -> Expression:
        """Return a column for each of `genes`. An absent gene is NaN."""
        if genes == self.genes:
            return self
        positions = {gene: index for index, gene in enumerate(self.genes)}
        columns = np.array([positions.get(gene, -1) for gene in genes], np.int64)
        values = self.values.take(columns, axis=1).astype(np.float64, copy=False)
        values[:, columns < 0] = np.nan
        return Expression(self.samples, genes, values)


def is_read_tally(name: str) -> bool:
    """Return whether `name` is a counting tool's tally of the reads that map to no gene."""
    return bool(_READ_TALLY.fullmatch(name))


def normalise_gene_id(name: str) -> str:
    """Return `name` in upper case, with single spaces, and without Ensembl's version suffix."""
    name = " ".join(name.split()).upper()
    return match["id"] if (match := _ENSEMBL_ID.fullmatch(name)) else name


def resolve_symbol(name: str, gene_map: Mapping[str, str] | None = None) -> str | None:
    """Return the gene symbol for `name`, undoing what spreadsheets and R do to gene names.

    Args:
        name: A symbol, an id, both together, or a date that a spreadsheet made of a symbol.
        gene_map: Symbols by normalised id.

    Returns:
        The symbol, or None if `name` is empty or is a date that could be either of two genes.
    """
    name = normalise_gene_id(name)
    if gene_map and name in gene_map:
        return gene_map[name]
    if name.isalnum() and not name.isdecimal():  # the fast path, which nearly every name takes
        return _RENAMED.get(name, name)
    if genes := _find_genes_for_date(name):
        return genes.pop() if len(genes) == 1 else None
    if match := _find_first_match(_SYMBOL_WITH_ID, name):
        name = match["symbol"]
    return _RENAMED.get(name) or _HYPHEN_IN_R.sub("-", name) or None


def _find_first_match(patterns: Sequence[re.Pattern[str]], name: str) -> re.Match[str] | None:
    return next(filter(None, (pattern.fullmatch(name) for pattern in patterns)), None)


def _find_genes_for_date(name: str) -> set[str]:
    """Return the genes that a spreadsheet converts to the date `name`. SEPT2 may become September 2002."""
    if _DAY_NUMBER.fullmatch(name):
        name = str(date(1899, 12, 30) + timedelta(int(name)))
    readings = []
    if match := _find_first_match(_DATE_WITH_MONTH_NAME, name):
        readings = [({"M": 3, "S": 9, "D": 12}[match["month"][0]], int(match["number"]))]
    elif match := _YEAR_FIRST.fullmatch(name):
        year, month, day = map(int, match.groups())
        readings = [(month, day), *[(month, year - 2000)] * (day == 1)]
    elif match := _YEAR_LAST.fullmatch(name):
        readings = [(int(match[1]), int(match[2])), (int(match[2]), int(match[1]))]
    candidates = (f"{family}{number}" for month, number in readings for family in _FAMILIES.get(month, ()))
    return {_RENAMED[candidate] for candidate in candidates if candidate in _RENAMED}


def build_expression(samples: Sequence[str], symbols: Sequence[str | None], values: Floats) -> Expression:
    """Build a matrix with sorted, unique genes. A repeated gene takes each sample's maximum.

    The maximum is the same on any scale, and unlike the row with the higher mean it depends on no other
    sample.

    Args:
        samples: The name of each row.
        symbols: The gene of each column, or None to drop the column.
        values: Samples by columns.
    """
    named_columns = sorted((name, index) for index, name in enumerate(symbols) if name)
    genes, starts = np.unique([name for name, _ in named_columns], return_index=True)
    ordered = values.take([index for _, index in named_columns], axis=1)
    merged = ordered if genes.size == len(named_columns) else np.fmax.reduceat(ordered, starts, axis=1)
    return Expression(list(samples), genes.tolist(), merged)
