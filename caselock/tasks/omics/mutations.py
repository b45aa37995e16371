"""The reader of mutation annotation format (MAF) files, which have a row for each variant."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from caselock.errors import FileError
from caselock.intake.headers import ColumnRequest, normalize_header
from caselock.intake.lines import HEAD_LINES, prefix_file_errors, read_lines
from caselock.intake.table import format_file_name, get_format, load_bytes, read_table
from caselock.runtime.names import join_names
from caselock.schemas.columns import Column
from caselock.schemas.settings import Conventions
from caselock.tabular.omics.genes import Expression, build_expression, resolve_symbol
from caselock.tasks.ingestion.source import raise_first_problem

_MAF = {"gene": "Hugo_Symbol", "sample": "Tumor_Sample_Barcode", "effect": "Variant_Classification"}
_SILENT = (
    r"(?i)^(silent|synonymous.*|intron.*|[35].?(prime.)?(utr|flank)(.variant)?|igr|intergenic.*|(linc)?rna"
    r"|(up|down)stream(.gene.variant)?|non.coding.transcript.*)$"
)
_REJECTED = {
    "Mutation_Status": pl.col("Mutation_Status").str.contains(r"^(wild.?type|wt|none|loh|reference)$"),
    "Validation_Status": pl.col("Validation_Status").str.contains(r"^(redacted|invalid|wild.?type)$"),
    # TCGA's MC3 file has wga where the call passed and the library was amplified.
    "FILTER": ~pl.col("FILTER").str.contains(r"^((pass(ed)?|wga|native_wga_mix|none|-)[;, ]*)*$"),
}
"""The optional columns that can withdraw a call, with the condition on their lower-case cells."""
_SEQUENCED_SAMPLES = re.compile(rb"(?m)^#sequenced_samples:([^\r\n]*)")
_MAX_COMMENT_BYTES = 1 << 24
_CLASS_PATTERNS = {
    "Missense": r"missense|nonsynonymous",
    "Nonsense": r"nonsense|stop.?gain",
    "In-frame": r"in.?frame|nonframeshift",
    "Frameshift": r"frame.?shift",
    "Splice": r"splic",
}
"""Each class's spellings in MAF files, VEP and ANNOVAR, in lower case. The first that matches applies."""
MUTATION_CLASSES = (*_CLASS_PATTERNS, "Other or unstated", "Several classes")


@dataclass(frozen=True)
class Calls:
    """The accepted `rows` of a MAF file, its sequenced `samples` in upper case, and the rows `left_out`."""

    rows: pl.DataFrame
    samples: list[str]
    left_out: dict[str, int]


def is_maf(path: Path) -> bool:
    """Return whether `path` is a MAF file, by its extension or its header, since cBioPortal's end in .txt."""
    if get_format(path) == ".maf":
        return True
    with prefix_file_errors(path):
        head = read_lines(path).lines[:HEAD_LINES]
    return any(normalize_header(_MAF["sample"]) in normalize_header(line[:10_000]) for line in head)


def read_calls(path: Path, extra_columns: Sequence[Column] = (), needs_gene: bool = True) -> Calls:
    """Read the rows of the MAF file `path` that neither failed a filter nor are withdrawn by their status.

    Args:
        path: The file.
        extra_columns: Columns to read besides `gene`, `sample`, `effect` and those that withdraw a call.
        needs_gene: Whether a row without a gene is left out.

    Raises:
        FileError: If a required column is absent, or no row is left.
    """
    columns = [
        Column(name="gene", kind="text", optional=not needs_gene),
        Column(name="sample", kind="id", required=True),
        Column(name="effect", kind="category", optional=True),
        *(Column(name=name, kind="category", optional=True) for name in _REJECTED),
        *extra_columns,
    ]
    table = read_table(path, ColumnRequest(columns, _MAF), Conventions())
    raise_first_problem(table.name, [table.problems])
    rows = table.values.drop_nulls("sample").with_columns(pl.col("sample").str.to_uppercase())
    samples = sorted({*rows["sample"], *_read_sequenced_samples(path)})
    if needs_gene:
        rows = rows.filter(pl.col("gene") != "Unknown")
    if rows.is_empty():
        raise FileError(f"{table.name}: it has no variant with a gene and a sample.")
    left_out = {"no gene or no sample" if needs_gene else "no sample": table.values.height - rows.height}
    for name, condition in _REJECTED.items():
        is_rejected = rows.select(condition.fill_null(False)).to_series()
        statuses = join_names(rows[name].filter(is_rejected).unique().sort(), 5)
        left_out[f"{name} {statuses}"] = int(is_rejected.sum())
        rows = rows.filter(~is_rejected)
    if rows.is_empty():
        raise FileError(
            f"{table.name}: no row is an accepted call: {describe_causes(left_out)}.\n"
            "Correct or remove that column."
        )
    return Calls(rows, samples, left_out)


def describe_causes(row_counts: Mapping[str, int]) -> str:
    """Return each cause in `row_counts` that applies to any row, with its count."""
    return "; ".join(f"{cause} ({count:,})" for cause, count in row_counts.items() if count)


def read_maf(path: Path, notes: list[str]) -> Expression:
    """Return the class of each sample's non-silent mutations of each gene in the file `path`, or 0 for none.

    A class is a position in `MUTATION_CLASSES`, counted from 1. A sample without any row is absent, and so
    counts as not sequenced, unless cBioPortal's line #sequenced_samples lists it. The numbers of rows that do
    not count are appended to `notes`.

    Raises:
        FileError: If a required column is absent, or no variant has a gene and a sample and was accepted.
    """
    calls, name = read_calls(path), format_file_name(path)
    genes = calls.rows["gene"].unique().sort()
    rows = calls.rows.filter(~pl.col("effect").str.contains(_SILENT).fill_null(False))
    if causes := describe_causes(calls.left_out | {"silent or non-coding": calls.rows.height - rows.height}):
        notes.append(f"Rows of {name} that do not count as mutations: {causes}.")
    if germline_count := (rows["Mutation_Status"] == "germline").sum():
        notes.append(f"Germline variants in {name}, which count as mutations: {germline_count:,}.")
    class_code = pl.coalesce(
        *(
            pl.when(pl.col("effect").str.contains(pattern)).then(code)
            for code, pattern in enumerate(_CLASS_PATTERNS.values(), 1)
        ),
        len(MUTATION_CLASSES) - 1,
    )
    codes = (
        rows.with_columns(code=class_code)
        .group_by("sample", "gene")
        .agg(code=pl.when(pl.n_unique("code") > 1).then(len(MUTATION_CLASSES)).otherwise(pl.first("code")))
    )
    values = np.zeros((len(calls.samples), genes.len()))
    sample_indices = pl.Series(calls.samples).search_sorted(codes["sample"])
    values[sample_indices, genes.search_sorted(codes["gene"])] = codes["code"]
    return build_expression(calls.samples, [resolve_symbol(gene) for gene in genes], values)


def _read_sequenced_samples(path: Path) -> list[str]:
    match = _SEQUENCED_SAMPLES.search(load_bytes(path)[:_MAX_COMMENT_BYTES])
    return match[1].decode(errors="replace").upper().split() if match else []
