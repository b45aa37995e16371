"""Eligibility, spared tests, shadow locks, the release gate and scoped suspensions."""

import csv
import json

import pytest

from caselock import Study
from caselock.errors import CaselockError
from caselock.tasks.scoring.released_lists import read_released_lists
from tests.lab import Lab, format_now

SIGNATURE = {"by": "clinical lead", "reason": "as agreed"}
OVERRIDE = SIGNATURE | {"override": True}
HEADER = "case_id,patient_id,accessioned_at,specimen,scanner,score,node,her2"
SETTINGS = """
[monitoring]
audit_rate = 0.000001
[endpoints.malignancy]
spares = "reading"
eligibility.specimen = ["core biopsy", "lymph node"]
targets.npv = 0.98
[endpoints.node_metastasis]
spares = "Reading"
eligibility.specimen = "lymph node"
scorer = { kind = "imported", column = "node" }
targets.npv = 0.98
[endpoints.her2_status]
spares = "HER2 IHC"
eligibility.specimen = ["core biopsy"]
scorer = { kind = "imported", column = "her2" }
targets.npv = 0.98
"""
ENDPOINTS = ("malignancy", "node_metastasis", "her2_status")


@pytest.fixture(scope="module")
def _hospital_once(tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("hospital") / "study", SETTINGS)
    scores = [(n / 1000, 0) for n in range(1, 201)] + [(n / 1000, 1) for n in range(800, 900)]
    rows = [(specimen, *row) for specimen in ("core biopsy", "lymph node") for row in scores]
    rows += [("skin", 0.01, 1)] * 50  # they would leave no rule-out zone
    lab.ingest_cases(
        *(f"c{n},c{n},2025-01-01,{kind},{'AB'[n % 2]},{s},{s},{s}" for n, (kind, s, _) in enumerate(rows)),
        header=HEADER,
        cohort="calibration",
    )
    lab.ingest_outcomes(
        *(f"c{n},{name},{row[2]},2025-01-09" for n, row in enumerate(rows) for name in ENDPOINTS)
    )
    for name in ENDPOINTS:
        assert lab.lock(name).lock.thresholds.rule_out.threshold == 0.2
    lab.set_mode("live")
    return lab


@pytest.fixture
def hospital(_hospital_once, tmp_path):
    """A live study with three endpoints, each of which rules out at or below 0.2."""
    return _hospital_once.copy(tmp_path / "study")


def decide(lab, header=HEADER, **rows):
    lab.ingest_cases(*(f"{case},p-{case},{format_now()},{row}" for case, row in rows.items()), header=header)
    return Study.open(lab.root).score().raw


def decide_scores(lab, **scores):
    return decide(lab, "case_id,patient_id,accessioned_at,score", **scores)


def read_ids(lab, name="ruled-out.csv"):
    with (lab.root / "outbox" / name).open(newline="", encoding="utf-8") as file:
        return {row["case_id"] for row in csv.DictReader(file)}


def repeat_value(prefix, count, value):
    return {f"{prefix}{n}": value for n in range(count)}


def assert_audit_passes(lab):
    audit = Study.open(lab.root).report_audit().raw
    assert audit.ok
    return sum(result.decisions for result in audit.recomputation)


