"""A case waits for its slides, and goes to a person if any of them is unusable."""

import os
import shutil
import threading

import cv2
import h5py
import numpy as np
import pytest
from filelock import FileLock
from hypothesis import given
from hypothesis import strategies as st

from caselock.demos.slide_data import write_untrained_encoder
from caselock.errors import CaselockError, IntegrityError
from caselock.runtime.isolation import TIMEOUT_VARIABLE
from caselock.scorers.slides import job_runner, jobs, model
from caselock.scorers.slides.files import SLIDE_CHANGING, SLIDE_MISSING, parse_slide_names
from caselock.slides import embedding
from caselock.slides.encoders import Encoder
from caselock.slides.generated import draw_slide
from caselock.slides.pyramid import write_pyramid
from caselock.tasks.governance import export
from caselock.tasks.governance.audit import build_audit
from tests.lab import SLIDE_CASES, format_now
from tests.native_faults import stream_faulty_tiles


@pytest.fixture(autouse=True)
def _fresh_process():
    jobs._loaded_encoders.clear()


def get_current_values(lab, column):
    return dict(lab.read_decisions().filter("current").select("case_id", column).rows())


def patch_before_embedding(monkeypatch, action):
    real = embedding.embed_slide

    def embed_slide(path, *rest):
        action(path)
        return real(path, *rest)

    monkeypatch.setattr(embedding, "embed_slide", embed_slide)


def test_the_lock_fixes_the_encoder_tiling_precision_and_probe(slide_lab):
    model = slide_lab.locked.model
    assert len(model.fixed["identity"]["digest"]) == 64
    assert model.fixed["identity"]["precision"] in ("float32", "bfloat16", "float16")
    assert (model.fixed["tiling"]["mpp"], model.fixed["tiling"]["tile_px"]) == (0.5, 256)
    assert 0 <= model.fixed["probe_score"] <= 1
    assert (model.training.cases, model.training.unusable) == (28, {SLIDE_MISSING: 1})


def test_a_training_slide_cannot_calibrate_under_another_patients_name(slide_lab):
    shutil.copy(slide_lab.development / "G001-A.tif", slide_lab.root / "slides" / "copy.tif")
    slide_lab.ingest_cases(f"twin,twin,{format_now()},copy.tif", header=SLIDE_CASES, cohort="calibration")
    with pytest.raises(CaselockError, match=r"a slide that the model was trained on: 1 \(.*TWIN"):
        slide_lab.lock()


def test_all_of_a_cases_slides_are_one_bag_however_they_are_listed(slide_lab):
    slide_lab.write_slide("benign é.tif")
    slide_lab.write_slide("tumour.tif", 501, 0.4)
    slide_lab.ingest_slide_cases(
        a="benign é.tif",
        b="benign é.tif;tumour.tif",
        c="TUMOUR.TIF,\nbenign é.tif | tumour.tif",
        d=slide_lab.root / "slides" / "benign é.tif",
    )
    assert slide_lab.score().decided == 4
    scores = get_current_values(slide_lab, "score")
    assert scores["d"] == scores["a"] < 0.5 < scores["b"] == scores["c"]


def test_an_unusable_slide_sends_its_case_to_review_and_the_others_go_on(slide_lab, assert_log_omits):
    slide_directory = slide_lab.root / "slides"
    slide_lab.write_slide("good.tif")
    (slide_directory / "cut.tif").write_bytes((slide_directory / "good.tif").read_bytes()[:40_000])
    (slide_directory / "empty.tif").touch()
    (slide_directory / "features.h5").write_bytes(b"x")
    write_pyramid(slide_directory / "glass.tif", np.full((1024, 1024, 3), 245, np.uint8), 0.5)
    write_pyramid(slide_directory / "unscaled.tif", draw_slide(500, size_px=1024).image, None)
    cells = {"a": "good.tif,", "b": "good.tif;cut.tif,", "c": "glass.tif,", "d": "unscaled.tif,"}
    cells |= {"e": "unscaled.tif,0.5", "f": "empty.tif,", "g": "features.h5,", "h": ";,", "i": "good.tif,-1"}
    slide_lab.ingest_cases(
        *(f"{case},{case},{format_now()},{cell}" for case, cell in cells.items()), header=f"{SLIDE_CASES},mpp"
    )
    assert slide_lab.score().unscored == 7
    scores, reasons = get_current_values(slide_lab, "score"), get_current_values(slide_lab, "reason")
    assert scores["a"] == scores["e"] is not None
    keywords = {"b": "slide 2: ", "c": "tissue", "d": "resolution", "f": "empty", "g": "feature file"}
    for case, keyword in (keywords | {"h": "no slide", "i": "mpp"}).items():
        assert keyword in reasons[case]
        assert slide_lab.read_zones()[case] == "review"
    assert slide_lab.score().decided == 0
    [recomputation] = build_audit(slide_lab.study).recomputation
    assert (recomputation.decisions, recomputation.differing, recomputation.unavailable) == (9, 0, 0)
    assert_log_omits("process slides", ".tif", ".h5", "glass", "unscaled")


