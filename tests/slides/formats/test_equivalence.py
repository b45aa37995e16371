"""One picture gives the same tiles in every container, codec, pyramid and scale."""

import math
from functools import cache, partial

import cv2
import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st

from caselock.schemas.slides import Tiling
from caselock.slides.formats.source import shrink_image
from caselock.slides.preprocessing.tiles import find_tiles
from caselock.slides.reading import open_slide
from tests.slides.files import (
    DICOM_CODECS,
    convert_to_ycbcr,
    encode_jpeg,
    encode_jpeg2000,
    encode_unmarked_jpeg,
    encode_ycbcr_jpeg2000,
    pad_to_tiles,
    split_tiles,
    write_dicom,
)

TILE_PX = 128
STAINS = np.array([(230, 130, 190), (130, 70, 170), (200, 90, 140)], np.uint8)
# For each name: the compression, the photometric tag, and the encoder if tifffile's own is not used.
TIFF_CODECS = {
    **{name: (name, "rgb", None) for name in ("none", "lzw", "zstd", "png", "webp", "jpeg", "jpeg2000")},
    "JPEG labelled RGB": ("jpeg", "rgb", encode_jpeg),
    "unmarked JPEG labelled RGB": ("jpeg", "rgb", encode_unmarked_jpeg),
    "unmarked RGB JPEG": ("jpeg", "rgb", partial(encode_unmarked_jpeg, outcolorspace="rgb")),
    "33003": (33003, "rgb", encode_ycbcr_jpeg2000),
    "33003 4:2:2": (33003, "rgb", partial(encode_ycbcr_jpeg2000, subsampling=(2, 1))),
    "33003 with a colour transform": (33003, "rgb", encode_jpeg2000),
    "33005": (33005, "rgb", partial(encode_jpeg2000, mct=False)),
    "33005 4:2:0": (33005, "rgb", partial(encode_ycbcr_jpeg2000, subsampling=(2, 2))),
    "YCbCr JP2": ("jpeg2000", "ycbcr", partial(encode_ycbcr_jpeg2000, codecformat="jp2")),
}


