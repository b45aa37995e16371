import json
from dataclasses import replace

import numpy as np
import pytest
import segmentation_models_pytorch as smp
import torch
from PIL import Image
from safetensors.torch import save_file

from caselock.demos.biomarker_data import write_detector_table
from caselock.errors import CaselockError, IntegrityError, UnusableSlideError
from caselock.schemas.biomarkers import Definitions
from caselock.schemas.segmentation import Card, DetectorTraining, SegmenterTraining
from caselock.slides.biomarkers import Mask, Tissue, measure
from caselock.slides.biomarkers.bitmaps import Box
from caselock.slides.biomarkers.mitoses import Marks
from caselock.slides.digests import digest_files
from caselock.slides.reading import open_slide
from caselock.slides.segmentation import detector_training
from caselock.slides.segmentation.detecting import (
    MarkedImage,
    Peaks,
    detect_mitoses,
    match_detections,
    score_detector,
    select_all_pixels,
)
from caselock.slides.segmentation.generated import draw_biopsy
from caselock.slides.segmentation.network import Network
from caselock.slides.segmentation.segmenter_training import train_segmenter
from caselock.slides.segmentation.segmenting import AnnotatedImage, score_segmenter, segment
from caselock.slides.segmentation.tiling import make_tile_grid, run_tiles
from caselock.slides.segmentation.views import View

TINY = {"encoder": "test_resnet", "pretrained": False, "depth": 2, "width": 4, "batch": 2, "patch_px": 32}


@pytest.fixture(scope="module")
def biopsy_and_path(tmp_path_factory):
    biopsy = draw_biopsy(50, 0.4, 150)
    biopsy.save(path := tmp_path_factory.mktemp("drawn") / "new.tif")
    return biopsy, path


def test_a_segmenter_learns_from_sparse_annotations_and_is_scored_on_other_patients(trained, cli):
    result = trained.segmenter.result

    assert (result["trained_images"], result["images"]) == (3, 1)
    assert result["dice"]["tumour"] > 0.9
    assert min(result["dice"]["stroma"], result["dice"]["lymphocytes"]) > 0.7
    assert "Generated" in result["data_note"]
    output = cli(
        "slides", "segmenter", "evaluate", trained.segmenter.table, "--weights", trained.segmenter.weights
    )
    assert "Left out 3 images of patients that it was trained on" in output
    assert f"{result['dice']['tumour']:.3f}" in output


def test_other_images_of_training_patients_are_not_scored(trained, biopsy_and_path, cli, tmp_path):
    """Three of P0 to P3 were trained on. They are recognised by identifier, or by one of their images."""
    Image.fromarray(biopsy_and_path[0].classes).save(tmp_path / "new.png")
    stems = [trained.segmenter.table.with_name(f"tissue-{index}") for index in range(2)]
    by_image = [*(f"{stem}.tif,{stem}.png,Q" for stem in stems), f"{biopsy_and_path[1]},new.png,q"]
    by_identifier = [f"{biopsy_and_path[1]},new.png,p{index}" for index in range(4)]
    command = "slides", "segmenter", "evaluate", tmp_path / "table.csv", "--json"
    for rows in (by_image, by_identifier):
        (tmp_path / "table.csv").write_text("\n".join(["image,annotation,patient_id", *rows]))
        assert cli(*command, "--weights", trained.segmenter.weights)["left_out_images"] == 3


def test_python_training_records_images_and_patients_and_scoring_rejects_them(
    trained, biopsy_and_path, tmp_path
):
    mask, marks = (
        Mask.from_array(biopsy_and_path[0].classes, 0.5),
        Marks(biopsy_and_path[0].mitoses, biopsy_and_path[0].hard_negatives),
    )
    other_path = trained.segmenter.table.with_name("tissue-0.tif")
    with open_slide(biopsy_and_path[1]) as slide, open_slide(other_path) as other_slide:
        example = AnnotatedImage.from_mask(slide, mask, "0004711933")
        network = train_segmenter([example], SegmenterTraining(**TINY, steps=2, mpp=4))
        for leaked in (
            AnnotatedImage.from_mask(slide, mask),
            AnnotatedImage.from_mask(other_slide, mask, "4711933"),
        ):
            with pytest.raises(CaselockError, match="1 of 1 images are of patients that the segmenter"):
                score_segmenter(network, [leaked])
        assert score_segmenter(network, [AnnotatedImage.from_mask(other_slide, mask, "4711934")]).images == 1
        with pytest.raises(CaselockError, match="patients that the detector was trained on"):
            score_detector(
                Network.load(trained.detector.weights, "detector"),
                [MarkedImage(slide, marks, patient_id=f"P{index}") for index in range(2)],
            )
    network.save(weights := tmp_path / "weights.safetensors")

    assert network.card.trained_on == (digest_files([biopsy_and_path[1]]),)
    assert "Generated" in network.card.data_note
    assert b"4711933" not in weights.read_bytes()


