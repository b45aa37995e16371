"""Ingestion of an omics matrix. A case whose profile is new or changed gets a new version."""

import hashlib
import io
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import polars as pl

from caselock.errors import CaselockError, FileError
from caselock.intake.frames import FramePath, TableInput, resolve_table
from caselock.intake.gene_maps import read_gene_map
from caselock.intake.gene_sets import read_gene_sets
from caselock.intake.matrix import read_matrix
from caselock.intake.table import format_file_name, get_format, load_bytes
from caselock.intake.truncation import find_file_ending
from caselock.runtime.names import join_names
from caselock.runtime.step_logging import BATCH_COUNTS, log_step
from caselock.schemas.records import BatchSummary
from caselock.scorers.response import ResponseScorer
from caselock.storage import batches, cases
from caselock.storage.inputs import read_case_states, to_stored_rows
from caselock.storage.ledger import Ledger
from caselock.storage.profiles import read_current_profiles, read_latest_genes, save_profiles
from caselock.tabular.omics.genes import Expression
from caselock.tabular.omics.layer_transform import NOT_BETAS_MESSAGE, are_beta_values
from caselock.tasks.erasure.repeats import find_erased_samples
from caselock.tasks.omics.expression import MatrixReader
from caselock.tasks.scoring.outbox_deferral import request_outbox_refresh
from caselock.tasks.study import Study

# With the study's genes, these reveal a matrix's orientation when none of its cases has arrived.
_COMMON_GENES = {"ACTB", "GAPDH", "ESR1", "ERBB2", "PGR", "MKI67", "TP53", "CDKN2A", "BRCA1", "KRT8", "CDH1"}


@log_step("ingest matrix", *BATCH_COUNTS)
def ingest_matrix(study: Study, path: TableInput, layer: str) -> BatchSummary:
    """Store each sample of a matrix as the profile of the case with that id.

    A sample may arrive before its case. A file that is sent again does not undo a newer one.

    Args:
        study: The workspace.
        path: The matrix, as a file or a frame, in either orientation.
        layer: The kind of values.

    Returns:
        The numbers of samples that were received, accepted and repeated.

    Raises:
        CaselockError: If no endpoint reads `layer`, or the file cannot be read or does not suit it.
    """
    path, notes = resolve_table(path), list[str]()
    if layer not in study.matrix_layers:
        raise CaselockError(
            f"No endpoint reads a {layer} matrix.\nList it under matrices in a response scorer's settings."
        )
    with study.workspace.ledger(read_only=True) as ledger:
        known = set(cases.read_match_ids(ledger))
        genes = read_latest_genes(ledger, study.workspace.profiles, layer)
    matrix = read_layer_matrix(study, path, layer, known, genes, notes)
    with io.BytesIO(path.data) if isinstance(path, FramePath) else path.open("rb") as file:
        sha256 = hashlib.file_digest(file, "sha256").hexdigest()
    profiles = pl.DataFrame(
        {"match_id": matrix.samples, "digest": save_profiles(study.workspace.profiles, matrix)}
    )
    profiles = profiles.with_columns(pl.col("match_id").str.normalize("NFKC").str.to_uppercase())
    profiles = profiles.with_columns(unconfirmed=flag_truncated_samples(study, path, matrix.samples))
    if flagged_count := profiles["unconfirmed"].sum():
        notes.append(
            f"The last row has no line break, so it may be truncated. That affects {flagged_count:,} of its "
            "samples, which are not released as rule-outs unless they are sent again with a final line break."
        )
    if unmatched := [name for name in profiles["match_id"] if name not in known]:
        notes.append(f"{len(unmatched):,} of its samples wait for their cases: {join_names(unmatched, 5)}.")

    with study.workspace.ledger() as ledger:
        event = None
        if earlier := batches.find_file_batches(ledger, layer, sha256):
            notes.append(f"This file came before, as batch {earlier[0]}.")
        current = read_current_profiles(ledger, profiles["match_id"], layer).rename(
            {"digest": "standing", "unconfirmed": "was_unconfirmed"}
        )
        is_confirmed = pl.col("was_unconfirmed") & pl.col("unconfirmed").is_null()
        changed = profiles.join(current, on="match_id", how="left", maintain_order="left").filter(
            pl.col("standing").ne_missing(pl.col("digest")) | is_confirmed,
            # A resent file must not undo a newer one, but replaces its own reading under older settings.
            pl.col("event").is_in(earlier).fill_null(True) if earlier else True,
        )
        counts = {
            "received": profiles.height,
            "accepted": changed.height,
            "repeated": profiles.height - changed.height,
            "quarantined": 0,
        }
        if changed.height or not earlier:
            source = {
                "kind": layer,
                "file_name": format_file_name(path),
                "file_sha256": sha256,
                "checks": "{}",
            }
            rows = {
                "batches": pl.DataFrame([source | counts]),
                "profiles": changed.select("match_id", "digest", "unconfirmed", layer=pl.lit(layer)),
                "cases": _build_case_versions(study, ledger, changed, layer),
            }
            event = ledger.append(f"ingest {layer}", rows)
        request_outbox_refresh(study, ledger)
    return BatchSummary(
        kind="samples",
        batch=event,
        **counts,
        amended=changed["standing"].count(),
        released=0,
        checks=(),
        first_problems=(),
        notes=notes,
    )