def test_only_eligible_cases_are_decided_and_each_rule_out_spares_what_it_declares(hospital):
    scoring = decide(
        hospital,
        skin="Skin,A,0.1,0.1,0.1",
        benign="CORE  Biopsy,A,0.1,,0.9",
        cancer="core_biopsy,A,0.9,,0.1",
        clear_node="Lymph node,B,0.1,0.1,",
        involved_node="lymphnode,B,0.1,0.9,",
        blank=",A,0.1,0.1,0.1",
        unknown="Unknown,A,0.1,0.1,0.1",
    )
    assert [(result.decided, result.not_applicable) for result in scoring.endpoints] == [
        (6, 1),
        (4, 3),
        (4, 3),
    ]
    assert read_ids(hospital) == {"benign", "clear_node"}
    assert read_ids(hospital, "ruled-out-her2-ihc.csv") == {"cancer"}
    assert read_ids(hospital, "worklist.csv") == {"benign", "cancer", "involved_node", "blank", "unknown"}
    decisions = hospital.read_decisions()
    assert "skin" not in decisions["case_id"]
    assert set(decisions.filter(case_id="unknown")["reason"]) == {
        "specimen is missing, so the endpoint may not apply"
    }
    released = read_released_lists(hospital.study.workspace).filter(list="ruled_out")
    assert dict(released["case_id", "spares"].rows()) == {
        "benign": "reading",
        "clear_node": "reading",
        "cancer": "HER2 IHC",
    }

    decide(hospital, clear_node="skin,B,0.1,0.1,", skin="core biopsy,A,0.1,0.1,0.1")
    assert read_ids(hospital) == {"benign", "skin"}
    report = hospital.monitor()
    for endpoint in report.endpoints:
        states = (endpoint.development, endpoint.decided, endpoint.not_applicable, endpoint.replaced)
        assert (sum(states), endpoint.waiting) == (report.cases.accepted, 0)
    assert report.endpoints[1].periods[0].cases == 3  # no outcome is awaited for the corrected case
    assert_audit_passes(hospital)

    hospital.set_mode("suspended")
    assert read_ids(hospital) == read_ids(hospital, "ruled-out-her2-ihc.csv") == set()


def test_with_several_endpoints_none_spares_the_reading_unless_declared(live):
    decide_scores(live, first=0.1)
    assert read_ids(live) == {"first"}
    live.edit("[endpoints.malignancy]", "[endpoints.her2]\ntargets.npv = 0.98\n[endpoints.malignancy]")
    decide_scores(live, second=0.1)
    assert (read_ids(live), read_ids(live, "worklist.csv")) == (set(), {"first", "second"})


def test_a_new_scanner_is_withheld_until_a_person_admits_it(hospital):
    decide(
        hospital, known="core biopsy,a,0.1,,0.9", new="core biopsy,C,0.1,,0.9", none="core biopsy,,0.1,,0.9"
    )
    assert read_ids(hospital) == {"known"}
    report = hospital.monitor()
    assert [(new.column, new.value) for new in report.endpoints[0].new_values] == [
        ("scanner", "C"),
        ("scanner", ""),
    ]
    study = Study.open(hospital.root)
    with pytest.raises(CaselockError, match='No stored case has the scanner "D"'):
        study.admit("malignancy", scanner="D", **SIGNATURE)
    study.admit("malignancy", scanner="c", **SIGNATURE)
    assert read_ids(hospital) == {"known", "new"}


def test_a_person_suspends_one_scanner_and_its_recent_rule_outs_return(hospital, cli):
    signature = ("--by", "clinical lead", "--reason", "focus fault")
    decide(hospital, a1="core biopsy,A,0.1,,0.1", b1="core biopsy,B,0.1,,0.1")
    assert "No stored case" in cli(
        "-w", hospital.root, "suspend", "malignancy", "--scanner", "X", *signature, exit_code=1
    )
    cli("-w", hospital.root, "suspend", "malignancy", "--scanner", "b", *signature)
    assert (read_ids(hospital), read_ids(hospital, "worklist.csv")) == ({"a1"}, {"b1"})
    decide(hospital, a2="core biopsy,A,0.1,,0.1", b2="core biopsy,B,0.1,,0.1")
    assert read_ids(hospital) == {"a1", "a2"}
    assert read_ids(hospital, "ruled-out-her2-ihc.csv") == {"a1", "a2", "b1", "b2"}
    assert hospital.monitor().verdict == "insufficient_evidence"

    assert "--override" in cli("-w", hospital.root, "resume", "malignancy", *signature, exit_code=1)
    cli("-w", hospital.root, "resume", "malignancy", "--override", *signature)
    decide(hospital, b3="core biopsy,B,0.1,,0.1")
    assert read_ids(hospital) == {"a1", "a2", "b3"}
    assert_audit_passes(hospital)


