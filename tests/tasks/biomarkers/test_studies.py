import json
import shutil

import cv2
import numpy as np
import polars as pl
import pytest
from PIL import Image

from caselock.errors import CaselockError, IntegrityError
from caselock.schemas.biomarkers import Definitions
from caselock.slides.biomarkers import read_mask
from caselock.slides.biomarkers.tiff_masks import write_mask
from caselock.slides.digests import digest_values
from caselock.slides.segmentation.generated import draw_biopsy
from caselock.tasks.biomarkers import segmentations
from caselock.tasks.biomarkers.inputs import BiomarkerInputs
from caselock.tasks.governance.audit import build_audit
from caselock.tasks.governance.backup import create_backup, restore_backup
from caselock.tasks.locking.train import train_model
from caselock.tasks.study import Study, read_template
from caselock.tasks.therapy.board import write_board_pages
from tests.lab import SLIDE_CASES, Lab, format_now
from tests.slides.biomarkers.test_annotation_files import build_features

PAPER = 'targets = { sensitivity = 1.0, method = "empirical" }'
SCORER = 'scorer = { kind = "biomarker", biomarker = "ctils" }'


def create_study(root, *biomarkers, scorer=SCORER, targets=PAPER):
    settings = (
        read_template("biomarkers").replace("targets.sensitivity = 0.95", targets).replace(SCORER, scorer)
    )
    settings = settings.replace("[intake]", "[intake]\nsettle_seconds = 0")
    return Lab(root / "study", settings.replace("min_tumour_mm2 = 1.0", "\n".join(biomarkers)))


def write_band_mask(lab, name, ctils, tumour_px=120):
    """At 10 um/px: a band of tumour, and below it stroma of which `ctils` percent is lymphocytes."""
    codes = np.full((140, 100), 2, np.uint8)
    codes[:, :ctils], codes[:tumour_px] = 3, 1
    Image.fromarray(codes).save(lab.root / "slides" / name)
    return name


def ingest_pcr_outcomes(lab, labels):
    lab.ingest_outcomes(
        *(f"{case},pcr,{'pCR' if label else 'RD'},{format_now()}" for case, label in labels.items())
    )


def read_decisions(lab):
    rows = lab.read_decisions().filter("current").to_dicts()
    return {row["case_id"]: row | json.loads(row["details"] or "{}") for row in rows}


def count_recomputed(lab):
    return [
        (result.decisions, result.differing, result.unavailable)
        for result in build_audit(lab.study).recomputation
    ]


def test_masks_are_locked_at_full_sensitivity_and_failures_go_to_review(tmp_path, cli):
    lab = create_study(tmp_path, "mpp = 10")
    values = {f"c{percent}": percent for percent in (5, 10, 15, 20, 25, 30, 40, 50)}
    rows = [
        f"{case},{case},{format_now()},{write_band_mask(lab, f'{case}.png', percent)}"
        for case, percent in values.items()
    ]
    lab.ingest_cases(*rows, header=SLIDE_CASES, cohort="calibration")
    ingest_pcr_outcomes(lab, {case: percent in (25, 40, 50) for case, percent in values.items()})
    lab.lock("pcr")
    Image.new("L", (9, 9), 9).save(lab.root / "slides" / "codes.png")
    lab.ingest_slide_cases(
        low=write_band_mask(lab, "low.png", 12),
        high=write_band_mask(lab, "high.png", 26),
        pooled="low.png, c50.png;low.png",
        scant=write_band_mask(lab, "scant.png", 1, 90),
        benign=write_band_mask(lab, "benign.png", 1, 0),
        unlabelled=write_band_mask(lab, "unlabelled.png", 0),
        partly="low.png;codes.png",
        late="low.png;late.png",
    )

    assert lab.score().waiting == {"a slide has not arrived": 1}

    decisions = read_decisions(lab)
    assert {case: (row["zone"], row["score"]) for case, row in decisions.items()} == {
        "low": ("rule_out", pytest.approx(0.12)),
        "high": ("review", pytest.approx(0.26)),
        "pooled": ("review", pytest.approx(0.31)),
        **dict.fromkeys(("scant", "benign", "unlabelled", "partly"), ("review", None)),
    }
    assert "under 1 mm2 of tumour" in decisions["scant"]["reason"]
    assert "cTILs is not evaluable: there is no tumour" in decisions["benign"]["reason"]
    assert "slide 2: the mask has unknown codes (9)" in decisions["partly"]["reason"]
    assert decisions["pooled"]["biomarkers"]["tumour_mm2"] == pytest.approx(2.4)
    output = cli(
        "-w", lab.root, "export", "heatmaps", "pooled", tmp_path / "out", "--by", "me", "--reason", "x"
    )
    assert len(list((tmp_path / "out").glob("*/slide-?.*"))) == 4, output

    write_band_mask(lab, "low.png", 45), write_band_mask(lab, "late.png", 45)
    lab.score()
    assert [read_decisions(lab)[case]["score"] for case in ("low", "late")] == pytest.approx([0.45, 0.45])
    assert count_recomputed(lab) == [(10, 0, 1)]

    ingest_pcr_outcomes(lab, {"high": 1, "pooled": 0})
    both = "--cohort", "calibration", "--cohort", "prospective", "--json"
    [overall] = cli("-w", lab.root, "report", "biomarkers", *both)["subtypes"][0]["groups"]
    assert overall["biomarkers"]["ltr"]["auc"]["estimate"] == pytest.approx(19 / 24)

    lab.edit("mpp = 10", "mpp = 10\nmargin_um = 60")
    with pytest.raises(IntegrityError, match="margin_um: locked as 50"):
        lab.score()


