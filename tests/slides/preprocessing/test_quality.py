"""Every way in which a slide goes to review, with its reason."""

import cv2
import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st

from caselock.schemas.slides import Tiling
from caselock.slides.preprocessing.inspection import inspect_slide
from caselock.slides.pyramid import write_pyramid
from tests.slides.files import (
    get_chunk_range,
    get_drawing,
    get_review_reason,
    overwrite_bytes,
    write_aperio,
    write_dicom,
)

WRITERS = {
    "aperio": lambda path: write_aperio(path, get_drawing()),
    "pyramid": lambda path: write_pyramid(path, get_drawing(), 0.5),
    "raw": lambda path: tifffile.imwrite(
        path, get_drawing(), resolution=(2e4, 2e4), resolutionunit="centimeter"
    ),
    "dicom": lambda path: write_dicom(path, get_drawing(), standard=True, jpeg=True),
    "loose dicom": lambda path: write_dicom(path, get_drawing()),
}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    """The content of each kind of file, which is usable as it was written."""
    directory = tmp_path_factory.mktemp("originals")
    for kind, write in WRITERS.items():
        write(directory / kind)
        assert get_review_reason(directory / kind) is None
    return {kind: (directory / kind).read_bytes() for kind in WRITERS}, tmp_path_factory.mktemp("damaged")


def write_and_get_reason(tmp_path, image, mpp=0.5, **tiling):
    write_pyramid(tmp_path / "s.tif", np.ascontiguousarray(image), mpp)
    return get_review_reason(tmp_path / "s.tif", **tiling)


@pytest.mark.parametrize(
    ("fields", "options", "reason"),
    [
        ("AppMag = 20", {}, "missing"),
        ("MPP = 0", {}, "missing"),
        ("MPP = nan", {}, "missing"),
        ("Date = 1", {"resolution": (96, 96), "resolutionunit": "inch"}, "missing"),
        ("AppMag = 40|MPP = 0.5", {}, "contradictory (0.5 um/px at 40x)"),
        ("AppMag = 10|MPP = 0.25", {}, "contradictory"),
        ("MPP = 0.5", {"resolution": (4e4, 4e4), "resolutionunit": "centimeter"}, "0.25 in the TIFF tags"),
        ("Date = 1", {"resolution": (2e4, 4e4), "resolutionunit": "centimeter"}, "across"),
        ("MPP = 2", {}, "too coarse"),
    ],
)
def test_a_doubtful_resolution_unless_the_user_gives_it(tmp_path, fields, options, reason):
    path = write_aperio(tmp_path / "s.svs", get_drawing(), fields, **options)
    assert reason in get_review_reason(path)
    assert get_review_reason(path, mpp=0.5) is None


def test_no_tissue(tmp_path):
    image = np.full((1024, 1024, 3), 240, np.uint8)
    assert write_and_get_reason(tmp_path, image) == "no stained tissue was found"
    image[500:620, 500:620] = get_drawing()[500:620, 500:620]
    assert write_and_get_reason(tmp_path, image) == "no stained tissue was found"
    image[:, 300:700] = (30, 150, 110)
    assert write_and_get_reason(tmp_path, image) == "no stained tissue was found, only ink"


def restain_drawing(nuclei, rest):
    density = (243.0 - get_drawing()).clip(0) / 160
    return (
        (243 - density[..., :1] * (243 - np.array(nuclei)) - density[..., 1:2] * rest)
        .clip(0)
        .astype(np.uint8)
    )


@pytest.mark.parametrize(
    "image",
    [
        lambda: restain_drawing((130, 80, 40), (30, 25, 10)),  # brown chromogen
        lambda: restain_drawing((110, 130, 185), (40, 32, 10)),  # its counterstain alone
        lambda: (255 - get_drawing()) // 2 * np.array([0, 1, 1], np.uint8),  # fluorescence
        lambda: get_drawing()[..., [1, 1, 1]],
    ],
)
def test_other_stains(tmp_path, image):
    assert write_and_get_reason(tmp_path, image()).startswith("not an H&E slide")


