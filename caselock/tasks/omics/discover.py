"""The discovery step: its input rows, its report and its output tables."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from caselock.errors import CaselockError
from caselock.intake.gene_sets import read_edges, read_gene_sets, read_symbols
from caselock.reports.spreadsheet import to_csv
from caselock.runtime.step_logging import log_step
from caselock.schemas.discovery import Discovery, DiscoveryPlan, Feature
from caselock.schemas.evidence.report import Report
from caselock.storage.files import write_private
from caselock.tabular.leakage import SELECTION_BIAS_NOTE
from caselock.tabular.omics import discovery
from caselock.tabular.omics.column_names import label_subtypes
from caselock.tabular.omics.discovery.analysis import TABLES
from caselock.tabular.omics.discovery.exposures import SignatureData, analyse_exposures
from caselock.tabular.omics.discovery.overview import (
    PatientLabels,
    build_distributions,
    build_embedding,
    build_oncoprint,
)
from caselock.tabular.omics.discovery.regions import get_region_gene
from caselock.tasks.evidence.rows import PATIENT, Rows
from caselock.tasks.omics.discovery_inputs import DiscoveryInputs
from caselock.tasks.omics.mutations import MUTATION_CLASSES
from caselock.tasks.omics.signature_inputs import SignatureFiles

PAGE_NAME = "discovery.html"
_OUTPUT_NAMES = (
    PAGE_NAME,
    "discovery.json",
    *(f"{name}.csv" for name in (*TABLES, "features", "model_table", "exposures", "embedding")),
)


@dataclass(frozen=True)
class NetworkFiles:
    """The files of seed genes and of edges that define a network, and its radius in `steps`."""

    seeds: Path
    edges: Path | None = None
    steps: int = 1

    def read_genes(self, inputs: DiscoveryInputs) -> set[str]:
        """Return the network's genes that `inputs` measured, which excludes the files' headers."""
        measured = {get_region_gene(name) for layer in inputs.layers.values() for name in layer.genes}
        seeds = read_symbols(self.seeds, inputs.gene_map)
        edges = read_edges(self.edges, seeds | measured, inputs.gene_map) if self.edges else []
        return discovery.grow_network(seeds, edges, self.steps) & measured


@log_step("discover features", "rows", "analysed_rows")
def run_discovery(
    inputs: DiscoveryInputs,
    gene_sets: Path | None = None,
    network: NetworkFiles | None = None,
    plan: DiscoveryPlan | None = None,
    signatures: SignatureFiles | None = None,
) -> tuple[Report, dict[str, pl.DataFrame]]:
    """Run the discovery analysis on one row for each patient.

    Args:
        inputs: The patients and their layers.
        gene_sets: A GMT file. The default is the workspace's, if `inputs` came from one.
        network: The network that discoveries are restricted to.
        plan: The false discovery rate, the tests and the seed.
        signatures: The files for mutational signatures. With them, `inputs` needs no layer.

    Returns:
        The report, and each output table by name.

    Raises:
        CaselockError: If a file cannot be read, or nothing can be tested.
    """
    patients, plan, notes = inputs.patients, plan or DiscoveryPlan(), list(inputs.notes)
    signature_data = signatures.read_data(inputs, notes) if signatures else None
    rows = _select_usable_rows(inputs, signature_data)
    summary = Discovery(plan=plan, permutations=0, network_genes=None, subtypes=(), features=(), notes=())
    tables: dict[str, pl.DataFrame] = {}
    if inputs.layers:
        summary, tables = _test_layers(inputs, rows, gene_sets or inputs.gene_sets, network, plan, notes)
        tested = [analysis.name for analysis in summary.subtypes]
        rows = rows.drop(~pl.col("subtype").is_in(tested), "the subtype has too few responders or others")

    labels = PatientLabels(rows["row"], rows["id"], rows["subtype"], patients.responded[rows["row"]])
    figures: dict[str, object] = {}
    if "mutation" in inputs.layers:
        classes = MUTATION_CLASSES if inputs.maf else ()
        figures["oncoprint"] = build_oncoprint(inputs.layers["mutation"], classes, labels)
    if signature_data:
        figures["exposures"], tables["exposures"] = analyse_exposures(signature_data, labels)
    if embedding := build_embedding(inputs.layers, labels, plan):
        figures["embedding"], tables["embedding"] = embedding
    if inputs.layers:
        figures["distributions"] = tuple(build_distributions(inputs.layers, labels, tables["tests"], plan))
    report = Report(
        kind="discovery",
        source=patients.name,
        ledger=None,
        data_note=patients.data_note,
        result=summary.model_copy(update=figures),
        **rows.add_remarks(*dict.fromkeys(notes)).summarise_counts(),
    )
    return report, tables


def _test_layers(
    inputs: DiscoveryInputs,
    rows: Rows,
    gene_sets: Path | None,
    network: NetworkFiles | None,
    plan: DiscoveryPlan,
    notes: list[str],
) -> tuple[Discovery, dict[str, pl.DataFrame]]:
    patients, row_indices = inputs.patients, rows["row"]
    result = discovery.discover(
        {layer: matrix.select_rows(row_indices) for layer, matrix in inputs.layers.items()},
        patients.responded[row_indices],
        rows["subtype"],
        gene_sets=read_gene_sets(gene_sets, inputs.gene_map, notes) if gene_sets else None,
        network=network.read_genes(inputs) if network else None,
        plan=plan,
        # The readers have left out the outcomes among the genes.
        known_beforehand={gene for matrix in inputs.layers.values() for gene in matrix.genes},
    )
    model_table = rows.frame.select(
        pl.col("id").alias("patient_id"), pCR=patients.responded[row_indices].astype(int)
    )
    subtype = [rows.frame["subtype"]] if inputs.subtype else []
    selected = [feature.model_dump() for feature in result.summary.features]
    return result.summary, result.tables | {
        "features": pl.DataFrame(selected, list(Feature.model_fields)),
        "model_table": model_table.hstack([*subtype, *result.features]),
    }


def _select_usable_rows(inputs: DiscoveryInputs, signature_data: SignatureData | None) -> Rows:
    patients = inputs.patients
    frame = pl.DataFrame(
        {
            "row": np.arange(len(patients.ids)),
            "id": patients.ids,
            PATIENT: patients.groups,
            "subtype": label_subtypes(patients.table, inputs.subtype),
        }
    )
    rows = Rows(frame, frame.height + sum(patients.left_out.values()), patients.left_out)
    matrices = [*inputs.layers.values(), *([signature_data.matrix] if signature_data else [])]
    measured = np.any([~np.isnan(matrix.values).all(1) for matrix in matrices], axis=0)
    rows = rows.drop(pl.Series(~measured), "no layer has the patient")
    return rows.drop(pl.col("subtype") == "", "the subtype is missing").keep_first_per_patient()


def check_output_directory(directory: Path, inputs: Sequence[Path]) -> None:
    """Check that writing results to `directory` replaces only an earlier run's files.

    Raises:
        CaselockError: If it would replace one of the `inputs`, or a file that no run wrote.
    """
    protected = {path.resolve() for path in inputs}
    for path in (directory / name for name in _OUTPUT_NAMES):
        if path.exists() and (path.resolve() in protected or not (directory / PAGE_NAME).exists()):
            raise CaselockError(f"The results would replace {path}.\nName another directory with --output.")


def write_tables(directory: Path, tables: Mapping[str, pl.DataFrame], data_note: str | None) -> None:
    """Write `tables` to `directory` as CSV files that carry `data_note`.

    An earlier run's table that this run did not make is removed, so that it is not mistaken for a result.
    """
    for path in (directory / name for name in _OUTPUT_NAMES if name.endswith(".csv")):
        if path.stem in tables:
            notes = filter(None, [data_note, SELECTION_BIAS_NOTE if path.stem == "model_table" else None])
            write_private(path, to_csv(tables[path.stem], " ".join(notes)))
        else:
            path.unlink(missing_ok=True)
