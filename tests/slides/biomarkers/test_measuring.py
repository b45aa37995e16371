import math

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage

from benchmarks.biomarker_reference import compute_reference, dilate_by_distance, dilate_by_opencv_distance
from caselock.errors import UnusableSlideError
from caselock.slides.biomarkers import ClassMap, Definitions, Mask, Tissue, measure, pool, read_mask
from caselock.slides.biomarkers.bitmaps import Box
from caselock.slides.biomarkers.morphology import apply_morphology, dilate_bits, erode_bits
from caselock.slides.biomarkers.regions import select_regions

NAMES = ("ctils", "ltr", "itr", "mtr")


def get_biomarkers(result):
    return {name: getattr(result, name) for name in NAMES}


def draw_boxes(mpp, *boxes, size=(1200, 1200)):
    """Each box is a class, then left, top, right and bottom in micrometres."""
    mask = np.zeros((round(size[1] / mpp), round(size[0] / mpp)), np.uint8)
    for code, *sides in boxes:
        left, top, right, bottom = (round(side / mpp) for side in sides)
        mask[top:bottom, left:right] = code
    return mask


def measure_array(mask, mpp=2, mitoses=None, block_px=256, **definitions):
    return measure(
        Mask.from_array(mask, mpp, block_px=block_px), mitoses, Definitions(**definitions)
    ).biomarkers


@pytest.mark.parametrize("mpp", [0.5, 2])
def test_rings_match_their_closed_forms_whatever_the_block_size(mpp):
    y, x = (np.ogrid[: round(1000 / mpp), : round(1000 / mpp)][axis] * mpp - 499.3 for axis in (0, 1))
    radius = np.hypot(x, y)
    mask = np.select([radius < 300, radius < 320, radius < 400, radius < 480], [1, 2, 3, 2]).astype(np.uint8)
    mitoses = (499.3 + np.array([[0, 0], [0, 275], [-270, 0], [285, 0], [0, 310]])) / mpp

    results = [measure_array(mask, mpp, mitoses, block_px) for block_px in (int(150 / mpp), 1000, 4096)]

    assert get_biomarkers(results[0]) == pytest.approx(
        {
            "ctils": (350**2 - 320**2) / (350**2 - 300**2),
            "ltr": (400**2 - 320**2) / (400**2 - 320**2 + 300**2),
            "itr": 1 - 240**2 / 300**2,
            "mtr": 3 / (math.pi * 0.3**2),
        },
        rel=0.01,
    )
    assert results[0] == results[1] == results[2]


@pytest.mark.parametrize("mpp", [0.5, 2])
@pytest.mark.parametrize(("gap", "bridged"), [(160, True), (240, False)])
def test_closing_joins_regions_under_200_um_apart(mpp, gap, bridged):
    """Lymphocytes fill the gap between two bars. Fat covers the bars' ends, and stroma their outer sides."""
    mask = draw_boxes(
        mpp,
        (5, 0, 0, 1200, 1200),
        (2, 0, 300, 1200, 900),
        (1, 200, 100, 400, 1100),
        (3, 400, 300, 400 + gap, 900),
        (1, 400 + gap, 100, 600 + gap, 1100),
    )
    result = measure_array(mask, mpp, block_px=1024)

    assert result.ctils == pytest.approx(gap / (gap + 100) if bridged else 0.5)


def test_small_regions_form_no_bulk_but_count_as_tumour():
    boxes = (2, 0, 0, 1200, 1200), (3, 700, 0, 1200, 1200), (1, 800, 100, 1100, 400)
    alone = measure_array(draw_boxes(2, *boxes))
    beside_a_large_one = measure_array(draw_boxes(2, *boxes, (1, 100, 100, 500, 350)))

    assert (alone.ctils, alone.tumour_mm2) == (None, pytest.approx(0.09))
    assert "0.1 mm2" in alone.not_evaluable["ctils"]
    assert alone.itr == pytest.approx(1 - (140 / 300) ** 2)
    assert (beside_a_large_one.ctils, beside_a_large_one.tumour_mm2) == (0, pytest.approx(0.19))