def test_a_suspension_of_an_endpoint_does_not_wait_for_the_ledger(hospital, monkeypatch):
    monkeypatch.setattr("caselock.tasks.governance.release._SUSPENSION_WAIT_S", 0.05)
    decide(hospital, case="core biopsy,A,0.1,,0.1")
    with hospital.study.workspace.ledger(read_only=True):
        Study.open(hospital.root).suspend("her2_status", **SIGNATURE)
        assert read_ids(hospital, "ruled-out-her2-ihc.csv") == set()
    hospital.score()
    assert (read_ids(hospital), read_ids(hospital, "ruled-out-her2-ihc.csv")) == ({"case"}, set())


@pytest.mark.parametrize(("missed_by_a", "expected"), [(0, [{"scanner": "B"}]), (12, [{}])])
def test_the_stopping_rule_suspends_only_the_scanner_that_shows_the_harm(hospital, missed_by_a, expected):
    decide(hospital, **{f"{s}{n}": f"core biopsy,{s},0.1,,0.9" for n in range(40) for s in "AB"})
    hospital.ingest_labels(**repeat_value("B", 12, 1), **repeat_value("A", missed_by_a, 1))
    endpoint = hospital.monitor().endpoints[0]
    assert (endpoint.verdict, [s.scope.values for s in endpoint.suspensions]) == ("harmful", expected)
    assert {case[0] for case in read_ids(hospital)} == (set() if missed_by_a else {"A"})


def test_a_harmful_scanner_resumes_only_on_new_evidence(hospital):
    study = Study.open(hospital.root)
    decide(hospital, **{f"{s}{n}": f"core biopsy,{s},0.1,,0.9" for n in range(40) for s in "AB"})
    hospital.ingest_labels(**repeat_value("B", 12, 1))
    with pytest.raises(CaselockError, match="The zone was harmful"):
        study.resume("malignancy", scanner="B", **OVERRIDE)
    decide(hospital, **repeat_value("broken", 20, "core biopsy,B,0.1,,0.9"))
    hospital.ingest_labels(**repeat_value("broken", 20, 1))
    study.suspend("malignancy", scanner="B", by="engineer", reason="repaired today")
    decide(hospital, **repeat_value("repaired", 250, "core biopsy,B,0.1,,0.9"))
    hospital.ingest_labels(**repeat_value("repaired", 250, 0))
    assert not study.resume("malignancy", scanner="B", **SIGNATURE).overridden
    decide(hospital, after="core biopsy,B,0.1,,0.9")
    assert (
        hospital.read_decisions().filter(case_id="after", endpoint="malignancy")["zone"].item() == "rule_out"
    )
    assert hospital.monitor().endpoints[0].suspensions == ()
    assert_audit_passes(hospital)


def test_going_live_needs_evidence_or_a_recorded_override_and_any_countersignature(locked):
    locked.edit("[monitoring]", "[release]\ncountersign = true\n[monitoring]")
    study = Study.open(locked.root)
    for options, expected in (
        (SIGNATURE, "insufficient"),
        (OVERRIDE, "must countersign"),
        (OVERRIDE | {"countersigned_by": " Clinical  Lead"}, "another person"),
    ):
        with pytest.raises(CaselockError, match=expected):
            study.set_mode("live", **options)
    study.set_mode("live", countersigned_by="safety board", **OVERRIDE)
    study.set_mode("silent", **SIGNATURE)
    locked.clear_zone("silent")
    study.set_mode("live", countersigned_by="safety board", **SIGNATURE)
    recorded = locked.execute_sql(
        "SELECT overridden, countersigned_by, evidence FROM changes WHERE value = 'live'"
    )
    assert [row[:2] for row in recorded] == [(True, "safety board"), (False, "safety board")]
    assert {check["state"] for check in json.loads(recorded[1][2])["checks"]} == {"passed"}


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ('method = "empirical"', "is empirical"),
        ("rule_out_threshold = 0.5", "fails its targets"),
        ("", "harmful"),
    ],
)
def test_no_override_passes_an_uncertified_or_harmful_zone(locked, setting, expected):
    if setting:
        locked.edit("npv = 0.98 ", f"{setting}\nnpv = 0.98 ")
        locked.lock()
    else:
        locked.clear_zone("missed", label=1, count=9)
    with pytest.raises(CaselockError, match=expected):
        Study.open(locked.root).set_mode("live", **OVERRIDE)
    assert locked.monitor().mode == "silent"


