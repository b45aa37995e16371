from datetime import UTC, date, datetime

import pandas as pd
import polars as pl
import pytest

from caselock.errors import FileError
from caselock.schemas.columns import Column
from caselock.tasks.ingest_cases import ingest_cases
from caselock.tasks.ingestion.outcomes import ingest_outcomes
from caselock.tasks.ingestion.source import Source, read_source

COLUMNS = [
    Column(name="case_id", kind="id"),
    Column(name="score", kind="number"),
    Column(name="truth", kind="category"),
]
DATA = {"Case ID": [7.0, 8.0], "score": [1.234, float("nan")], "truth": [True, False]}
FRAMES = {
    "polars": pl.DataFrame(DATA),
    "lazy": pl.LazyFrame(DATA),
    "pandas": pd.DataFrame(DATA),
    "index": pd.DataFrame(DATA).set_index("Case ID"),
    "mixed": pd.DataFrame(
        {"case_id": [7, "8"], "score": [1.234, "NA"], "truth": pd.Categorical(["Yes", "no"]), 0: 1}
    ),
}


@pytest.mark.parametrize("name", FRAMES)
def test_a_frame_is_read_like_a_file(name):
    table = read_source(Source(FRAMES[name]), COLUMNS, ["truth"])
    assert table.values.select("case_id", "score", "truth").rows() == [("7", 1.234, True), ("8", None, False)]


def test_an_invalid_frame_is_refused_with_its_row():
    with pytest.raises(FileError, match='DataFrame, row 2: "high" in score is not a number'):
        read_source(Source(pd.DataFrame(DATA | {"score": [0.1, "high"]})), COLUMNS)
    with pytest.raises(FileError, match="type dict"):
        Source(DATA)


def test_frames_are_validated_and_stored(lab):
    accessioned_at = pd.to_datetime(["2026-05-01 10:00"] * 2)
    cases = pd.DataFrame(
        {"case_id": ["a", "b"], "patient_id": 1, "accessioned_at": accessioned_at, "score": [0.1, 7]}
    )
    summary = ingest_cases(lab.study, cases)
    assert (summary.accepted, summary.quarantined, ingest_cases(lab.study, cases).repeated) == (1, 1, 2)
    stored = lab.execute_sql("SELECT epoch(accessioned_at) FROM cases")
    assert stored == [(datetime(2026, 5, 1, 10, tzinfo=UTC).timestamp(),)]
    outcomes = pl.DataFrame({"case_id": "a", "label": 1, "reported_at": date(2026, 5, 2)})
    assert ingest_outcomes(lab.study, outcomes).accepted == 1