def read_layer_matrix(
    study: Study, path: Path, layer: str, ids: Collection[str], genes: Collection[str], notes: list[str]
) -> Expression:
    """Return the samples of the `layer` matrix at `path` that have values.

    Args:
        study: The workspace.
        path: The matrix, in either orientation.
        layer: The kind of values.
        ids: Known sample ids, in upper case.
        genes: Known gene symbols. With `ids`, they reveal the orientation.
        notes: Sentences on how the file was interpreted are appended to it.

    Raises:
        CaselockError: If the file cannot be read or does not suit `layer`.
    """
    gene_map, symbols = read_study_gene_map(study, notes), {*_COMMON_GENES, *genes}
    for scorer in study.scorers.values():
        if isinstance(scorer, ResponseScorer) and (sets := scorer.locate_gene_sets(study.context)):
            with suppress(FileError):  # training reports an invalid GMT file
                symbols.update(*read_gene_sets(sets, gene_map).values())
    received = MatrixReader(study.settings.intake, gene_map, notes).read_expression(path, layer, ids, symbols)
    received = received.drop_rows(find_erased_samples(study, received.samples, notes))
    matrix = received.drop_empty_samples()
    if empty_samples := sorted(set(received.samples).difference(matrix.samples)):
        notes.append(f"Samples left out, because they have no value: {join_names(empty_samples, 5)}.")
    if layer == "methylation" and not are_beta_values(matrix.values):
        raise FileError(
            f"{format_file_name(path)}: some values are {NOT_BETAS_MESSAGE}.\nConvert them, or name its "
            "layer."
        )
    return matrix


def read_study_gene_map(study: Study, notes: list[str] | None = None) -> dict[str, str]:
    """Return the gene map that the settings of `study` name, or an empty one.

    How its columns were chosen is appended to `notes`.

    Raises:
        CaselockError: If it cannot be read.
    """
    name = study.settings.intake.gene_map
    try:
        return read_gene_map(study.workspace.root / name if name else None, notes)
    except FileError as error:  # as a FileError, the inbox would blame the matrix and reject it
        raise CaselockError(f"gene_map in caselock.toml: {error}") from None


def flag_truncated_samples(study: Study, path: Path, samples: list[str]) -> pl.Series:
    """Return true for each of `samples` that may have lost data at the end of `path`, and otherwise null."""
    ending, affected = find_file_ending(load_bytes(path), get_format(path)), set[str]()
    if ending and ending.is_truncated:
        affected = set(samples)
    elif ending and ending.may_be_truncated:
        matrix = read_matrix(path, study.settings.intake)
        affected = {matrix.rows[-1], matrix.columns[-1]}
    return pl.Series([sample in affected or None for sample in samples], dtype=pl.Boolean)


def _build_case_versions(study: Study, ledger: Ledger, changed: pl.DataFrame, layer: str) -> pl.DataFrame:
    """Return new versions of the cases with `changed` profiles. A held case gets its profile when
    corrected.
    """
    previous = read_case_states(ledger, changed["match_id"], study.stored_columns).filter(
        ~pl.col("held"), pl.col("key").is_not_null()
    )
    rows = previous.join(changed.select("match_id", pl.col("digest").alias("#new")), on="match_id").sort(
        "key"
    )
    rows = rows.with_columns(pl.col("#new").alias(layer), replaces="key", file_row=pl.lit(0, pl.Int64))
    return to_stored_rows(rows, study.stored_columns, "replaces", "held", "cohort", "file_row")
