from dataclasses import replace

import cv2
import numpy as np
import pytest

from caselock.schemas.slides import Tiling
from caselock.slides.formats.source import shrink_image
from caselock.slides.preprocessing.tiles import find_tiles
from caselock.slides.preprocessing.tissue import find_hidden_tissue, find_tissue
from caselock.slides.pyramid import write_pyramid
from caselock.slides.reading import open_slide
from tests.slides.files import get_drawing


def draw_glass(colour=(243, 243, 243)):
    return np.full((400, 400, 3), colour, np.uint8)


def draw_tissue(pallor=0.0):
    """Return a 256 um square of tissue at 8 um/px, faded by the fraction `pallor`."""
    return (243 - (243.0 - shrink_image(get_drawing()[256:768, 256:768], 16)) * (1 - pallor)).astype(np.uint8)


def test_pale_tissue_is_detected_beside_dark_tissue():
    overview = draw_glass()
    overview[:200, :200] = np.tile(draw_tissue(), (7, 7, 1))[:200, :200]
    overview[300:332, 300:332] = draw_tissue(pallor=0.85)
    tissue_mask = find_tissue(overview, 8).tissue
    assert tissue_mask[300:332, 300:332].mean() > 0.95
    assert tissue_mask.sum() <= 200**2 + 32**2


def test_fat_is_tissue():
    overview = draw_glass()
    overview[100:301:10, 100:301] = overview[100:301, 100:301:10] = (238, 222, 232)
    assert find_tissue(overview, 8).tissue[100:300, 100:300].all()


@pytest.mark.parametrize("colour", [(255, 255, 255), (240, 231, 238), (236, 234, 220), (205, 205, 210)])
def test_tinted_glass_is_not_tissue(colour):
    overview = draw_glass(colour)
    overview[:, 300:] = 255
    overview[100:132, 100:132] = draw_tissue()
    assert find_tissue(overview, 8).tissue.sum() == 32**2


@pytest.mark.parametrize("ink", [(30, 150, 110), (30, 60, 190), (0, 0, 255), (205, 20, 25), (25, 25, 30)])
def test_pen_marks_are_dropped_with_their_fringes(ink):
    overview, stroke = draw_glass(), np.zeros((400, 400), np.float32)
    overview[:192] = np.tile(draw_tissue(), (6, 13, 1))[:, :400]
    stroke[:, 180:220] = 1
    cover = cv2.GaussianBlur(stroke, (0, 0), 3)[..., None]
    tissue_mask = find_tissue((overview * (1 - cover) + cover * ink).astype(np.uint8), 8).tissue
    assert not tissue_mask[:, 184:216].any()
    assert not tissue_mask[200:].any()
    assert tissue_mask[:192, :170].all()


@pytest.mark.parametrize(
    "colour", [(38, 4, 40), (70, 50, 140), (60, 30, 95), (105, 100, 185), (215, 70, 105)]
)
def test_crowded_nuclei_and_blood_are_not_ink(colour):
    overview = draw_glass()
    overview[100:200, 100:200] = colour
    assert find_tissue(overview, 8).tissue[100:200, 100:200].all()


def test_textured_red_tissue_is_not_ink():
    overview = draw_glass()
    shading = np.random.default_rng(0).uniform(0.9, 1.1, (100, 100, 1))
    overview[100:200, 100:200] = shading * (175, 50, 60)
    assert find_tissue(overview, 8).tissue[100:200, 100:200].all()


def test_a_small_core_far_from_the_rest_gets_its_tiles(tmp_path):
    image = np.full((4096, 4096, 3), 243, np.uint8)
    image[:1024, :1024] = get_drawing()
    image[3500:3700, 3500:3700] = get_drawing()[400:600, 400:600]
    write_pyramid(tmp_path / "s.tif", image, 0.5)
    with open_slide(tmp_path / "s.tif") as slide:
        coords = find_tiles(slide, Tiling()).coords.tolist()
    assert [3584, 3584] in coords
    assert all(max(xy) < 1024 or min(xy) >= 3328 for xy in coords)


@pytest.mark.parametrize(
    ("name", "mpp", "ink", "clear"),
    [
        ("tcga-green-pen", 4, np.s_[30:120, 360:420], np.s_[50:600, 520:740]),
        ("tcga-red-pen", 4, np.s_[200:330, 50:120], np.s_[150:440, 250:460]),
        ("wsi-blue-pen", 16, np.s_[64:69, 156:172], np.s_[75:90, 50:80]),
        ("no-tissue-green-pen", 4, np.s_[:, :], None),
    ],
)
def test_real_pen_marks(shared_data, name, mpp, ink, clear):
    image = cv2.imread(str(shared_data / f"slides/pen_marks/{name}.png"), cv2.IMREAD_COLOR_RGB)
    tissue_mask = find_tissue(image, mpp).tissue
    assert tissue_mask[ink].mean() < 0.02
    assert clear is None or tissue_mask[clear].mean() > 0.97


@pytest.mark.parametrize(
    ("name", "on_tissue"), [("tcga-green-pen", True), ("tcga-red-pen", True), ("no-tissue-green-pen", False)]
)
def test_texture_shows_whether_real_ink_lies_on_tissue(shared_data, name, on_tissue):
    overview = shrink_image(
        cv2.imread(str(shared_data / f"slides/pen_marks/{name}.png"), cv2.IMREAD_COLOR_RGB), 2
    )
    mask = find_tissue(overview, 8)
    hidden, _ = find_hidden_tissue(overview, replace(mask, tissue=np.zeros_like(mask.tissue)), 8)
    fraction = hidden.mean() / mask.ink.mean()
    assert fraction > 0.4 if on_tissue else fraction < 0.01