def test_dice_and_the_confusion_matrix_agree_with_scikit_learn(trained, biopsy_and_path):
    from sklearn.metrics import confusion_matrix, f1_score

    network, truth = (
        Network.load(trained.segmenter.weights, "segmenter"),
        biopsy_and_path[0].classes[2::4, 2::4],
    )
    with open_slide(biopsy_and_path[1]) as slide:
        scores = score_segmenter(network, [AnnotatedImage.from_mask(slide, Mask.from_array(truth, 1))])
        logits = network.predict_logits(View.from_slide(slide, 2).read_pixels(Box(-64, -64, 544, 544)))[
            :, 64:464, 64:464
        ]

    pairs = truth[truth > 0], logits.argmax(0).numpy()[truth > 0] + 1
    matrix = [list(row.values()) for row in scores.confusion_mm2.values()]
    assert matrix == pytest.approx(confusion_matrix(*pairs) * 4e-6)
    assert list(scores.dice.values()) == pytest.approx(f1_score(*pairs, average=None))


@pytest.mark.parametrize("mpp", [0.25, 0.5, 1.3])
def test_tiled_inference_matches_a_single_pass(biopsy_and_path, mpp):
    torch.manual_seed(0)
    arguments = {"encoder_name": "tu-test_resnet", "encoder_depth": 3, "decoder_channels": [8, 4, 4]}
    arguments["zero_init_last"] = False  # otherwise its residual blocks initially output zero
    network = Network.from_card(
        Card(role="segmenter", arguments=arguments, outputs=("a", "b"), mpp=mpp)
    ).finalise_card()
    with open_slide(biopsy_and_path[1]) as slide:
        view = replace(View.from_slide(slide, mpp), width=150, height=200)
        expected = network.predict_logits(view.read_pixels(Box(-128, -128, 416, 480)))[:, 128:, 128:]

        def compute_max_error(network):
            tiles = list(run_tiles(network, view, make_tile_grid(view, 96), select_all_pixels))
            assert sum(tile.selected.sum() for tile in tiles) == 150 * 200
            parts = ((tile.logits, expected[:, tile.box.y :, tile.box.x :]) for tile in tiles)
            return max((a - b[:, : a.shape[1], : a.shape[2]]).abs().max() for a, b in parts)

        assert compute_max_error(network) < 1e-5
        if mpp == 0.5:  # the check can fail: with a halo of 32 px, the seams show
            assert (
                compute_max_error(replace(network, card=network.card.model_copy(update={"reach_px": 0})))
                > 1e-5
            )


def test_slide_biomarkers_approximate_those_of_the_true_mask(trained, cli, tmp_path):
    networks = "--segmenter", trained.segmenter.weights, "--detector", trained.detector.weights
    biopsy = draw_biopsy(50, 0.4, 400, size_um=440)
    biopsy.save(path := tmp_path / "new.tif")
    definitions, options = Definitions(min_region_mm2=0.01), ["--set", "min_region_mm2=0.01", "--json"]
    truth = measure(Mask.from_array(biopsy.classes, 0.5), biopsy.mitoses, definitions).biomarkers

    result = cli("slides", "biomarkers", path, *networks, "--overlay", tmp_path, *options)

    for name in ("ctils", "ltr", "itr"):
        assert result[name] == pytest.approx(getattr(truth, name), abs=0.15)
    assert result["mtr"] == pytest.approx(truth.mtr, rel=0.4)
    assert "Generated" in result["data_note"]
    outlines = json.loads((tmp_path / "new.overlay.geojson").read_text())["features"]
    [marks] = (
        feature for feature in outlines if feature["properties"]["classification"]["name"] == "Mitosis"
    )
    assert match_detections(np.array(marks["geometry"]["coordinates"]) / 2, biopsy.mitoses / 2).mean() > 0.7

    Image.new("RGB", (900, 900), "white").save(blank := tmp_path / "blank.png")
    files = cli(
        "slides",
        "segment",
        path,
        blank,
        *networks,
        "--mpp",
        0.5,
        "-o",
        tmp_path / "masks",
        "--json",
        exit_code=1,
    )
    written, refused = files["slides"]
    remeasured = cli("slides", "biomarkers", written["mask"], "--mitoses", written["mitoses"], *options)
    assert [remeasured[name] for name in ("ctils", "mtr")] == pytest.approx([result["ctils"], result["mtr"]])
    assert "no stained tissue" in refused["review_reason"]


