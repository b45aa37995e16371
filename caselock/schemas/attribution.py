"""The attributions that the licences of pretrained models ask for."""

from collections.abc import Iterable

TABPFN_ATTRIBUTION = "Built with PriorLabs-TabPFN"
"""The exact words of section 10 of the Prior Labs License, which covers TabPFN's v2 weights."""


def list_attributions(learners: Iterable[object]) -> list[str]:
    """Return the sentences that an output must display if it was made with `learners`."""
    return [f"{TABPFN_ATTRIBUTION}."] if "tabpfn" in learners else []
