"""Slides sent by dcmtk: storage, completeness and matching."""

import hashlib
import socket
import struct
from contextlib import closing, contextmanager, suppress
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pydicom import dcmread
from pydicom.uid import generate_uid

from caselock.errors import CaselockError
from caselock.interfaces.dicom.receiver import run_receiver
from caselock.scorers.slides.files import SLIDE_MISSING
from caselock.storage.dicom_index import erase_cases, open_index
from caselock.tasks.dicom import matching, reception
from caselock.tasks.dicom.matching import REVIEW_REASONS
from caselock.tasks.dicom.reception import InstanceSpool, InvalidInstanceError, read_header
from caselock.tasks.ingestion.merges import merge_patients
from tests.peers.dcmtk import run_storescu, write_instance
from tests.peers.receivers import find_free_port, wait_until
from tests.slides.files import get_drawing


@contextmanager
def start_receiver(lab):
    study, receiver = lab.study, SimpleNamespace(port=find_free_port(), results=[])
    receiver_settings = study.settings.dicom.receiver.model_copy(update={"port": receiver.port})
    with run_receiver(receiver_settings, lambda: study, receiver.results.append):
        yield receiver


def send_files(lab, *files, options=()):
    with start_receiver(lab) as receiver:
        result = run_storescu(receiver.port, *files, options=options)
    assert receiver.results == [None] * len(files), result.stderr


def list_stored_files(lab):
    return [path for path in (lab.root / "slides").rglob("*") if path.is_file()]


@pytest.mark.parametrize(("jpeg", "options"), [(False, ()), (True, ("--propose-jpeg8",))])
def test_an_instance_is_stored_unchanged_and_a_repeat_changes_nothing(ordered, tmp_path, jpeg, options):
    file = write_instance(tmp_path, "a1", jpeg=jpeg)
    send_files(ordered, file, options=options)
    assert ordered.resolve_slides("A1") == [1]
    [stored] = list_stored_files(ordered)
    assert dcmread(stored).PixelData == dcmread(file).PixelData
    assert stored.stat().st_mode & 0o077 == 0
    head = (ordered.root / "ledger.head").read_bytes()
    send_files(ordered, file, options=options)
    assert (ordered.resolve_slides("A1"), list_stored_files(ordered)) == ([1], [stored])
    assert (ordered.root / "ledger.head").read_bytes() == head


def test_a_slide_may_precede_its_order_and_an_unmatched_one_can_be_discarded(ordered, tmp_path, cli):
    send_files(ordered, write_instance(tmp_path, "B2"), write_instance(tmp_path, "C3"))
    rows = cli("-w", ordered.root, "dicom", "list", "--json")["series"]
    assert {row["accession"]: row["case_id"] for row in rows} == {"B2": None, "C3": None}
    ordered.ingest_orders("B2")
    assert ordered.resolve_slides("B2") == [1]
    assert (
        cli("-w", ordered.root, "dicom", "discard", "--all", "--by", "laboratory IT", "--json")["discarded"]
        == 1
    )
    assert [dcmread(path).AccessionNumber for path in list_stored_files(ordered)] == ["B2"]


def test_a_series_waits_for_the_quiet_period(ordered, tmp_path):
    ordered.edit("quiet_seconds = 0", "quiet_seconds = 3600")
    send_files(ordered, write_instance(tmp_path, "A1"))
    assert ordered.resolve_slides("A1") == SLIDE_MISSING
    ordered.edit("quiet_seconds = 3600", "quiet_seconds = 0")
    assert ordered.resolve_slides("A1") == [1]