def test_a_case_whose_mpp_contradicts_its_mask_goes_to_review_unless_the_study_forces_it(tmp_path):
    for forced, scores in (("false", [None, 0.12]), ("true", [0.12, 0.12])):
        lab = create_study(tmp_path / forced, "mpp = 10", f"force_mpp = {forced}")
        rows = [f"c{n},c{n},{format_now()},{write_band_mask(lab, f'{n}.png', n)}" for n in (12, 50)]
        lab.ingest_cases(*rows, header=SLIDE_CASES, cohort="calibration")
        ingest_pcr_outcomes(lab, {"c12": 0, "c50": 1})
        lab.lock("pcr")
        write_mask(lab.root / "slides" / "a.tif", read_mask(lab.root / "slides" / "12.png", 12))
        lab.ingest_cases(
            f"a,a,{format_now()},a.tif,10", f"b,b,{format_now()},a.tif,", header=SLIDE_CASES + ",mpp"
        )

        lab.score()

        assert [read_decisions(lab)[case]["score"] for case in "ab"] == pytest.approx(scores)


def test_mtr_reads_listed_mitoses_and_a_corrected_file_is_rescored(tmp_path):
    lab = create_study(tmp_path, "mpp = 10", scorer=SCORER.replace("ctils", "mtr"))
    write_band_mask(lab, "a.png", 0)
    for count in range(4):
        (lab.root / "slides" / f"{count}.csv").write_text(
            "x,y\n" + "".join(f"50,{9 + n}\n" for n in range(count))
        )
    (lab.root / "slides" / "bad.csv").write_text("x,y\n1,secret\n")
    header = SLIDE_CASES + ",mitoses"
    lab.ingest_cases(
        *(f"c{n},c{n},{format_now()},a.png,{n}.csv" for n in range(4)), header=header, cohort="calibration"
    )
    ingest_pcr_outcomes(lab, {f"c{n}": n > 1 for n in range(4)})
    lab.lock("pcr")
    cells = {"none": "0.csv", "three": "3.csv", "unknown": "", "bad": "bad.csv"}
    lab.ingest_cases(
        *(f"{case},{case},{format_now()},a.png,{cell}" for case, cell in cells.items()), header=header
    )

    lab.score()

    decisions = read_decisions(lab)
    assert [decisions[case]["score"] for case in cells] == [0, pytest.approx(2.5), None, None]
    assert "secret" not in decisions["bad"]["reason"]
    shutil.copy(lab.root / "slides" / "3.csv", lab.root / "slides" / "bad.csv")
    lab.score()
    assert read_decisions(lab)["bad"]["score"] == pytest.approx(2.5)


