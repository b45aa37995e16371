"""The data of the discovery report's figures of patients: oncoprint, embedding and single features."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from caselock.errors import OptionError
from caselock.schemas.discovery import DiscoveryPlan
from caselock.schemas.discovery_figures import (
    Embedding,
    FeatureDistribution,
    GroupValues,
    MutatedGene,
    Oncoprint,
)
from caselock.schemas.layers import Layer
from caselock.stats.arrays import Flags, Floats, Ints
from caselock.tabular.omics.discovery.embedding import MIN_SAMPLES, embed_samples, limit_perplexity
from caselock.tabular.omics.discovery.preprocessing import prepare_layer
from caselock.tabular.omics.genes import Expression

_MAX_DRAWN_PATIENTS, _MAX_EMBEDDED_PATIENTS, _ONCOPRINT_GENES = 300, 1200, 20
_EMBEDDED_LAYERS: tuple[Layer, ...] = ("rna", "protein", "phosphoprotein")
_MIN_EMBEDDED_FEATURES, _MAX_UNDETECTED_FRACTION = 10, 0.1


@dataclass(frozen=True)
class PatientLabels:
    """The analysed patients, with the `indices` of their rows in every matrix."""

    indices: Ints
    ids: NDArray[np.object_]
    subtypes: NDArray[np.object_]
    responded: Flags

    def select_rows(self, rows: Flags | Ints) -> PatientLabels:
        """Return the patients at `rows`, which are indices or a mask."""
        return PatientLabels(self.indices[rows], self.ids[rows], self.subtypes[rows], self.responded[rows])

    def iterate_subtypes(self) -> Iterator[tuple[str, Flags]]:
        """Yield each subtype in order, with the mask of its patients."""
        return ((name, self.subtypes == name) for name in sorted(set(self.subtypes)))

    def build_table(self, columns: Mapping[str, Floats]) -> pl.DataFrame:
        """Return each patient's id, subtype and outcome, followed by `columns`."""
        labels = {"patient_id": self.ids.tolist(), "subtype": self.subtypes.tolist()}
        return pl.DataFrame({**labels, "pCR": self.responded.astype(int), **columns})


def sample_evenly(indices: Ints, max_count: int = _MAX_DRAWN_PATIENTS) -> Ints:
    """Return at most `max_count` evenly spaced members of `indices`."""
    offsets = np.linspace(0, indices.size - 1, min(indices.size, max_count)).round().astype(int)
    return np.asarray(indices[offsets])


def build_oncoprint(matrix: Expression, classes: Sequence[str], patients: PatientLabels) -> Oncoprint | None:
    """Return the most often mutated genes of `matrix` in `patients`, or None if there is no mutation.

    A value of `matrix` is a position in `classes`, counted from 1. Without `classes`, any positive value is
    a mutation.
    """
    is_sequenced = ~np.isnan(matrix.values[patients.indices]).all(1)
    patients = patients.select_rows(is_sequenced)
    values = matrix.values[patients.indices]
    frequencies = (values > 0).sum(0)
    genes = [
        index for index in np.argsort(-frequencies, kind="stable")[:_ONCOPRINT_GENES] if frequencies[index]
    ]
    if not genes:
        return None
    burdens, codes = (values > 0).sum(1), values[:, genes] if classes else np.sign(values[:, genes])
    subtype_codes = np.unique(patients.subtypes, return_inverse=True)[1]
    # The order depends on the values alone, so that a position does not identify a patient.
    keys = (*np.nan_to_num(codes).T, -burdens, subtype_codes, *~(codes > 0).T[::-1], ~patients.responded)
    drawn = sample_evenly(np.lexsort(keys))
    groups = codes[patients.responded], codes[~patients.responded]
    return Oncoprint(
        patients=is_sequenced.sum(),
        classes=classes or ["Mutated"],
        genes=[
            MutatedGene(
                gene=matrix.genes[index],
                mutated_responders=(groups[0][:, column] > 0).sum(),
                responders=(groups[0][:, column] >= 0).sum(),
                mutated_others=(groups[1][:, column] > 0).sum(),
                others=(groups[1][:, column] >= 0).sum(),
            )
            for column, index in enumerate(genes)
        ],
        responded=patients.responded[drawn].tolist(),
        subtypes=patients.subtypes[drawn].tolist(),
        mutated_genes=burdens[drawn].tolist(),
        values=np.ma.masked_invalid(codes[drawn].T).tolist(),
    )


