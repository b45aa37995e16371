"""Features and pathways that differ with response, after the MOPCR study."""

from caselock.schemas.discovery import DiscoveryPlan
from caselock.tabular.omics.discovery.analysis import DiscoveryResult, discover
from caselock.tabular.omics.discovery.embedding import embed_samples
from caselock.tabular.omics.discovery.gsea import preranked_gsea
from caselock.tabular.omics.discovery.merging import merge_p_values
from caselock.tabular.omics.discovery.network import grow_network
from caselock.tabular.omics.discovery.signatures import fit_exposures
from caselock.tabular.omics.discovery.univariate import fisher_tests, rank_sum_tests
from caselock.tabular.omics.genes import Expression

__all__ = [
    "DiscoveryPlan",
    "DiscoveryResult",
    "Expression",
    "discover",
    "embed_samples",
    "fisher_tests",
    "fit_exposures",
    "grow_network",
    "merge_p_values",
    "preranked_gsea",
    "rank_sum_tests",
]
