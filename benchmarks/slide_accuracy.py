"""The accuracy of slide models on public data, measured through the commands that a user runs.

python -m benchmarks.slide_accuracy idc PATCHES.parquet NEW_DIRECTORY [ENCODER]
python -m benchmarks.slide_accuracy ucsb BAGS.csv.gz
"""

import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from sklearn.metrics import roc_auc_score

from benchmarks.idc_slides import NOTE, SETTINGS, Case, construct_slides
from benchmarks.timing import CASELOCK, run_process
from caselock.schemas.mil import MilSettings
from caselock.stats import compute_auc
from caselock.tasks.study import Study


def evaluate_idc(patches: str, directory: str, encoder: str = "timm/resnet18.a1_in1k") -> dict[str, Any]:
    """Construct slides from `patches` in a new workspace in `directory`, and run the study with `encoder`."""
    study = Study.create(directory, SETTINGS.format(encoder=encoder) + "scorer.training.folds = 5\n")
    cases = list(construct_slides(Path(patches), study.context.files))
    return run_idc_study(
        study.workspace.root, cases, lambda *arguments: run_process(CASELOCK, *arguments).json
    )


def run_idc_study(
    root: Path, cases: Sequence[Case], caselock: Callable[..., Any], step: str = "run"
) -> dict[str, Any]:
    """Ingest, train, lock, score and monitor. Prospective outcomes are withheld until every case is decided.

    Args:
        root: The workspace.
        cases: The constructed cases.
        caselock: Runs the command line, and returns its JSON output.
        step: The command that decides the prospective cases: "run" or "score".
    """

    def run_command(*arguments: object) -> Any:
        return caselock("-w", root, *arguments, "--json")

    def write_cohort(name: str, cohort: str) -> Path:
        rows = [
            (case.name, case.patient, f"{case.name}.tif", int(bool(case.carcinoma)))
            for case in cases
            if case.cohort == cohort
        ]
        pl.DataFrame(rows, ["case_id", "patient_id", "slides", "label"], orient="row").write_csv(root / name)
        return root / name

    for cohort in ("training", "calibration"):
        run_command("ingest", "cases", write_cohort(f"{cohort}.csv", cohort), "--cohort", cohort)
        run_command("ingest", "outcomes", root / f"{cohort}.csv")
    model = run_command("train", "malignancy")
    lock = run_command("lock", "malignancy", "--by", "benchmark")
    prospective = write_cohort("prospective.csv", "prospective")
    pl.read_csv(prospective).drop("label").write_csv(root / "inbox" / "cases.csv")
    if step != "run":
        run_command("ingest", "cases", root / "inbox" / "cases.csv")
    run_command(step)
    run_command("ingest", "outcomes", prospective)
    [period] = run_command("report", "monitoring")["endpoints"][0]["periods"]
    run_command("export", "cases", root / "decided.csv")
    decided = pl.read_csv(root / "decided.csv").drop_nulls("score")
    return {
        "data_note": NOTE,
        "training": model["training"],
        "training_auc": model["cv_auc"],
        "calibration_auc": lock["thresholds"]["auc"],
        "prospective_cases": period["cases"],
        "unscored": period["unscored"],
        "prospective_auc": roc_auc_score(decided["label"], decided["score"]),
        "prospective_auc_interval": _bootstrap_auc_interval(decided),
        "ruled_out": period["zones"][0]["cases"],
        "missed_positives": period["missed_positives"],
        **_evaluate_heatmaps(root, decided.filter("label"), {case.name: case for case in cases}),
    }


def _bootstrap_auc_interval(decided: pl.DataFrame) -> list[float]:
    """Return a 95% interval from resampling patients."""
    patients = [
        patient_cases.select("score", "label").to_numpy()
        for patient_cases in decided.partition_by("patient_id")
    ]
    draws = np.random.default_rng(0).integers(len(patients), size=(2000, len(patients)))
    aucs = [compute_auc(*np.concatenate([patients[index] for index in draw]).T) or 0 for draw in draws]
    return list(np.quantile(aucs, [0.025, 0.975]))


def _evaluate_heatmaps(root: Path, positives: pl.DataFrame, cases: dict[str, Case]) -> dict[str, float]:
    """Read the GeoJSON files, and average each measure over the slides with carcinoma."""
    measurements = []
    for name, decision in positives.select("case_id", "decision_id").rows():
        shapes = json.loads((root / "heatmaps" / str(decision) / "slide-1.geojson").read_text())["features"]
        tiles = [shape for shape in shapes if shape["properties"]["objectType"] == "tile"]
        inside = np.array(
            [tuple(tile["geometry"]["coordinates"][0][0]) in cases[name].carcinoma for tile in tiles]
        )
        attention = np.array([tile["properties"]["measurements"]["attention"] for tile in tiles])
        tile_auc = roc_auc_score(inside, attention)
        measurements.append([inside.mean(), attention[inside].sum(), inside[attention.argmax()], tile_auc])
    names = ("carcinoma_share_of_tiles", "carcinoma_share_of_attention", "top_tile_is_carcinoma", "tile_auc")
    return dict(zip(names, np.mean(measurements, axis=0).tolist(), strict=True))


def evaluate_ucsb(file: str, repeats: str = "5") -> dict[str, Any]:
    """Cross-validate the bags in `file` in five folds with the default settings, with `repeats` seeds."""
    from caselock.slides.training import train_classifier

    rows = pl.read_csv(file, has_header=False, infer_schema_length=None).to_numpy()
    members = [rows[rows[:, 1] == bag] for bag in np.unique(rows[:, 1])]
    bags, labels = (
        [bag_rows[:, 2:].astype(np.float32) for bag_rows in members],
        [int(bag_rows[0, 0]) for bag_rows in members],
    )
    fits = (
        train_classifier(bags, labels, settings=MilSettings(folds=5, seed=seed))
        for seed in range(int(repeats))
    )
    aucs = [fitted.held_out.auc or 0 for fitted in fits]
    return {"bags": len(bags), "auc": np.mean(aucs), "each_repeat": aucs}


if __name__ == "__main__":
    jobs: dict[str, Callable[..., dict[str, Any]]] = {"idc": evaluate_idc, "ucsb": evaluate_ucsb}
    print(json.dumps(jobs[sys.argv[1]](*sys.argv[2:]), indent=2))
