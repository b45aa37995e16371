"""A case's columns, delivered by several systems."""

import itertools

import polars as pl
import pytest

from caselock.intake.headers import MissingColumnsError
from caselock.tasks import decide
from caselock.tasks.governance import export
from caselock.tasks.governance.audit import build_audit
from caselock.tasks.ingest_cases import build_case_request, ingest_cases
from caselock.tasks.ingestion import inbox
from tests.lab import CASES, Lab
from tests.tasks.scoring.test_live import read_outbox

ACCESSION, SCORE, ER = "case_id,patient_id,accessioned_at,site", "case_id,score", "case_id,site,er"
SETTINGS = """
[intake]
settle_seconds = 0
[endpoints.malignancy]
targets = { npv = 1.0, method = "empirical" }
[endpoints.er_status]
scorer = { column = "er" }
targets = { npv = 1.0, method = "empirical" }
"""


@pytest.fixture(scope="module")
def _hospital_once(tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("inputs") / "study", SETTINGS)
    lab.ingest_cases("n,0.2,0.2", "y,0.8,0.8", header="case_id,score,er")
    lab.ingest_cases("n,n,2026-01-01,A", "y,y,2026-01-01,A", header=ACCESSION, cohort="calibration")
    names = lab.study.settings.endpoints
    lab.ingest_outcomes(*(f"{case},{name},{int(case == 'y')},2026-01-02" for case in "ny" for name in names))
    for name in names:
        lab.lock(name)
    return lab


@pytest.fixture
def hospital(_hospital_once, tmp_path):
    """Two endpoints that rule out at or below 0.2."""
    return _hospital_once.copy(tmp_path / "study")


def get_counts(batch):
    return batch.accepted, batch.repeated, batch.quarantined


def decide_zones(lab):
    """Return the current zone of each case and endpoint, as in {"a er_status": "review"}."""
    decide.score(lab.study)
    decisions = lab.read_decisions().filter("current")
    return dict(decisions.select(pl.format("{} {}", "case_id", "endpoint"), "zone").iter_rows())


def assert_reconciled(lab):
    report = build_audit(lab.study)
    assert report.ok
    for endpoint in report.endpoints:
        states = (
            endpoint.development
            + endpoint.decided
            + endpoint.replaced
            + endpoint.waiting
            + endpoint.cancelled
        )
        assert report.cases.accepted == states + endpoint.not_applicable + endpoint.withdrawn
    return report


def test_every_order_of_arrival_gives_the_same_decisions(hospital):
    parts = {ACCESSION: "{0},p{0},2026-05-01,A", SCORE: "{0},0.1", ER: "{0},A,0.9"}
    orders = list(itertools.permutations(parts))
    for step in range(3):
        for header, row in parts.items():
            rows = [row.format(index) for index, order in enumerate(orders) if order[step] == header]
            batch = hospital.ingest_cases(*rows, header=header)
            assert (*get_counts(batch), batch.amended) == (2, 0, 0, 0)
        assert decide_zones(hospital) == {
            f"{index} {name}": zone
            for index, order in enumerate(orders)
            for name, header, zone in [("malignancy", SCORE, "rule_out"), ("er_status", ER, "review")]
            if {ACCESSION, header} <= set(order[: step + 1])
        }
    report = assert_reconciled(hospital)
    assert (hospital.read_decisions().height, report.amendments.cases_amended) == (12, 0)


def test_an_undelivered_input_or_accession_raises_the_waiting_alarm(hospital):
    hospital.ingest_cases("a,p,2026-05-01,A", "blank,q,2026-05-01,A", header=ACCESSION)
    hospital.ingest_cases("a,0.1", "early,0.1", "blank,", header=SCORE)
    assert decide_zones(hospital) == {"a malignancy": "rule_out", "blank malignancy": "review"}
    assert export.list_waiting_cases(hospital.study).select("case_id", "endpoint", "awaited").rows() == [
        ("a", "er_status", "er"),
        ("blank", "er_status", "er"),
        ("early", None, "the accession"),
    ]
    hospital.edit("[intake]", "[monitoring]\nwaiting_hours = 1e-9\n[intake]")
    report = assert_reconciled(hospital)
    assert [endpoint.waiting_too_long for endpoint in report.endpoints] == [1, 3]
    assert [alarm.kind for alarm in report.alarms].count("waiting") == 2