def test_a_black_surround_is_not_fluorescence(tmp_path):
    assert write_and_get_reason(tmp_path, np.pad(get_drawing(), ((0, 2048), (0, 1024), (0, 0)))) is None


def test_blur_over_all_or_much_of_the_tissue(tmp_path):
    blurred = cv2.GaussianBlur(get_drawing(), (0, 0), 4)
    half = np.hstack([get_drawing()[:, :512], blurred[:, 512:]])
    assert "blurred: 100%" in write_and_get_reason(tmp_path, blurred)
    assert "blurred" in write_and_get_reason(tmp_path, half)
    assert write_and_get_reason(tmp_path, half, max_blurred=0.7) is None


def test_tissue_so_blurred_that_it_is_featureless_counts_as_blurred(tmp_path):
    image = np.tile(get_drawing()[256:768, 256:768], (2, 2, 1))
    image[:512] = cv2.GaussianBlur(image, (0, 0), 40)[:512]
    assert "blurred: 50%" in write_and_get_reason(tmp_path, image)


def smear_image(image, length, degrees):
    line = np.zeros((length, length), np.float32)
    line[length // 2] = 1
    line = cv2.warpAffine(line, cv2.getRotationMatrix2D((length // 2,) * 2, degrees, 1), line.shape)
    return cv2.filter2D(image, -1, line / line.sum())


@pytest.mark.parametrize(("length", "degrees"), [(15, 0), (15, 55), (61, 90)])
def test_blur_in_one_direction(tmp_path, length, degrees):
    assert "blurred" in write_and_get_reason(tmp_path, smear_image(get_drawing(), length, degrees))


@pytest.mark.parametrize(
    ("ink", "hides"),
    [(np.s_[:, 850:1200], True), (np.s_[:, 2000:2400], False), (np.s_[300:1700, 300:400], False)],
    ids=["across the tissue", "on the glass beside it", "along its margin"],
)
def test_ink_is_a_caution_only_where_it_hides_tissue(tmp_path, ink, hides):
    image = np.pad(
        np.tile(get_drawing()[280:740, 280:740], (3, 3, 1)),
        [(334, 800), (334, 800), (0, 0)],
        constant_values=243,
    )
    image[ink] = (30, 150, 110)
    write_pyramid(tmp_path / "s.tif", image, 0.5)
    inspection = inspect_slide(tmp_path / "s.tif", Tiling())
    assert (inspection.review_reason, bool(inspection.caution)) == (None, hides)


def draw_two_fragments(side_px):
    """Return a large fragment and a separate one of `side_px`, with a view of the second."""
    tissue = np.tile(get_drawing()[280:740, 280:740], (5, 5, 1))
    image = np.full((2304, 3840, 3), 243, np.uint8)
    image[:2048, :2048] = tissue[:2048, :2048]
    fragment = image[512 : 512 + side_px, 2816 : 2816 + side_px]
    fragment[:] = tissue[:side_px, :side_px]
    return image, fragment


def get_caution(tmp_path, image, mpp=0.5, **tiling):
    write_pyramid(tmp_path / "s.tif", image, mpp)
    inspection = inspect_slide(tmp_path / "s.tif", Tiling(**tiling))
    assert inspection.review_reason is None
    return inspection.caution


def test_a_small_blurred_fragment_is_a_caution(tmp_path):
    image, fragment = draw_two_fragments(256)
    assert get_caution(tmp_path, image) is None
    fragment[:] = cv2.GaussianBlur(fragment, (0, 0), 4)
    assert get_caution(tmp_path, image) == "0.02 mm2 of tissue (2%) is out of focus"
    assert get_caution(tmp_path, image, max_blurred=1) is None


@pytest.mark.parametrize(
    ("corners", "expected"),
    [
        ([(2, 2)], None),
        ([(2, 2), (2, 3), (3, 2), (3, 3)], "0.07 mm2"),
        ([(1, 1), (1, 3), (1, 5), (3, 1), (3, 3), (3, 5)], "0.10 mm2"),
    ],
    ids=["one tile", "connected", "scattered"],
)
def test_blur_within_a_fragment_is_a_caution_above_the_limits(tmp_path, corners, expected):
    image, _ = draw_two_fragments(600)
    for row, column in corners:
        tile = image[256 * row : 256 * row + 256, 256 * column : 256 * column + 256]
        tile[:] = cv2.GaussianBlur(tile, (0, 0), 4)
    caution = get_caution(tmp_path, image)
    assert (caution and caution[:8]) == expected


@pytest.mark.parametrize("colour", [(30, 150, 110), (30, 60, 190), (205, 20, 25), (25, 25, 30)])
def test_a_fragment_wholly_under_ink_is_a_caution(tmp_path, colour):
    image, _ = draw_two_fragments(512)
    region = image[312:1224, 2616:3528]
    region[:] = region * (np.array(colour) / 243)
    assert "ink may hide" in get_caution(tmp_path, image)
    assert get_caution(tmp_path, image, max_inked=1) is None


def inspect_image(tmp_path, image, **tiling):
    write_pyramid(tmp_path / "s.tif", image, 0.5)
    return inspect_slide(tmp_path / "s.tif", Tiling(**tiling))


def test_the_scored_fraction_excludes_blurred_tissue(tmp_path):
    image, fragment = draw_two_fragments(1024)
    sharp_fraction = inspect_image(tmp_path, image).scored_fraction
    assert sharp_fraction > 0.97  # the mask's rim lies outside the tiles
    fragment[:] = cv2.GaussianBlur(fragment, (0, 0), 4)
    assert inspect_image(tmp_path, image).scored_fraction == pytest.approx(0.8 * sharp_fraction, abs=0.005)


@pytest.mark.parametrize("colour", [(128, 40, 50), (100, 20, 35), (165, 55, 60), (0, 0, 0)])
def test_dark_ink_from_the_border_across_the_tissue_is_excluded_with_a_caution(tmp_path, colour):
    image = np.full((1024, 1536, 3), 243, np.uint8)
    image[:, :1024] = np.tile(get_drawing()[280:740, 280:740], (3, 3, 1))[:1024, :1024]
    image[384:640] = colour
    inspection = inspect_image(tmp_path, image)
    assert inspection.caution.startswith("ink hides")
    assert inspection.tissue_mm2 == pytest.approx(0.75 * 0.512**2, rel=0.1)
    assert inspection.scored_fraction == pytest.approx(0.75, abs=0.06)
    assert inspect_image(tmp_path, image, tissue_version=1).caution.startswith("ink")


@pytest.mark.parametrize("row_count", [1024, 700], ids=["glass margin", "edge through tissue"])
def test_a_black_unscanned_area_is_not_ink(tmp_path, row_count):
    image = np.pad(get_drawing()[:row_count], ((500, 1000), (300, 900), (0, 0)))
    inspection = inspect_image(tmp_path, image)
    assert (inspection.review_reason, inspection.caution) == (None, None)
    assert inspection.ink_mm2 < 0.005


def test_tissue_too_sparse_for_tiles_is_a_caution(tmp_path):
    image = np.full((4096, 4096, 3), 243, np.uint8)
    for y, x in np.ndindex(16, 16):
        image[256 * y :, 256 * x :][96:128, 96:128] = get_drawing()[500:532, 500:532]
    image[:1024, :1024] = get_drawing()
    assert "lies outside the tiles" in get_caution(tmp_path, image)


@pytest.mark.parametrize(
    "name", ["CMU-1-Small-Region.svs", "OS-1-detail.ome.tif", "tcga-cr-7395-01a-01-ts1.svs"]
)
def test_clean_real_slides_get_no_caution(shared_data, name):
    inspection = inspect_slide(shared_data / "slides/wsi_formats" / name, Tiling(), 0.5)
    assert (inspection.review_reason, inspection.caution) == (None, None)


def test_pale_stain_is_not_blur(tmp_path):
    assert write_and_get_reason(tmp_path, (243 - (243.0 - get_drawing()) / 5).astype(np.uint8)) is None


@pytest.mark.parametrize("name", ["1008", "1015"])
def test_real_tissue_passes_until_it_is_blurred(tmp_path, shared_data, name):
    image = cv2.imread(str(shared_data / f"slides/bcss/images/{name}.jpg"), cv2.IMREAD_COLOR_RGB)[
        :1536, :1536
    ]
    assert write_and_get_reason(tmp_path, image, 0.25) is None
    assert "blurred" in write_and_get_reason(tmp_path, cv2.GaussianBlur(image, (0, 0), 6), 0.25)
    assert "blurred" in write_and_get_reason(tmp_path, smear_image(image, 31, 20), 0.25)


@pytest.mark.parametrize(
    "options", [{}, *({"compression": codec, "compressionargs": {}} for codec in ("zlib", 33005))]
)
def test_a_corrupt_tile(tmp_path, options):
    path = write_aperio(tmp_path / "s.svs", get_drawing(), **options)
    (offset, size), original = get_chunk_range(path, 12), path.read_bytes()
    for start, end, byte in [(0, 1, 0), (0.5, 1, 0), (0.4, 0.6, 0), (0.5, 0.52, 255)]:
        path.write_bytes(original)
        overwrite_bytes(path, offset + int(start * size), bytes([byte]) * int((end - start) * size))
        assert get_review_reason(path) == "the slide has a corrupt tile near x=480, y=480", (start, end)


@pytest.mark.parametrize(
    ("index", "reason"), [(12, "the slide has a missing tile near x=480, y=480"), (0, None)]
)
def test_a_missing_tile_is_an_error_only_under_tissue(tmp_path, index, reason):
    path = write_aperio(tmp_path / "s.svs", get_drawing())
    with tifffile.TiffFile(path, mode="r+") as tiff:
        counts = tiff.pages[0].tags["TileByteCounts"]
        counts.overwrite(
            [0 if tile_index == index else count for tile_index, count in enumerate(counts.value)]
        )
    assert get_review_reason(path) == reason


def test_a_missing_strip_is_not_read_as_glass(tmp_path):
    tifffile.imwrite(tmp_path / "s.tif", get_drawing(), compression="zlib", rowsperstrip=512)
    with tifffile.TiffFile(tmp_path / "s.tif", mode="r+") as tiff:
        counts = tiff.pages[0].tags["StripByteCounts"]
        counts.overwrite([counts.value[0], 0])
    assert get_review_reason(tmp_path / "s.tif", 0.5) == "the slide has a missing strip near y=512"


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize("fraction", [0.001, 0.3, 0.93, 0.999])
def test_a_truncated_file(tmp_path, originals, kind, fraction):
    path, data = tmp_path / "slide", originals[0][kind]
    path.write_bytes(data[: int(fraction * len(data))])
    assert "truncated" in get_review_reason(path)


@pytest.mark.parametrize(
    "name", ["CMU-1-Small-Region.svs", "test3-TRITC.ndpi", "small_dicom.dcm", "OS-1-detail.ome.tif"]
)
@pytest.mark.parametrize("fraction", [0.3, 0.9])
def test_a_truncated_real_file(tmp_path, shared_data, name, fraction):
    data = (shared_data / "slides/wsi_formats" / name).read_bytes()
    (tmp_path / name).write_bytes(data[: int(fraction * len(data))])
    assert "truncated" in get_review_reason(tmp_path / name)


def test_missing_empty_and_unknown_files_are_refused(tmp_path):
    (tmp_path / "empty.svs").touch()
    (tmp_path / "text.svs").write_text("case_id,slide\n")
    assert get_review_reason(tmp_path / "absent.svs") == "the slide file is missing"
    assert get_review_reason(tmp_path / "empty.svs") == "the slide file is empty"
    assert get_review_reason(tmp_path / "text.svs") == "the file is not a slide in a known format"


@settings(max_examples=50)
@given(
    kind=st.sampled_from(list(WRITERS)),
    edits=st.dictionaries(st.integers(0, 700), st.integers(0, 255), max_size=4),
)
def test_a_damaged_header_never_crashes_or_names_the_file(originals, kind, edits):
    data, path = bytearray(originals[0][kind]), originals[1] / "Jane Doe"
    for offset, byte in edits.items():
        data[offset] = byte
    path.write_bytes(data)
    assert "Doe" not in (get_review_reason(path) or "")
