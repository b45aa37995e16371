"""A network of genes that are already linked to the disease, as the MOPCR study's BRCANET is."""

from collections.abc import Collection, Iterable


def grow_network(seeds: Iterable[str], edges: Collection[tuple[str, str]], steps: int = 1) -> set[str]:
    """Return the `seeds` and every gene within `steps` of the undirected `edges` from one."""
    genes = set(seeds)
    for _ in range(steps):
        genes |= {gene for edge in edges if not genes.isdisjoint(edge) for gene in edge}
    return genes
