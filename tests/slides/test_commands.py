import cv2
import h5py
import pytest

from caselock.slides.generated import NOTE, generate_slide
from tests.native_faults import inspect_faulty_slide, stream_faulty_tiles
from tests.slides.files import get_drawing, write_aperio
from tests.slides.models import save_small_encoder


@pytest.fixture(autouse=True)
def _slide_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    generate_slide("good.tif", 0, size_px=1024)
    write_aperio(tmp_path / "unscaled.svs", get_drawing(), "AppMag = 20")


def test_info_reports_the_metadata_and_tissue_area(cli):
    result = cli("slides", "info", "good.tif", "--json")
    assert (result["usable"], result["mpp"], result["width"], result["data_note"]) == (True, 0.5, 1024, NOTE)
    assert result["tissue_mm2"] == pytest.approx(3.14 * (0.42 * 0.512) ** 2, rel=0.2)
    assert cv2.imread(result["thumbnail"]).shape[1] == 1600


def test_info_gives_the_reason_for_review_and_still_draws(cli, tmp_path):
    assert "goes to review" in cli("slides", "info", "unscaled.svs", "--thumbnail", "masks/a.png")
    assert (tmp_path / "masks/a.png").is_file()
    assert cli("slides", "info", "unscaled.svs", "--mpp", "0.5", "--json")["usable"]


def test_embed_continues_after_an_unusable_slide(cli, tmp_path):
    save_small_encoder(tmp_path / "model")
    result = cli("slides", "embed", "unscaled.svs", "good.tif", "--encoder", "model", "--json", exit_code=1)
    refused, embedded = result["slides"]
    assert "resolution is missing" in refused["review_reason"]
    with h5py.File(embedded["features"]) as file:
        assert file["features"].shape == (embedded["tiles"], 16)
        assert file["features"].attrs["digest"] == result["encoder"]["digest"]
        assert file["features"].attrs["data_note"] == NOTE
    assert "not the recorded" in cli(
        "slides", "embed", "good.tif", "--encoder", "model", "--digest", "0", exit_code=3
    )


def test_a_native_crash_is_a_reason_for_review(cli, tmp_path, monkeypatch):
    save_small_encoder(tmp_path / "model")
    generate_slide("crash.tif", 1, size_px=1024)
    monkeypatch.setattr("caselock.slides.embedding.stream_tiles", stream_faulty_tiles)
    monkeypatch.setattr("caselock.slides.preprocessing.inspection.inspect_slide", inspect_faulty_slide)
    result = cli("slides", "embed", "crash.tif", "good.tif", "--encoder", "model", "--json", exit_code=1)
    crashed, embedded = result["slides"]
    assert crashed["review_reason"] == "the file crashed its reader (SIGSEGV)"
    assert embedded["scored_fraction"] > 0.95
    assert crashed["review_reason"] in cli("slides", "info", "crash.tif", exit_code=1)


def test_one_slides_features_never_replace_anothers(cli, tmp_path):
    generate_slide("good.svs", 1, size_px=1024)
    save_small_encoder(tmp_path / "model")
    assert "Two slides" in cli("slides", "embed", "good.tif", "good.svs", "--encoder", "model", exit_code=1)
    for _ in range(2):
        cli("slides", "embed", "good.tif", "--encoder", "model")
    before = (tmp_path / "features/good.h5").read_bytes()
    assert "--overwrite" in cli("slides", "embed", "good.svs", "--encoder", "model", exit_code=1)
    assert (tmp_path / "features/good.h5").read_bytes() == before
    cli("slides", "embed", "good.svs", "--encoder", "model", "--overwrite")
    assert (tmp_path / "features/good.h5").read_bytes() != before


def test_the_presets_are_listed_with_their_licences(cli):
    assert "non-commercial" in cli("slides", "encoders", "--json")["presets"]["virchow2"]["licence"]


def test_a_missing_extra_says_how_to_install_it(cli, monkeypatch):
    monkeypatch.setattr("caselock.runtime.extras.find_spec", lambda name: None)
    assert 'pip install ".[slides]"' in cli("slides", "info", "good.tif", exit_code=1)
