"""One table gives the same rows in every layout, and no rows are lost in a way that biases a result."""

import io

import numpy as np
import polars as pl
import pytest
import xlsxwriter
from hypothesis import given, settings
from hypothesis import strategies as st

from caselock.errors import CaselockError
from caselock.reports.spreadsheet import to_csv, to_xlsx
from caselock.schemas.columns import Column
from caselock.schemas.settings import Conventions
from caselock.schemas.targets import Targets
from caselock.tasks.evidence.rows import PATIENT, Field
from caselock.tasks.evidence.table_data import Join, TableData
from caselock.tasks.evidence.thresholds import analyze_thresholds
from caselock.tasks.ingestion.source import Source, read_source

FIELDS = [
    Field("score", "number"),
    Field("time", "number"),
    Field("event", "event"),
    Field("ER", "variable", gaps=True),
]
SCORED = [Field("score", "number"), Field("truth", "label")]
TIME, EVENT = pl.col("time"), pl.col("event") == 1


def simulate_patients(seed=0, patient_count=40):
    rng = np.random.default_rng(seed)
    return pl.DataFrame(
        {
            "patient_id": [f"P{index:03}" for index in range(patient_count)],
            "score": rng.normal(size=patient_count).round(4),
            "time": rng.integers(1, 3000, patient_count),
            "event": rng.permutation(patient_count) % 2,
            "ER": [("+", "-", None)[index % 3] for index in rng.permutation(patient_count)],
        }
    )


def read_rows(table, fields=FIELDS, joins=(), **mapping):
    return TableData(Source(table, mapping), joins).read(fields)


def format_cbioportal(patients, token):
    status = pl.when(EVENT).then(pl.lit("1:Recurred")).otherwise(pl.lit("0:Not Recurred"))
    table = patients.with_columns(event=status).rename({"patient_id": "PATIENT_ID"})
    comments = (
        "#Patient ID\tScore\tTime\tEvent\tER\n#STRING\tNUMBER\tNUMBER\tSTRING\tSTRING\n#1\t1\t1\t1\t1\n"
    )
    return comments + table.write_csv(separator="\t", null_value=token)