def test_a_system_amends_its_own_values_and_erases_no_other(hospital):
    hospital.ingest_cases("a,p,2026-05-01,A", header=ACCESSION)
    first = hospital.write_file(SCORE, "a,0.1")
    ingest_cases(hospital.study, first)
    hospital.ingest_cases("a,A,0.1", header=ER)
    assert hospital.ingest_cases("a,0.9", header=SCORE).amended == 1
    assert get_counts(ingest_cases(hospital.study, first)) == (0, 1, 0)
    assert hospital.ingest_cases("a,p,2026-05-01,B", header=ACCESSION).amended == 1
    # The model's cumulative export still has the site that the laboratory has corrected.
    assert get_counts(hospital.ingest_cases("a,A,0.1", "z,A,0.1", header=ER)) == (1, 1, 0)
    assert decide_zones(hospital) == {"a malignancy": "review", "a er_status": "rule_out"}
    assert hospital.execute_sql('SELECT arg_max("text:site", key) FROM cases') == [("B",)]


def test_a_contradiction_holds_the_case_until_it_is_resolved(hospital):
    hospital.ingest_cases("a,p,2026-05-01,A", header=ACCESSION)
    hospital.ingest_cases("a,0.1", header=SCORE)
    contradiction = hospital.write_file(ER, "a,B,0.1")
    assert get_counts(ingest_cases(hospital.study, contradiction)) == (0, 0, 1)
    assert get_counts(hospital.ingest_cases("a,p,2026-05-01,A", "z,z,2026-05-01,A", header=ACCESSION)) == (
        1,
        1,
        0,
    )
    assert hospital.ingest_cases("a,B", header="case_id,site").accepted == 1
    assert hospital.quarantine()["code"].to_list() == ["conflicting-values"]
    assert set(decide_zones(hospital).values()) == {"review"}
    assert ingest_cases(hospital.study, contradiction).released == 1
    assert decide_zones(hospital) == {"a malignancy": "rule_out", "a er_status": "rule_out"}
    assert_reconciled(hospital)


def test_inputs_of_another_patient_are_never_joined(hospital):
    header = "case_id,patient_id,score"
    hospital.ingest_cases("early,other,0.1", header=header)
    accessions = hospital.write_file(ACCESSION, "early,p,2026-05-01,A", "late,q,2026-05-01,A")
    assert get_counts(ingest_cases(hospital.study, accessions)) == (1, 0, 1)
    assert get_counts(hospital.ingest_cases("late,other,0.1", header=header)) == (0, 0, 1)
    assert hospital.quarantine()["code"].to_list() == ["reused-id"] * 2
    assert (
        hospital.ingest_cases("early,p,2026-05-01,A", header=ACCESSION, correct_patient_ids=True).released
        == 1
    )
    assert decide_zones(hospital) == {"late malignancy": "review", "late er_status": "review"}
    assert_reconciled(hospital)


def test_an_invalid_input_holds_a_case_only_if_it_puts_a_stored_value_in_doubt(hospital):
    hospital.ingest_cases("early,0.1", "a,0.1", header=SCORE)
    hospital.ingest_cases("early,9.5", header=SCORE)
    hospital.ingest_cases("a,A,9.5", header=ER)
    hospital.ingest_cases("a,p,2026-05-01,A", "early,q,2026-05-01,A", header=ACCESSION)
    zones = {"a malignancy": "rule_out", "early malignancy": "review", "early er_status": "review"}
    assert (decide_zones(hospital), hospital.quarantine().height) == (zones, 2)
    assert hospital.ingest_cases("early,0.1", header=SCORE).released == 1
    assert decide_zones(hospital) == {"a malignancy": "rule_out", "early malignancy": "rule_out"}
    assert_reconciled(hospital)


def test_a_date_or_an_empty_cell_from_another_system_is_no_contradiction(hospital):
    hospital.ingest_cases("a,p,2026-05-01 09:30,A", "b,q,2026-05-01 09:30,A", header=ACCESSION)
    batch = hospital.ingest_cases("a,p,2026-05-01,,0.1", "b,q,2026-05-02,A,0.1", header=ACCESSION + ",score")
    assert (*get_counts(batch), batch.amended) == (1, 0, 1, 0)
    assert "different accessioned_at" in batch.first_problems[0].reason
    assert (
        hospital.ingest_cases("b,q,2026-05-02,A,0.1", header=ACCESSION + ",score", amend=True).released == 1
    )


def test_another_systems_file_does_not_confirm_a_value_that_may_be_truncated(live):
    (path := live.write_file()).write_text(f"{SCORE}\na,0.2")
    ingest_cases(live.study, path)
    live.ingest_cases("a,p,2026-05-01", header="case_id,patient_id,accessioned_at")
    assert (live.score().rule_out, read_outbox(live, "ruled-out.csv")) == (1, [])
    live.ingest_cases("a,0.2", header=SCORE)
    live.score()
    assert len(read_outbox(live, "ruled-out.csv")) == 1


