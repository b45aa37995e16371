"""What a reduced precision costs in AUC on the IDC patches (Cruz-Roa et al. 2014).

    python -m benchmarks.slide_precision PATCHES.parquet ENCODER [--precision int8] [--patches 2000]

A logistic regression on the features, cross-validated by patient. The interval is DeLong's paired one.
"""

import json

import click
import numpy as np
import polars as pl
from simplejpeg import decode_jpeg
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from caselock.schemas.slides import EncoderSettings
from caselock.slides.encoders import load_encoder
from caselock.slides.formats.source import resize_image
from caselock.stats.evidence.comparison import compare_models


@click.command()
@click.argument("file")
@click.argument("name")
@click.option("--precision", default="int8", show_default=True)
@click.option("--patches", "count", type=int, help="A random sample. Default: all.")
def main(file: str, name: str, precision: str, count: int | None) -> None:
    """Print the AUC of the encoder NAME on the patches in FILE, in float32 and in a reduced precision."""
    patches = pl.read_parquet(file)
    patches = patches.sample(count or patches.height, seed=0)
    tiles = np.stack([resize_image(decode_jpeg(jpeg), 50, 50) for jpeg in patches["jpeg"]])
    truth, patients = patches["label"].to_numpy(), patches["patient"].to_numpy()
    model = make_pipeline(StandardScaler(), LogisticRegression(C=0.01, max_iter=1000))
    scores = {}
    for precision_name in ("float32", precision):
        encoder = load_encoder(EncoderSettings.model_validate({"name": name, "precision": precision_name}))
        scores[precision_name] = cross_val_predict(
            model, encoder.encode(tiles), truth, groups=patients, cv=GroupKFold(5), method="decision_function"
        )
    full, reduced = compare_models(scores, truth, patients).cohorts[0].models
    assert reduced.auc_difference is not None
    aucs = {model_result.model: model_result.auc.estimate for model_result in (full, reduced)}
    result = {"patches": len(tiles), "auc": aucs, "cost": reduced.auc_difference.model_dump()}
    click.echo(json.dumps({"encoder": name, **result}, indent=2))


if __name__ == "__main__":
    main()
