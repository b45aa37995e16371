"""RNA features from the ranks of genes within each sample, which do not depend on the unit or the scale.

A rank depends on which genes a platform measures. It is therefore replaced by the value that the training
cohort's mean profile has at that rank among the same genes, and then standardised by gene.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import ndtri

from caselock.schemas.frozen import Frozen
from caselock.stats.arrays import Flags, Floats, Ints
from caselock.stats.evidence.ranks import compute_midranks
from caselock.tabular.json_array import JsonArray
from caselock.tabular.omics.column_names import strip_layer_affix
from caselock.tabular.omics.genes import Expression
from caselock.tabular.omics.layer_transform import LayerTransform
from caselock.tabular.omics.pathways import compute_ssgsea, index_gene_sets
from caselock.tabular.response.cohort import FeatureMatrix
from caselock.tabular.response.priors import SIGNATURE_SUFFIX, SIGNATURES

MIN_TRAINING_GENES = 40
"""Among fewer genes, ranks lose too much of each gene's variation."""
_MIN_SAMPLE_GENES, _MIN_PROFILE_SAMPLES, _MIN_SIGNATURE_GENES = 30, 5, 2
_MAX_CENTRED_CORRELATION, _MIN_CENTRED_NEGATIVES = 0.4, 0.25
_MAX_Z = 5.0
_GENE_SYMBOL = re.compile(r"[A-Z](?:[A-Z\d-]|orf){1,14}")