def format_gdc(patients, token):
    table = patients.select(
        pl.col("patient_id").alias("cases.submitter_id"),
        "score",
        "ER",
        event=pl.when(EVENT).then(pl.lit("Dead")).otherwise(pl.lit("Alive")),
        days_to_last_follow_up=pl.when(EVENT).then(TIME // 2).otherwise(TIME),
        days_to_death=pl.when(EVENT).then(TIME),
    )
    return table.write_csv(separator="\t", null_value=token)


def format_redcap(patients, record_header="record_id", marker="redcap_event_name"):
    events = [
        patients.select(pl.col("patient_id").alias(record_header), pl.lit(str(index)).alias(marker), *names)
        for index, names in enumerate([("score", "ER"), (), ("time", "event")])
    ]
    return pl.concat(events, how="diagonal").sort(record_header, marker).write_csv()


def format_r(patients, separator, quote_style="non_numeric"):
    numbered = patients.with_row_index("row", 1).cast({"row": pl.String})
    text = numbered.write_csv(separator=separator, null_value="NA", quote_style=quote_style)
    return text.partition(separator)[2]


def write_parquet(patients):
    patients.write_parquet(buffer := io.BytesIO())
    return buffer.getvalue()


LAYOUTS = {
    "plain.csv": lambda table, token: table.write_csv(null_value=token),
    "german.csv": lambda table, token: table.write_csv(separator=";", decimal_comma=True, null_value=token),
    "export.csv": lambda table, _: to_csv(table),
    "export.xlsx": lambda table, _: to_xlsx(table),
    "table.parquet": lambda table, _: write_parquet(table),
    "table.jsonl": lambda table, _: table.write_ndjson(),
    "cbioportal.txt": format_cbioportal,
    "gdc.tsv": format_gdc,
    "redcap.csv": lambda table, _: format_redcap(table),
    "redcap_instruments.csv": lambda table, _: format_redcap(table, "study_no", "redcap_repeat_instance"),
    "redcap_labels.csv": lambda table, _: format_redcap(table, "Record ID", "Event Name"),
    "r_tabs.txt": lambda table, _: format_r(table, "\t"),
    "r_spaces.txt": lambda table, _: format_r(table, " "),
    "r_commas.csv": lambda table, _: format_r(table, ","),
    "r_unquoted.txt": lambda table, _: format_r(table, "\t", "never"),
}


@pytest.mark.parametrize("name", LAYOUTS)
@settings(max_examples=4, derandomize=True, deadline=None, database=None)
@given(
    st.integers(0, 1 << 16),
    st.integers(6, 150),
    st.sampled_from(["", "[Not Available]", "'--", "not reported"]),
)
def test_every_layout_gives_the_same_rows(tmp_path_factory, name, seed, patient_count, token):
    patients = simulate_patients(seed, patient_count)
    content, path = LAYOUTS[name](patients, token), tmp_path_factory.mktemp("layout") / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    mapping = {"time": "days_to_last_follow_up,days_to_death"} if name == "gdc.tsv" else {}
    rows = read_rows(path, **mapping)
    assert rows.frame.select(patients.columns).rows() == patients.rows()
    assert (rows.received, rows.frame[PATIENT].n_unique()) == (patient_count, patient_count)


PREFIXES = st.sampled_from(["", "-", "+", "=", "@", "'", "'-", "''="])
TEXT = st.builds("{}{}{}".format, PREFIXES, st.sampled_from("a01"), st.text("-+=a1,;'\u00e9", max_size=5))


@pytest.mark.parametrize(("name", "export"), [("export.csv", to_csv), ("export.xlsx", to_xlsx)])
@settings(max_examples=20, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(TEXT, st.none() | st.floats(-1e12, 1e12)), min_size=1, max_size=8))
def test_an_export_is_read_back_unchanged(tmp_path_factory, name, export, rows):
    table = pl.DataFrame(rows, {"text": pl.String, "number": pl.Float64}, orient="row")
    (path := tmp_path_factory.mktemp("export") / name).write_bytes(export(table))
    values = read_source(Source(path), [Column(name=kind, kind=kind) for kind in table.columns]).values
    assert values["text"].equals(table["text"])
    tolerance = 1e-15 if export is to_xlsx else 0  # a workbook stores 16 digits
    np.testing.assert_allclose(values["number"].to_numpy(), table["number"].to_numpy(), rtol=tolerance)


def test_a_negative_number_is_exported_as_it_is():
    assert to_csv(pl.DataFrame({"truth": ["-1", "-0.5", "-1+A1"]})) == b"truth\n-1\n-0.5\n'-1+A1\n"


@pytest.mark.parametrize(
    "text",
    [
        "score,truth\n0,93,1\n1,25,0\n2,5,1\n",
        '"case_id","score","truth"\n"1",0,93,1\n"2",0,25,0\n"3",0,5,1\n',
        "case_id\tscore\ttruth\nA\t0.9\t1\t0\nB\t0.2\t0\t1\nC\t0.5\t1\t0\n",
    ],
)
def test_another_extra_cell_is_not_taken_for_a_row_name(tmp_path, text):
    (path := tmp_path / "scores.csv").write_text(text)
    with pytest.raises(CaselockError, match="The header has"):
        read_rows(path, SCORED)


def test_losing_the_censored_patients_stops_and_names_their_column(tmp_path):
    (path := tmp_path / "gdc.tsv").write_text(format_gdc(simulate_patients(), "'--"))
    with pytest.raises(
        CaselockError, match=r"(?s)20 of the 20 censored.*time=days_to_death,days_to_last_follow_up"
    ):
        read_rows(path, time="days_to_death")


