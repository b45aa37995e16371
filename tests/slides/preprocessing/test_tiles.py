from collections import Counter
from dataclasses import replace

import numpy as np
import openslide
import pytest
from hypothesis import given
from hypothesis import strategies as st

from caselock.schemas.slides import Tiling
from caselock.slides.formats.planes import Plane
from caselock.slides.formats.source import Level, resize_image, shrink_image
from caselock.slides.generated import NOTE, generate_slide
from caselock.slides.preprocessing.tiles import find_tiles
from caselock.slides.pyramid import write_pyramid
from caselock.slides.reading import open_slide
from tests.slides.files import compute_pixel_difference, get_drawing, write_aperio


def read_all_tiles(path):
    with open_slide(path) as slide:
        tiles = find_tiles(slide, Tiling())
        return tiles, np.concatenate(list(tiles.read_batches(3)))


def test_tiles_at_20x_equal_openslides(tmp_path):
    path = write_aperio(tmp_path / "s.svs", get_drawing(), "AppMag = 20|MPP = 0.499")
    tiles, pixels = read_all_tiles(path)
    theirs = [
        openslide.OpenSlide(path).read_region(xy, 0, (256, 256)).convert("RGB")
        for xy in tiles.coords.tolist()
    ]
    assert len(tiles) >= 12
    assert (pixels == np.stack(theirs)).all()


@pytest.mark.parametrize(
    ("mpp", "downsamples", "size_level0"),
    [(0.25, (1,), 512), (0.25, (1, 2), 512), (0.25, (1, 4), 512), (0.2265, (1, 4), 566), (0.35, (1, 3), 366)],
)
def test_a_tile_shows_the_same_microns_whatever_the_scan(tmp_path, mpp, downsamples, size_level0):
    side = round(1024 * 0.5 / mpp)
    tiles, pixels = read_all_tiles(
        write_aperio(tmp_path / "s.svs", resize_image(get_drawing(), side, side), f"MPP = {mpp}", downsamples)
    )
    corners = np.rint(tiles.coords * 1024 / side).astype(int).clip(0, 768)
    assert tiles.size_level0 == size_level0
    assert (
        compute_pixel_difference(
            pixels, np.stack([get_drawing()[y : y + 256, x : x + 256] for x, y in corners])
        )
        < 5
    )


def create_memory_level(image, chunk_width, chunk_height, decoded):
    def decode_chunk(column, row, shrink):
        decoded.append((column, row))
        padded = np.pad(image, ((0, chunk_height), (0, chunk_width), (0, 0)))
        return shrink_image(
            padded[row * chunk_height :, column * chunk_width :][:chunk_height, :chunk_width], shrink
        )

    return Level(image.shape[1], len(image), chunk_width, chunk_height, decode_chunk)


@given(
    chunk=st.tuples(st.integers(4, 40), st.integers(4, 40)),
    shrink=st.sampled_from([1, 2]),
    corners=st.lists(st.tuples(st.integers(-40, 110), st.integers(-40, 110)), min_size=1, max_size=12),
    side=st.integers(1, 50),
    batch=st.integers(1, 5),
)
def test_windows_equal_slices_and_no_chunk_is_decoded_twice(chunk, shrink, corners, side, batch):
    image, decoded = get_drawing()[400:490, 400:500], []
    plane = Plane(create_memory_level(image, chunk[0] * shrink, chunk[1] * shrink, decoded), shrink, shrink)
    padded = np.pad(shrink_image(image, shrink), ((40, 200), (40, 200), (0, 0)), constant_values=255)
    expected = np.stack([padded[y + 40 :, x + 40 :][:side, :side] for x, y in corners])
    assert (np.concatenate(list(plane.read_tiles(corners, side, side, batch))) == expected).all()
    assert set(Counter(decoded).values()) <= {1}
    assert (plane.read_region(*corners[0], side, side) == expected[0]).all()


def test_prefetching_is_bounded():
    decoded = []
    level = replace(create_memory_level(get_drawing()[:8, :8], 8, 8, decoded), width=8 * 5000)
    level = replace(level, decode=lambda *chunk: decoded.append(chunk) or get_drawing()[:8, :8])
    batches = Plane(level, 1, 1).read_tiles([(8 * column, 0) for column in range(5000)], 8, 8, 4)
    next(batches)
    batches.close()
    assert len(decoded) < 200


@pytest.mark.parametrize("mpp", [0.25, 0.5, 0.8, 2.0, 5.0])
def test_any_region_at_any_resolution(tmp_path, mpp):
    write_pyramid(tmp_path / "s.tif", get_drawing(), 0.5, quality=None)
    width, height = round(320 / mpp), round(160 / mpp)
    with open_slide(tmp_path / "s.tif") as slide:
        region = slide.read(192, 320, width, height, mpp)
    assert compute_pixel_difference(region, resize_image(get_drawing()[320:640, 192:832], width, height)) < (
        4 if mpp == 5 else 2
    )


def test_a_generated_slide_is_labelled_and_opens_in_openslide(tmp_path):
    slide = generate_slide(tmp_path / "s.tif", 3, tumour=0.2, size_px=1024)
    theirs = openslide.OpenSlide(tmp_path / "s.tif")
    assert slide.tumour.sum() / slide.tissue.sum() == pytest.approx(0.2, abs=0.02)
    assert (theirs.level_downsamples, float(theirs.properties["openslide.mpp-x"])) == ((1, 4), 0.5)
    assert not generate_slide(tmp_path / "benign.tif", 3, size_px=512).tumour.any()
    with open_slide(tmp_path / "s.tif") as ours:
        assert ours.info.data_note == NOTE