def test_the_detector_finds_mitoses_at_40x_and_on_enlarged_20x(trained, cli, tmp_path):
    table = write_detector_table(tmp_path, [60, 61], mpp=0.5)
    at_20x = cli("slides", "detector", "evaluate", table, "--weights", trained.detector.weights, "--json")

    for scores in (trained.detector.result, at_20x):
        assert scores["mitoses"] >= 4
        assert min(scores["precision"]["estimate"], scores["recall"]["estimate"]) >= 0.75
        assert scores["look_alikes_detected"] <= scores["look_alikes"] / 4


def test_detector_searches_only_tumour_and_is_independent_of_tile_size(trained, biopsy_and_path, monkeypatch):
    network, input_sizes = Network.load(trained.detector.weights, "detector"), []
    codes = np.full((400, 400), Tissue.STROMA, np.uint8)
    codes[130:230, 120:220] = Tissue.TUMOUR
    forward = Network.forward
    monkeypatch.setattr(
        Network,
        "forward",
        lambda self, tiles: input_sizes.append(tiles[0, 0].numel()) or forward(self, tiles),
    )
    with open_slide(biopsy_and_path[1]) as slide:
        detections = detect_mitoses(slide, Mask.from_array(codes, 2), network, 2048)
        assert sum(input_sizes) < 3200**2 / 8
        assert np.array_equal(detections, detect_mitoses(slide, Mask.from_array(codes, 2), network, 416))
    with open_slide(biopsy_and_path[1], 1.0) as slide, pytest.raises(UnusableSlideError, match="too coarse"):
        detect_mitoses(slide, Mask.from_array(codes, 2), network)

    assert len(detections) >= 2
    assert (codes[tuple(detections.astype(int).T[::-1])] == Tissue.TUMOUR).all()


def test_matching_is_one_to_one_and_maximal():
    marks = np.array([[0.0, 0], [10, 0]])
    assert match_detections(np.array([[4.0, 0], [-5, 0]]), marks).all()
    assert match_detections(np.array([[0.0, 0], [0, 1], [0, 40]]), marks).sum() == 1


def test_false_detections_become_training_examples(biopsy_and_path, monkeypatch):
    centres, patch_around = [], detector_training.sample_patch_box
    peaks = Peaks(np.array([[100.0, 100], [700, 300]]), np.array([3.0, 2]))
    monkeypatch.setattr(detector_training, "find_peaks", lambda *_, **__: peaks)
    monkeypatch.setattr(
        detector_training, "sample_patch_box", lambda *a: centres.append(a[1:3]) or patch_around(*a)
    )
    marks = Marks(np.array([[200.0, 202]]), np.array([[50.0, 60]]))
    with open_slide(biopsy_and_path[1]) as slide:
        settings = DetectorTraining(**TINY | {"batch": 16}, steps=4, mining_rounds=1)
        detector_training.train_detector([MarkedImage(slide, marks)], settings)

    assert {(400, 404), (100, 120)} <= set(centres[:32])
    assert (2800, 1200) in set(centres[32:]) - set(centres[:32])
    assert (400, 400) not in centres