@cache
def draw_picture(seed, width, height):
    """Return smooth stain on glass at 0.25 um/px, which fills whole 32 um tiles at the bottom right."""
    indices = np.random.default_rng(seed).integers(len(STAINS), size=(height // 48, width // 48))
    picture = cv2.resize(STAINS[indices], (width, height), interpolation=cv2.INTER_CUBIC)
    picture[:256], picture[:, :256] = 244, 244
    return picture


def get_resolution_tags(mpp):
    return {"resolution": (1e4 / mpp,) * 2, "resolutionunit": "centimeter"}


def write_tiff_levels(path, levels, codec, description=None):
    compression, photometric, encode = TIFF_CODECS[codec]
    with tifffile.TiffWriter(path) as tiff:
        for index, (image, mpp) in enumerate(levels):
            tiff.write(
                map(encode, split_tiles(image, TILE_PX).values()) if encode else image,
                shape=image.shape,
                dtype=np.uint8,
                tile=(TILE_PX, TILE_PX),
                compression=compression,
                photometric=photometric,
                subfiletype=int(index > 0),
                description=description,
                metadata=None,
                **get_resolution_tags(mpp),
            )
    if codec.endswith(("labelled RGB", "RGB JPEG")):  # tifffile labels every JPEG as YCbCr
        with tifffile.TiffFile(path, mode="r+") as tiff:
            for page in tiff.pages:
                page.tags["PhotometricInterpretation"].overwrite(2)


def write_svs_levels(path, levels, codec):
    write_tiff_levels(path, levels, codec, f"Aperio Image Library\r\n|AppMag = 20|MPP = {levels[0][1]}")


def write_ome_levels(path, levels, order="RGB", stated_by=None, bits=8, stated_bits=None):
    metadata = {"PhysicalSizeX": levels[0][1], "PhysicalSizeY": levels[0][1]}
    metadata |= {"SignificantBits": stated_bits or bits, "axes": "CYX" if stated_by else "YXS"}
    channels = {
        "Name": [{"R": "Red", "G": "Green", "B": "Blue"}[letter] for letter in order],
        "Color": [{"R": -16776961, "G": 16711935, "B": 65535}[letter] for letter in order],
    }
    if stated_by:
        metadata["Channel"] = {stated_by: channels[stated_by]}
    with tifffile.TiffWriter(path, ome=True) as tiff:
        for index, (image, mpp) in enumerate(levels):
            samples = image.astype(np.uint16) << (bits - 8) if bits > 8 else image
            tiff.write(
                np.stack([samples[..., "RGB".index(letter)] for letter in order]) if stated_by else samples,
                tile=(TILE_PX, TILE_PX),
                photometric="minisblack" if stated_by else "rgb",
                **({"subfiletype": 1} if index else {"subifds": len(levels) - 1, "metadata": metadata}),
                **get_resolution_tags(mpp),
            )


def write_dicom_levels(path, levels, codec, **options):
    path.mkdir()
    for index, (image, mpp) in enumerate(levels):
        write_dicom(
            path / f"{index}.dcm", image, mpp=mpp, codec=codec, series="1.2", standard=True, **options
        )


def write_concatenations(path, levels, order):
    path.mkdir()
    for index, (image, mpp) in enumerate(levels):
        frame_count = len(split_tiles(image, TILE_PX))
        for number, start in enumerate(range(0, frame_count, 5), 1):
            write_dicom(
                path / f"{index}-{99 - number}.dcm",
                image,
                mpp=mpp,
                series="1.2",
                order=order,
                frame_slice=slice(start, start + 5),
                ConcatenationUID=f"1.2.{index}",
                ConcatenationFrameOffsetNumber=start,
                InConcatenationNumber=number,
                InConcatenationTotalNumber=math.ceil(frame_count / 5),
            )


def write_flat_image(path, levels, suffix):
    path.write_bytes(cv2.imencode(suffix, levels[0][0][..., ::-1])[1].tobytes())
    return levels[0][1]


def write_ycbcr_tiff(path, levels):
    image, mpp = levels[0]
    tifffile.imwrite(
        path, convert_to_ycbcr(image), photometric="ycbcr", subsampling=(1, 1), **get_resolution_tags(mpp)
    )


# Each writer takes a path and (image, mpp) levels, and returns the mpp if the file cannot state it.
WRITERS = {
    **{
        f"TIFF, {codec}": partial(write_svs_levels if codec[0] == "3" else write_tiff_levels, codec=codec)
        for codec in TIFF_CODECS
    },
    **{f"DICOM, {codec}": partial(write_dicom_levels, codec=codec) for codec in DICOM_CODECS},
    "TIFF, YCbCr strips": write_ycbcr_tiff,
    "DICOM, sparse": partial(write_dicom_levels, codec="native", order="TILED_SPARSE"),
    "DICOM, sparse with implicit VR": partial(write_dicom_levels, codec="implicit VR", order="TILED_SPARSE"),
    "DICOM, fragments": partial(write_dicom_levels, codec="JPEG", fragment_count=2),
    "DICOM, no offsets": partial(write_dicom_levels, codec="JPEG", fragment_count=3, has_offset_table=False),
    "DICOM, concatenation": partial(write_concatenations, order="TILED_FULL"),
    "DICOM, sparse concatenation": partial(write_concatenations, order="TILED_SPARSE"),
    "OME": write_ome_levels,
    "OME, named channels": partial(write_ome_levels, order="BGR", stated_by="Name"),
    "OME, coloured channels": partial(write_ome_levels, order="GBR", stated_by="Color"),
    "OME, 12 bits": partial(write_ome_levels, bits=12),
    "OME, 10-bit channels": partial(write_ome_levels, order="BRG", stated_by="Name", bits=10),
    "OME, 12 bits scaled to 16": partial(write_ome_levels, bits=16, stated_bits=12),
    "PNG": partial(write_flat_image, suffix=".png"),
    "JPEG": partial(write_flat_image, suffix=".jpg"),
}


def check_tiles(path, writer, picture, shrink, downsamples, is_padded):
    base, mpp = shrink_image(picture, shrink), 0.25 * shrink
    levels = [(base, mpp)]
    for downsample in downsamples:
        image = shrink_image(base, downsample)
        levels.append((pad_to_tiles(image, TILE_PX) if is_padded else image, mpp * downsample))
    with open_slide(path, WRITERS[writer](path, levels)) as slide:
        if writer not in ("PNG", "JPEG", "TIFF, YCbCr strips"):
            assert [level.downsample for level in slide.info.levels] == [1, *downsamples]
        for tile_mpp in (0.5, 2):
            tiles = find_tiles(slide, Tiling(mpp=tile_mpp, tile_px=int(64 / tile_mpp), min_tissue=0.6))
            corners = [
                (x, y) for y in range(256, len(picture), 256) for x in range(256, picture.shape[1], 256)
            ]
            assert (tiles.coords * shrink).tolist() == list(map(list, corners))
            for tile, (x, y) in zip(np.concatenate(list(tiles.read_batches())), corners, strict=True):
                expected = shrink_image(picture[y : y + 256, x : x + 256], int(tile_mpp / 0.25))
                assert np.abs(tile.astype(int) - expected).mean() < 5


@pytest.mark.parametrize("writer", WRITERS)
def test_every_container_and_codec_gives_the_same_tiles(tmp_path, writer):
    check_tiles(tmp_path / "slide", writer, draw_picture(0, 768, 512), 2, (4,), is_padded=True)


@settings(max_examples=25)
@given(
    writer=st.sampled_from(list(WRITERS)),
    picture=st.tuples(st.integers(0, 99), st.sampled_from([512, 768, 1280]), st.sampled_from([512, 768])),
    shrink=st.sampled_from([1, 2]),
    downsamples=st.sampled_from([(), (2,), (4,), (2, 4), (2, 8)]),
    is_padded=st.booleans(),
)
def test_every_pyramid_and_scale_gives_the_same_tiles(
    tmp_path_factory, writer, picture, shrink, downsamples, is_padded
):
    path = tmp_path_factory.mktemp("pyramid") / "slide"
    check_tiles(path, writer, draw_picture(*picture), shrink, downsamples, is_padded)
