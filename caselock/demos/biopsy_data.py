"""The demo's data: the 569 Wisconsin diagnostic biopsies, laid out as a laboratory would send them.

Measurements and diagnoses are real (Wolberg, Street and Mangasarian, UCI, CC BY 4.0). Ids, dates and
the broken rows are constructed.
"""

import json
from dataclasses import dataclass
from datetime import UTC, datetime, time, timedelta

import numpy as np
import polars as pl

ENDPOINT = "malignancy"
DAYS = 7
# Certifying sensitivity 0.97 takes 99 cancers, and 37% of the biopsies are malignant.
_COHORTS = {"training": 120, "calibration": 300, "prospective": 149}
_LONGEST_DELAY_DAYS = 3
_SETTINGS = """\
[study]
name = "Wisconsin breast biopsies"
time_zone = "America/Chicago"
data_note = "Replay of real biopsies (Wisconsin diagnostic data, UCI) with constructed ids and dates."

[endpoints.malignancy.labels]
positive = ["malignant"]
negative = ["benign"]

[endpoints.malignancy.scorer]
kind = "tabular"
learner = "logistic"
range_margin = 5  # 120 training biopsies do not span the range of real measurements
features = {features}

[endpoints.malignancy.targets]
npv = 0.96
sensitivity = 0.97
ppv = 0.95
"""


@dataclass(frozen=True)
class Wisconsin:
    """The demo's settings and files."""

    settings: str
    development: dict[str, bytes]
    """Files by name: training.csv, calibration.csv and outcomes.csv."""
    days: list[dict[str, bytes]]
    """Each day's files for the inbox."""
    late_outcomes: bytes
    """What is still pending after the last day."""


def load_wisconsin(seed: int = 0) -> Wisconsin:
    """Return the biopsies as files, split into cohorts and days at random by `seed`."""
    from sklearn.datasets import load_breast_cancer

    source = load_breast_cancer()
    features = [name.replace(" ", "_") for name in source.feature_names]
    random = np.random.default_rng(seed)
    size = len(source.target)
    cohort = np.repeat(list(_COHORTS), list(_COHORTS.values()))
    day = np.concatenate(
        [np.sort(random.integers(-400, -30, size - _COHORTS["prospective"])),
         np.sort(random.integers(0, DAYS, _COHORTS["prospective"]))]
    )  # fmt: skip
    first_day = datetime.combine(datetime.now(UTC) - timedelta(DAYS + _LONGEST_DELAY_DAYS + 1), time())
    rows = (
        pl.DataFrame(source.data, schema=features)
        .with_columns(label=pl.Series(source.target_names[source.target]))[random.permutation(size)]
        .with_columns(
            case_id=pl.Series([f"{number:05}" for number in range(1, size + 1)]),
            cohort=cohort,
            day=day,
            report_day=day + random.integers(1, _LONGEST_DELAY_DAYS + 1, size),
        )
        .with_columns(
            patient_id="P" + pl.col("case_id"),
            endpoint=pl.lit(ENDPOINT),
            accessioned_at=first_day + pl.duration(days="day", hours=9),
            reported_at=first_day + pl.duration(days="report_day", hours=15),
        )
    )

    def select_cases(where: pl.Expr) -> pl.DataFrame:
        return rows.filter(where).select("case_id", "patient_id", "accessioned_at", *features)

    def encode_outcomes(where: pl.Expr) -> bytes:
        return _encode_csv(rows.filter(where).select("case_id", "endpoint", "label", "reported_at"))

    batches = _encode_with_errors([select_cases(pl.col("day") == number) for number in range(DAYS)])
    days = [{"cases": batch} for batch in batches]
    for number in range(1, DAYS):
        days[number]["outcomes"] = encode_outcomes(pl.col("report_day") == number)
    return Wisconsin(
        settings=_SETTINGS.format(features=json.dumps(features, indent=4)),
        development={
            "training.csv": _encode_csv(select_cases(pl.col("cohort") == "training")),
            "calibration.csv": _encode_csv(select_cases(pl.col("cohort") == "calibration")),
            "outcomes.csv": encode_outcomes(pl.col("cohort") != "prospective"),
        },
        days=[
            {f"day{n}-{kind}.csv": data for kind, data in files.items()} for n, files in enumerate(days, 1)
        ],
        late_outcomes=encode_outcomes(pl.col("report_day") >= DAYS),
    )


def _encode_with_errors(days: list[pl.DataFrame]) -> list[bytes]:
    """Three bad rows, of which one is corrected the next day, and one file saved by a German Excel."""

    def corrupt_first_cell(batch: pl.DataFrame, column: str, text: str) -> pl.DataFrame:
        return batch.with_columns(batch[column].cast(pl.String).scatter(0, text))

    batches = list(days)
    batches[1] = corrupt_first_cell(days[1], "mean_radius", "#DIV/0!")
    batches[2] = pl.concat([days[1].head(1), days[2]])
    batches[3] = corrupt_first_cell(days[3], "mean_texture", "-999")
    batches[5] = corrupt_first_cell(days[5], "worst_area", "")
    files = [_encode_csv(batch) for batch in batches]
    german = days[4].write_csv(separator=";", decimal_comma=True, datetime_format="%d.%m.%Y %H:%M")
    files[4] = f"Tagesexport Präparate\n\n{german}".encode("cp1252")
    return files


def _encode_csv(rows: pl.DataFrame) -> bytes:
    return rows.write_csv(datetime_format="%Y-%m-%d %H:%M").encode()