@pytest.mark.parametrize(
    "scorer",
    [
        'kind = "tabular", features = ["age", "ctils"]',
        'kind = "response", clinical = ["age", "ctils"], learner = "logistic", repeats = 1',
    ],
)
def test_biomarkers_are_features_of_other_models(tmp_path, scorer):
    lab = create_study(tmp_path, "mpp = 10", "allow_no_lymphocytes = true", scorer=f"scorer = {{ {scorer} }}")
    random, header = np.random.default_rng(0), SLIDE_CASES + ",age"
    rows = [
        f"c{n},c{n},{format_now()},{write_band_mask(lab, f'{n}.png', n)},{random.integers(30, 70)}"
        for n in range(70)
    ]
    unmeasurable_row = f"lost,lost,{format_now()},{write_band_mask(lab, 'lost.png', 0, 0)},50"
    lab.ingest_cases(
        unmeasurable_row, *(row for n, row in enumerate(rows) if n % 5), header=header, cohort="training"
    )
    lab.ingest_cases(*rows[::5], header=header, cohort="calibration")
    ingest_pcr_outcomes(lab, {"lost": 1} | {f"c{n}": n + random.normal(0, 12) > 35 for n in range(70)})

    model = train_model(lab.study, "pcr")
    lab.lock("pcr")
    lab.ingest_cases(
        f"a,a,{format_now()},1.png,50",
        f"b,b,{format_now()},68.png,50",
        f"c,c,{format_now()},lost.png,50",
        header=header,
    )
    lab.score()

    assert model.cv_auc > 0.8
    assert model.training.unusable == {"cTILs is not evaluable: there is no tumour": 1}
    decisions = read_decisions(lab)
    assert (decisions["a"]["zone"], decisions["c"]["zone"], decisions["c"]["score"]) == (
        "rule_out",
        "review",
        None,
    )
    assert decisions["a"]["score"] < 0.3 < 0.7 < decisions["b"]["score"]
    assert count_recomputed(lab) == [(3, 0, 0)]
    lab.edit("mpp = 10", "mpp = 10\nclosing_um = 90")
    with pytest.raises(CaselockError, match="trained on biomarkers of other settings"):
        lab.lock("pcr")


def test_biomarkers_are_features_of_the_therapy_model(tmp_path, cli):
    scorer = 'kind = "therapy", outcome = "pcr", learner = "linear", repeats = 1, strategy = "per_plan"'
    scorer += ', features = ["ctils"]'
    lab = create_study(
        tmp_path, "mpp = 10", scorer=f"scorer = {{ {scorer}, plans = {{ A = {{}}, B = {{}} }} }}", targets=""
    )
    random, values = np.random.default_rng(0), list(range(2, 100, 8))
    masks = {percent: write_band_mask(lab, f"{percent}.png", percent) for percent in values}

    def ingest_cases(numbers, **cohort):
        lab.ingest_cases(
            *(f"c{n},c{n},{format_now()},{masks[values[n % 13]]}" for n in numbers),
            header=SLIDE_CASES,
            **cohort,
        )

    def ingest_treatments(numbers):
        """Plan A suits tumours with few lymphocytes, and plan B inflamed ones."""
        probabilities = {n: abs(values[n % 13] / 100 - (n % 2 == 0)) for n in numbers}
        rows = [
            f"c{n},pcr,{int(random.random() < p)},{format_now()},{'AB'[n % 2]}"
            for n, p in probabilities.items()
        ]
        lab.ingest_outcomes(*rows, header="case_id,endpoint,label,reported_at,received")

    ingest_cases(range(156), cohort="training"), ingest_treatments(range(156))
    train_model(lab.study, "pcr")
    lab.lock("pcr")
    ingest_cases(range(156, 234))
    lab.score()
    ingest_treatments(range(156, 234))

    decisions = read_decisions(lab)
    assert (decisions["c157"]["recommended"], decisions["c167"]["recommended"]) == ("A", "B")
    [(page, _)] = write_board_pages(lab.study, "c157", "me", "board")
    assert (page.advice.recommended, page.inputs["ctils"]) == ("A", pytest.approx(0.1))
    assert cli("-w", lab.root, "report", "policy", "--json")["analysed_rows"] == 78


