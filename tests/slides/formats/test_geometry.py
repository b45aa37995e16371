"""Frame positions, scenes, levels and channels come from what a file states, and are never guessed."""

import multiprocessing

import cv2
import numpy as np
import openslide
import pydicom
import pytest
import tifffile

from caselock.errors import UnusableSlideError
from caselock.schemas.slides import EncoderIdentity, Tiling
from caselock.slides.cache import FeatureCache
from caselock.slides.formats.detection import list_slide_files
from caselock.slides.formats.source import shrink_image
from caselock.slides.formats.vendors import open_with_openslide
from caselock.slides.reading import Slide, open_slide
from tests.slides.files import (
    build_dataset,
    compute_pixel_difference,
    get_drawing,
    get_review_reason,
    pad_to_tiles,
    write_aperio,
    write_dicom,
)
from tests.slides.formats.test_equivalence import WRITERS, get_resolution_tags

TILED = {"tile": (128, 128), "photometric": "rgb"}


@pytest.fixture
def image():
    return np.ascontiguousarray(get_drawing()[256:640, 192:832])


def read_level0(path):
    with open_slide(path) as slide:
        return slide.read_scaled(0, 0, slide.info.width, slide.info.height, 1)


def build_position_group(x, y):
    position = build_dataset(
        ColumnPositionInTotalImagePixelMatrix=x + 1, RowPositionInTotalImagePixelMatrix=y + 1
    )
    return build_dataset(PlanePositionSlideSequence=[position])


@pytest.mark.parametrize("order", ["rows", "columns"])
def test_an_unstated_frame_order_is_refused_unless_there_is_only_one(tmp_path, image, order):
    assert "order of its frames" in get_review_reason(write_dicom(tmp_path / "a.dcm", image, order=order))
    assert (read_level0(write_dicom(tmp_path / "b.dcm", image[:128], order=order)) == image[:128]).all()


@pytest.mark.parametrize(("x", "y"), [(128, 128), (37, 90)])
def test_one_frame_with_a_shared_position_is_read_without_openslide(tmp_path, image, monkeypatch, x, y):
    monkeypatch.delattr(openslide, "OpenSlide")
    path = write_dicom(
        tmp_path / "s.dcm",
        image[:128, :128],
        standard=True,
        DimensionOrganizationType="TILED_SPARSE",
        SharedFunctionalGroupsSequence=[build_position_group(x, y)],
        TotalPixelMatrixRows=256,
        TotalPixelMatrixColumns=256,
    )
    expected = np.full((256, 256, 3), 255)
    expected[y : y + 128, x : x + 128] = image[:128, :128]
    assert (read_level0(path) == expected).all()


@pytest.mark.parametrize(
    ("attributes", "reason"),
    [
        ({"TotalPixelMatrixRows": 128}, "focal planes"),
        (
            {"order": "TILED_SPARSE", "PerFrameFunctionalGroupsSequence": [build_position_group(0, 0)] * 15},
            "focal planes",
        ),
        ({"frame_slice": slice(9)}, "incomplete"),
        ({"order": "TILED_SPARSE", "ConcatenationUID": "1.2", "InConcatenationTotalNumber": 2}, "missing"),
        (
            {"order": "TILED_SPARSE", "ConcatenationUID": "1.2", "ConcatenationFrameOffsetNumber": 4},
            "missing",
        ),
    ],
)
def test_frames_that_are_not_one_complete_plane_are_refused(tmp_path, image, attributes, reason):
    assert reason in get_review_reason(write_dicom(tmp_path / "s.dcm", image, **attributes))


def test_a_sparse_level_that_omits_scanned_area_is_not_used(tmp_path, image):
    write_dicom(tmp_path / "a.dcm", image, series="1.2")
    write_dicom(
        tmp_path / "b.dcm",
        shrink_image(image, 2),
        series="1.2",
        mpp=1,
        order="TILED_SPARSE",
        frame_slice=slice(4),
    )
    with open_slide(tmp_path) as slide:
        assert (slide.read(0, 0, 320, 192, 1) == shrink_image(image, 2)).all()


