import json

import numpy as np
import polars as pl
import pytest
import shapely
from PIL import Image
from scipy.stats import spearmanr
from shapely.geometry import shape
from sklearn.metrics import roc_auc_score

from benchmarks.biomarker_accuracy import read_impress_table
from caselock.errors import CaselockError
from caselock.slides.biomarkers import Tissue
from caselock.slides.biomarkers.overlays import COLOURS
from caselock.slides.segmentation.generated import draw_biopsy
from caselock.stats.evidence.biomarkers import evaluate_biomarkers

NAMES = ("ctils", "ltr", "itr", "mtr")


def test_overlays_show_what_was_counted_and_can_be_read_back(cli, tmp_path):
    biopsy = draw_biopsy(3, 0.3, 300, mpp=2)
    codes = np.hstack([biopsy.classes, np.zeros((400, 9000), np.uint8)])
    codes[100:300, 510:590] = Tissue.LYMPHOCYTES
    Image.fromarray(codes).save(mask := tmp_path / "core.png")
    np.savetxt(marks := tmp_path / "marks.csv", biopsy.mitoses, delimiter=",", header="x,y", comments="")

    result = cli(
        "slides", "biomarkers", mask, "--mpp", 2, "--mitoses", marks, "--overlay", tmp_path, "--json"
    )

    image_path, outlines = result["overlays"]
    image = np.asarray(Image.open(image_path))[:-100]
    tumour, excluded = (
        (image == colour).all(2).sum() for colour in (COLOURS[Tissue.TUMOUR], (215, 215, 215))
    )
    assert tumour / excluded == pytest.approx((codes == 1).sum() / (200 * 80), rel=0.15)
    assert image.shape[1] < 2000  # the glass is left out
    features = json.loads((tmp_path / "core.overlay.geojson").read_text())["features"]
    geometries = {
        feature["properties"]["classification"]["name"]: shape(feature["geometry"]) for feature in features
    }
    assert shapely.is_valid(list(geometries.values())).all()
    assert len(geometries["Mitosis"].geoms) == result["mitoses"] > 0
    for first, second, key in [
        ("Tumour", "Near lymphocytes", "inflamed_tumour_mm2"),
        ("Stroma", "Tumour bulk", "bulk_stroma_mm2"),
    ]:
        assert (geometries[first] & geometries[second]).area * 4e-6 == pytest.approx(result[key], rel=0.002)
    remeasured = cli("slides", "biomarkers", outlines, "--mpp", 2, "--mitoses", outlines, "--json")
    assert [remeasured[name] for name in NAMES] == pytest.approx([result[name] for name in NAMES], rel=0.002)


def test_a_table_of_cases_is_measured_and_joins_the_evaluation(cli, tmp_path):
    for n in range(6):
        codes = np.ones((100, 100), np.uint8)
        codes[: 10 * n] = 3
        Image.fromarray(codes).save(tmp_path / f"{n}.png")
    rows = [f"c{n},{n}.png,{int(n in (2, 4, 5))}" for n in range(6)] + ["c5,0.png,1", "gone,0.png;no.png,1"]
    (cases := tmp_path / "cases.csv").write_text("\n".join(["Case ID,Masks,pCR", *rows]))
    out = tmp_path / "out.csv"

    output = cli("slides", "biomarkers", "--cases", cases, "--mpp", 10, "--out", out, exit_code=1)

    assert "Measured 6 of 7 cases" in output
    assert "gone: no.png: the mask file cannot be read" in output
    assert pl.read_csv(out)["ltr"].to_list() == pytest.approx([0, 0.1, 0.2, 0.3, 0.4, 0.25, None])
    joined = "--join", out, "--on", "case_id", "--column", "truth=pCR"
    [overall] = cli("analyze", "biomarkers", cases, *joined, "--json")["subtypes"][0]["groups"]
    assert (overall["patients"], overall["biomarkers"]["ltr"]["patients"]) == (7, 6)
    assert overall["biomarkers"]["ltr"]["auc"]["estimate"] == pytest.approx(7 / 9)


