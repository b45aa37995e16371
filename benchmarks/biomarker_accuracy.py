"""Reproduce the accuracy figures in docs/biomarkers.md.

python -m benchmarks.biomarker_accuracy bcss DATA       # DATA holds images, class_masks and tumor_masks
python -m benchmarks.biomarker_accuracy impress DATA    # DATA holds features and cohort_meta.xlsx
"""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click
import numpy as np
import openpyxl
import polars as pl
from PIL import Image

from benchmarks.timing import CASELOCK, run_process

_DATA = click.argument("data", type=click.Path(exists=True, path_type=Path, resolve_path=True))
_BCSS_MASK = "class_masks/TCGA-A2-A0D2-DX1_xmin96887_ymin22299_MPP-0.2500.png"


def _run_caselock(*arguments: object, **settings: object) -> Any:
    changes = [part for key, value in settings.items() for part in ("--set", f"{key}={value}")]
    return run_process(CASELOCK, *arguments, *changes, "--json").json


@click.group()
def main() -> None:
    """Reproduce the accuracy figures of the biomarkers."""


@main.command()
@_DATA
@click.option("--steps", default=300)
@click.option("--train-on", type=click.Choice(["1008", "1015"]), default="1008")
def bcss(data: Path, steps: int, train_on: str) -> None:
    """Train on one region, and find the tumour in the other. In 1015 only tumour is marked."""
    with TemporaryDirectory() as scratch:
        tumour = np.asarray(Image.open(data / "tumor_masks/1015.jpg").convert("L")) >= 128
        Image.fromarray(np.where(tumour, 1, 21).astype(np.uint8)).save(Path(scratch, "tumour.png"))
        train, test, weights = (Path(scratch, name) for name in ("train.csv", "test.csv", "unet.safetensors"))
        for region, mask in (("1008", data / _BCSS_MASK), ("1015", "tumour.png")):
            table = train if region == train_on else test
            table.write_text(f"image,annotation,mpp\n{data / 'images' / region}.jpg,{mask},0.25\n")
        command = "slides", "segmenter", "train", train, "--classes", "bcss", "--out", weights
        _run_caselock(*command, steps=steps, mpp=2, patch_px=64, batch=8)
        scores = _run_caselock(
            "slides", "segmenter", "evaluate", test, "--classes", "bcss", "--weights", weights
        )
    tumour_fraction = sum(scores["confusion_mm2"]["tumour"].values()) / scores["annotated_mm2"]
    click.echo(
        json.dumps(scores | {"dice_of_calling_all_tumour": 2 * tumour_fraction / (1 + tumour_fraction)})
    )


def read_impress_table(data: Path) -> pl.DataFrame:
    """Compute LTR from IMPRESS's area fractions in the directory `data`, and join it to pCR by patient."""
    book, rows = openpyxl.load_workbook(data / "cohort_meta.xlsx", read_only=True), []
    for subtype in ("TNBC", "HER2+"):
        header, *records = book[subtype].values
        pcr = next(index for index, name in enumerate(header) if str(name).startswith("pCR"))
        record_by_id = {int(str(record[0])): record for record in records if str(record[0]).isdecimal()}
        regions, features, *cases = pl.read_csv(
            data / f"features/IMPRESS/{subtype}.csv", has_header=False
        ).rows()
        for case in cases:
            value = dict(zip(zip(regions, features, strict=True), case, strict=True))
            lymphocytes, tumour = (
                float(value[region, "HE_proportion"]) for region in ("lymphocytes", "tumor")
            )
            patient = record_by_id[int(case[0])]
            rows.append((case[0], subtype, lymphocytes / (lymphocytes + tumour), patient[1], patient[pcr]))
    return pl.DataFrame(rows, ["patient_id", "subtype", "ltr", "age", "truth"], orient="row")


@main.command()
@_DATA
@click.option("--report", type=click.Path(path_type=Path))
def impress(data: Path, report: Path | None) -> None:
    """Evaluate LTR against pCR on the IMPRESS cohort."""
    with TemporaryDirectory() as scratch:
        read_impress_table(data).write_csv(table := Path(scratch, "impress.csv"))
        page = ["--report", report] if report else []
        click.echo(run_process(CASELOCK, "analyze", "biomarkers", table, "--adjust", "age", *page).output)


if __name__ == "__main__":
    main()