@dataclass(frozen=True)
class SampleRanks:
    """The midranks of the genes within each sample, with their normal scores. Both are 0 where missing."""

    ranks: Floats
    scores: Floats
    has_negatives: Flags
    """Whether a sample has enough negative values to be log ratios or z-scores."""

    @classmethod
    def from_values(cls, values: Floats) -> Self:
        """Rank `values`, samples by genes. A sample with under 30 genes has no ranks."""
        ranks = compute_midranks(values)
        counts = (ranks > 0).sum(1, keepdims=True)
        ranks[counts[:, 0] < _MIN_SAMPLE_GENES] = 0
        scores = ndtri(np.where(ranks > 0, (ranks - 0.5) / counts.clip(1), 0.5))
        return cls(ranks, scores, (values < 0).sum(1) > _MIN_CENTRED_NEGATIVES * counts[:, 0])

    def flag_centred_samples(self, profile: Floats) -> Flags:
        """Return which samples were centred by gene, so that their ranks do not follow `profile`."""
        flags = self.has_negatives.copy()
        for row in np.flatnonzero(flags):
            is_measured = self.ranks[row] > 0
            scores, expected = self.scores[row, is_measured], profile[is_measured]
            if scores.size and np.ptp(scores) and np.ptp(expected):
                flags[row] = np.corrcoef(scores, expected)[0, 1] < _MAX_CENTRED_CORRELATION
        return flags

    def map_to_profile(self, profile: Floats, rows: Ints) -> Floats:
        """Return the samples at `rows` with the values of `profile` at their genes' ranks, or NaN."""
        mapped = np.full((rows.size, profile.size), np.nan)
        for sample, ranks in zip(mapped, self.ranks[rows], strict=True):
            is_measured = ranks > 0
            ordered, doubled = np.sort(profile[is_measured]), (2 * ranks[is_measured]).astype(np.int64)
            sample[is_measured] = (ordered[doubled // 2 - 1] + ordered[(doubled + 1) // 2 - 1]) / 2
        return mapped


class RankTransform(Frozen):
    """The frozen transform from within-sample ranks to gene z-scores and signature scores."""

    genes: list[str]
    table_columns: list[int]
    """The indices of the table's features that hold `genes`. Empty if they come from the RNA matrix."""
    profile: JsonArray
    """Each gene's mean normal score within the training samples."""
    means: JsonArray
    """Empty if the training samples were centred by gene."""
    deviations: JsonArray
    signatures: dict[str, list[int]]
    """The indices in `genes` of each signature's members."""

    @classmethod
    def fit(cls, genes: list[str], table_columns: list[int], samples: SampleRanks, train: Ints) -> Self:
        """Freeze the transform of `genes` from the rows `train` of `samples`."""

        def compute_profile(rows: Ints) -> Floats:
            return np.asarray(samples.scores[rows].sum(0) / (samples.ranks[rows] > 0).sum(0).clip(1))

        rows = train[samples.ranks[train].any(1)]
        is_measured, profile = samples.ranks[rows].any(0), compute_profile(rows)
        means = deviations = np.empty(0)
        if (uncentred := rows[~samples.flag_centred_samples(profile)[rows]]).size >= _MIN_PROFILE_SAMPLES:
            profile = profile if uncentred.size == rows.size else compute_profile(uncentred)
            mapped = samples.map_to_profile(profile, uncentred)
            counts = (~np.isnan(mapped)).sum(0).clip(1)
            means = np.nansum(mapped, 0) / counts
            deviations = np.sqrt(np.nansum(np.square(mapped - means), 0) / counts)
            # A gene whose rank hardly varies would otherwise magnify any difference between platforms.
            deviations = deviations.clip(max(float(np.median(deviations)) / 4, 1e-3))
        members = index_gene_sets({prior.name: prior.genes for prior in SIGNATURES}, genes, 1)
        signatures = {name: indices[is_measured[indices]].tolist() for name, indices in members.items()}
        return cls(
            genes=genes,
            table_columns=table_columns,
            profile=profile,
            means=means,
            deviations=deviations,
            signatures={name: indices for name, indices in signatures.items() if indices},
        )

    def transform_features(
        self, features: FeatureMatrix, samples: SampleRanks, transforms: Sequence[LayerTransform]
    ) -> FeatureMatrix:
        """Return `features` with the RNA features recomputed from `samples`, and the signatures appended.

        Args:
            features: The cases' features before ranking.
            samples: The same cases' ranks of `genes`.
            transforms: The transforms that made the matrices' features, which name the genes and gene sets.
        """
        z_scores, values = self._compute_z_scores(samples), features.values.copy()
        if self.table_columns:
            values[:, self.table_columns] = z_scores
        else:
            rna = next(transform for transform in transforms if transform.layer == "rna")
            matrix = Expression([""] * len(values), self.genes, z_scores).select_genes(rna.genes)
            names = rna.names
            start = features.names.index(names[0])
            values[:, start : start + len(names)] = (
                compute_ssgsea(matrix, rna.gene_sets).values if rna.gene_sets else matrix.values
            )
        scores = np.full((len(values), len(self.signatures)), np.nan)
        for column, indices in zip(scores.T, self.signatures.values(), strict=True):
            counts = (~np.isnan(z_scores[:, indices])).sum(1)
            totals = sum(np.nan_to_num(z_scores[:, index]) for index in indices)
            np.divide(totals, counts, out=column, where=counts > 0)
        names = [f"rna: {name}{SIGNATURE_SUFFIX}" for name in self.signatures]
        ranked = FeatureMatrix(features.names, features.layers, values)
        return ranked.append_columns(names, "rna", scores) if names else ranked

    def _compute_z_scores(self, samples: SampleRanks) -> Floats:
        """Return each gene's deviation from its usual rank. In a centred sample that is the rank itself."""
        z_scores = np.where(samples.ranks > 0, samples.scores, np.nan)
        if self.means.size:
            rows = np.flatnonzero(~samples.flag_centred_samples(self.profile))
            z_scores[rows] = (samples.map_to_profile(self.profile, rows) - self.means) / self.deviations
        return z_scores.clip(-_MAX_Z, _MAX_Z)


def find_gene_columns(table: FeatureMatrix) -> dict[int, str]:
    """Return the gene of each RNA feature of `table` by index, or nothing if they cannot be ranked.

    Scores and other columns in different units must not be ranked against each other. The names must
    therefore be gene symbols, and include signature genes as evidence of that.
    """
    names = {int(i): strip_layer_affix(table.names[i]) for i in np.flatnonzero(table.layers == "rna")}
    genes = {index: name.upper() for index, name in names.items() if _GENE_SYMBOL.fullmatch(name)}
    known = {gene for prior in SIGNATURES for gene in prior.genes}.intersection(genes.values())
    return genes if len(genes) >= MIN_TRAINING_GENES and len(known) >= _MIN_SIGNATURE_GENES else {}
