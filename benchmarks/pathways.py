"""ssGSEA against gseapy, on 20,000 genes and 50 sets."""

import json
import sys
import time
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

GENES = 20_000


def pathways(scratch: Path, rows: int) -> Iterator[Row]:
    """Yield timings for 20 samples, and for a sample for every 2,000 `rows`, with files in `scratch`."""
    matrix, sets = scratch / "matrix.csv", scratch / "sets.gmt"
    for samples in (20, rows // 2_000):
        run_module("pathways", "write", matrix, sets, samples)
        command = run_process(CASELOCK, "omics", "pathways", matrix, "--gene-sets", sets, "--json")
        ours, peer = (run_module("pathways", side, matrix, sets) for side in ("ours", "gseapy"))
        total = sum(sum(scores.values()) for scores in command.json["scores"].values())
        require_agreement([round(total, 2), round(ours.json["total"], 2)], [round(peer.json["total"], 2)] * 2)
        yield build_row(f"{samples:,} samples, command", [command], [peer])
        yield build_row(
            f"{samples:,} samples, Python", [exclude_startup_time(ours)], [exclude_startup_time(peer)]
        )


def _run_job(job: str, matrix: str, gmt: str, samples: str = "") -> None:
    import numpy as np
    import pandas as pd

    if job == "write":
        random, genes = np.random.default_rng(3), [f"G{number}" for number in range(GENES)]
        tie_free = random.permuted(np.tile(np.arange(GENES) / 1_250, (int(samples), 1)), axis=1)
        pd.DataFrame(tie_free.T, genes).add_prefix("S").to_csv(matrix)
        lines = (
            "\t".join([f"set{n}", "", *random.choice(genes, 30 + 3 * n, replace=False)]) for n in range(50)
        )
        Path(gmt).write_text("\n".join(lines))
        return
    table = pd.read_csv(matrix, index_col=0)
    sets = {
        name: genes for name, _, *genes in (line.split("\t") for line in Path(gmt).read_text().splitlines())
    }
    if job == "gseapy":
        import gseapy

        start = time.perf_counter()
        total = gseapy.ssgsea(table, sets, outdir=None, threads=2).res2d["ES"].sum()
    else:
        from caselock.tabular.omics.genes import Expression
        from caselock.tabular.omics.pathways import compute_ssgsea

        start = time.perf_counter()
        total = compute_ssgsea(
            Expression(list(table.columns), list(table.index), table.to_numpy().T), sets
        ).values.sum()
    print(json.dumps({"seconds": time.perf_counter() - start, "total": total}))


if __name__ == "__main__":
    _run_job(*sys.argv[1:])