@pytest.mark.parametrize("first_part", ["concatenation", "reduction", "label", "stated size"])
def test_a_partial_series_waits_then_goes_to_review_and_is_scored_once_whole(ordered, tmp_path, first_part):
    small = {"image": get_drawing()[:384:2, :384:2], "mpp": 1.0}
    concatenation = {"ConcatenationUID": generate_uid()}
    first, second = {
        "concatenation": (
            concatenation | {"frame_slice": slice(5), "ConcatenationFrameOffsetNumber": 0},
            concatenation | {"frame_slice": slice(5, None), "ConcatenationFrameOffsetNumber": 5},
        ),
        "reduction": (small | {"ImageType": ["DERIVED", "PRIMARY", "VOLUME", "RESAMPLED"]}, {}),
        "label": (small | {"ImageType": ["ORIGINAL", "PRIMARY", "LABEL", "NONE"]}, {}),
        "stated size": ({"NumberOfSeriesRelatedInstances": 2}, small),
    }[first_part]
    send_files(ordered, write_instance(tmp_path, "A1", **first))
    assert ordered.resolve_slides("A1") == SLIDE_MISSING
    if first_part == "concatenation":
        ordered.edit("[dicom]", "[dicom]\nincomplete_minutes = 1e-9")
        assert ordered.resolve_slides("A1") == REVIEW_REASONS["incomplete"]
    send_files(ordered, write_instance(tmp_path, "A1", **second))
    assert ordered.resolve_slides("A1") == [2]


def test_a_case_with_more_slides_than_a_cell_can_name_goes_to_review(ordered, tmp_path, monkeypatch):
    monkeypatch.setattr(matching, "MAX_CELL_CHARACTERS", 30)
    send_files(ordered, write_instance(tmp_path, "A1"), write_instance(tmp_path, "A1", 2))
    assert ordered.resolve_slides("A1") == REVIEW_REASONS["too-many"]


def test_a_label_in_a_series_of_its_own_is_not_a_slide(ordered, tmp_path):
    label = write_instance(tmp_path, "A1", 2, ImageType=["ORIGINAL", "PRIMARY", "LABEL", "NONE"])
    send_files(ordered, write_instance(tmp_path, "A1"), label)
    assert ordered.resolve_slides("A1") == [1]


def test_another_patient_id_goes_to_review_until_the_ids_are_merged(ordered, tmp_path):
    send_files(ordered, write_instance(tmp_path, "A1"), write_instance(tmp_path, "A1", 2, PatientID="other"))
    assert ordered.resolve_slides("A1") == REVIEW_REASONS["other-patient"]
    merge_patients(ordered.study, "other", "p-A1", "registration", "one patient")
    assert ordered.resolve_slides("A1") == [1, 1]


def test_a_slide_that_is_sent_again_under_another_accession_leaves_its_first_case(ordered, tmp_path):
    dataset = dcmread(file := write_instance(tmp_path, "A1"))
    send_files(ordered, file)
    assert ordered.resolve_slides("A1") == [1]
    dataset.AccessionNumber = "B2"
    dataset.save_as(file)
    send_files(ordered, file)
    assert ordered.resolve_slides("A1") == REVIEW_REASONS["removed"]


@pytest.mark.parametrize(
    ("old", "new", "expected_cause"),
    [
        ("[dicom]", "[dicom]\nmax_instance_mb = 0.1", "an instance is over max_instance_mb = 0.1"),
        ("min_free_mb = 1", "min_free_mb = 1e12", "the disk has less than min_free_mb = 1e+12"),
    ],
)
def test_a_refused_further_slide_keeps_its_case_from_being_scored(
    ordered, tmp_path, old, new, expected_cause
):
    send_files(ordered, write_instance(tmp_path, "A1"))
    ordered.edit(old, new)
    with start_receiver(ordered) as receiver:
        result = run_storescu(receiver.port, write_instance(tmp_path, "A1", 2))
    assert "OutOfResources" in result.stdout + result.stderr
    assert receiver.results == [expected_cause]
    assert len(list_stored_files(ordered)) == 1
    assert ordered.resolve_slides("A1") == SLIDE_MISSING