def test_core_without_tumour_is_excluded_even_near_tumour():
    first = (2, 0, 0, 500, 600), (3, 0, 0, 100, 600), (1, 140, 100, 500, 500)
    alone, both = measure_array(draw_boxes(2, *first)), draw_boxes(2, *first, (3, 520, 0, 900, 600))

    assert get_biomarkers(measure_array(both)) == get_biomarkers(alone)
    assert (measure_array(both).excluded_cores, measure_array(both).excluded_mm2) == (1, pytest.approx(0.228))
    everything = measure_array(both, all_tissue=True)
    assert all(getattr(everything, name) > getattr(alone, name) for name in NAMES[:3])


def test_pooled_slides_equal_one_concatenated_slide():
    large = draw_boxes(2, (2, 100, 100, 1100, 1100), (1, 200, 200, 1000, 1000), (3, 100, 100, 200, 400))
    small = draw_boxes(2, (3, 100, 100, 700, 700), (1, 200, 200, 600, 600))
    empty = draw_boxes(2, (3, 0, 0, 500, 500))
    slides = [
        measure_array(large, mitoses=[[300, 300]]),
        measure_array(small, mitoses=[]),
        measure_array(empty),
    ]

    concatenated = measure_array(np.hstack([large, empty[:, ::-1], small]), mitoses=[[300, 300]])

    assert get_biomarkers(pool(slides)) == pytest.approx(get_biomarkers(concatenated))
    assert pool(slides).ltr != pytest.approx((slides[0].ltr + slides[1].ltr) / 2, abs=0.05)
    assert pool([slides[0], measure_array(small)]).not_evaluable == {
        "mtr": "mitoses were not given for every slide"
    }


def test_zero_denominator_is_not_evaluable_and_zero_numerator_is_zero():
    for mask in (draw_boxes(2), draw_boxes(2, (3, 0, 0, 500, 500))):
        result = measure_array(mask, mitoses=[[5, 5]])
        assert get_biomarkers(result) == dict.fromkeys(NAMES)
        assert set(result.not_evaluable.values()) == {"there is no tumour"}

    only_tumour = np.ones((1500, 1500), np.uint8)
    assert get_biomarkers(measure_array(only_tumour, mitoses=[])) == {
        "ctils": None,
        "ltr": 0,
        "itr": 0,
        "mtr": 0,
    }
    assert measure_array(only_tumour).mtr is None
    assert (measure_array(only_tumour).scant_tumour, measure_array(only_tumour[:1000]).scant_tumour) == (
        False,
        True,
    )


def test_mitosis_must_lie_within_the_mask_and_20_um_inside_tumour():
    mask = draw_boxes(2, (1, 20, 0, 600, 600), (2, 300, 300, 302, 302))
    mitoses = [[20, 50], [19, 50], [150, 139], [150, 140], [289, 50], [290, 50], [400, 400], [20, 50]]

    measurement = measure(Mask.from_array(mask, 2, block_px=64), mitoses)

    assert measurement.counted_mitoses.tolist() == [[20, 50], [150, 139], [289, 50]]
    assert measurement.biomarkers.excluded_mitoses == 4
    for outside in ([-1, 5], [5, 601]):
        with pytest.raises(UnusableSlideError, match="1 of 1 mitoses lie outside"):
            measure_array(mask, mitoses=[outside])


