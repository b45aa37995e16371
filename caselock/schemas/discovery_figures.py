"""The data of the discovery report's figures of patients, who are sorted by their values and not named."""

from caselock.schemas.frozen import Frozen
from caselock.schemas.layers import Layer


class DrawnPatients(Frozen):
    """The outcome and subtype of each patient in a figure, which shows an even sample of a large cohort."""

    responded: tuple[bool, ...]
    subtypes: tuple[str, ...]


class MutatedGene(Frozen):
    """A gene's numbers of mutated and of sequenced patients, among responders and among the others."""

    gene: str
    mutated_responders: int
    responders: int
    mutated_others: int
    others: int


class Oncoprint(DrawnPatients):
    """The most often mutated genes, by patient."""

    patients: int
    classes: tuple[str, ...]
    genes: tuple[MutatedGene, ...]
    mutated_genes: tuple[int, ...]
    """Each drawn patient's number of mutated genes, among all those of the layer."""
    values: tuple[tuple[int | None, ...], ...]
    """By gene and drawn patient: 0, a position in `classes` counted from 1, or None if not sequenced."""


class Embedding(DrawnPatients):
    """The patients' t-SNE coordinates, from `features` features of `layer`."""

    layer: Layer
    patients: int
    features: int
    perplexity: float
    points: tuple[tuple[float, float], ...]


class SignatureSummary(Frozen):
    """A signature that `patients` patients have, and its mean fraction of a patient's substitutions."""

    signature: str
    patients: int
    mean_fraction: float
    p_value_subtypes: float | None
    """The Kruskal-Wallis test of the fraction across the subtypes."""
    q_value_subtypes: float | None


class ExposureTest(Frozen):
    """The rank-sum test of a signature's fraction against response, within one subtype."""

    subtype: str
    signature: str
    mean_responders: float
    mean_others: float
    p_value: float
    q_value: float


class Exposures(DrawnPatients):
    """The cohort's exposures to mutational signatures."""

    catalogue_size: int | None
    """None if another tool fitted the exposures."""
    patients: int
    unfitted_patients: int
    """The number who were sequenced, and have too few substitutions."""
    median_mutations: float
    median_cosine: float | None
    """The cosine similarity of a patient's fitted and observed counts."""
    poor_fits: int
    """The number of patients whose cosine similarity is under 0.8."""
    signatures: tuple[SignatureSummary, ...]
    tests: tuple[ExposureTest, ...]
    values: tuple[tuple[float, ...], ...]
    """The number of substitutions, by drawn patient and signature."""


class GroupValues(Frozen):
    """A feature's sorted values in one subtype, or 300 of their quantiles, with its test."""

    subtype: str
    p_value: float | None
    q_value: float | None
    responders: tuple[float, ...]
    others: tuple[float, ...]


class FeatureDistribution(Frozen):
    """A feature's values on the scale that it was tested on."""

    layer: Layer
    feature: str
    groups: tuple[GroupValues, ...]
