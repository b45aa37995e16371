"""Slide files as scanners and converters write them."""

from functools import cache, partial

import cv2
import imagecodecs
import numpy as np
import tifffile
from pydicom import Dataset
from pydicom.dataset import FileMetaDataset
from pydicom.encaps import encapsulate
from pydicom.filebase import DicomFile
from pydicom.filewriter import write_dataset, write_file_meta_info
from pydicom.uid import (
    ExplicitVRLittleEndian,
    ImplicitVRLittleEndian,
    VLWholeSlideMicroscopyImageStorage,
    generate_uid,
)

from caselock.schemas.slides import Tiling
from caselock.slides.formats.source import shrink_image
from caselock.slides.generated import draw_slide
from caselock.slides.preprocessing.inspection import inspect_slide


@cache
def get_drawing(size_px=1024, mpp=0.5, seed=0):
    image = draw_slide(seed, 0.3, size_px=size_px, mpp=mpp).image
    image.flags.writeable = False
    return image


def write_aperio(path, image, fields="AppMag = 20|MPP = 0.5", downsamples=(1, 4), **options):
    options = {"compression": "jpeg", "compressionargs": {"outcolorspace": "rgb", "level": 85}} | options
    with tifffile.TiffWriter(path) as tiff:
        for downsample in downsamples:
            description = f"Aperio Image Library\r\n|{fields}"
            tiff.write(
                shrink_image(image, downsample),
                tile=(240, 240),
                description=description,
                metadata=None,
                **options,
            )
    return path


def convert_to_ycbcr(image):
    return np.ascontiguousarray(cv2.cvtColor(image, cv2.COLOR_RGB2YCrCb)[..., [0, 2, 1]])


def split_tiles(image, side):
    """Return the tiles of `image` by their x and y, in row-major order. Edge tiles are padded with black."""
    padded = pad_to_tiles(image, side)
    corners = [(x, y) for y in range(0, len(padded), side) for x in range(0, padded.shape[1], side)]
    return {(x, y): np.ascontiguousarray(padded[y : y + side, x : x + side]) for x, y in corners}


def pad_to_tiles(image, side):
    return np.pad(image, ((0, -len(image) % side), (0, -image.shape[1] % side), (0, 0)))


def encode_jpeg(tile, **options):
    return bytes(imagecodecs.jpeg8_encode(tile, 95, **options))


def encode_unmarked_jpeg(tile, **options):
    """Return a JPEG with no JFIF or Adobe segment, and with components numbered from 0."""
    data = encode_jpeg(tile, **options)
    data = bytearray(data[:2] + data[4 + int.from_bytes(data[4:6]) :])
    frame, scan = data.index(b"\xff\xc0\x00\x11"), data.index(b"\xff\xda\x00\x0c")
    data[frame + 10 : frame + 19 : 3] = data[scan + 5 : scan + 11 : 2] = bytes(range(3))
    return bytes(data)


def encode_jpeg2000(tile, **options):
    return bytes(imagecodecs.jpeg2k_encode(tile, **({"codecformat": "j2k"} | options)))


def encode_ycbcr_jpeg2000(tile, **options):
    return encode_jpeg2000(convert_to_ycbcr(tile), mct=False, colorspace="sycc", **options)


def encode_rle(tile):
    segments = [bytes(imagecodecs.packbits_encode(tile[..., index].tobytes())) for index in range(3)]
    segments = [segment + b"\x80" * (len(segment) % 2) for segment in segments]
    offsets = np.cumsum([64, *map(len, segments[:2])])
    return np.array([3, *offsets, *[0] * 12], "<u4").tobytes() + b"".join(segments)


def encode_native_422(tile):
    return convert_to_ycbcr(tile).reshape(-1, 6)[:, [0, 3, 1, 2]].tobytes()


