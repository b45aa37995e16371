"""Neither deleting an endpoint nor returning to an earlier lock releases what the gate has not approved."""

from caselock import Study
from tests.lab import Lab, format_now

OVERRIDE = {"by": "clinical lead", "reason": "as agreed", "override": True}
HEADER = "case_id,patient_id,accessioned_at,scanner,score,other"
MALIGNANCY = """
[monitoring]
audit_rate = 0.000001
[endpoints.malignancy]
spares = "reading"
targets.npv = 0.98
"""
OTHER_MODEL = 'scorer = { kind = "imported", column = "other" }\n'
NODES = f'[endpoints.nodes]\nspares = "reading"\ntargets.npv = 0.98\n{OTHER_MODEL}'


def create_live_study(directory):
    """Both endpoints rule out at or below 0.2."""
    lab = Lab(directory, MALIGNANCY + NODES)
    rows = [(n / 1000, 0) for n in range(1, 201)] + [(n / 1000, 1) for n in range(800, 900)]
    lab.ingest_cases(
        *(f"c{n},c{n},2025-01-01,{'AB'[n % 2]},{score},{score}" for n, (score, _) in enumerate(rows)),
        header=HEADER,
        cohort="calibration",
    )
    for name in ("malignancy", "nodes"):
        lab.ingest_outcomes(*(f"c{n},{name},{label},2025-01-09" for n, (_, label) in enumerate(rows)))
        lab.lock(name)
    lab.set_mode("live")
    return lab


def decide(lab, **rows):
    """Return the ids on the list of rule-outs."""
    lab.ingest_cases(*(f"{case},p-{case},{format_now()},{row}" for case, row in rows.items()), header=HEADER)
    Study.open(lab.root).score()
    return {line.split(",")[0] for line in (lab.root / "outbox/ruled-out.csv").read_text().splitlines()[1:]}


def test_a_deleted_endpoint_keeps_its_veto_until_the_gate_is_passed_without_it(tmp_path):
    lab = create_live_study(tmp_path / "study")
    assert decide(lab, benign="A,0.1,0.1", metastasis="A,0.1,0.9") == {"benign"}
    (lab.root / "caselock.toml").write_text(MALIGNANCY)
    assert decide(lab, later="A,0.1,0.9") == set()
    assert [alarm.subject for alarm in lab.monitor().alarms if alarm.kind == "suspended"] == ["removed:nodes"]
    lab.set_mode("suspended")
    lab.set_mode("live")
    assert decide(lab, approved="A,0.1,0.9") == {"approved"}
    assert [alarm for alarm in lab.monitor().alarms if alarm.kind == "suspended"] == []


def test_returning_to_a_lock_that_harmed_one_scanner_suspends_that_scanner_again(tmp_path):
    lab = create_live_study(tmp_path / "study")
    first_lock_id = lab.monitor().endpoints[0].periods[0].lock_id
    decide(lab, **{f"{scanner}{n}": f"{scanner},0.1,0.1" for n in range(40) for scanner in "AB"})
    lab.ingest_labels(**{f"B{n}": 1 for n in range(12)})
    (lab.root / "caselock.toml").write_text(MALIGNANCY + OTHER_MODEL + NODES)
    lab.lock("malignancy")
    Study.open(lab.root).release("malignancy", **OVERRIDE)
    Study.open(lab.root).resume("malignancy", scanner="B", **OVERRIDE)
    assert "new" in decide(lab, new="B,0.1,0.1")

    (lab.root / "caselock.toml").write_text(MALIGNANCY + NODES)
    Study.open(lab.root).release("malignancy", lock=first_lock_id[:12], **OVERRIDE)
    assert decide(lab, safe="A,0.1,0.1", unsafe="B,0.1,0.1") & {"safe", "unsafe"} == {"safe"}
