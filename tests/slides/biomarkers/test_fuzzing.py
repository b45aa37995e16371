"""Property tests of the mask parsers: any input gives the correct result or an actionable error."""

import io
import json
import re
import zlib
from contextlib import suppress

import numpy as np
import pytest
import shapely
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from PIL.PngImagePlugin import putchunk

from caselock.errors import CaselockError, UnusableSlideError
from caselock.slides.biomarkers import ClassMap, Mask, Tissue, png, polygons, read_mask
from caselock.slides.biomarkers.bitmaps import Box, Grid
from caselock.slides.biomarkers.mitoses import Marks
from caselock.slides.biomarkers.outlines import read_outlines
from caselock.tasks.biomarkers.class_maps import read_class_map

SEEDS = st.integers(0, 10**6)
CODES = np.random.default_rng(0).integers(0, 7, (21, 35), np.uint8)
BYTE_CHANGES = st.lists(
    st.tuples(st.integers(0, 400), st.sampled_from([0, 1, 3, 16, 128, 255])), min_size=1, max_size=3
)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzzed") / "file"


def read_all_classes(mask):
    return mask.read_classes(Box(0, 0, mask.grid.width, mask.grid.height))


def corrupt_bytes(data, changes):
    data = bytearray(data)
    for index, value in changes:
        data[index % len(data)] = value
    return bytes(data)


def encode_png(header, stored):
    file = io.BytesIO()
    for kind, data in ((b"IHDR", header), (b"IDAT", zlib.compress(stored)), (b"IEND", b"")):
        putchunk(file, kind, data)
    return png.SIGNATURE + file.getvalue()


def call_or_get_error(function, *arguments, error_type=UnusableSlideError):
    """Return the result of `function`, or the message of the `error_type` that it raises."""
    try:
        return function(*arguments)
    except error_type as error:
        return str(error)


