"""The web demo's simulated laboratory: its settings, biopsies and candidates for neoadjuvant therapy."""

from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl
from scipy.special import expit

SETTINGS = """\
[study]
name = "Simulated breast laboratory"
data_note = "Simulated data: no case, slide, score or reader is real"

[intake]
settle_seconds = 0

[monitoring]
audit_rate = 0.3

[endpoints.malignancy]
eligibility.specimen = ["core biopsy"]
spares = "reading"
scorer = { kind = "imported", column = "score_v1" }
targets = { npv = 0.98, ppv = 0.98 }

[endpoints.therapy]
eligibility.specimen = ["pre-treatment biopsy"]

[endpoints.therapy.scorer]
kind = "therapy"
outcome = "pcr"
learner = "shrinkage"
refits = 10
repeats = 1
features = ["age", "size_mm", "ki67_percent"]
categorical = ["grade", "er_status"]

[endpoints.therapy.scorer.plans]
TP1 = { description = "Taxane, anthracycline and anti-HER2", requires = { her2_status = "positive" } }
TP2 = { description = "Taxane and anthracycline", requires = { her2_status = "negative" } }
TP3 = { description = "Taxane and anti-HER2", requires = { her2_status = "positive" } }
TP4 = { description = "Taxane alone", requires = { her2_status = "negative" } }
"""
TRUTH_COLUMNS = ("endpoint", "label", "received")
"""The columns of a simulated case that belong to its outcome."""


def build_accessions(
    prefix: str, specimen: str, count: int, first_day: float, last_day: float
) -> pl.DataFrame:
    """Return `count` cases of `specimen`, evenly spaced from `first_day` to `last_day`, in days from now.

    Ids start with `prefix`, and are numbered from the first day, so that periods do not share any.
    """
    now, first_number = datetime.now(UTC).replace(microsecond=0), round((first_day + 500) * 100)
    numbers = range(first_number, first_number + count)
    minutes = np.linspace(first_day, last_day, count, endpoint=False) * 24 * 60
    return pl.DataFrame(
        {
            "case_id": [f"SIM-{prefix}{number:05}" for number in numbers],
            "patient_id": [f"SIM-P{prefix}{number:05}" for number in numbers],
            "accessioned_at": [now + timedelta(minutes=round(offset)) for offset in minutes.tolist()],
            "specimen": specimen,
            "scanner": ["AB"[number % 2] for number in numbers],
        }
    )


def simulate_biopsies(
    count: int, first_day: int, last_day: int, has_fault: bool = False, difficult_fraction: float = 0.1
) -> pl.DataFrame:
    """Return core biopsies with the scores of two models, and their truth.

    With `has_fault`, the first model scores most cancers of scanner B as it does benign cases. Both models
    separate the `difficult_fraction` of cases poorly.
    """
    random = np.random.default_rng(abs(first_day))
    cases = build_accessions("B", "Core biopsy", count, first_day, last_day)
    label = random.random(count) < 0.3
    is_blurred = has_fault & (cases["scanner"] == "B").to_numpy() & (random.random(count) < 0.6)
    separation = np.where(random.random(count) < difficult_fraction, 1.2, 7.0)

    def simulate_scores(is_positive: np.ndarray, gain: float) -> pl.Series:
        return pl.Series(expit(random.normal((is_positive - 0.5) * separation * gain, 0.8)).round(5))

    return cases.with_columns(
        score_v1=simulate_scores(label & ~is_blurred, 1),
        score_v2=simulate_scores(label, 2.5),
        endpoint=pl.lit("malignancy"),
        label=pl.Series(label).cast(pl.Int8),
    )


def simulate_therapy_patients(count: int, first_day: int, last_day: int) -> pl.DataFrame:
    """Return patients with the plan received and its result. Anthracycline helps if proliferation is high."""
    random = np.random.default_rng([abs(first_day), 1])
    is_her2_positive, is_er_positive, has_anthracycline = random.random((3, count)) < [[0.45], [0.6], [0.5]]
    grade = random.choice([1, 2, 3], count, p=[0.15, 0.4, 0.45])
    ki67 = random.normal(12 * grade + 10, 14).clip(2, 95).round()
    size_mm = random.lognormal(3.4, 0.4, count).round()
    log_odds = 1.1 * is_her2_positive - 1.2 * is_er_positive + 0.02 * (ki67 - size_mm) - 0.9
    log_odds += has_anthracycline * (0.9 + 0.03 * (ki67 - 40))
    plan_numbers = 4 - is_her2_positive - 2 * has_anthracycline
    return build_accessions("T", "Pre-treatment biopsy", count, first_day, last_day).with_columns(
        age=pl.Series(random.normal(53, 11, count).clip(25, 85).round()),
        size_mm=pl.Series(size_mm),
        ki67_percent=pl.Series(ki67),
        grade=pl.Series(grade),
        er_status=pl.Series(np.where(is_er_positive, "positive", "negative")),
        her2_status=pl.Series(np.where(is_her2_positive, "positive", "negative")),
        endpoint=pl.lit("therapy"),
        label=pl.Series(random.random(count) < expit(log_odds)).cast(pl.Int8),
        received=pl.Series([f"TP{number}" for number in plan_numbers]),
    )