def test_tumour_under_ink_or_a_training_slide_is_scored_but_never_ruled_out(slide_lab):
    drawn, slide_directory = draw_slide(501, 0.3, size_px=2048), slide_lab.root / "slides"
    drawn.image[drawn.tumour] = (25, 25, 30)
    write_pyramid(slide_directory / "inked.tif", drawn.image, 0.5)
    shutil.copy(slide_lab.development / "G031-A.tif", slide_directory / "benign.tif")
    shutil.copy(slide_lab.development / "G003-A.tif", slide_directory / "learnt.tif")
    slide_lab.ingest_slide_cases(a="benign.tif", b="benign.tif;inked.tif", c="learnt.tif")
    slide_lab.score()
    assert slide_lab.read_zones() == {"a": "rule_out", "b": "review", "c": "review"}
    reasons = get_current_values(slide_lab, "reason")
    assert ("slide 2: ink hides" in reasons["b"], "was trained on" in reasons["c"]) == (True, True)
    assert None not in get_current_values(slide_lab, "score").values()
    fractions = dict(export.list_decisions(slide_lab.study).select("case_id", "scored_fraction").rows())
    assert 0.5 < fractions["b"] < 0.9 < fractions["a"] <= 1
    assert build_audit(slide_lab.study).ok


def test_a_blurred_fragment_is_not_ruled_out_and_earlier_decisions_still_recompute(slide_lab, monkeypatch):
    image = np.pad(draw_slide(31, size_px=1536).image, [(0, 0), (0, 512), (0, 0)], constant_values=243)
    image[256:512, 1792:] = cv2.GaussianBlur(
        draw_slide(501, 1.0, size_px=512).image[128:384, 128:384], (0, 0), 6
    )
    write_pyramid(slide_lab.root / "slides" / "a.tif", image, 0.5)
    slide_lab.ingest_slide_cases(before="a.tif")
    with monkeypatch.context() as patch:
        patch.setattr(model, "QUALITY_VERSION", 1)
        slide_lab.score()
    for entry in (slide_lab.root / "cache" / "features").glob("*.h5"):  # as version 1 wrote them
        with h5py.File(entry, "r+") as file:
            for name in ("caution", "caution_version", "quality_version"):
                file["features"].attrs.pop(name, None)

    slide_lab.ingest_slide_cases(after="a.tif")
    slide_lab.score()

    reasons, scores = get_current_values(slide_lab, "reason"), get_current_values(slide_lab, "score")
    assert ["out of focus" in (reasons[case] or "") for case in ("before", "after")] == [False, True]
    assert (slide_lab.read_zones()["after"], scores["after"]) == ("review", scores["before"])
    assert build_audit(slide_lab.study).ok
    shutil.rmtree(slide_lab.root / "cache")
    assert build_audit(slide_lab.study).ok


def test_a_case_waits_for_all_its_slides_and_is_never_lost(slide_lab):
    slide_lab.set_mode("live")
    slide_lab.write_slide("one.tif")
    slide_lab.ingest_slide_cases(early="one.tif;two.tif", amended="typo.tif", later="one.tif")
    scoring = slide_lab.score()
    assert (scoring.decided, scoring.waiting) == (1, {SLIDE_MISSING: 2})
    assert slide_lab.monitor().endpoints[0].waiting == 2
    assert export.list_waiting_cases(slide_lab.study)["slides"].to_list() == ["one.tif;two.tif", "typo.tif"]
    assert "not_scored,early" in (slide_lab.root / "outbox" / "worklist.csv").read_text()
    assert "waiting" not in [alarm.kind for alarm in slide_lab.monitor().alarms]
    slide_lab.edit("audit_rate", "waiting_hours = 1e-9\naudit_rate")
    assert "waiting" in [alarm.kind for alarm in slide_lab.monitor().alarms]

    slide_lab.ingest_slide_cases(amended="one.tif")
    assert slide_lab.score().decided == 1
    slide_lab.write_slide("two.tif", 501, 0.4)
    assert [slide_lab.score().decided for _ in range(2)] == [1, 0]
    assert slide_lab.read_decisions()["case_id"].to_list() == ["later", "amended", "early"]
    assert get_current_values(slide_lab, "score")["early"] > 0.5
    assert build_audit(slide_lab.study).ok