def test_a_new_lock_of_the_same_model_does_not_clear_a_harmful_zone(locked):
    locked.clear_zone("missed", label=1, count=9)
    locked.monitor()
    locked.lock()
    with pytest.raises(CaselockError, match="The zone was harmful"):
        locked.resume()


def test_a_lock_made_while_live_decides_in_silence_until_it_is_released(locked):
    study = Study.open(locked.root)
    locked.edit("audit_rate = 0.1", "audit_rate = 0.000001")
    locked.set_mode("live")
    decide_scores(locked, before=0.3)
    first_id = locked.get_period().lock_id
    locked.edit("npv = 0.98 ", "rule_out_threshold = 0.4\nnpv = 0.8 ")
    assert study.lock("malignancy", dry_run=True).raw.thresholds.rule_out.threshold == 0.4
    assert locked.monitor().endpoints[0].shadow is None
    assert study.lock("malignancy", by="data scientist").shadow

    scoring = decide_scores(locked, both=0.1, missed=0.3, spared=0.3, neither=0.6)
    assert (scoring.endpoints[0].lock_id, scoring.shadows[0].decided) == (first_id, 4)
    assert read_ids(locked) == {"both"}
    assert set(locked.read_decisions()["lock_id"]) == {first_id}
    locked.ingest_labels(missed=1, spared=0, neither=1)
    shadow = locked.monitor().endpoints[0].shadow
    moves = {(move.released_zone, move.shadow_zone): (move.cases, move.positives) for move in shadow.moves}
    assert moves == {
        ("rule_out", "rule_out"): (1, 0),
        ("review", "rule_out"): (2, 1),
        ("review", "review"): (1, 1),
    }
    assert (shadow.released.missed_positives, shadow.shadow.missed_positives) == (0, 1)
    assert (shadow.coverage_difference.estimate, shadow.sensitivity_difference.estimate) == (0.5, -0.5)
    assert "2 from review to rule-out (1 known positive)" in study.report_shadow().summary()

    with pytest.raises(CaselockError, match=r"(?s)insufficient.*lowers the NPV target from 0.98 to 0.8"):
        study.release("malignancy", **SIGNATURE)
    study.release("malignancy", **OVERRIDE)
    decide_scores(locked, after=0.3)
    assert read_ids(locked) == {"both", "after"}

    study.release("malignancy", lock=first_id[:8], **OVERRIDE)
    assert decide_scores(locked, back=0.3).shadows[0].decided == 1
    assert (locked.get_period().lock_id, "back" in read_ids(locked)) == (first_id, False)
    study.retire("malignancy", **SIGNATURE)
    locked.edit("rule_out_threshold = 0.4\nnpv = 0.8 ", "npv = 0.98 ")
    assert decide_scores(locked, last=0.3).shadows == ()
    assert assert_audit_passes(locked) == 8 + 5


