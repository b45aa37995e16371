"""`omics discover` and its tests, against SciPy, pydeseq2, gseapy and ActivePathways."""

import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.timing import (
    CASELOCK,
    Row,
    build_row,
    exclude_startup_time,
    require_agreement,
    run_module,
    run_process,
)

_JOBS = ("rank-sum", "Fisher", "DESeq2", "GSEA", "merging")


def discovery(scratch: Path, rows: int) -> Iterator[Row]:
    """Yield a timing for each test and for the command, on up to 10,000 genes, with files in `scratch`."""
    large = max(min(10_000, rows), 1_000)
    for job in _JOBS:
        ours, peer = (run_module("discovery_peers", job, side, large, scratch) for side in ("ours", "peer"))
        differences = sorted(
            abs(a - b) for a, b in zip(ours.json["values"], peer.json["values"], strict=True)
        )
        print(
            f"{job}: median gap {differences[len(differences) // 2]:.1g}, largest {differences[-1]:.1g}",
            file=sys.stderr,
        )
        # Where pydeseq2's optimiser fails, for a gene in a thousand, it searches a grid without its prior.
        require_agreement(
            differences[len(differences) * 99 // 100] < 0.001 if job == "DESeq2" else differences[-1] < 1e-9,
            True,
        )
        yield build_row(
            f"{job}, {large:,} genes, Python", [exclude_startup_time(ours)], [exclude_startup_time(peer)]
        )
    for genes in (1_000, large):
        run_module("discovery_peers", "files", "", genes, scratch)
        files = (
            scratch / "pcr.csv",
            "--matrix",
            f"rna={scratch}/rna.csv",
            "--gene-sets",
            scratch / "sets.gmt",
        )
        ours = run_process(CASELOCK, "omics", "discover", *files, "--json")
        peer = run_module("discovery_peers", "script", "peer", genes, scratch)
        lowest = ours.json["subtypes"][0]["layers"][0]["strongest"][0]["p_value"]
        require_agreement(abs(lowest / peer.json["lowest"] - 1) < 1e-6, True)
        yield build_row(f"tests and GSEA, {genes:,} genes, command", [ours], [peer])