def test_training_is_deterministic_and_a_segmenter_without_lymphocytes_is_rejected(
    biopsy_and_path, cli, tmp_path
):
    mask = Mask.from_array(np.where(biopsy_and_path[0].classes > 2, 0, biopsy_and_path[0].classes), 0.5)
    with open_slide(biopsy_and_path[1]) as slide:
        settings = SegmenterTraining(**TINY, steps=3, mpp=4)
        first, second = (train_segmenter([AnnotatedImage.from_mask(slide, mask)], settings) for _ in range(2))
        with pytest.raises(UnusableSlideError, match="do not fit"):
            AnnotatedImage.from_mask(slide, Mask.from_array(biopsy_and_path[0].classes[:1000], 0.5))
    first.save(weights := tmp_path / "weights.safetensors")

    assert first.card.probe == second.card.probe
    assert "has not learnt lymphocytes" in cli(
        "slides", "biomarkers", biopsy_and_path[1], "--segmenter", weights, exit_code=1
    )
    assert "not a detector" in cli(
        "slides", "segment", biopsy_and_path[1], "--segmenter", weights, "--detector", weights, exit_code=1
    )
    replace(first, card=first.card.model_copy(update={"mean": (0, 0, 0)})).save(weights)
    with pytest.raises(IntegrityError, match="does not give the output"):
        Network.load(weights, "segmenter")


def test_imported_weights_match_the_source_model(biopsy_and_path, cli, tmp_path):
    torch.manual_seed(0)
    source_model = smp.Linknet("tu-test_resnet", encoder_weights=None, classes=4).eval()
    source_model.save_pretrained(tmp_path / "saved")
    command = (
        "slides",
        "segmenter",
        "import",
        tmp_path / "saved",
        "--mpp",
        4,
        "--mean",
        0,
        0,
        0,
        "--std",
        1,
        1,
        1,
    )
    out = tmp_path / "own.safetensors"

    assert "do not fit" in cli(*command, "--outputs", "tumour,stroma", "-o", out, exit_code=1)
    cli(*command, "--outputs", "Immune cells,tumor,stroma,tumor", "-o", out)
    assert "exists" in cli(*command, "--outputs", "tumour", "-o", out, exit_code=1)

    with open_slide(biopsy_and_path[1]) as slide:
        actual = segment(slide, Network.load(out, "segmenter")).read_classes(Box(0, 0, 200, 200))
        image = (
            torch.from_numpy(View.from_slide(slide, 4).read_pixels(Box(-384, -384, 992, 992))).permute(
                2, 0, 1
            )
            / 255
        )
    expected = np.array([3, 1, 2, 1])[source_model.predict(image[None])[0, :, 384:584, 384:584].argmax(0)]
    assert (actual > 0).mean() > 0.5
    assert (actual == expected)[actual > 0].mean() > 0.999


def test_one_channel_state_dict_is_imported_and_a_pickle_is_rejected(biopsy_and_path, cli, tmp_path):
    source_model = smp.Unet("tu-test_resnet", 2, None, decoder_channels=[4, 4])
    save_file(source_model.state_dict(), state_dict_path := tmp_path / "bare.safetensors")
    torch.save(source_model.state_dict(), pickled := tmp_path / "weights.pt")
    options = ["--mpp", 0.25, "--outputs", "mitosis", "--encoder", "tu-test_resnet", "-o", tmp_path / "own"]
    options += ["--argument", "encoder_depth=2", "--argument", "decoder_channels=[4,4]", "--threshold", 0.001]

    assert "pickles" in cli("slides", "detector", "import", pickled, *options, exit_code=1)
    checkpoint = "--argument", f"checkpoint_path={pickled}"
    assert "may not name a checkpoint" in cli(
        "slides", "detector", "import", state_dict_path, *options, *checkpoint, exit_code=1
    )
    assert "segmenter import" in cli(
        "slides", "segment", biopsy_and_path[1], "--segmenter", state_dict_path, exit_code=1
    )
    assert "None come with" in cli(
        "slides", "segment", biopsy_and_path[1], "--segmenter", tmp_path / "no", exit_code=1
    )
    cli("slides", "detector", "import", state_dict_path, *options)
    with open_slide(biopsy_and_path[1]) as slide:
        assert len(
            detect_mitoses(
                slide, Mask.from_array(np.ones((50, 50)), 2), Network.load(tmp_path / "own", "detector")
            )
        )


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_gpu_segmentation_matches_cpu(trained, biopsy_and_path):
    with open_slide(biopsy_and_path[1]) as slide:
        masks = [
            segment(slide, Network.load(trained.segmenter.weights, "segmenter", device))
            for device in ("cpu", "cuda")
        ]
    assert (masks[0].subsample_pixels(1) == masks[1].subsample_pixels(1)).mean() > 0.999
