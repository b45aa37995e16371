"""The counts of each sample's somatic substitutions in the 96 trinucleotide channels, from a MAF file."""

from pathlib import Path

import numpy as np
import polars as pl

from caselock.errors import FileError
from caselock.intake.fasta import normalise_chromosome, read_bases
from caselock.intake.substitutions import CHANNELS, format_channel
from caselock.intake.table import format_file_name
from caselock.schemas.columns import Column
from caselock.tabular.omics.genes import Expression
from caselock.tasks.omics.mutations import describe_causes, read_calls

_CONTEXT_COLUMNS = ("CONTEXT", "ref_context", "flanking_bps", "trinucleotide_context")
"""The reference bases around a variant, as GDC, Funcotator and vcf2maf name them."""
_ALLELE_COLUMNS = ("Reference_Allele", "Tumor_Seq_Allele1", "Tumor_Seq_Allele2")
_COLUMNS = (
    *(Column(name=name, kind="text", optional=True) for name in (*_ALLELE_COLUMNS, *_CONTEXT_COLUMNS)),
    Column(name="Chromosome", kind="id", optional=True),
    Column(name="Start_Position", kind="number", optional=True),
)
_MAX_MISMATCH_FRACTION = 0.05
_MAX_POSITION = 1e12


def count_substitutions(path: Path, genome: Path | None, notes: list[str]) -> Expression:
    """Count the accepted somatic single-base substitutions of the MAF file `path`, silent ones included.

    Args:
        path: The MAF file.
        genome: The reference FASTA file. Without it, the MAF file needs a column of flanking bases.
        notes: A list to which the numbers of rows that do not count are appended.

    Returns:
        Samples by `CHANNELS`.

    Raises:
        FileError: A column that is needed is absent, or the flanking bases disagree with the alleles.
    """
    calls, name = read_calls(path, _COLUMNS, needs_gene=False), format_file_name(path)
    reference, first, second = (pl.col(column).str.to_uppercase() for column in _ALLELE_COLUMNS)
    rows = calls.rows.with_columns(
        reference=reference, variant=pl.when(second != reference).then(second).otherwise(first)
    )
    left_out = dict(calls.left_out)

    def keep_rows(frame: pl.DataFrame, condition: pl.Expr, cause: str) -> pl.DataFrame:
        retained = frame.filter(condition)
        left_out[cause] = frame.height - retained.height
        return retained

    is_base = pl.col("reference", "variant").str.contains("^[ACGT]$")
    is_substitution = pl.all_horizontal(is_base, pl.col("reference") != pl.col("variant"))
    rows = keep_rows(rows, is_substitution, "not a single-base substitution")
    rows = keep_rows(rows, pl.col("Mutation_Status").ne_missing("germline"), "germline")
    if rows.is_empty():
        raise FileError(
            f"{name}: it has no somatic single-base substitution.\n"
            "Signatures need the columns Reference_Allele and Tumor_Seq_Allele2."
        )
    # A variant has a row for each transcript in some files.
    is_first = pl.struct("sample", "Chromosome", "Start_Position", "variant").is_first_distinct()
    has_no_position = pl.col("Chromosome").is_null() | pl.col("Start_Position").is_null()
    rows = keep_rows(rows, is_first | has_no_position, "a repeat of another row")
    rows = rows.with_columns(
        trinucleotide=_look_up_trinucleotides(rows, genome) if genome else _extract_trinucleotides(rows, name)
    )
    substitution_count, trinucleotide = rows.height, pl.col("trinucleotide")
    is_consistent = trinucleotide.str.contains("^[ACGT]{3}$") & (
        trinucleotide.str.slice(1, 1) == pl.col("reference")
    )
    rows = keep_rows(rows, is_consistent, "flanking bases that are unknown or disagree with Reference_Allele")
    if (mismatch_count := substitution_count - rows.height) > _MAX_MISMATCH_FRACTION * substitution_count:
        raise FileError(
            f"{name}: for {mismatch_count:,} of {substitution_count:,} substitutions, Reference_Allele is "
            f"not the base in {format_file_name(genome) if genome else 'the flanking sequence'}.\n"
            "Give --genome the build that the variants were called on, and check Chromosome and "
            "Start_Position."
        )
    if causes := describe_causes(left_out):
        notes.append(f"Rows of {name} that do not count towards signatures: {causes}.")
    counts = np.zeros((len(calls.samples), len(CHANNELS)))
    sample_indices = {sample: index for index, sample in enumerate(calls.samples)}
    channel_indices = {channel: index for index, channel in enumerate(CHANNELS)}
    for sample, bases, variant, count in (
        rows.group_by("sample", "trinucleotide", "variant").len().iter_rows()
    ):
        counts[sample_indices[sample], channel_indices[format_channel(bases, variant)]] += count
    return Expression(calls.samples, list(CHANNELS), counts)


def _extract_trinucleotides(rows: pl.DataFrame, file_name: str) -> pl.Series:
    """Return the three central bases of each row's flanking sequence, or null if its length is even."""
    context = pl.coalesce(_CONTEXT_COLUMNS).str.to_uppercase()
    if not rows.select(context.count()).item():
        raise FileError(
            f"{file_name}: it has no flanking bases, in a column such as {' or '.join(_CONTEXT_COLUMNS[:2])}."
            "\nGive the reference genome's FASTA file with --genome."
        )
    length = context.str.len_chars().cast(pl.Int64)
    return rows.select(pl.when(length % 2 == 1).then(context.str.slice(length // 2 - 1, 3))).to_series()


def _look_up_trinucleotides(rows: pl.DataFrame, genome: Path) -> pl.Series:
    names = rows["Chromosome"].fill_null("")
    chromosomes = names.replace({name: normalise_chromosome(name) for name in names.unique()})
    starts = rows["Start_Position"].fill_null(0).clip(0, _MAX_POSITION).cast(pl.Int64).to_numpy()
    groups = chromosomes.to_frame("name").with_row_index().group_by("name").agg("index")
    indices = {name: np.array(row_indices) for name, row_indices in groups.iter_rows()}
    bases = read_bases(genome, {name: starts[array, None] + (-1, 0, 1) for name, array in indices.items()})
    codes = np.zeros((rows.height, 3), np.uint8)
    for name, array in indices.items():
        codes[array] = bases[name]
    text = codes.tobytes().upper().decode("latin-1")
    return pl.Series([text[start : start + 3] for start in range(0, len(text), 3)])