def test_a_shadow_lock_is_released_on_its_own_evidence_and_refused_if_harmful(locked):
    study = Study.open(locked.root)
    locked.set_mode("live")
    locked.edit("npv = 0.98 ", "rule_out_threshold = 0.4\nnpv = 0.98 ")
    locked.lock()
    locked.clear_zone("missed", score=0.3, label=1, count=9)
    with pytest.raises(CaselockError, match="harmful"):
        study.release("malignancy", **OVERRIDE)
    assert locked.monitor().endpoints[0].suspensions == ()

    locked.edit("threshold = 0.4", "threshold = 0.25")
    locked.lock()
    locked.clear_zone("benign")
    assert not study.release("malignancy", **SIGNATURE).overridden
    assert locked.get_period().safety[0].verdict == "acceptable"


def test_an_endpoint_that_is_first_locked_while_live_releases_nothing(hospital):
    other = '[endpoints.other]\nspares = "a stain"\ntargets.npv = 0.8\neligibility.specimen = "lymph node"'
    hospital.edit("[endpoints.malignancy]", f"{other}\n[endpoints.malignancy]")
    hospital.ingest_outcomes(*(f"c{n},other,{int(n >= 500)},2025-01-09" for n in range(300, 600)))
    hospital.lock("other")
    assert decide(hospital, node="lymph node,A,0.1,0.1,").shadows[0].decided == 1
    assert read_ids(hospital, "ruled-out-a-stain.csv") == set()


def test_a_shadow_lock_cannot_take_over_the_column_of_the_released_lock(locked):
    locked.set_mode("live")
    locked.edit('# case_id = "Accession number"', 'score = "v2"')
    locked.calibrate("case_id,patient_id,accessioned_at,v2")
    with pytest.raises(CaselockError, match="its own column name"):
        locked.lock()


@pytest.mark.parametrize("is_silent", [False, True])
def test_locking_a_harmful_shadow_again_does_not_pass_the_gate(locked, is_silent):
    study = Study.open(locked.root)
    locked.set_mode("live")
    locked.edit("npv = 0.98 ", "rule_out_threshold = 0.4\nnpv = 0.98 ")
    locked.lock()
    locked.clear_zone("missed", score=0.3, label=1, count=9)
    if is_silent:
        locked.set_mode("silent")
    locked.lock()
    with pytest.raises(CaselockError, match="same model"):
        study.set_mode("live", **OVERRIDE) if is_silent else study.release("malignancy", **OVERRIDE)


def test_neither_a_new_lock_nor_a_suspension_evades_harm_in_an_external_cohort(locked):
    study = Study.open(locked.root)
    locked.ingest_cases(*(f"x{n},x{n},2026-05-01,0.1" for n in range(9)), cohort="external")
    locked.score()
    locked.ingest_labels(**repeat_value("x", 9, 1))
    study.suspend("malignancy", **SIGNATURE)
    study.set_mode("live", **OVERRIDE)
    with pytest.raises(CaselockError, match="harmful in the external cohort"):
        locked.resume()
    locked.set_mode("silent")
    locked.lock()
    with pytest.raises(CaselockError, match="same model"):
        locked.resume()


def test_resuming_the_rule_in_zone_does_not_release_an_uncertified_rule_out(locked):
    locked.edit("npv = 0.98 ", 'method = "empirical"\nnpv = 0.98 ')
    locked.lock()
    locked.record_change("suspend", "rule_in", "malignancy")
    locked.record_change("suspend", "all", "malignancy")
    Study.open(locked.root).set_mode("live", **OVERRIDE)
    with pytest.raises(CaselockError, match="is empirical"):
        locked.resume()


def test_an_endpoint_that_was_removed_when_going_live_returns_through_the_gate(hospital):
    hospital.set_mode("silent")
    settings_file = hospital.root / "caselock.toml"
    settings_file.write_text(SETTINGS.partition("[endpoints.her2_status]")[0])
    hospital.set_mode("live")
    assert "suspended" not in [alarm.kind for alarm in hospital.monitor().alarms]
    settings_file.write_text(SETTINGS)
    decide(hospital, first="core biopsy,A,0.1,,0.1")
    assert (read_ids(hospital), read_ids(hospital, "ruled-out-her2-ihc.csv")) == ({"first"}, set())
    Study.open(hospital.root).resume("her2_status", **OVERRIDE)
    decide(hospital, second="core biopsy,A,0.1,,0.1")
    assert read_ids(hospital, "ruled-out-her2-ihc.csv") == {"second"}