def test_without_the_table_a_biomarker_is_a_column_of_the_case_file(tmp_path):
    lab = Lab(tmp_path / "study", f"[endpoints.pcr]\n{SCORER}\n{PAPER}")
    result = lab.ingest_cases(
        f"a,a,{format_now()},0.2", f"b,b,{format_now()},20", header="case_id,patient_id,accessioned_at,cTILs"
    )
    assert (result.accepted, result.quarantined) == (1, 1)


def test_slide_to_decision_end_to_end(trained, tmp_path, cli, monkeypatch):
    lab = create_study(
        tmp_path, 'segmenter = "unet.safetensors"', "min_tumour_mm2 = 0.02", "min_region_mm2 = 0.02"
    )
    lab.edit(
        "[endpoints.pcr]", f"[endpoints.by_ltr]\n{SCORER.replace('ctils', 'ltr')}\n{PAPER}\n[endpoints.pcr]"
    )
    inflamed_fractions = {"c1": 0.1, "c2": 0.3, "c3": 0.7, "c4": 0.8, "cold": 0.02, "hot": 0.9}
    for seed, (case, fraction) in enumerate(inflamed_fractions.items(), 100):
        draw_biopsy(seed, fraction, size_um=560, mpp=1).save(lab.root / "slides" / f"{case}.tif")
    lab.ingest_cases(
        *(f"c{n},c{n},{format_now()},c{n}.tif" for n in range(1, 5)), header=SLIDE_CASES, cohort="calibration"
    )
    ingest_pcr_outcomes(lab, {f"c{n}": n > 2 for n in range(1, 5)})
    lab.ingest_outcomes(*(f"c{n},by_ltr,{int(n > 2)},{format_now()}" for n in range(1, 5)))
    with pytest.raises(CaselockError, match="None come with caselock"):
        lab.lock("pcr")
    shutil.copy(trained.segmenter.weights, weights := lab.root / "unet.safetensors")
    runs, run = [], segmentations.Networks.segment_file
    monkeypatch.setattr(
        segmentations.Networks, "segment_file", lambda *arguments: runs.append(1) or run(*arguments)
    )
    lock = lab.lock("pcr").lock
    lab.lock("by_ltr")
    inked = draw_biopsy(104, inflamed_fractions["cold"], size_um=560, mpp=1)
    inked.image[70:210] = 20, 130, 60
    inked.save(lab.root / "slides" / "inked.tif")
    lab.ingest_slide_cases(cold="cold.tif", hot="hot.tif", inked="inked.tif")

    cli("-w", lab.root, "score")

    zones = lab.read_decisions().group_by("case_id").agg(pl.col("zone").unique())
    assert dict(zones.rows()) == {"cold": ["rule_out"], "hot": ["review"], "inked": ["review"]}
    assert "ink hides" in read_decisions(lab)["inked"]["reason"]
    assert (len(runs), list(lock.measured_with)) == (7, ["segmenter"])
    assert len(list((lab.root / "heatmaps").glob("*/slide-1.png"))) == 4
    shutil.rmtree(lab.root / "cache")
    assert count_recomputed(lab) == [(3, 0, 0)] * 2

    create_backup(lab.study, tmp_path / "backup.zip")
    restore_backup(tmp_path / "backup.zip", restored := tmp_path / "restored")
    shutil.copytree(lab.root / "slides", restored / "slides", dirs_exist_ok=True)
    (restored / "unet.safetensors").unlink(missing_ok=True)  # as for weights outside the workspace
    recomputed = build_audit(Study.open(restored)).recomputation
    assert [(result.differing, result.unavailable) for result in recomputed] == [(0, 0)] * 2

    segmentations._load_networks.cache_clear()
    weights.write_bytes(weights.read_bytes().replace(b"Generated", b"generated"))
    lab.ingest_slide_cases(later="c1.tif")
    with pytest.raises(IntegrityError, match="not the ones that were locked"):
        lab.score()

    training_rows = [
        f"s{n},s{n},{format_now()},{trained.segmenter.table.with_name(f'tissue-{n}.tif')}" for n in range(2)
    ]
    lab.ingest_cases(*training_rows, header=SLIDE_CASES, cohort="calibration")
    with pytest.raises(CaselockError, match="slide that the model was trained on"):
        lab.lock("pcr")