def test_a_file_that_is_still_growing_is_not_read(slide_lab):
    slide_lab.edit("settle_seconds = 0", "settle_seconds = 1")
    slide_lab.ingest_slide_cases(a="growing.tif")
    path, stop = slide_lab.root / "slides" / "growing.tif", threading.Event()
    path.touch()

    def append_bytes():
        while not stop.wait(0.02):
            with path.open("ab") as file:
                file.write(b"II*\0")
            os.utime(path, (1e9, 1e9))

    (copying := threading.Thread(target=append_bytes)).start()
    try:
        assert slide_lab.score().waiting == {SLIDE_CHANGING: 1}
    finally:
        stop.set()
        copying.join()


def test_a_slide_replaced_while_it_is_read_decides_nothing(slide_lab, monkeypatch):
    slide_lab.write_slide("a.tif")
    slide_lab.ingest_slide_cases(a="a.tif")
    patch_before_embedding(monkeypatch, lambda _: slide_lab.write_slide("a.tif", 501, 0.4))
    assert slide_lab.score().waiting == {SLIDE_CHANGING: 1}


def test_a_case_is_decided_again_when_its_unusable_slide_is_replaced(slide_lab):
    slide_lab.set_mode("live")
    (slide_lab.root / "slides" / "a.tif").write_bytes(b"II*\0 a copy that stalled")
    slide_lab.ingest_slide_cases(a="a.tif")
    assert slide_lab.score().unscored == 1
    worklist = slide_lab.root / "outbox" / "worklist.csv"
    assert get_current_values(slide_lab, "reason")["a"] in worklist.read_text()
    slide_lab.write_slide("a.tif", 501, 0.5)
    assert [slide_lab.score().decided for _ in range(2)] == [1, 0]
    assert slide_lab.read_decisions()["current"].to_list() == [False, True]
    assert len(worklist.read_text().splitlines()) == 2
    assert (slide_lab.get_period().cases, slide_lab.get_period().unscored) == (1, 0)
    assert build_audit(slide_lab.study).ok


def test_a_rule_out_does_not_outlive_the_slide_it_was_made_on(slide_lab):
    slide_lab.edit("audit_rate = ", "audit_rate = 1e-9 # ")
    slide_lab.set_mode("live")
    path, ruled_out = slide_lab.root / "slides" / "a.tif", slide_lab.root / "outbox" / "ruled-out.csv"
    shutil.copy(slide_lab.development / "G031-A.tif", path)
    slide_lab.ingest_slide_cases(a="a.tif")
    assert slide_lab.score().rule_out == 1
    path.rename(path.with_name("archived.tif"))
    assert slide_lab.score().decided == 0
    assert "p-a" in ruled_out.read_text()
    slide_lab.write_slide("a.tif", 501, 0.5)
    assert (slide_lab.score().decided, slide_lab.read_zones()["a"] == "rule_out") == (1, False)
    assert "p-a" not in ruled_out.read_text()


def test_the_ledger_is_unlocked_during_embedding_and_an_amendment_takes_precedence(slide_lab, monkeypatch):
    slide_lab.write_slide("wrong.tif")
    slide_lab.write_slide("right.tif", 501, 0.4)
    slide_lab.ingest_slide_cases(a="wrong.tif")

    def amend_case(path):
        with FileLock(slide_lab.root / "ledger.lock", timeout=0):
            pass
        if path.name == "wrong.tif":
            slide_lab.ingest_slide_cases(a="right.tif")

    patch_before_embedding(monkeypatch, amend_case)
    assert [slide_lab.score().decided for _ in range(2)] == [0, 1]
    assert get_current_values(slide_lab, "score")["a"] > 0.5


