"""The response model against GridSearchCV, on a simulated table the size of one MOPCR subtype."""

import json
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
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

CLINICAL = ["T", "N", "G3", "Ki67"]
OMICS = ["meth_1", *(f"{layer}_{number}" for layer in ("rna", "pro", "phospro") for number in (1, 2, 3))]


def response(scratch: Path, rows: int) -> Iterator[Row]:
    """Yield timings of the grid search and of the whole evaluation, with files in `scratch`."""
    table = scratch / "table.csv"
    run_module("response", "write", table)
    ours, peer = (exclude_startup_time(run_module("response", side, table)) for side in ("ours", "peer"))
    require_agreement(ours.json["aucs"], peer.json["aucs"])
    yield build_row("grid over 30 x 5 folds", [ours], [peer])
    subsets = 2 ** len(OMICS) - 1
    exhaustive = replace(peer, seconds=peer.seconds * subsets)
    command = run_process(CASELOCK, "omics", "evaluate", table, "--outcome", "pCR", "--json")
    yield build_row(f"nested evaluation; peer x {subsets:,} subsets", [command], [exhaustive])


def _run_job(job: str, path: str) -> None:
    import numpy as np
    import pandas as pd

    if job == "write":
        random = np.random.default_rng(4)
        truth = np.arange(52) < 23
        table = pd.DataFrame(random.normal(0.6 * truth[:, None], 1, (52, 14)), columns=CLINICAL + OMICS)
        table[CLINICAL[:3]] = (table[CLINICAL[:3]] > 0) * 1
        table.assign(meth_1=table.meth_1.rank(pct=True), pCR=truth * 1).to_csv(path, index=False)
        return
    from lightgbm import LGBMClassifier
    from sklearn.model_selection import GridSearchCV, RepeatedStratifiedKFold

    from caselock.tabular.response.grid import RATES, TREES, search_grid

    table = pd.read_csv(path)
    features, truth = table[CLINICAL + OMICS].to_numpy(), table.pCR.to_numpy() == 1
    folds = list(RepeatedStratifiedKFold(n_splits=5, n_repeats=30, random_state=0).split(features, truth))
    start = time.perf_counter()
    if job == "ours":
        aucs = search_grid(features, truth, folds)[0]
    else:
        model = LGBMClassifier(
            min_child_samples=2, max_depth=5, reg_alpha=0.2, reg_lambda=0.2, verbose=-1, n_jobs=1
        )
        grid = {"learning_rate": RATES, "n_estimators": TREES}
        search = GridSearchCV(model, grid, scoring="roc_auc", cv=folds, refit=False)
        aucs = search.fit(features, truth).cv_results_["mean_test_score"]
    print(json.dumps({"seconds": time.perf_counter() - start, "aucs": aucs.round(9).tolist()}))


if __name__ == "__main__":
    _run_job(*sys.argv[1:])
