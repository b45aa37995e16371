import cv2
import imagecodecs
import numpy as np
import openslide
import pytest
import tifffile

from caselock.errors import UnusableSlideError
from caselock.slides.formats.detection import list_slide_files
from caselock.slides.formats.source import shrink_image
from caselock.slides.reading import open_slide
from tests.slides.files import (
    compute_pixel_difference,
    get_drawing,
    get_review_reason,
    write_aperio,
    write_dicom,
)

PER_CM = {"resolution": (20_000, 20_000), "resolutionunit": "centimeter"}
OME = {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5}


def read_full_image(path, mpp=None):
    with open_slide(path, mpp) as slide:
        assert slide.mpp == pytest.approx(0.5)
        return slide.read(0, 0, slide.info.width, slide.info.height, slide.mpp)


def convert_to_planar(image):
    return np.moveaxis(image, 2, 0)


def add_opaque_alpha(image):
    return np.dstack([image, np.full(image.shape[:2], 255, np.uint8)])


@pytest.mark.parametrize(
    ("arrange", "options", "error"),
    [
        (np.asarray, {}, 0),
        (np.asarray, {"bigtiff": True, "byteorder": ">", "rowsperstrip": 7}, 0),
        (np.asarray, {"compression": "lzw", "predictor": True, "rowsperstrip": 7}, 0),
        (np.asarray, {"compression": "zlib", "rowsperstrip": 5000}, 0),
        (np.asarray, {"compression": "packbits", "tile": (48, 112)}, 0),
        (np.asarray, {"compression": "jpeg2000", "tile": (256, 256)}, 0),
        (np.asarray, {"compression": "jpeg", "rowsperstrip": 32}, 3),
        (np.asarray, {"compression": "jpeg", "tile": (256, 256)}, 3),
        (convert_to_planar, {"planarconfig": "separate", "tile": (256, 256)}, 0),
        (convert_to_planar, {"planarconfig": "separate", "rowsperstrip": 50}, 0),
        (add_opaque_alpha, {"extrasamples": ["unassalpha"]}, 0),
        (lambda image: image.astype(np.uint16) * 257, {"byteorder": ">"}, 0),
    ],
)
def test_a_plain_tiff_gives_the_same_pixels_however_it_is_stored(tmp_path, arrange, options, error):
    image = get_drawing()[100:801, 50:993]
    tifffile.imwrite(tmp_path / "s.tif", arrange(image), photometric="rgb", **PER_CM, **options)
    assert compute_pixel_difference(read_full_image(tmp_path / "s.tif"), image) <= error
    with open_slide(tmp_path / "s.tif") as slide:
        assert (
            compute_pixel_difference(slide.read(0, 0, 110, 80, 4.0), shrink_image(image[:640, :880], 8))
            <= error + 0.5
        )


@pytest.mark.parametrize(
    "options",
    [
        {"resolution": (50_800, 50_800), "resolutionunit": "inch"},
        {"imagej": True, "resolution": (2, 2), "metadata": {"unit": "um"}},
        {"ome": True, "metadata": OME},
        {"ome": True, "metadata": {"PhysicalSizeX": 500, "PhysicalSizeXUnit": "nm"}},
        {"ome": True, "metadata": OME, "resolution": (72, 72), "resolutionunit": "inch"},
    ],
)
def test_the_resolution_is_read_in_any_unit(tmp_path, options):
    tifffile.imwrite(tmp_path / "s.tif", get_drawing()[:64], photometric="rgb", **options)
    assert (read_full_image(tmp_path / "s.tif") == get_drawing()[:64]).all()


@pytest.mark.parametrize("compression", [None, "jpeg"])
def test_an_ome_pyramid_with_a_page_for_each_colour(tmp_path, compression):
    options = {"tile": (256, 256), "photometric": "minisblack", "compression": compression}
    with tifffile.TiffWriter(tmp_path / "s.ome.tif") as tiff:
        tiff.write(convert_to_planar(get_drawing()), subifds=1, metadata=OME | {"axes": "CYX"}, **options)
        tiff.write(convert_to_planar(shrink_image(get_drawing(), 4)), subfiletype=1, **options)
    assert compute_pixel_difference(read_full_image(tmp_path / "s.ome.tif"), get_drawing()) <= (
        2 if compression else 0
    )
    with open_slide(tmp_path / "s.ome.tif") as slide:
        assert [level.downsample for level in slide.info.levels] == [1, 4]


def test_a_label_with_the_slides_proportions_is_not_taken_for_a_level(tmp_path):
    with tifffile.TiffWriter(tmp_path / "s.ome.tif") as tiff:
        tiff.write(np.zeros((256, 256, 3), np.uint8), tile=(256, 256), metadata={"Name": "label"})
        tiff.write(get_drawing(), tile=(256, 256), metadata=OME)
    with open_slide(tmp_path / "s.ome.tif") as slide:
        assert compute_pixel_difference(slide.read_thumbnail(256), shrink_image(get_drawing(), 4)) < 1


def test_a_second_scan_in_the_file_is_not_ignored(tmp_path):
    tifffile.imwrite(tmp_path / "s.tif", np.stack([get_drawing()] * 2), photometric="rgb", **PER_CM)
    assert "several scans" in get_review_reason(tmp_path / "s.tif")


@pytest.mark.parametrize("alpha", ["unassalpha", "assocalpha"])
def test_transparent_areas_are_glass(tmp_path, alpha):
    image = add_opaque_alpha(get_drawing())
    image[:, 512:] = (0, 0, 0, 0) if alpha == "assocalpha" else (200, 80, 160, 0)
    tifffile.imwrite(tmp_path / "s.tif", image, extrasamples=[alpha], tile=(256, 256), **PER_CM)
    pixels = read_full_image(tmp_path / "s.tif")
    assert (pixels[:, 512:] == 255).all()
    assert (pixels[:, :512] == get_drawing()[:, :512]).all()