@pytest.mark.parametrize("series", ["1.2", "1.3"])
@pytest.mark.parametrize(
    "sop_class", [pydicom.uid.MicroscopyBulkSimpleAnnotationsStorage, pydicom.uid.SegmentationStorage]
)
def test_other_objects_in_a_dicom_directory_are_ignored(tmp_path, image, series, sop_class):
    path = write_dicom(tmp_path / "a.dcm", image, series="1.2")
    annotation = build_dataset(SOPClassUID=sop_class, SOPInstanceUID="1.4", SeriesInstanceUID=series)
    annotation.save_as(tmp_path / "b.dcm", implicit_vr=True, enforce_file_format=True)
    write_dicom(tmp_path / "label.dcm", image[:128], ImageType=["ORIGINAL", "PRIMARY", "LABEL", "NONE"])
    assert (read_level0(tmp_path) == image).all()
    assert list_slide_files(tmp_path) == [path]
    assert "not a colour image" in get_review_reason(tmp_path / "b.dcm")


@pytest.mark.parametrize("container", ["tiff", "dicom"])
@pytest.mark.parametrize("is_scan", [False, True])
def test_pixels_tell_a_scan_from_a_level_that_repeats_the_resolution(tmp_path, image, container, is_scan):
    pages = [image, image[:192, :320] if is_scan else shrink_image(image, 2)]
    path = tmp_path / "s.tif" if container == "tiff" else tmp_path
    for index, page in enumerate(pages):
        if container == "tiff":
            tifffile.imwrite(path, page, append=True, **TILED, **get_resolution_tags(0.5))
        else:
            write_dicom(path / f"{index}.dcm", page, series="1.2")
    if is_scan:
        assert "several scans" in get_review_reason(path)
    else:
        with open_slide(path) as slide:
            assert [level.downsample for level in slide.info.levels] == [1, 2]


def test_a_padded_level_with_no_stated_resolution_is_not_used(tmp_path):
    image = get_drawing()[192:832, 192:832]
    tifffile.imwrite(tmp_path / "s.tif", image, **TILED, **get_resolution_tags(0.5))
    tifffile.imwrite(
        tmp_path / "s.tif", pad_to_tiles(shrink_image(image, 4), 128), append=True, subfiletype=1, **TILED
    )
    with open_slide(tmp_path / "s.tif") as slide:
        assert (slide.read(0, 0, 160, 160, 2) == shrink_image(image, 4)).all()


@pytest.mark.parametrize(
    ("shape", "metadata", "options", "is_scan"),
    [
        ((200, 150), {"Name": "ScanRegion1", "PhysicalSizeX": 0.5}, TILED, True),
        ((192, 320), {"PhysicalSizeX": 0.5}, TILED, True),
        ((200, 150), {"PhysicalSizeX": 1.0}, {}, True),
        ((200, 150), {}, TILED, True),
        ((200, 150), {"Name": "label image"}, TILED, False),
        ((400, 1200), {"Name": "macro image"}, TILED, False),
        ((200, 150), {"PhysicalSizeX": 30.0}, TILED, False),
        ((200, 150), {}, {}, False),
        ((96, 160), {"PhysicalSizeX": 2.0}, TILED, False),
    ],
)
def test_a_second_ome_scene_is_refused_and_a_photograph_is_not(
    tmp_path, image, shape, metadata, options, is_scan
):
    with tifffile.TiffWriter(tmp_path / "s.ome.tif") as tiff:
        tiff.write(image, metadata={"Name": "ScanRegion0", "PhysicalSizeX": 0.5}, **TILED)
        tiff.write(np.zeros((*shape, 3), np.uint8), metadata=metadata, **options)
    if is_scan:
        assert "several scans" in get_review_reason(tmp_path / "s.ome.tif")
    else:
        assert (read_level0(tmp_path / "s.ome.tif") == image).all()


@pytest.mark.parametrize(
    ("metadata", "reason"),
    [
        (
            {"axes": "CYX", "Channel": {"Name": list("RGB"), "Color": [65535, 16711935, -16776961]}},
            "OME channels",
        ),
        ({"axes": "ZYX"}, "not an H&E slide"),
    ],
)
def test_three_pages_that_are_not_clearly_rgb_are_refused(tmp_path, image, metadata, reason):
    tifffile.imwrite(
        tmp_path / "s.ome.tif", np.moveaxis(image, 2, 0), photometric="minisblack", metadata=metadata
    )
    assert reason in get_review_reason(tmp_path / "s.ome.tif", 0.5)


