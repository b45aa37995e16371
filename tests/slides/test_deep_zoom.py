"""The viewer's tiles show the slide's pixels, in every format, and nothing else."""

import io
import math
from collections import OrderedDict
from itertools import product

import numpy as np
import pytest
import tifffile
from PIL import Image

from caselock.errors import UnusableSlideError
from caselock.slides import deep_zoom
from caselock.slides.deep_zoom import TilePyramid
from caselock.slides.formats.source import shrink_image
from caselock.slides.reading import open_slide
from tests.slides.files import encode_jpeg, get_chunk_range, overwrite_bytes, split_tiles, write_aperio
from tests.slides.formats.test_equivalence import WRITERS, draw_picture


def decode_tile(file):
    """Pillow, like a browser, takes the colour space from the JPEG's own markers."""
    return np.asarray(Image.open(io.BytesIO(file)).convert("RGB"))


def assemble_level(pyramid, level):
    info = pyramid.info
    span = info.tile_px * 2 ** (info.max_level - level)
    columns, rows = (range(math.ceil(side / span)) for side in (info.width, info.height))
    return np.vstack(
        [np.hstack([decode_tile(pyramid.read_tile(level, x, y)) for x in columns]) for y in rows]
    )


def check_levels(slide, picture):
    pyramid = TilePyramid(slide)
    for level in range(pyramid.info.max_level + 1):
        actual = assemble_level(pyramid, level).astype(int)
        expected = shrink_image(picture, 2 ** (pyramid.info.max_level - level))
        assert actual.shape == expected.shape
        assert np.abs(actual - expected).mean() < 6
        assert np.abs(actual[:, -1] - expected[:, -1]).mean() < 15  # neither padding nor a white line
    assert max(actual.shape[:2]) <= pyramid.info.tile_px * 2**level


@pytest.mark.parametrize("writer", WRITERS)
def test_every_level_of_every_format_shows_the_picture(tmp_path, writer):
    picture = draw_picture(0, 640, 512)
    mpp = WRITERS[writer](tmp_path / "slide", [(picture, 0.25), (shrink_image(picture, 4), 1.0)])
    with open_slide(tmp_path / "slide", mpp) as slide:
        check_levels(slide, picture)


@pytest.mark.parametrize("downsamples", [(1,), (1, 3), (1, 4, 16)])
def test_odd_sizes_and_missing_levels_are_filled_in(tmp_path, downsamples):
    picture = draw_picture(1, 2163, 731)
    with open_slide(write_aperio(tmp_path / "a.svs", picture, downsamples=downsamples)) as slide:
        check_levels(slide, picture)


def test_public_slides_match_the_reader(shared_data):
    for name in ("CMU-1-Small-Region.svs", "OS-1-detail.ome.tif", "test3-TRITC.ndpi"):
        with open_slide(shared_data / "slides" / "wsi_formats" / name) as slide:
            pyramid = TilePyramid(slide)
            side = pyramid.info.tile_px
            tile = decode_tile(pyramid.read_tile(pyramid.info.max_level, 1, 1))
            expected = slide.read_scaled(side, side, tile.shape[1], tile.shape[0], 1)
            assert np.abs(tile.astype(int) - expected).mean() < 5


def test_a_stored_jpeg_is_not_recompressed_and_loses_its_metadata(tmp_path):
    picture, comment = draw_picture(0, 640, 512), b"\xff\xfe\x00\x0ePATIENT-0001"
    chunks = (b"\xff\xd8" + comment + encode_jpeg(tile)[2:] for tile in split_tiles(picture, 128).values())
    options = {"shape": picture.shape, "dtype": np.uint8, "tile": (128, 128), "compression": "jpeg"}
    tifffile.imwrite(tmp_path / "a.tif", chunks, photometric="rgb", **options)
    with open_slide(tmp_path / "a.tif") as slide:
        pyramid = TilePyramid(slide)
        file = pyramid.read_tile(pyramid.info.max_level, 3, 3)
    assert b"PATIENT" not in file
    assert file.endswith(encode_jpeg(picture[384:512, 384:512])[-500:])


def test_a_corrupt_tile_is_an_error_and_not_a_grey_square(tmp_path):
    path = write_aperio(tmp_path / "a.svs", draw_picture(0, 768, 768))
    offset, count = get_chunk_range(path, 5)
    overwrite_bytes(path, offset + count // 2, b"\xff\xd9" * 4)
    with open_slide(path) as slide:
        pyramid = TilePyramid(slide)
        assert pyramid.read_tile(pyramid.info.max_level, 2, 2)
        with pytest.raises(UnusableSlideError, match="corrupt tile"):
            pyramid.read_tile(pyramid.info.max_level, 1, 1)


def test_there_is_no_tile_outside_the_pyramid(tmp_path):
    with open_slide(write_aperio(tmp_path / "a.svs", draw_picture(0, 480, 480))) as slide:
        pyramid = TilePyramid(slide)
        present = [address for address in product(range(-1, 4), repeat=3) if pyramid.read_tile(*address)]
    assert present == [(0, 0, 0), (1, 0, 0), (1, 0, 1), (1, 1, 0), (1, 1, 1)]


def test_twenty_readers_keep_their_slides_open_and_never_get_anothers_pixels(tmp_path, monkeypatch):
    opened = []
    monkeypatch.setattr(deep_zoom, "open_slide", lambda *values: opened.append(values) or open_slide(*values))
    monkeypatch.setattr(deep_zoom, "_open_pyramids", OrderedDict())
    paths = [tmp_path / f"{number}.png" for number in range(40)]
    for number, path in enumerate(paths):
        Image.new("RGB", (300, 300), (5 * number, 0, 200)).save(path)
    for number, path in 2 * list(enumerate(paths)):
        tile = decode_tile(deep_zoom.read_pyramid_tile(path, 0.5, "", 0, 0, 0))
        assert tile[..., 0].mean() == pytest.approx(5 * number, abs=2)
    assert len(opened) == 40

    monkeypatch.setattr(deep_zoom, "_MAX_OPEN_IMAGE_PX", 3 * 300**2)
    deep_zoom.read_pyramid_info(paths[0], 0.5, "replaced")
    assert len(deep_zoom._open_pyramids) == 3