# For each name: the transfer syntax, the PhotometricInterpretation, the encoder, and any other attributes.
NATIVE, COMPRESSED = "1.2.840.10008.1.2.1", "1.2.840.10008.1.2.4."
DICOM_CODECS = {
    "native": (NATIVE, "RGB", np.ndarray.tobytes, {}),
    "implicit VR": ("1.2.840.10008.1.2", "RGB", np.ndarray.tobytes, {}),
    "planar": (NATIVE, "RGB", lambda tile: np.moveaxis(tile, 2, 0).tobytes(), {"PlanarConfiguration": 1}),
    "native YCbCr": (NATIVE, "YBR_FULL", lambda tile: convert_to_ycbcr(tile).tobytes(), {}),
    "native 4:2:2": (NATIVE, "YBR_FULL_422", encode_native_422, {}),
    "12 bits": (
        NATIVE,
        "RGB",
        lambda tile: (tile.astype("<u2") << 4).tobytes(),
        {"BitsAllocated": 16, "BitsStored": 12, "HighBit": 11},
    ),
    "RLE": ("1.2.840.10008.1.2.5", "RGB", encode_rle, {}),
    "JPEG": (COMPRESSED + "50", "YBR_FULL_422", encode_jpeg, {}),
    "JPEG labelled RGB": (COMPRESSED + "50", "RGB", encode_jpeg, {}),
    "unmarked JPEG labelled RGB": (COMPRESSED + "50", "RGB", encode_unmarked_jpeg, {}),
    "unmarked RGB JPEG": (COMPRESSED + "50", "RGB", partial(encode_unmarked_jpeg, outcolorspace="rgb"), {}),
    "RGB JPEG labelled YCbCr": (
        COMPRESSED + "50",
        "YBR_FULL_422",
        partial(encode_jpeg, outcolorspace="rgb"),
        {},
    ),
    "lossless JPEG": (COMPRESSED + "70", "RGB", partial(encode_jpeg, lossless=True), {}),
    "JPEG-LS": (COMPRESSED + "80", "RGB", imagecodecs.jpegls_encode, {}),
    "JPEG 2000": (COMPRESSED + "90", "YBR_RCT", encode_jpeg2000, {}),
    "RGB JPEG 2000": (COMPRESSED + "90", "RGB", partial(encode_jpeg2000, mct=False), {}),
    "JPEG 2000 labelled 4:2:2": (COMPRESSED + "91", "YBR_FULL_422", encode_jpeg2000, {}),
    "YCbCr JPEG 2000": (COMPRESSED + "91", "YBR_ICT", encode_ycbcr_jpeg2000, {}),
    "4:2:2 JPEG 2000": (
        COMPRESSED + "91",
        "YBR_FULL_422",
        partial(encode_ycbcr_jpeg2000, subsampling=(2, 1)),
        {},
    ),
    "YCbCr JP2": (COMPRESSED + "91", "RGB", partial(encode_ycbcr_jpeg2000, codecformat="jp2"), {}),
    "HTJ2K": (COMPRESSED + "201", "YBR_RCT", imagecodecs.htj2k_encode, {}),
    "JPEG XL": (COMPRESSED + "110", "RGB", partial(imagecodecs.jpegxl_encode, lossless=True, effort=1), {}),
    "JPEG in JPEG XL": (
        COMPRESSED + "111",
        "YBR_FULL_422",
        lambda tile: imagecodecs.jpegxl_encode_jpeg(encode_jpeg(tile)),
        {},
    ),
}


def write_dicom(
    path,
    image,
    *,
    order="TILED_FULL",
    standard=False,
    jpeg=False,
    mpp=0.5,
    series=None,
    codec="native",
    frame_slice=slice(None),
    fragment_count=1,
    has_offset_table=True,
    **attributes,
):
    """`order` is TILED_FULL, TILED_SPARSE, or "rows" or "columns" for a file that does not state it."""
    side = 128
    syntax, label, encode, codec_attributes = DICOM_CODECS["JPEG" if jpeg else codec]
    tiles = split_tiles(image, side)
    corners = list(tiles)
    corners = {"columns": sorted(corners), "TILED_SPARSE": corners[::-1]}.get(order, corners)[frame_slice]
    frames = [bytes(encode(tiles[corner])) for corner in corners]
    data = build_dataset(
        SOPClassUID=VLWholeSlideMicroscopyImageStorage,
        SOPInstanceUID=generate_uid(),
        SeriesInstanceUID=series or generate_uid(),
        Rows=side,
        Columns=side,
        NumberOfFrames=len(frames),
        TotalPixelMatrixRows=len(image),
        TotalPixelMatrixColumns=image.shape[1],
        SamplesPerPixel=3,
        PlanarConfiguration=0,
        PhotometricInterpretation=label,
        BitsAllocated=8,
        BitsStored=8,
        HighBit=7,
        PixelRepresentation=0,
        SharedFunctionalGroupsSequence=[
            build_dataset(PixelMeasuresSequence=[build_dataset(PixelSpacing=[mpp / 1000] * 2)])
        ],
    )
    if standard:
        data.ImageType = ["ORIGINAL", "PRIMARY", "VOLUME", "NONE"]
    if order.startswith("TILED"):
        data.DimensionOrganizationType = order
    if order == "TILED_SPARSE":
        positions = [
            build_dataset(
                ColumnPositionInTotalImagePixelMatrix=x + 1, RowPositionInTotalImagePixelMatrix=y + 1
            )
            for x, y in corners
        ]
        data.PerFrameFunctionalGroupsSequence = [
            build_dataset(PlanePositionSlideSequence=[position]) for position in positions
        ]
    data.update(codec_attributes | attributes)
    data.file_meta = FileMetaDataset()
    data.file_meta.TransferSyntaxUID = syntax
    is_native = syntax in (ExplicitVRLittleEndian, ImplicitVRLittleEndian)
    pixel_data = b"".join(frames) if is_native else encapsulate(frames, fragment_count, has_offset_table)
    data.add_new("PixelData", "OB", pixel_data)
    data["PixelData"].is_undefined_length = not is_native
    # pydicom writes only the transfer syntaxes that it knows, so the parts are written separately.
    data.file_meta.MediaStorageSOPClassUID = data.SOPClassUID
    data.file_meta.MediaStorageSOPInstanceUID = data.SOPInstanceUID
    with DicomFile(path, "wb") as file:
        file.is_little_endian, file.is_implicit_VR = True, False
        file.write(bytes(128) + b"DICM")
        write_file_meta_info(file, data.file_meta)
        file.is_implicit_VR = syntax == ImplicitVRLittleEndian
        write_dataset(file, data)
    return path


def build_dataset(**values):
    data = Dataset()
    data.update(values)
    return data


def get_chunk_range(path, index):
    with tifffile.TiffFile(path) as tiff:
        return tiff.pages[0].dataoffsets[index], tiff.pages[0].databytecounts[index]


def overwrite_bytes(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


def get_review_reason(path, mpp=None, **tiling):
    return inspect_slide(path, Tiling(**tiling), mpp).review_reason


def compute_pixel_difference(one, other):
    return np.abs(one.astype(int) - other).mean()