def build_embedding(
    layers: Mapping[Layer, Expression], patients: PatientLabels, plan: DiscoveryPlan
) -> tuple[Embedding, pl.DataFrame] | None:
    """Map `patients` by t-SNE of the first layer of RNA, protein and phosphoprotein that is large enough.

    As in MOPCR, a feature is used if under a tenth of the patients have 0. An empty cell counts towards that
    limit too, and then takes the feature's mean.

    Returns:
        The map and a table of its coordinates, or None if no layer is large enough.
    """
    for layer in (layer for layer in _EMBEDDED_LAYERS if layer in layers):
        raw = layers[layer].select_rows(patients.indices)
        present = np.flatnonzero(~np.isnan(raw.values).all(1))
        if present.size < MIN_SAMPLES:
            continue
        patient_count = present.size
        # A patient's initial position follows from the id, so the order of a file's rows has no effect.
        present = sample_evenly(present[np.argsort(patients.ids[present])], _MAX_EMBEDDED_PATIENTS)
        values = prepare_layer(layer, raw, plan, []).tested.values[present]
        is_undetected = np.isnan(values) | (raw.values[present] == 0)
        is_used = is_undetected.mean(0) < _MAX_UNDETECTED_FRACTION
        if is_used.sum() < _MIN_EMBEDDED_FEATURES:
            continue
        values, embedded = values[:, is_used], patients.select_rows(present)
        values = np.where(np.isnan(values), np.nanmean(values, 0), values)
        coordinates = embed_samples(values, plan.perplexity, plan.seed)
        order = np.argsort(coordinates[:, 0])
        embedding = Embedding(
            layer=layer,
            patients=patient_count,
            features=is_used.sum(),
            perplexity=limit_perplexity(plan.perplexity, present.size),
            responded=embedded.responded[order].tolist(),
            subtypes=embedded.subtypes[order].tolist(),
            points=coordinates[order].round(3).tolist(),
        )
        return embedding, embedded.build_table({"tsne_1": coordinates[:, 0], "tsne_2": coordinates[:, 1]})
    return None


def build_distributions(
    layers: Mapping[Layer, Expression], patients: PatientLabels, tests: pl.DataFrame, plan: DiscoveryPlan
) -> Iterator[FeatureDistribution]:
    """Yield the tested values of each feature or gene in `plan.plot`, with its results from `tests`.

    Raises:
        OptionError: A name was not tested in any layer but mutation, which the oncoprint shows.
    """
    matrices: dict[Layer, Expression] = {}
    for name in dict.fromkeys(name.upper() for name in plan.plot):
        is_named = pl.any_horizontal(pl.col("feature", "gene").str.to_uppercase() == name)
        matches = tests.filter(is_named, pl.col("layer") != "mutation").sort("subtype", maintain_order=True)
        if matches.is_empty():
            raise OptionError(
                f"--plot {name[:60]} is not a tested feature with continuous values.\n"
                "Name a gene, without the prefix of its layer."
            )
        for (layer, feature), rows in matches.group_by("layer", "feature", maintain_order=True):
            if layer not in matrices:
                matrices[layer] = prepare_layer(
                    layer, layers[layer].select_rows(patients.indices), plan, []
                ).tested
            values = matrices[layer].select_genes([feature]).values[:, 0]
            groups = [
                GroupValues(
                    subtype=subtype,
                    p_value=p_value,
                    q_value=q_value,
                    responders=_sample_quantiles(values[(patients.subtypes == subtype) & patients.responded]),
                    others=_sample_quantiles(values[(patients.subtypes == subtype) & ~patients.responded]),
                )
                for subtype, p_value, q_value in rows.select("subtype", "p_value", "q_value").iter_rows()
            ]
            yield FeatureDistribution(layer=layer, feature=feature, groups=groups)


def _sample_quantiles(values: Floats) -> list[float]:
    known = np.sort(values[~np.isnan(values)])
    return [float(known[index]) for index in sample_evenly(np.arange(known.size))]