def test_losing_one_class_stops_every_analysis(tmp_path):
    patients = simulate_patients().with_columns(truth="event")
    unscored = patients.with_columns(pl.when(~EVENT | (pl.int_range(pl.len()) < 4)).then("score"))
    with pytest.raises(CaselockError, match="whose truth is positive are left out because score is missing"):
        read_rows(unscored, SCORED)
    with pytest.raises(CaselockError, match="would bias"):
        analyze_thresholds(Source(unscored), Targets(npv=0.9))
    with pytest.raises(CaselockError, match="may stand for the other class"):
        read_rows(patients.with_columns(pl.when(EVENT).then("event")))
    patients.filter(EVENT).write_csv(path := tmp_path / "scores.csv")
    with pytest.raises(CaselockError, match="has no row for it, against 0 of the 20"):
        read_rows(patients.drop("score"), SCORED, [Join(path)])


def test_uneven_losses_are_remarked_on_and_even_ones_are_only_counted():
    patients, is_selected = simulate_patients(patient_count=400), pl.int_range(pl.len()) < 120
    even = read_rows(patients.with_columns(pl.when(~is_selected).then("score")))
    assert (even.dropped, even.remarks) == ({"score is missing": 120}, ())
    [remark] = read_rows(patients.with_columns(pl.when(~is_selected | EVENT).then("score"))).remarks
    assert "censored rows" in remark


def test_a_misspelt_level_and_a_column_in_two_files_are_named(tmp_path):
    patients = simulate_patients().with_columns(ER=pl.Series(["Positve"] * 2 + ["Positive", "Negative"] * 19))
    patients.write_csv(path := tmp_path / "other.csv")
    repeated, misspelt = read_rows(patients.drop("time", "event", "ER"), joins=[Join(path)]).remarks
    assert repeated.endswith("also in other.csv: score.")
    assert misspelt.startswith('"Positve" in ER (2 rows)')


@pytest.mark.parametrize(
    ("marker", "rows", "expected"),
    [
        ("redcap_repeat_instance", "1,,,1 1,1,0.2, 1,2,0.3, 2,,,0 2,1,0.4,", [(0.2, 1), (0.3, 1), (0.4, 0)]),
        ("redcap_event_name", "1,a,0.2,1 1,b,0.3,1 2,a,0.4,0 2,b,0.5,", [(0.2, 1), (0.3, 1), (0.4, 0)]),
        ("redcap_event_name", "1,a,0.2, 1,b,0.3, 1,c,,1 2,a,0.4, 2,c,,0", None),
    ],
)
def test_a_redcap_record_with_several_scores(tmp_path, marker, rows, expected):
    (path := tmp_path / "export.csv").write_text(
        "\n".join([f"record_id,{marker},score,truth", *rows.split(), ""])
    )
    if expected:
        assert read_rows(path, SCORED).frame.select("score", "truth").rows() == expected
    else:
        with pytest.raises(
            CaselockError, match='rows 2 and 3: REDCap record "1" has different values of score'
        ):
            read_rows(path, SCORED)


def write_workbook(path, **sheets):
    with xlsxwriter.Workbook(path) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for index, row in enumerate(rows):
                sheet.write_row(index, 0, row)
            sheet.very_hidden() if name == "pilot" else sheet.activate()
    return path


def test_a_hidden_sheet_is_read_only_on_request(tmp_path):
    header = ["score", "truth"]
    path = write_workbook(tmp_path / "a.xlsx", pilot=[header, [0.1, 0]], final=[header, [0.9, 1]])
    rows = read_rows(path, SCORED)
    assert rows["score"].tolist() == [0.9]
    assert 'Read the sheet "final", and not: pilot (hidden).' in rows.remarks
    assert TableData(Source(path, conventions=Conventions(sheet="pilot"))).read(SCORED)["score"].tolist() == [
        0.1
    ]