def test_aperios_jpeg_2000_in_ycbcr_agrees_with_openslide(tmp_path):
    ycbcr = np.ascontiguousarray(cv2.cvtColor(get_drawing()[:720, :720], cv2.COLOR_RGB2YCrCb)[..., [0, 2, 1]])
    chunks = (part.copy() for band in np.vsplit(ycbcr, 3) for part in np.hsplit(band, 3))
    tifffile.imwrite(
        tmp_path / "s.svs",
        (imagecodecs.jpeg2k_encode(chunk, codecformat="j2k", mct=False) for chunk in chunks),
        shape=ycbcr.shape,
        dtype=np.uint8,
        tile=(240, 240),
        compression=33003,
        photometric="rgb",
        description="Aperio Image Library\r\n|MPP = 0.5",
        metadata=None,
    )
    theirs = openslide.OpenSlide(tmp_path / "s.svs").read_region((0, 0), 0, (720, 720)).convert("RGB")
    assert compute_pixel_difference(read_full_image(tmp_path / "s.svs"), np.asarray(theirs)) < 0.1
    assert compute_pixel_difference(read_full_image(tmp_path / "s.svs"), get_drawing()[:720, :720]) < 1


@pytest.mark.parametrize("jpeg", [False, True])
@pytest.mark.parametrize(
    ("order", "standard"),
    [
        ("TILED_FULL", True),
        ("TILED_FULL", False),
        ("TILED_SPARSE", False),
        ("TILED_SPARSE", True),
    ],
)
def test_dicom_frames_are_read_in_any_order(tmp_path, order, standard, jpeg):
    image = get_drawing()[128:768, 128:896]
    path = write_dicom(tmp_path / "s.dcm", image, order=order, standard=standard, jpeg=jpeg)
    assert compute_pixel_difference(read_full_image(path), image) <= (3 if jpeg else 0)


@pytest.mark.parametrize("standard", [True, False])
def test_any_file_of_a_dicom_series_or_its_directory_opens_the_slide(tmp_path, standard):
    assert "no DICOM image" in get_review_reason(tmp_path)
    base = write_dicom(tmp_path / "a.dcm", get_drawing(), standard=standard, series="1.2.3")
    small = write_dicom(
        tmp_path / "b.dcm", shrink_image(get_drawing(), 4), standard=standard, series="1.2.3", mpp=2
    )
    (tmp_path / "notes.txt").write_text("Exported")
    assert (read_full_image(tmp_path) == get_drawing()).all()
    assert list_slide_files(tmp_path) == [base, small]
    write_dicom(tmp_path / "other.dcm", get_drawing()[:128], standard=standard)
    assert (read_full_image(small) == get_drawing()).all()
    assert list_slide_files(small) == [base, small]
    assert "several DICOM slides" in get_review_reason(tmp_path)


@pytest.mark.parametrize("second", [np.s_[::-1], np.s_[:, :384]])
def test_a_second_scan_in_a_dicom_series_is_not_ignored(tmp_path, second):
    first = write_dicom(tmp_path / "a.dcm", get_drawing(), series="1.2.3")
    (tmp_path / "a (1).dcm").write_bytes(first.read_bytes())
    assert get_review_reason(first) is None
    write_dicom(tmp_path / "b.dcm", get_drawing()[second], series="1.2.3")
    assert "several scans" in get_review_reason(first)


def test_the_format_is_detected_from_content_not_name(tmp_path):
    path = write_aperio(tmp_path / "Müller [1] 100%.DAT", get_drawing(), "AppMag = 20|MPP = 0,5000")
    assert compute_pixel_difference(read_full_image(path), get_drawing()) < 3


@pytest.mark.parametrize(
    ("shape", "tile", "limit"),
    [
        ((16, 600_000), None, "500,000 px"),
        ((64, 64), (8208, 8208), "8,192 px"),
        ((1001, 16, 16), None, "1,000 images"),
    ],
)
def test_a_slide_over_a_limit_is_refused_from_its_header(tmp_path, shape, tile, limit):
    tifffile.imwrite(tmp_path / "s.tif", shape=(*shape, 3), dtype=np.uint8, photometric="rgb", tile=tile)
    with pytest.raises(UnusableSlideError, match=limit), open_slide(tmp_path / "s.tif"):
        pass


@pytest.mark.parametrize(
    ("name", "mpp", "reason"),
    [
        ("CMU-1-Small-Region.svs", None, None),
        ("OS-1-detail.ome.tif", None, None),
        ("tcga-cr-7395-01a-01-ts1.svs", None, "resolution is missing"),
        ("tcga-cr-7395-01a-01-ts1.svs", 0.5, None),
        ("small_dicom.dcm", 0.5, "does not state the order of its frames"),
        ("sm_image.dcm", None, "no stained tissue"),
        ("test3-TRITC.ndpi", None, "not an H&E slide"),
    ],
)
def test_real_files_are_read_or_reviewed(shared_data, name, mpp, reason):
    actual_reason = get_review_reason(shared_data / "slides/wsi_formats" / name, mpp)
    assert reason in actual_reason if reason else actual_reason is None


@pytest.mark.parametrize("name", ["CMU-1-Small-Region.svs", "tcga-cr-7395-01a-01-ts1.svs"])
def test_real_pixels_equal_openslides(shared_data, name):
    path = shared_data / "slides/wsi_formats" / name
    theirs = openslide.OpenSlide(path).read_region((901, 1003), 0, (700, 600)).convert("RGB")
    with open_slide(path, 0.5) as slide:
        assert (slide.read(901, 1003, 700, 600, 0.5) == np.asarray(theirs)).all()