def test_a_20x_objective_can_have_the_resolution_of_40x(tmp_path, image):
    with open_slide(write_aperio(tmp_path / "s.svs", image, "AppMag = 20|MPP = 0.234")) as slide:
        assert slide.mpp == 0.234


def test_the_thumbnail_of_an_incomplete_mirax_slide_is_no_slide(tmp_path, image):
    (tmp_path / "s.mrxs").write_bytes(cv2.imencode(".jpg", image)[1].tobytes())
    assert "incomplete" in get_review_reason(tmp_path / "s.mrxs", 0.5)


def test_the_bounds_offset_is_openslides(tmp_path, image, monkeypatch):
    path = write_aperio(tmp_path / "s.svs", image)
    properties = {"openslide.vendor": "mirax", "openslide.bounds-x": "70", "openslide.bounds-y": "9"}
    monkeypatch.setattr(openslide.OpenSlide, "properties", properties)
    with open_with_openslide(path) as source:
        assert Slide(source, 0.5).bounds_offset_px == (70, 9)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_workers_read_the_right_tiles(tmp_path):
    image = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)
    tifffile.imwrite(tmp_path / "s.tif", image, tile=(16, 16))
    with open_slide(tmp_path / "s.tif", 0.5) as slide:

        def check_reads():
            for row, column in list(np.ndindex(4, 4)) * 500:
                expected = image[row * 16 : row * 16 + 16, column * 16 : column * 16 + 16]
                assert np.array_equal(slide.select_plane(1).level.decode(column, row, 1), expected)

        workers = [multiprocessing.get_context("fork").Process(target=check_reads) for _ in range(3)]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
    assert [worker.exitcode for worker in workers] == [0, 0, 0]


def test_dicom_pixels_equal_openslides(tmp_path, image):
    path = write_dicom(tmp_path / "s.dcm", image, standard=True, jpeg=True)
    expected = np.asarray(openslide.OpenSlide(path).read_region((0, 0), 0, (640, 384)).convert("RGB"))
    with open_slide(path) as slide:
        assert compute_pixel_difference(slide.read(0, 0, 320, 192, 1), shrink_image(expected, 2)) == 0


@pytest.mark.parametrize(
    ("writer", "is_padded", "is_changed"),
    [
        *(
            (writer, False, False)
            for writer in (
                "TIFF, jpeg",
                "TIFF, JPEG labelled RGB",
                "TIFF, 33003",
                "DICOM, JPEG",
                "DICOM, JPEG 2000",
                "OME",
            )
        ),
        *(
            (writer, False, True)
            for writer in (
                "TIFF, 33003 4:2:2",
                "TIFF, unmarked JPEG labelled RGB",
                "DICOM, JPEG labelled RGB",
                "DICOM, YCbCr JPEG 2000",
                "DICOM, JPEG 2000 labelled 4:2:2",
                "OME, named channels",
                "OME, 12 bits",
            )
        ),
        ("TIFF, jpeg", True, True),
        ("DICOM, JPEG", True, True),
    ],
)
def test_only_files_that_were_misread_get_new_cache_keys(
    tmp_path, monkeypatch, image, writer, is_padded, is_changed
):
    level, path = shrink_image(image, 4), tmp_path / "slide"
    WRITERS[writer](path, [(image, 0.5), (pad_to_tiles(level, 128) if is_padded else level, 2)])
    cache, arguments = (
        FeatureCache(tmp_path / "cache"),
        (path, EncoderIdentity(digest="0", precision="float32"), Tiling()),
    )
    keys = {cache.compute_key(*arguments) for _ in range(2)}
    monkeypatch.setattr(cache, "get_pixel_digest", cache.get_content_digest)
    assert len(keys) == 1
    assert (cache.compute_key(*arguments) not in keys) == is_changed


def test_features_of_a_slide_that_is_now_refused_are_not_reused(tmp_path, image):
    path, cache = write_dicom(tmp_path / "s.dcm", image, order="columns"), FeatureCache(tmp_path / "cache")
    assert cache.get_pixel_digest(path) != cache.get_content_digest(path)
    with pytest.raises(UnusableSlideError, match="order of its frames"):
        read_level0(path)