@given(SEEDS, st.sampled_from([(2, 0), (4, 0), (8, 0), (16, 0), (8, 2), (8, 4), (8, 6)]), st.integers(1, 99))
def test_png_bands_match_pillow_under_every_row_filter(seed, pixel_format, buffer_bytes):
    random = np.random.default_rng(seed)
    header = png._Header(*random.integers(1, 30, 2).tolist(), *pixel_format, 0)
    row_bytes = -(-header.width * header.depth * png._CHANNELS[header.colour] // 8)
    stored = random.integers(0, 256, (header.height, 1 + row_bytes), np.uint8)
    stored[:, 0] %= 5
    expected = np.asarray(Image.open(io.BytesIO(encode_png(png._HEADER.pack(*header), stored.tobytes()))))
    deflated = zlib.compress(stored.tobytes())

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(png, "_DECODE_BUFFER_BYTES", buffer_bytes)
        bands = list(
            png._iter_bands(
                header, (deflated[offset : offset + 7] for offset in range(0, len(deflated), 7)), 8
            )
        )

    assert np.array_equal(np.concatenate(bands), expected // {2: 85, 4: 17}.get(header.depth, 1))


@given(BYTE_CHANGES)
def test_corrupt_png_is_rejected_or_unchanged(path, changes):
    Image.fromarray(CODES).save(path, "png")
    path.write_bytes(corrupt_bytes(path.read_bytes(), changes))
    with suppress(UnusableSlideError):
        assert np.array_equal(read_all_classes(read_mask(path, 1)), CODES)


@given(BYTE_CHANGES)
def test_png_with_any_header_is_rejected_or_matches_whole_image_decoding(path, changes):
    header = corrupt_bytes(png._HEADER.pack(35, 21, 8, 0, 0), changes)
    path.write_bytes(encode_png(header, np.pad(CODES, ((0, 0), (1, 0))).tobytes()))

    result = call_or_get_error(read_mask, path, 1)

    if isinstance(result, str):
        assert header != png._HEADER.pack(35, 21, 8, 0, 0)
        assert "mask" in result
    else:
        expected = np.asarray(Image.open(path)) // {2: 85, 4: 17}.get(header[8], 1)
        assert np.array_equal(read_all_classes(result), read_all_classes(Mask.from_array(expected, 1)))


@given(BYTE_CHANGES, st.sampled_from([{}, {"tile": (16, 16), "compression": "zlib"}, {"rowsperstrip": 8}]))
def test_corrupt_tiff_is_rejected_or_matches_tifffile(path, changes, layout):
    tifffile.imwrite(path, CODES, **layout)
    original = path.read_bytes()
    path.write_bytes(corrupt_bytes(original, changes))

    result = call_or_get_error(read_mask, path, 1)

    if isinstance(result, str):
        assert path.read_bytes() != original
        assert "mask" in result or "truncated" in result
    else:
        with tifffile.TiffFile(path) as file:
            expected = Mask.from_array(file.pages.first.asarray(), 1)
        assert np.array_equal(read_all_classes(result), read_all_classes(expected))


INVALID_VALUES = st.sampled_from(
    [
        None,
        True,
        -1,
        2.5,
        1e300,
        10**400,
        float("nan"),
        "",
        "Point",
        "MultiPolygon",
        [],
        [[]],
        [1],
        [[1, 2]],
        {},
    ]
)


@given(st.lists(st.tuples(SEEDS, INVALID_VALUES), min_size=1, max_size=2))
def test_geojson_with_invalid_values_is_rejected_or_gives_consistent_results(path, changes):
    features = [
        {"type": "Feature", "geometry": json.loads(shapely.to_geojson(shape)), "properties": {"class": name}}
        for name, shape in (("Tumor", shapely.Polygon([(0, 0), (9, 0), (0, 9)])), (None, shapely.Point(1, 1)))
    ]

    def iter_slots(value):
        for key in range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ():
            yield value, key
            yield from iter_slots(value[key])

    for seed, invalid_value in changes:
        slots = list(iter_slots(features))
        container, key = slots[seed % len(slots)]
        container[key] = json.loads(json.dumps(invalid_value))
    path.write_text(json.dumps(features))

    marks = call_or_get_error(Marks.from_annotations, path)
    mask = call_or_get_error(read_outlines, path, 1, ClassMap.from_spec(), 8)

    if isinstance(marks, str):
        assert re.search("GeoJSON|mitos|mark", marks)
    else:
        assert len(marks.mitoses) + len(marks.hard_negatives) <= 2
        assert np.isfinite(marks.mitoses).all()
    if isinstance(mask, str):
        assert re.search("GeoJSON|outline|mask", mask)
    else:
        assert set(np.unique(read_all_classes(mask))) <= {Tissue.BACKGROUND, Tissue.TUMOUR, Tissue.STROMA}
        assert mask.tissue.area_px == np.count_nonzero(read_all_classes(mask))


@given(
    st.lists(st.sampled_from([*'=,;: \n\t"{}[]#²', "1", "-3", "#ff0000", "tumour", "fat", "bcss", "null"]))
)
def test_class_map_is_rejected_with_a_remedy_or_holds_only_named_classes(path, words):
    path.write_text("".join(words), "utf-8")
    for spec in (str(path), "".join(words)):
        result = call_or_get_error(read_class_map, spec, error_type=CaselockError)
        if isinstance(result, str):
            assert result.count("\n") >= 1  # the cause, then the remedy
        elif spec and "bcss" not in words:
            assert {tissue.label for tissue in result.codes.values()} <= set(words)


@given(SEEDS, st.sampled_from([8, 24, 64]))
def test_self_intersecting_and_clipped_polygons_match_shapely(seed, side):
    random = np.random.default_rng(seed)
    rings = [random.uniform(-5, 55, (random.integers(3, 9), 2)) for _ in range(6)]
    grid, order, expected = Grid(45, 50, side), random.permutation(6), np.zeros((50, 45))
    y, x = np.mgrid[:50, :45] + 0.5
    for index in order:
        expected[shapely.contains_xy(shapely.Polygon(rings[index]), x, y)] = index + 1

    block_readers = polygons.Polygons.from_rings([[ring] for ring in rings]).rasterise_blocks(
        grid, np.arange(1, 7), order
    )

    assert np.array_equal(read_all_classes(Mask.from_blocks(grid, block_readers, 1)), expected)


@given(st.sampled_from([8, 16, 64]), st.tuples(*[st.integers(-20, 40)] * 2, *[st.integers(1, 40)] * 2))
def test_bitmap_window_matches_array_slice(side, corners):
    box, bitmap = Box(*corners), Mask.from_array(CODES, 1, block_px=side).tissue
    expected = np.pad(CODES > 0, 80)[80 + box.y :, 80 + box.x :][: box.height, : box.width]
    points = np.argwhere(np.ones_like(expected))[:, ::-1] + box[:2]

    assert np.array_equal(bitmap.read_pixels(box), expected)
    assert np.array_equal(bitmap.contains_points(points), expected.ravel())