def test_training_patients_of_the_segmenter_are_recognised_by_identifier(trained, tmp_path):
    lab = create_study(tmp_path, f"segmenter = {json.dumps(str(trained.segmenter.weights))}")
    inputs = BiomarkerInputs.from_settings(lab.study.get_endpoint("pcr").biomarkers, lab.study.context)
    patient_ids = pl.Series([f"P{index}" for index in range(8)])
    rows = [f"c{index},p{index},{format_now()},other-{index}.tif" for index in range(8)]
    lab.ingest_cases(*rows, header=SLIDE_CASES, cohort="calibration")

    assert len(inputs.find_training_patients(patient_ids[:4])) == 3
    assert inputs.find_training_patients(patient_ids[4:]) == []
    with pytest.raises(CaselockError, match=r"segmenter or detector was trained on: 3 \(P"):
        lab.lock("pcr")


def test_blurred_region_sends_new_cases_to_review_and_old_decisions_recompute_unchanged(trained, tmp_path):
    weights = json.dumps(str(trained.segmenter.weights))
    lab = create_study(tmp_path, f"segmenter = {weights}", "min_tumour_mm2 = 0.05")
    biopsy = draw_biopsy(7, size_um=1000, mpp=1)
    biopsy.image[250:510, 250:510] = cv2.GaussianBlur(biopsy.image, (0, 0), 6)[250:510, 250:510]
    biopsy.save(lab.root / "slides" / "blurred.tif")
    inputs = BiomarkerInputs.from_settings(lab.study.get_endpoint("pcr").biomarkers, lab.study.context)
    cases, columns = (
        pl.DataFrame({"slides": ["blurred.tif"], "mpp": [None]}),
        lab.study.scorers["pcr"].columns,
    )

    [new] = inputs.measure_cases(cases, columns).to_dicts()
    old_details = json.dumps({"slides": json.loads(new["details"])["slides"]})
    recomputed, old = (
        inputs.measure_cases(cases.with_columns(details=pl.lit(details)), columns).row(0, named=True)
        for details in (new["details"], old_details)
    )

    assert "out of focus" in new["failure"]
    assert recomputed == new
    assert (old["failure"], new["ctils"], 0 < old["ctils"] < 1) == (None, None, True)


def test_new_decisions_read_nested_outlines_and_old_decisions_recompute_without_them(tmp_path):
    lab = create_study(tmp_path, "min_tumour_mm2 = 0.01")
    squares = [("Tumor", 0, 40), ("Immune cells", 40, 10), ("Stroma", 0, 100), ("Tumor", 60, 20)]
    features = build_features(
        (name, [[x, 0], [x + side, 0], [x + side, side], [x, side]]) for name, x, side in squares
    )
    features[2]["properties"]["childObjects"] = [features.pop()]
    (lab.root / "slides" / "nested.geojson").write_text(json.dumps(features))
    inputs = BiomarkerInputs.from_settings(lab.study.get_endpoint("pcr").biomarkers, lab.study.context)
    cases = pl.DataFrame({"slides": ["nested.geojson"], "mpp": [10.0]})

    def measure_details(**details):
        return json.loads(inputs.measure_cases(cases.with_columns(**details), [])["details"][0])

    [file] = inputs.measurer.finder.find_all(cases.row(0, named=True))
    settings = inputs.settings.model_dump(
        mode="json", include={*Definitions.model_fields, "classes", "mpp", "force_mpp", "mitoses_mpp"}
    )
    old_record = {"sha256": file.sha256, "features": digest_values([2, file.sha256, 10.0, {}, settings])}
    old = measure_details(details=pl.lit(json.dumps({"slides": [old_record]})))
    new = measure_details()

    assert [details["biomarkers"]["tumour_mm2"] for details in (old, new)] == pytest.approx([0.16, 0.2])
    assert old["slides"] == [old_record]
    assert measure_details(details=pl.lit(json.dumps(new))) == new