def test_a_later_file_does_not_hide_that_a_score_came_from_another_model(locked):
    locked.edit('kind = "imported"', 'kind = "imported"\nmodel = "one"')
    locked.ingest_cases("a,0.1", header=SCORE)
    locked.edit('model = "one"', 'model = "two"')
    locked.calibrate()
    locked.lock()
    locked.ingest_cases("a,p,2026-05-01,A", header=ACCESSION)
    assert (sum(locked.score().waiting.values()), locked.read_zones()) == (1, {})


def test_partial_files_in_the_inbox_are_told_from_outcome_files(hospital):
    files = {
        "scores.csv": "Case ID;Score;Name\nA;0,1;MARKER\n",
        "accessions.csv": f"{ACCESSION},clinician\na,p,2026-05-01,A,MARKER\n",
        "outcomes.csv": f"{ACCESSION},endpoint,label,reported_at\nb,q,2026-05-01,A,malignancy,1,2026-05-02\n",
        "unmapped.csv": "case_id,site,diagnosis\na,B,malignant\n",
    }
    for name, text in files.items():
        (hospital.root / "inbox" / name).write_text(text)
    summary = inbox.ingest_inbox(hospital.study)
    assert (summary.accepted, summary.rejected_files, summary.unmatched_outcomes) == (3, 1, 1)
    assert decide_zones(hospital) == {"a malignancy": "rule_out"}
    assert not any("MARKER" in path.read_text() for path in hospital.root.glob("archive/processed/*/*"))


@pytest.mark.parametrize(
    ("header", "missing"),
    [
        ("case_id,patient_id,accessioned_at,clinician,Nottingham score", None),
        ("case_id,patient_id,score,scored_at,score_raw", None),
        ("case_id,er,confidence", None),
        ("case_id,patient_id,accessioned_at,socre,er", "score"),
        ("case_id,patient_id,accessioned_at,AI probability", "score, er"),
        ("case_id,MRN,accessioned_at,score", "patient_id"),
        ("case_id,patient_id,Date received,score", "accessioned_at"),
        ("case_id,scor", "patient_id, accessioned_at, score, er"),
        ("patient_id,score", "case_id, accessioned_at, er"),
    ],
)
def test_a_header_that_seems_misspelt_refuses_the_file(_hospital_once, header, missing):
    request = build_case_request(_hospital_once.study)
    if missing is None:
        assert "case_id" in request.locate_columns(header.split(","))
        return
    with pytest.raises(MissingColumnsError, match=f"no column {missing}\\. It has"):
        request.locate_columns(header.split(","))


def test_a_shadow_locks_column_never_quarantines_a_row(locked):
    locked.set_mode("live")
    locked.edit('column = "score"', 'column = "score_v2"')
    locked.edit('kind = "imported"', 'kind = "imported"\nmodel = "two"')
    locked.calibrate(header=CASES.replace("score", "score_v2"))
    locked.lock()
    rows = [
        "a,p,2026-05-01,0.1,FAILED",
        "b,q,2026-05-01,0.1,7",
        "c,r,2026-05-01,0.1,0.1",
        "c,r,2026-05-01,0.1,0.9",
    ]
    assert get_counts(locked.ingest_cases(*rows, header=CASES + ",score_v2")) == (3, 1, 0)
    assert get_counts(locked.ingest_cases("d,s,2026-05-01,0.1", "e,t,2026-05-01,7")) == (1, 0, 1)
    scoring = decide.score(locked.study)
    assert (scoring.endpoints[0].rule_out, scoring.shadows[0].decided) == (4, 3)
    locked.ingest_cases("d,0.9", header="case_id,score_v2")
    scoring = decide.score(locked.study)
    assert (scoring.endpoints[0].kept, scoring.shadows[0].decided) == (1, 1)


@pytest.mark.parametrize("has_rule_in", [False, True])
def test_a_late_first_call_delays_no_rule_in_and_releases_no_rule_out(locked, has_rule_in):
    locked.edit("audit_rate = 0.1", "audit_rate = 0.000001")
    locked.edit("# [endpoints.malignancy.second_review]", "[endpoints.malignancy.second_review]")
    if not has_rule_in:
        locked.edit("ppv = 0.95 ", "# ppv = 0.95 ")
    locked.ingest_cases(*(f"c{n},benign" for n in range(340)), header="case_id,initial")
    locked.lock()
    locked.set_mode("live")
    locked.ingest_scores(low=0.1, high=0.9)
    assert locked.score().decided == 2 * has_rule_in
    locked.edit("[monitoring]", "[monitoring]\nwaiting_hours = 1e-9")
    locked.score()
    assert (len(locked.read_zones()), read_outbox(locked, "ruled-out.csv")) == (2, [])
    assert ("waiting", "first call") in [(alarm.kind, alarm.subject) for alarm in locked.monitor().alarms]
    locked.ingest_cases("low,benign", "high,benign", header="case_id,initial")
    assert (locked.score().second_review, len(read_outbox(locked, "ruled-out.csv"))) == (1, 1)
