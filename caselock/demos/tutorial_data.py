"""The tutorial's files: one study's week, simulated, as a laboratory's system would export it."""

import re
from datetime import UTC, date, datetime, timedelta
from pathlib import Path

import numpy as np
import polars as pl

from caselock.demos.slide_data import write_untrained_encoder
from caselock.errors import CaselockError
from caselock.slides.generated import generate_slide
from caselock.storage.files import write_private

_SIZES = {"training": 50, "calibration": 100, "monday": 40, "wednesday": 50, "friday": 10}
_DAYS = {"training": -200, "calibration": -100, "monday": 0, "wednesday": 2, "friday": 4}
_TITLE = "Laboratory export (simulated: no real patient)"
_SETTINGS = """\
[study]
name = "A simulated week"
time_zone = "Europe/Paris"
data_note = "Simulated data"

[intake]
date_order = "dmy"
slide_folder = "../week/slides"
settle_seconds = 0  # these files are copied whole

[intake.cases]
case_id = "Accession N°"
patient_id = "Patient"
accessioned_at = "Received"
area_um2 = "Nuclear area (µm²)"

[intake.outcomes]
case_id = "Accession N°"
endpoint = "Question"
label = "Diagnosis"
reported_at = "Signed out"

[endpoints.malignancy]
scorer = { kind = "tabular", features = ["area_um2", "irregularity", "crowding"] }
targets = { npv = 0.95, sensitivity = 0.9 }

[endpoints.invasion]
targets = { npv = 0.9, sensitivity = 0.9 }

[endpoints.invasion.scorer]
kind = "slides"
encoder = { folder = "../week/untrained-encoder", precision = "float32" }
tiling.tile_px = 128
training.max_epochs = 6
"""


def write_week(directory: Path) -> None:
    """Write the tutorial's files to `directory`, dated next week so that diagnoses always follow
    decisions.
    """
    if directory.exists() and any(directory.iterdir()):
        raise CaselockError(f"{directory} is not empty.\nName a new directory: `caselock demo --week DIR`.")
    today = datetime.now(UTC).date()
    cases = _simulate_cases(monday=today + timedelta(7 - today.weekday()))
    settings = _SETTINGS.replace("../week/", f"../{directory.resolve().name}/")
    write_private(directory / "caselock.toml", settings.encode())
    without_area = re.sub(r'"area_um2", |^area_um2 = .*\n', "", settings, flags=re.MULTILINE)
    write_private(directory / "friday" / "caselock.toml", without_area.encode())
    for name, rows in _build_exports(cases).items():
        text = rows.write_csv(separator=";", decimal_comma=True, float_precision=2, date_format="%d/%m/%Y")
        write_private(directory / name, f"{_TITLE}\n\n{text}".encode("cp1252"))

    write_untrained_encoder(directory / "untrained-encoder")
    (directory / "slides").mkdir(mode=0o700)
    for number, name, invasive in cases.select("number", "slide", "invasive").iter_rows():
        generate_slide(directory / "slides" / name, number, 0.7 * invasive, size_px=384)


def _simulate_cases(monday: date) -> pl.DataFrame:
    """From Wednesday a new scanner makes nuclei measure smaller, so that cancers look benign."""
    random = np.random.default_rng(0)
    batch = np.repeat(list(_SIZES), list(_SIZES.values()))
    number = np.arange(batch.size)
    malignant = number % 5 < 2
    new_scanner = np.isin(batch, ["wednesday", "friday"])

    def simulate_measurement(benign: float, cancer: float, sd: float) -> pl.Series:
        return pl.Series(np.abs(random.normal(np.where(malignant, cancer, benign), sd)))

    return pl.DataFrame(
        {
            "number": number,
            "batch": batch,
            "malignant": malignant,
            "invasive": malignant & (number % 20 != 0),
            "case": [f"B-{n + 1:04}" for n in number],
            "slide": [f"B-{n + 1:04}.tif" for n in number],
            "received": [monday + timedelta(_DAYS[name]) for name in batch],
            "scanner": np.where(new_scanner, "B", "A"),
            "area": simulate_measurement(40, 70, 6) * np.where(new_scanner, 0.35, 1),
            "irregularity": simulate_measurement(3, 5.6, 1),
            "crowding": simulate_measurement(20, 33, 5),
        }
    )


def _build_exports(cases: pl.DataFrame) -> dict[str, pl.DataFrame]:
    """Diagnoses come as cumulative files, which repeat every earlier report of the week."""
    batch = {name: cases.filter(batch=name) for name in _SIZES}
    monday = batch["monday"]
    broken, amended, late = (monday.filter(~pl.col("malignant")).slice(at, 1) for at in (3, 1, 2))
    typo = pl.when(pl.col("case") == broken["case"][0]).then(-999).otherwise("area")
    tuesday = _build_outcome_rows(monday.join(late, on="case", how="anti"), days=1)
    amendment = _build_outcome_rows(amended.with_columns(malignant=True), days=2).filter(
        Question="Malignancy"
    )
    wednesday = pl.concat([tuesday, _build_outcome_rows(late, days=2), amendment])
    return {
        "past/training.csv": _build_case_rows(batch["training"]),
        "past/calibration.csv": _build_case_rows(batch["calibration"]),
        "past/diagnoses.csv": _build_outcome_rows(
            pl.concat([batch["training"], batch["calibration"]]), days=3
        ),
        "monday/cases.csv": _build_case_rows(monday.with_columns(area=typo)),
        "monday/corrected.csv": _build_case_rows(broken),
        "tuesday/diagnoses.csv": tuesday,
        "wednesday/cases.csv": _build_case_rows(batch["wednesday"]),
        "wednesday/diagnoses.csv": wednesday,
        "thursday/diagnoses.csv": pl.concat([wednesday, _build_outcome_rows(batch["wednesday"], days=1)]),
        "friday/cases.csv": _build_case_rows(batch["friday"]),
    }


def _build_case_rows(cases: pl.DataFrame) -> pl.DataFrame:
    return cases.select(
        pl.col("case").alias("Accession N°"),
        pl.format("0{}", pl.col("number") + 70_000).alias("Patient"),
        pl.col("received").alias("Received"),
        pl.col("scanner").alias("Scanner"),
        pl.col("area").alias("Nuclear area (µm²)"),
        Irregularity="irregularity",
        Crowding="crowding",
        Slides="slide",
    )


def _build_outcome_rows(cases: pl.DataFrame, days: int) -> pl.DataFrame:
    answers = {"Malignancy": ("malignant", "Malignant", "Benign"), "Invasion": ("invasive", "Yes", "No")}
    return pl.concat(
        cases.select(
            pl.col("case").alias("Accession N°"),
            pl.lit(question).alias("Question"),
            pl.when(column).then(pl.lit(yes)).otherwise(pl.lit(no)).alias("Diagnosis"),
            (pl.col("received") + timedelta(days)).alias("Signed out"),
        )
        for question, (column, yes, no) in answers.items()
    )