def test_two_concurrent_runs_decide_a_case_once(slide_lab):
    slide_lab.write_slide("a.tif")
    slide_lab.ingest_slide_cases(a="a.tif", b="a.tif")
    runs = [threading.Thread(target=slide_lab.score) for _ in range(2)]
    [run.start() for run in runs]
    [run.join() for run in runs]
    assert sorted(slide_lab.read_decisions()["case_id"]) == ["a", "b"]


def test_a_native_crash_or_hang_sends_one_case_to_review(slide_lab, monkeypatch):
    names = ("crash", "hang", "killed", "good")
    for seed, name in enumerate(names, 500):
        slide_lab.write_slide(f"{name}.tif", seed)
    slide_lab.ingest_slide_cases(**{name: f"{name}.tif" for name in names})
    monkeypatch.setattr(embedding, "stream_tiles", stream_faulty_tiles)
    monkeypatch.setenv(TIMEOUT_VARIABLE, "5")
    scoring, reasons = slide_lab.score(), get_current_values(slide_lab, "reason")
    assert (scoring.decided, scoring.unscored, sum(scoring.waiting.values())) == (3, 2, 1)
    assert ("SIGSEGV" in reasons["crash"], "no progress" in reasons["hang"]) == (True, True)
    assert get_current_values(slide_lab, "score")["good"] is not None


def test_a_slide_goes_to_review_after_max_attempts(slide_lab, monkeypatch):
    monkeypatch.setattr(job_runner, "MAX_ATTEMPTS", 2)
    slide_lab.write_slide("a.tif")
    slide_lab.ingest_slide_cases(a="a.tif")
    patch_before_embedding(monkeypatch, lambda path: int(path.name))
    for _ in range(2):
        assert slide_lab.score().waiting == {
            "reading a slide failed (ValueError), and will be tried again": 1
        }
    assert slide_lab.score().unscored == 1


def test_each_slide_is_read_ahead_while_the_one_before_is_encoded(slide_lab, monkeypatch):
    for seed, name in enumerate("abc", 500):
        slide_lab.write_slide(f"{name}.tif", seed)
    slide_lab.ingest_slide_cases(first="a.tif;b.tif", second="c.tif", missing="d.tif")
    announced = []
    monkeypatch.setattr(embedding, "start_stream", lambda path, _: announced.append(path.name))
    assert (slide_lab.score().decided, announced) == (2, ["b.tif", "c.tif"])


def test_a_machine_whose_probe_disagrees_decides_nothing(slide_lab, monkeypatch):
    slide_lab.write_slide("new.tif")
    slide_lab.ingest_slide_cases(a="new.tif")
    real = Encoder._forward_padded
    with monkeypatch.context() as patch:
        patch.setattr(Encoder, "_forward_padded", lambda *arguments: real(*arguments) * 1.2)
        with pytest.raises(IntegrityError, match="probe"):
            slide_lab.score()
    jobs._loaded_encoders.clear()
    assert slide_lab.score().decided == 1

    slide_lab.ingest_slide_cases(cached="new.tif")
    jobs._loaded_encoders.clear()
    write_untrained_encoder(slide_lab.root / "untrained-encoder", seed=1)
    with pytest.raises(IntegrityError, match="digest"):
        slide_lab.score()
    assert slide_lab.read_decisions().height == 1


def test_the_audit_uses_the_recorded_digests(slide_lab):
    slide_lab.write_slide("a.tif")
    slide_lab.write_slide("b.tif", 501)
    slide_lab.ingest_slide_cases(a="a.tif", b="b.tif")
    slide_lab.score()

    def recompute_decisions():
        [result] = build_audit(slide_lab.study).recomputation
        return result.decisions, result.differing, result.unavailable

    slide_lab.write_slide("a.tif", 502, 0.5)
    assert recompute_decisions() == (2, 0, 0)
    shutil.rmtree(slide_lab.root / "cache")
    assert recompute_decisions() == (1, 0, 1)
    slide_lab.execute_sql("UPDATE decisions SET score = score + 0.001")
    assert recompute_decisions() == (1, 1, 1)


NAMES = st.from_regex(r"[A-Za-z0-9é]([A-Za-z0-9é_, -]{0,8}[a-z0-9])?\.(svs|NDPI|ome\.tif|h5)", fullmatch=True)


@given(
    st.lists(NAMES, min_size=1, max_size=4, unique=True), st.sampled_from([";", " ; ", "|", ",", ", ", " "])
)
def test_a_list_of_names_survives_any_separator(names, separator):
    assert parse_slide_names(separator.join(names)) == names