def sample_blobs(seed, shape, coarse, classes=2):
    noise = np.random.default_rng(seed).random((classes, shape[0] // coarse + 2, shape[1] // coarse + 2))
    return np.argmax([cv2.resize(channel, shape[::-1]) for channel in noise], axis=0).astype(np.uint8)


SHAPES = st.tuples(st.integers(1, 90), st.integers(1, 90))


@given(st.integers(0, 10**6), SHAPES, st.floats(0, 30), st.sampled_from([16, 40, 128]), st.floats(0.3, 4))
def test_morphology_is_exact(seed, shape, radius, block_px, rarity):
    pixels = np.random.default_rng(seed).random(shape) < 10**-rarity * 2
    for image, operation in ((pixels, dilate_bits), (~pixels, erode_bits)):
        bitmap = Mask.from_array(image, 1, block_px=block_px).tissue
        for empty_beyond in (False, True):
            padded = np.pad(image, int(empty_beyond))
            expected = (
                dilate_by_distance(padded, radius)
                if operation is dilate_bits
                else ~dilate_by_distance(~padded, radius)
            )

            result = apply_morphology(bitmap, [(operation, radius)], bitmap.grid.list_keys(), empty_beyond)

            actual = result.read_pixels(Box(0, 0, *shape[::-1]))
            assert np.array_equal(actual, expected[1:-1, 1:-1] if empty_beyond else expected)


@pytest.mark.parametrize("radius", [0, 1, 1.5, 40, 100, 160, 200, 100 / 0.2431, 400])
def test_one_pixel_dilates_to_exactly_the_disk(radius):
    halo = math.ceil(radius / 8) * 8
    y, x = np.ogrid[-halo : halo + 8, -halo : halo + 8]
    pixels = np.pad((x == 0) & (y == 0), halo)

    dilated = np.unpackbits(dilate_bits(np.packbits(pixels, axis=1), radius), axis=1)

    assert np.array_equal(dilated, x**2 + y**2 <= radius**2)


@given(
    st.integers(0, 10**6), SHAPES, st.sampled_from([1, 3, 20]), st.sampled_from([8, 24]), st.integers(0, 30)
)
def test_regions_are_joined_across_blocks(seed, shape, coarse, block_px, min_content_px):
    codes = sample_blobs(seed, shape, coarse, 5) * (sample_blobs(seed + 1, shape, coarse) > 0)
    mask = Mask.from_array(codes, 1, block_px=block_px)
    labels, count = ndimage.label(codes, np.ones((3, 3)))
    is_selected = np.bincount(labels[codes == 1], minlength=count + 1) >= min_content_px

    selection = select_regions(mask.tissue, mask.layers[Tissue.TUMOUR], min_content_px)

    assert np.array_equal(
        selection.bitmap.read_pixels(Box(0, 0, *shape[::-1])), is_selected[labels] & (codes > 0)
    )
    assert (selection.selected_count, selection.rejected_count) == (
        is_selected[1:].sum(),
        (~is_selected[1:]).sum(),
    )


@given(st.integers(0, 10**6), st.sampled_from([7.3, 10, 16]), st.sampled_from([32, 64, 256]))
def test_random_masks_match_the_reference(seed, mpp, block_px):
    codes = np.array([0, 0, 1, 1, 2, 3, 4], np.uint8)[sample_blobs(seed, (100, 131), 25, 7)]
    mitoses = np.unique(np.random.default_rng(seed).integers(0, 100, (30, 2)), axis=0)

    actual = measure_array(codes, mpp, mitoses, block_px)

    expected = compute_reference(codes, mpp, mitoses)
    assert get_biomarkers(actual) == pytest.approx(expected if actual.tumour_mm2 else dict.fromkeys(NAMES))


def test_bcss_masks_match_the_reference(shared_data):
    files = sorted((shared_data / "slides/bcss/class_masks").glob("*.png"))
    assert len(files) == 4
    for file in files:
        codes = np.asarray(Image.open(file))

        actual = measure(read_mask(file, 0.25, ClassMap.from_spec("bcss"))).biomarkers

        assert get_biomarkers(actual) == pytest.approx(
            compute_reference(codes, 0.25, None, dilate_by_opencv_distance)
        )