def test_evaluation_matches_the_component_analyses(cli, tmp_path):
    random, size = np.random.default_rng(0), 300
    ctils = random.beta(2, 5, size)
    table = pl.DataFrame(
        {
            "subtype": ["TNBC"] * 200 + ["Luminal B"] * 97 + ["Rare"] * 3,
            "centre": random.choice(["North", "South"], size),
            "ctils": np.where(random.random(size) < 0.1, np.nan, ctils),
            "mtr": random.exponential(2, size) * (random.random(size) < 0.4),
            "first": (100 * ctils + random.normal(0, 8, size)).clip(0, 100),
            "second": (100 * ctils + random.normal(0, 8, size)).clip(0, 100),
            "tumour_mm2": random.exponential(8, size),
            "age": random.integers(30, 80, size),
            "truth": (random.random(size) < ctils) & (np.arange(size) < 297),
        }
    ).fill_nan(None)
    table.write_csv(file := tmp_path / "cohort.csv")
    options = "--visual", "first", "--visual", "second", "--adjust", "age", "--report", tmp_path / "page.html"

    _, rare, tnbc = cli("analyze", "biomarkers", file, *options, "--json")["subtypes"]

    rows = table.filter(subtype="TNBC").drop_nulls("ctils")
    parts = [
        rows,
        rows.filter(centre="North"),
        rows.filter(centre="South"),
        rows.filter(pl.col("tumour_mm2") >= 8),
    ]
    aucs = [group["biomarkers"]["ctils"]["auc"]["estimate"] for group in tnbc["groups"]]
    assert aucs == pytest.approx([roc_auc_score(part["truth"], part["ctils"]) for part in parts])
    visual, agreement = (rows["first"] + rows["second"]) / 200, tnbc["visual"]["ctils"]
    assert agreement["spearman"]["estimate"] == pytest.approx(spearmanr(rows["ctils"], visual)[0])
    assert agreement["mean_difference"] == pytest.approx((rows["ctils"] - visual).mean())
    assert agreement["icc"]["estimate"] > 0.85
    association_options = [
        "--column",
        "score=ctils",
        "--column",
        "cohort=subtype",
        "--cohort",
        "TNBC",
        "--adjust",
        "age",
    ]
    general = cli("analyze", "association", file, *association_options, "--json")
    for key in ("logistic", "median_split"):
        assert tnbc["odds"]["ctils"][key] == general[key]
    assert tnbc["odds"]["mtr"]["median_split"]["cutoff"] == 0
    assert rare["groups"][0]["biomarkers"]["ctils"]["auc"]["estimate"] is None
    assert "Against the visual score" in (tmp_path / "page.html").read_text()


def test_visual_scale_is_detected_per_reader_and_sentinel_values_are_rejected():
    ctils, truth = np.linspace(0.05, 0.6, 12), np.arange(12) % 3 == 0

    [subtype] = evaluate_biomarkers({"ctils": ctils}, truth, visual=[ctils, 100 * ctils]).subtypes

    assert subtype.visual["ctils"].mean_difference == pytest.approx(0)
    for code in (-1, 999):
        with pytest.raises(CaselockError, match=f"{code} is not a possible value of vtils"):
            evaluate_biomarkers({"ctils": ctils}, truth, visual=[np.where(truth, code, 10)])


def test_ltr_on_impress(cli, shared_data, tmp_path):
    table = read_impress_table(shared_data / "slides/impress")
    table.write_csv(tmp_path / "impress.csv")

    subtypes = cli("analyze", "biomarkers", tmp_path / "impress.csv", "--json")["subtypes"]

    for subtype, patients in zip(subtypes, (62, 64), strict=True):
        rows, ltr = table.filter(subtype=subtype["subtype"]), subtype["groups"][0]["biomarkers"]["ltr"]
        assert ltr["patients"] == patients
        assert ltr["auc"]["estimate"] == pytest.approx(roc_auc_score(rows["truth"], rows["ltr"]))
