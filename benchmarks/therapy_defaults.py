"""The paper's method, by TabPFN's default calls. As a script it takes WEIGHTS TRAINING.csv NEW.csv."""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from caselock.tabular.tabpfn import import_tabpfn

PLANS = 4


def fit_default_model(
    weights: Path, features: NDArray[Any], received: NDArray[Any], rcb: NDArray[Any], **options: Any
) -> Any:
    """Fit TabPFN to `features` and indicators of the plan `received`, with its defaults unless `options`."""
    return (
        import_tabpfn()
        .TabPFNRegressor(model_path=weights, **options)
        .fit(np.hstack([features, np.eye(PLANS)[received]]), rcb)
    )


def predict_plans(model: Any, patient: NDArray[Any], batched: bool) -> NDArray[Any]:
    """Return the RCB of `patient` under each plan, in one call if `batched` and otherwise in one per plan."""
    rows = np.hstack([patient.repeat(PLANS, axis=0), np.eye(PLANS)])
    return np.concatenate([model.predict(part) for part in np.split(rows, 1 if batched else PLANS)]).clip(0)


if __name__ == "__main__":
    training, new = map(pl.read_csv, sys.argv[2:])
    names = training.columns[: training.columns.index("case_id")]
    plans = training["received"].str.slice(2).cast(int).to_numpy() - 1
    fitted = fit_default_model(
        Path(sys.argv[1]), training[names].to_numpy(), plans, training["rcb"].to_numpy()
    )
    print(json.dumps(predict_plans(fitted, new[names].to_numpy(), batched=False).tolist()))