def test_harm_during_a_suspension_by_a_person_is_cleared_only_by_a_repair(locked):
    study = Study.open(locked.root)
    locked.set_mode("live")
    study.suspend("malignancy", **SIGNATURE)
    locked.clear_zone("broken", label=1, count=9)
    locked.lock()
    study.release("malignancy", **OVERRIDE)
    with pytest.raises(CaselockError, match="The zone was harmful"):
        locked.resume()
    locked.clear_zone("still-broken", label=1, count=9)
    study.suspend("malignancy", by="engineer", reason="repaired today")
    locked.clear_zone("repaired")
    assert not study.resume("malignancy", **SIGNATURE).overridden
    study.suspend("malignancy", by="engineer", reason="maintenance")
    assert study.resume("malignancy", **OVERRIDE).overridden


def test_releasing_another_lock_does_not_admit_a_new_scanner_for_the_earlier_one(hospital):
    decide(hospital, new="core biopsy,C,0.1,,0.9")
    hospital.ingest_cases(
        "c900,c900,2025-01-01,core biopsy,C,0.9,0.9,0.9", header=HEADER, cohort="calibration"
    )
    hospital.ingest_outcomes("c900,malignancy,1,2025-01-09")
    hospital.lock()
    Study.open(hospital.root).release("malignancy", **OVERRIDE)
    decide(hospital, calibrated="core biopsy,C,0.1,,0.9")
    assert read_ids(hospital) == {"calibrated"}


def test_a_release_does_not_admit_a_new_scanner_if_calibration_recorded_none(locked):
    header = "case_id,patient_id,accessioned_at,scanner,score"
    locked.edit("audit_rate = 0.1", "audit_rate = 0.000001")
    decide(locked, header, silent="A,0.1")
    locked.set_mode("live")
    decide(locked, header, known="A,0.1", before="C,0.1")
    locked.lock()
    Study.open(locked.root).release("malignancy", **OVERRIDE)
    decide(locked, header, after="C,0.1")
    assert read_ids(locked) == {"known"}


def test_decisions_recompute_after_a_new_endpoint_reads_an_eligibility_column_as_a_number(tmp_path):
    lab = Lab(tmp_path / "study", "[endpoints.malignancy]\ntargets.npv = 0.98\neligibility.level = [1]\n")
    header = "case_id,patient_id,accessioned_at,score,level"
    rows = (f"c{n},c{n},2025-01-01,{n / 400},1" for n in range(300))
    lab.ingest_cases(*rows, header=header, cohort="calibration")
    lab.ingest_outcomes(*(f"c{n},malignancy,{int(n >= 200)},2025-01-09" for n in range(300)))
    lab.lock()
    decide(lab, header, first="0.1,1", ineligible="0.1,0")
    other = '[endpoints.other]\nscorer = { kind = "imported", column = "level" }'
    lab.edit("[endpoints.malignancy]", f"{other}\n[endpoints.malignancy]")
    decide(lab, header, second="0.1,1")
    assert lab.read_zones() == {"first": "rule_out", "second": "rule_out"}
    assert assert_audit_passes(lab) == 2


def test_an_evidence_report_omits_the_cases_that_the_endpoint_does_not_apply_to(hospital):
    hospital.set_mode("silent")
    decide(hospital, eligible="core biopsy,A,0.1,,0.1", skin="skin,A,0.1,,0.1", blank=",A,0.1,,0.1")
    hospital.ingest_labels(eligible=0, skin=1, blank=1)
    report = Study.open(hospital.root).report_validation(endpoint="malignancy").raw
    assert report.dropped == {"the endpoint does not apply to it": 2}
    assert (report.rows, report.analysed_rows) == (603, 601)
