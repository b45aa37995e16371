"""The settings and results of the discovery of features that differ with response."""

from typing import Literal

from pydantic import Field

from caselock.schemas.discovery_figures import Embedding, Exposures, FeatureDistribution, Oncoprint
from caselock.schemas.frozen import Frozen
from caselock.schemas.layers import Layer

Test = Literal["rank-sum", "DESeq2", "Fisher"]


class DiscoveryPlan(Frozen):
    """The settings of a discovery analysis. `fdr` is the false discovery rate, as a fraction."""

    fdr: float = Field(0.05, gt=0, lt=1)
    rna_test: Literal["deseq2", "rank-sum"] | None = None
    """By default DESeq2 if the values are counts."""
    permutations: int | None = Field(None, ge=100, le=100_000)
    """By default, enough for a single set to reach the FDR, within 2,000 to 10,000."""
    min_size: int = Field(15, ge=1)
    """The number of a set's genes that a layer must measure."""
    top: int = Field(10, ge=1)
    """The number of features to select for the response model, for each layer and subtype."""
    candidates: bool = False
    """List features with an unadjusted p under 0.05, as the MOPCR study does, instead of discoveries."""
    seed: int = Field(0, ge=0)
    perplexity: float = Field(5, ge=1, le=1000)
    """The effective number of neighbours in the t-SNE map. The default is the MOPCR study's."""
    plot: tuple[str, ...] = Field((), max_length=50)
    """The genes or features whose values are drawn as box plots."""


class Difference(Frozen):
    """One feature's test result. A positive effect is higher in responders."""

    feature: str
    effect: float
    p_value: float
    q_value: float | None
    discovery: bool
    in_network: bool | None = None
    q_value_network: float | None = None
    p_value_deseq2: float | None = None
    """pydeseq2's p-value, from the normal distribution."""
    q_value_deseq2: float | None = None


class LayerDifferences(Frozen):
    """The summary of one layer's tests in one subtype."""

    layer: Layer
    test: Test
    effect: str
    """What the effect measures."""
    responders: int
    others: int
    tested: int
    untested: int
    """The number of features that do not vary, or that too few patients have."""
    discoveries: int
    by_deseq2: int | None
    """How many DESeq2's own adjusted p-values would give."""
    unadjusted: int
    """The number of features with p under 0.05. About 5% of those tested have that by chance."""
    strongest: tuple[Difference, ...]
    """Every discovery, and at least the first twenty."""
    background: tuple[tuple[float, float], ...]
    """Effect and p-value of the others, without those that would overlap in a plot."""


class Enrichment(Frozen):
    """Pre-ranked GSEA. A positive score is higher in responders."""

    layer: Layer
    pathway: str
    size: int
    es: float
    nes: float | None
    p_value: float
    """From permuting the outcomes, which allows for correlation between genes."""
    q_value: float
    p_value_preranked: float
    """From permuting the genes, as the MOPCR study does."""
    q_value_preranked: float
    leading_edge: str


class MergedPathway(Frozen):
    """Over-representation among the genes with the lowest merged p-values."""

    pathway: str
    size: int
    p_value: float
    """From permuting the outcomes."""
    q_value: float
    p_value_hypergeometric: float
    holm_hypergeometric: float
    """ActivePathways' adjusted p-value, as in the MOPCR study."""
    evidence: str
    """The layers in which that test finds the pathway without merging."""
    genes: str


class MergedGene(Frozen):
    """One gene's p-value, merged across the layers that measured it."""

    gene: str
    layers: int
    p_value: float
    q_value: float
    p_value_undirected: float
    """The p-value by Brown's method, which ignores the directions of the effects."""


class Heatmap(Frozen):
    """Z-scores of the strongest features, for patients who are not named."""

    features: tuple[str, ...]
    responded: tuple[bool, ...]
    values: tuple[tuple[float | None, ...], ...]


class SubtypeDiscovery(Frozen):
    """All results for one subtype."""

    name: str
    responders: int
    others: int
    layers: tuple[LayerDifferences, ...]
    gsea: tuple[Enrichment, ...]
    merged_genes: tuple[MergedGene, ...]
    """Every discovery, and at least the first twenty."""
    merged_pathways: tuple[MergedPathway, ...]
    heatmap: Heatmap | None


class Feature(Frozen):
    """A gene or pathway that was selected for a response model."""

    subtype: str
    layer: Layer
    feature: str
    column: str
    """Its header in the table for the response model."""
    p_value: float
    q_value: float | None


class Discovery(Frozen):
    """The summary of a discovery analysis, as its JSON report holds it."""

    plan: DiscoveryPlan
    permutations: int
    network_genes: int | None
    subtypes: tuple[SubtypeDiscovery, ...]
    features: tuple[Feature, ...]
    notes: tuple[str, ...]
    oncoprint: Oncoprint | None = None
    exposures: Exposures | None = None
    embedding: Embedding | None = None
    distributions: tuple[FeatureDistribution, ...] = ()