def test_a_transfer_in_progress_or_cut_off_keeps_its_case_waiting(ordered, tmp_path):
    send_files(ordered, write_instance(tmp_path, "A1"))
    further = write_instance(tmp_path, "A1", 2)
    with closing(InstanceSpool(ordered.study)) as spool:
        spool.write(further.read_bytes()[:300_000])
        assert ordered.resolve_slides("A1") == SLIDE_MISSING
    assert (ordered.resolve_slides("A1"), len(list_stored_files(ordered))) == (SLIDE_MISSING, 1)
    send_files(ordered, further)
    assert ordered.resolve_slides("A1") == [1, 1]


@pytest.mark.parametrize(
    ("setting", "options"),
    [("", ("-aet", "STRANGER")), ("", ("-aec", "PACS")), ("allowed_addresses = ['127.0.0.2']", ())],
)
def test_other_callers_are_refused(ordered, tmp_path, setting, options):
    ordered.edit("[dicom.receiver]", f"[dicom.receiver]\n{setting}")
    with start_receiver(ordered) as receiver:
        assert run_storescu(receiver.port, write_instance(tmp_path, "A1"), options=options).returncode != 0
        wait_until(lambda: receiver.results)
    assert "allowed_" in receiver.results[0]
    assert list_stored_files(ordered) == []


@pytest.mark.parametrize(
    ("timeout_s", "data"),
    [(0.2, b""), (0.2, struct.pack(">BBL", 1, 0, 100)), (3600, struct.pack(">BBL", 1, 0, 2**31))],
    ids=["idle", "stalled", "oversized"],
)
def test_idle_connections_and_oversized_pdus_are_dropped(ordered, timeout_s, data):
    ordered.edit("[dicom.receiver]", f"[dicom.receiver]\nidle_timeout_seconds = {timeout_s}")
    with (
        start_receiver(ordered) as receiver,
        socket.create_connection(("127.0.0.1", receiver.port), 60) as client,
    ):
        client.sendall(data)
        assert client.recv(100) == b""


def test_identifiers_never_become_file_names_and_erasure_leaves_no_byte(ordered, tmp_path):
    dataset = dcmread(file := write_instance(tmp_path, "../MARKER"))
    dataset.SeriesInstanceUID = "../../../MARKER"
    dataset.save_as(file)
    send_files(ordered, file, write_instance(tmp_path, "A1"))
    assert not list(tmp_path.rglob("*MARKER*"))
    assert erase_cases(ordered.study.workspace, [], ["P-../MARKER"]) == 1
    assert not [path for path in ordered.root.rglob("*") if path.is_file() and b"MARKER" in path.read_bytes()]
    assert ordered.resolve_slides("A1") == [1]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=100)
@given(st.integers(0, 900), st.binary(max_size=8), st.integers(0, 1500))
def test_a_damaged_header_is_refused_or_read(tmp_path, offset, patch, length):
    data = (next(tmp_path.glob("*.dcm"), None) or write_instance(tmp_path, "A1")).read_bytes()
    (path := tmp_path / "damaged").write_bytes((data[:offset] + patch + data[offset + len(patch) :])[:length])
    with suppress(InvalidInstanceError):
        header = read_header(path)
        assert (header.series_key + header.instance_key).isalnum()
        assert patch or header.accession == "A1"


def test_a_public_address_needs_allowed_addresses(ordered):
    ordered.edit("[dicom.receiver]", "[dicom.receiver]\nhost = '0.0.0.0'")
    with pytest.raises(CaselockError, match="needs allowed_addresses"):
        _ = ordered.study


def test_the_digest_of_an_instance_of_many_blocks_is_that_of_its_file(ordered, tmp_path, monkeypatch):
    monkeypatch.setattr(reception, "_HASH_BLOCK_BYTES", 50_000)
    send_files(ordered, write_instance(tmp_path, "a1"), options=("--max-send-pdu", "16384"))
    [stored] = list_stored_files(ordered)
    with open_index(ordered.study.workspace) as index:
        assert index.get_stored_digest(read_header(stored)) == hashlib.sha256(stored.read_bytes()).hexdigest()
