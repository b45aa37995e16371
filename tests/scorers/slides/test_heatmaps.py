"""Heatmaps reach the worklist, and reveal no score."""

import json

import numpy as np
import polars as pl
import pytest
from PIL import Image

from caselock.errors import CaselockError
from caselock.scorers.slides import attention
from caselock.scorers.slides.loading import CaseSlides
from caselock.slides.formats.features import Features
from caselock.slides.mil.heatmaps import build_tile_maps, draw_attention
from caselock.slides.mil.model import Prediction
from caselock.tasks.governance.audit import build_audit
from caselock.tasks.scoring.heatmaps import export_heatmaps, write_heatmaps
from tests.lab import SLIDE_CASES, format_now


def test_the_top_tile_is_on_the_tumour_of_the_right_slide(slide_lab, tmp_path):
    slide_lab.write_slide("benign.tif")
    tumour = slide_lab.write_slide("tumour.tif", 501, 0.25).tumour
    slide_lab.ingest_cases(f"../../a:<b>,p,{format_now()},tumour.tif;benign.tif", header=SLIDE_CASES)
    slide_lab.score()
    assert [write_heatmaps(slide_lab.study) for _ in range(2)] == [1, 0]
    assert list((slide_lab.root / "outbox").iterdir()) == []

    files = export_heatmaps(slide_lab.study, "../../A:<b>", tmp_path / "out")
    assert {file.parent for file in files} == {tmp_path / "out" / "malignancy-1"}
    assert [Image.open(file).format for file in files if file.suffix == ".png"] == ["PNG"] * 4
    first, second = (json.loads(file.read_text()) for file in files if file.suffix == ".geojson")
    assert "Generated" in first["description"]
    top = next(feature for feature in first["features"] if feature["properties"].get("name") == "Top tile 1")
    (x, y), _, (right, bottom), *_ = top["geometry"]["coordinates"][0]
    assert top["properties"]["measurements"]["scaled attention"] == 1
    assert tumour[y:bottom, x:right].mean() > 0.4
    tiles = [feature["properties"] for feature in first["features"] + second["features"]]
    weights = [tile["measurements"]["attention"] for tile in tiles if tile["objectType"] == "tile"]
    assert sum(weights) == pytest.approx(1)
    assert build_audit(slide_lab.study).deviations["Unblindings in silent mode"] == 1
    with pytest.raises(CaselockError, match="No slide model has scored"):
        export_heatmaps(slide_lab.study, "other", tmp_path / "out")


def test_the_outbox_holds_the_heatmaps_of_the_worklist_and_no_others(slide_lab):
    outbox = slide_lab.root / "outbox"
    slide_lab.write_slide("tumour.tif", 501, 0.5)
    slide_lab.ingest_slide_cases(silent="tumour.tif")
    slide_lab.score()
    slide_lab.set_mode("live")
    benign = slide_lab.root.parent / "benign.tif"
    benign.write_bytes((slide_lab.development / "G031-A.tif").read_bytes())
    for case, rate in (("audited", "1.0"), ("released", "1e-9")):
        slide_lab.edit("audit_rate = ", f"audit_rate = {rate} # ")
        slide_lab.ingest_slide_cases(**{case: benign})
        assert slide_lab.score().rule_out == 1
    slide_lab.ingest_slide_cases(live="tumour.tif")
    slide_lab.score()
    assert write_heatmaps(slide_lab.study) == 4

    links = dict(pl.read_csv(outbox / "worklist.csv").select("case_id", "heatmap").rows())
    assert links.keys() == {"audited", "live"}
    assert {outbox / link for link in links.values()} == set((outbox / "heatmaps").iterdir())
    slide_lab.ingest_labels(live=1)
    assert list((outbox / "heatmaps").iterdir()) == [outbox / links["audited"]]
    slide_lab.set_mode("silent")
    assert list(outbox.rglob("*.png")) == []


def test_the_attention_in_memory_is_bounded_and_follows_the_listed_order(monkeypatch):
    slides = [Features(np.zeros((count, 2), np.float32), np.zeros((count, 2), int)) for count in (3, 1)]
    case_slides = CaseSlides([{"sha256": "b"}, {"sha256": "a"}], slides)
    split = attention.split_attention(case_slides, Prediction(0, {}, np.log([0.4, 0.1, 0.2, 0.3])))
    assert [slide.tiles.attention.round(1).tolist() for slide in split] == [[0.1, 0.2, 0.3], [0.4]]
    monkeypatch.setattr(attention, "MAX_STORED_TILES", 250)
    for key in "abc":
        attention.store_attention(key, split)
    assert [attention.pop_attention(key) is split for key in "abcc"] == [False, True, True, False]


def test_one_outlier_tile_does_not_compress_the_colour_scale():
    coords = 256 * np.argwhere(np.ones((10, 10)))
    attention = np.r_[-40, np.full(98, -5), -1]
    [tiles] = build_tile_maps([Features(np.zeros((100, 2), np.float32), coords)], attention)
    assert (tiles.scaled_attention[:-1].max(), tiles.scaled_attention[-1]) == (0, 1)


def test_the_picture_is_brightest_where_the_attention_is():
    coords = np.array([[x, y] for x in range(0, 2048, 512) for y in range(0, 1024, 512)])
    attention = np.log(np.where((coords == [1536, 0]).all(1), 0.93, 0.01))
    [tiles] = build_tile_maps([Features(np.zeros((8, 2), np.float32), coords)], attention)
    assert tiles.size == 512
    picture = np.asarray(draw_attention(tiles).convert("L"))
    centres = picture[12 + 8 : 44 : 16, 12 + 8 : 76 : 16]
    assert np.argwhere(centres > 200).tolist() == [[0, 3]]
