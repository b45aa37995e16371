import json
import subprocess
import sys
from dataclasses import replace

import cv2
import numpy as np
import pytest
import shapely
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from shapely.geometry import mapping

from caselock.errors import CaselockError, UnusableSlideError
from caselock.slides.biomarkers import ClassMap, Mask, Tissue, measure, png, read_mask
from caselock.slides.biomarkers.bitmaps import Box
from caselock.slides.biomarkers.pixel_codes import translate_pixels
from caselock.slides.biomarkers.tiff_masks import write_mask
from caselock.tasks.biomarkers.class_maps import read_class_map
from caselock.tasks.biomarkers.marks import read_marks

CODES = np.random.default_rng(0).integers(0, 7, (19, 23), np.uint8).repeat(7, 0).repeat(9, 1)
CODES[:70, :70] = 0


def read_all_classes(mask):
    return mask.read_classes(Box(0, 0, mask.grid.width, mask.grid.height))


def write_palette_image(path, **options):
    image = Image.fromarray(CODES)
    image.putpalette(list(range(255, 231, -1)))
    image.save(path, **options)


def optimise_palette(image):
    """Convert `image` as a file optimiser does: to a palette of only its colours, in another order."""
    rgb = np.asarray(image.convert("RGB")).reshape(-1, 3)
    colours, indices = np.unique(rgb, axis=0, return_inverse=True)
    converted = Image.fromarray((len(colours) - 1 - indices).astype(np.uint8).reshape(image.size[::-1]))
    converted.putpalette(colours[::-1].tobytes())
    return converted


def write_pyramid(path):
    with tifffile.TiffWriter(path, ome=True) as file:
        file.write(CODES, tile=(32, 32), compression="lzw", subifds=1)
        file.write(CODES[::2, ::2], tile=(32, 32), subfiletype=1)


WRITERS = {
    "grey.png": lambda path: Image.fromarray(CODES).save(path),
    "opencv.png": lambda path: cv2.imwrite(path, CODES),
    "palette.png": lambda path: write_palette_image(path, bits=8),
    "4-bit.png": write_palette_image,
    "16-bit.png": lambda path: Image.fromarray(CODES.astype(np.uint16)).save(path),
    "rgb.png": lambda path: Image.fromarray(CODES).convert("RGB").save(path),
    "rgba.png": lambda path: Image.fromarray(CODES).convert("RGBA").save(path),
    "plain.tif": lambda path: tifffile.imwrite(path, CODES),
    "big-endian.tif": lambda path: tifffile.imwrite(path, CODES.astype(np.uint16), byteorder=">"),
    "strips.tif": lambda path: tifffile.imwrite(path, CODES, rowsperstrip=10, compression="zlib"),
    "float.tif": lambda path: tifffile.imwrite(path, CODES.astype(np.float32), tile=(48, 16)),
    "int64.tif": lambda path: tifffile.imwrite(path, CODES.astype(np.int64)),
    "palette.tif": write_palette_image,
    "pyramid.ome.tif": write_pyramid,
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_codes_and_truncation_is_rejected(name, tmp_path, monkeypatch):
    monkeypatch.setattr(png, "_DECODE_BUFFER_BYTES", 5000)
    WRITERS[name](path := tmp_path / name)

    for max_bytes in (0, png._MAX_UNBANDED_BYTES):
        monkeypatch.setattr(png, "_MAX_UNBANDED_BYTES", max_bytes)
        assert np.array_equal(read_all_classes(read_mask(path, 2, block_px=56)), CODES)

    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(UnusableSlideError, match=r"truncated|damaged"):
        read_mask(path, 2)


def test_written_tiff_preserves_codes_and_resolution(tmp_path):
    codes = np.tile(CODES, (5, 11))
    Image.fromarray(codes).save(tmp_path / "mask.png")
    write_mask(tmp_path / "mask.tif", read_mask(tmp_path / "mask.png", 0.486))

    reloaded = read_mask(tmp_path / "mask.tif")

    assert (reloaded.mpp, np.array_equal(read_all_classes(reloaded), codes)) == (pytest.approx(0.486), True)
    assert read_mask(tmp_path / "mask.tif", unstated_mpp=2).mpp == reloaded.mpp
    assert len(tifffile.TiffFile(tmp_path / "mask.tif").series[0].levels) == 3


@pytest.mark.parametrize(
    ("name", "write", "reason"),
    [
        ("a.png", lambda path: Image.fromarray(CODES + 3).save(path), r"unknown codes \(7, 8, 9\)"),
        ("a.png", lambda path: Image.new("L", (9, 9), 255).save(path), r"unknown codes \(255\)"),
        ("a.png", lambda path: Image.new("RGB", (9, 9), "red").save(path), r"unknown codes \(#ff0000\)"),
        ("a.tif", lambda path: tifffile.imwrite(path, CODES + np.uint16(256)), r"unknown codes \(256"),
        ("a.tif", lambda path: tifffile.imwrite(path, CODES / 4), r"unknown codes \(0.25"),
        ("a.tif", lambda path: tifffile.imwrite(path, CODES, compression="jpeg"), "alters its codes"),
        ("a.jpg", lambda path: Image.fromarray(CODES).save(path), "alters its codes"),
        ("a.tif", lambda path: tifffile.imwrite(path, np.stack([CODES] * 6)), "several channels"),
        ("a.txt", lambda path: path.write_text("mask"), "not a PNG, TIFF or GeoJSON"),
        ("a.json", lambda path: path.write_text('{"a": 1}'), "not valid GeoJSON"),
    ],
)
def test_lossy_or_invalid_mask_is_rejected(name, write, reason, tmp_path):
    write(tmp_path / name)
    with pytest.raises(UnusableSlideError, match=reason):
        read_mask(tmp_path / name, 2)


@pytest.mark.parametrize(
    "text",
    [
        '{"10": "Tumor", "20": "immune cells"}',
        '{"tumour": [10], "lymphocytes": 20}',
        "code;class\r\n10;tumour\r\n\r\n20;lymphocytes\r\n",
        "label\tGT_code\ntumor\t10\nlymphocytic_infiltrate\t20",
        '[classes]\n10 = "tumour"\n20 = "lymphocytes"',
        "# 2 classes: ours\n10 tumour\n20 immune cells  # dense ones",
        "10: tumour\n20.0: TILs",
    ],
)
def test_class_map_file_formats(text, tmp_path):
    (tmp_path / "map").write_text(text, "utf-8-sig")
    assert read_class_map(str(tmp_path / "map")) == ClassMap.from_spec("10=tumour, 20=lymphocytes")


def test_presets_and_colours():
    def translate_codes(spec, codes):
        return translate_pixels(np.array([codes], np.uint8), ClassMap.from_spec(spec))[0].tolist()

    assert translate_codes("TIGER", range(8)) == [0, 1, 2, 6, 6, 4, 3, 6]
    assert translate_codes("tiger,3=tumour", [3]) == [1]
    assert translate_codes("bcss", [0, 1, 2, 3, 4, 5, 6, 7, 9, 10, 18, 21]) == [
        0,
        1,
        2,
        3,
        4,
        6,
        6,
        7,
        5,
        3,
        6,
        6,
    ]
    assert translate_codes("#FF0000=tumour,#ffffff=background", [[255, 0, 0], [255] * 3, [0] * 3]) == [
        1,
        0,
        0,
    ]
    for invalid_spec in ("1=tumour,1=fat", "1=tumr", "tigre", "dcis=tumuor", ","):
        with pytest.raises(CaselockError):
            ClassMap.from_spec(invalid_spec)


def write_qupath_geojson(path, *objects):
    features = [
        {
            "type": "Feature",
            "geometry": mapping(shape),
            "properties": {"classification": {"name": name}, "objectType": kind[0] if kind else "annotation"},
        }
        for name, shape, *kind in objects
    ]
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    return path


@given(st.integers(0, 10**6))
def test_pixel_belongs_to_the_smallest_outline_containing_its_centre(tmp_path_factory, seed):
    random = np.random.default_rng(seed)
    hull = shapely.MultiPoint(random.uniform(0, 90, (9, 2))).convex_hull
    holed = hull - shapely.Point(random.uniform(20, 70, 2)).buffer(12)
    objects = [("Stroma", shapely.box(0, 0, 100, 100)), ("Tumor", holed)][:: random.choice([1, -1])]

    mask = read_mask(
        write_qupath_geojson(tmp_path_factory.getbasetemp() / "a.geojson", *objects), 1, block_px=32
    )

    y, x = np.mgrid[:100, :100] + 0.5
    assert np.array_equal(read_all_classes(mask), np.where(shapely.contains_xy(holed, x, y), 1, 2))


def test_outlines_require_known_classes_and_non_negative_positions(tmp_path):
    path = write_qupath_geojson(tmp_path / "a.geojson", ("Fibrosis", shapely.box(0, 0, 8, 8)))
    with pytest.raises(UnusableSlideError, match="Fibrosis"):
        read_mask(path, 1)
    assert read_mask(path, 1, ClassMap.from_spec("fibrosis=stroma")).layers[Tissue.STROMA].area_px == 64
    numbered = write_qupath_geojson(
        path, ("1", shapely.box(0, 0, 8, 8)), ("Mitotic figure", shapely.box(2, 2, 4, 4))
    )
    assert read_mask(numbered, 1).layers[Tissue.TUMOUR].area_px == 64
    with pytest.raises(UnusableSlideError, match="negative"):
        read_mask(write_qupath_geojson(path, ("Tumor", shapely.box(-50, 0, 50, 50))), 1)


@pytest.fixture
def square_mask(tmp_path):
    """At 2 um/px: 0.16 mm2 of tumour, with lymphocytes on its left and stroma around it."""
    codes = np.full((300, 300), 2, np.uint8)
    codes[50:250, :50], codes[50:250, 50:250] = 3, 1
    Image.fromarray(codes).save(tmp_path / "mask.png")
    return tmp_path / "mask.png"


@pytest.mark.parametrize(
    ("name", "text", "options"),
    [
        ("a.csv", "x,y\n100,100\n200,120\n52,100\n", []),
        (
            "a.csv",
            "Mitoses\n\nY;X;Class\n100,5;100;Mitosis\n120;200;mitotic\n100;52;MITOSIS\n150;150;hard negative",
            [],
        ),
        ("a.tsv", "Centroid X µm\tCentroid Y µm\n200\t200\n400\t240\n104\t200\n", []),
        ("a.csv", "x,y\n800,800\n1600,960\n416,800\n", ["--mitoses-mpp", 0.25]),
        ("a.geojson", json.dumps(mapping(shapely.MultiPoint([(100, 100), (200, 120), (52, 100)]))), []),
    ],
)
def test_command_reads_mitosis_file_formats(cli, square_mask, name, text, options):
    (path := square_mask.with_name(name)).write_text(text)

    result = cli("slides", "biomarkers", square_mask, "--mpp", 2, "--mitoses", path, *options, "--json")

    assert [result[key] for key in ("ltr", "itr", "mtr")] == pytest.approx([0.2, 0.2, 12.5])
    assert (result["excluded_mitoses"], result["scant_tumour"]) == (1, True)


def test_command_reports_missing_and_invalid_inputs(cli, square_mask):
    (none := square_mask.with_name("none.csv")).write_text("x,y\n")
    (gap := square_mask.with_name("gap.csv")).write_text("x,y\n5,\n")
    command = "slides", "biomarkers", square_mask

    assert "not evaluable: mitoses were not given" in cli(*command, "--mpp", 2)
    assert cli(*command, "--mpp", 2, "--mitoses", none, "--json")["mtr"] == 0
    assert "gap.csv, row 2: y is empty" in cli(*command, "--mpp", 2, "--mitoses", gap, exit_code=1)
    assert "mask.png: the mask's resolution is missing" in cli(*command, exit_code=1)
    assert "unknown codes (2, 3)" in cli(*command, "--mpp", 2, "--classes", "1=tumour", exit_code=1)


def test_a_reordered_palette_is_read_by_its_colours(tmp_path):
    colours = np.array([[0, 0, 0], [200, 0, 0], [0, 200, 0], [0, 0, 200]], np.uint8)
    named, codes = ClassMap.from_spec("#c80000=tumour,#00c800=stroma,#0000c8=lymphocytes"), CODES % 4
    for image, classes in ((Image.fromarray(colours[codes]), named), (Image.fromarray(codes), None)):
        optimise_palette(image).save(tmp_path / "a.png")
        assert np.array_equal(read_all_classes(read_mask(tmp_path / "a.png", 2, classes)), codes)
    write_palette_image(tmp_path / "a.png", transparency=4)
    assert np.array_equal(read_all_classes(read_mask(tmp_path / "a.png", 2)), CODES * (CODES != 4))


def test_outlines_with_gaps_and_exclusions(cli, tmp_path):
    path = write_qupath_geojson(
        tmp_path / "a.geojson",
        ("Tumor", shapely.box(50, 0, 350, 300)),
        ("Immune cells", shapely.box(0, 0, 49, 300)),
        ("Exclude", shapely.box(200, 0, 900, 300)),
    )
    marks = write_qupath_geojson(
        tmp_path / "b.geojson",
        ("Mitosis", shapely.box(95, 95, 105, 105)),
        (None, shapely.box(0, 0, 280, 280)),
    )

    result = cli("slides", "biomarkers", path, "--mpp", 2, "--mitoses", marks, "--json")

    assert [result["tumour_mm2"], result["ltr"], result["mitoses"]] == pytest.approx([0.18, 49 / 199, 1])
    far = write_qupath_geojson(marks, ("Mitosis", shapely.Point(8000, 8000)))
    assert "outside" in cli("slides", "biomarkers", path, "--mpp", 2, "--mitoses", far, exit_code=1)


def test_unmapped_classes_and_hard_negatives_are_not_counted(cli, square_mask):
    command = "slides", "biomarkers", square_mask, "--mpp", 2
    assert cli(*command, "--classes", "1=tumour,2=stroma,3=rest", "--json")["ltr"] is None
    (marks := square_mask.with_name("a.csv")).write_text("x,y,Name\n100,100,mitosis\n150,150,non-mitotic\n")
    assert cli(*command, "--mitoses", marks, "--json")["mitoses"] == 1
    marks.write_text("Image,x,y\na.svs,100,100\nb.svs,150,150\n")
    assert "several images" in cli(*command, "--mitoses", marks, exit_code=1)


def test_a_mask_is_measured_without_torch(square_mask):
    code = "import sys; sys.modules['torch'] = None; from caselock.cli import main; main()"
    arguments = ["slides", "biomarkers", square_mask, "--mpp", "2", "--json"]
    done = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, check=True)
    assert json.loads(done.stdout)["ltr"] == pytest.approx(0.2)


def test_optimised_palette_is_read_by_index_only_with_explicit_classes(tmp_path):
    colours, path = np.array([[0, 0, 0], [200, 0, 0], [0, 200, 0], [0, 0, 200]], np.uint8), tmp_path / "a.png"
    (image := optimise_palette(Image.fromarray(colours[CODES % 4]))).save(path, bits=8)

    with pytest.raises(UnusableSlideError, match=r"palette .*#c80000.* may be in any order"):
        read_mask(path, 2)
    assert np.array_equal(read_all_classes(read_mask(path, 2, ClassMap.from_spec("default"))), image)
    with pytest.raises(UnusableSlideError, match=r"unknown codes \(#0000c8\)"):
        read_mask(path, 2, ClassMap.from_spec("#c80000=tumour,#00c800=stroma"))
    optimise_palette(Image.fromarray(np.array([0, 1, 2, 9], np.uint8)[CODES % 4])).save(path)
    with pytest.raises(UnusableSlideError, match=r"unknown codes \(9\)"):
        read_mask(path, 2, ClassMap.from_spec("tiger"))


def test_conflicting_mpp_requires_force_mpp(cli, square_mask):
    write_mask(path := square_mask.with_suffix(".tif"), read_mask(square_mask, 2))
    command = "slides", "biomarkers", path, "--mpp"

    assert "states 2 um/px, and 0.5 was given" in cli(*command, 0.5, exit_code=1)
    assert cli(*command, 0.5, "--force-mpp", "--json")["tumour_mm2"] == pytest.approx(0.01)
    assert cli(*command, 1.95, "--json")["tumour_mm2"] == pytest.approx(0.16 * 0.975**2)


def test_missing_class_is_not_evaluable_rather_than_zero(tmp_path):
    codes = np.ones((400, 400), np.uint8)
    codes[:50] = 3
    no_stroma = measure(Mask.from_array(codes, 2, ClassMap.from_spec("1=tumour,3=lymphocytes"))).biomarkers
    assert (no_stroma.ctils, no_stroma.ltr) == (None, pytest.approx(1 / 8))

    write_mask(tmp_path / "a.tif", replace(Mask.from_array(codes, 2), missing_classes={Tissue.LYMPHOCYTES}))
    assert "no code for lymphocytes" in measure(read_mask(tmp_path / "a.tif")).biomarkers.not_evaluable["ltr"]


def test_bcss_preset_matches_the_published_code_list(shared_data):
    assert read_class_map(str(shared_data / "slides/bcss/gtruth_codes.tsv")) == ClassMap.from_spec("bcss")


def test_classified_cells_are_rasterised_and_other_objects_are_counted(cli, tmp_path):
    regions = ("Tumor", shapely.box(0, 0, 300, 300)), ("Stroma", shapely.box(300, 0, 400, 300))
    cells = [
        (name, shapely.box(310, y, 315, y + 5), "cell")
        for name, y in (("Immune cells", 10), ("Immune cells", 20), (None, 30), (None, 40))
    ]
    ruler = None, shapely.LineString([(0, 0), (9, 9)])
    command = (
        "slides",
        "biomarkers",
        write_qupath_geojson(tmp_path / "a.geojson", *regions, *cells, ruler),
        "--mpp",
        2,
    )

    result = cli(*command, "--json")

    assert (result["ctils"], result["unused_objects"]) == (pytest.approx(50 / (25 * 300)), 3)
    write_qupath_geojson(
        tmp_path / "a.geojson", *regions, ("Immune cells", shapely.MultiPoint([(310, 10), (310, 20)]))
    )
    assert "only points or lines mark lymphocytes" in cli(*command, exit_code=1)


def test_unclassified_cells_are_not_mitoses(tmp_path):
    cells = [(None, shapely.box(x, 0, x + 8, 8), "cell") for x in (0, 10, 20)]
    path = write_qupath_geojson(
        tmp_path / "a.geojson", *cells, ("Mitosis", shapely.box(40, 0, 48, 8), "cell")
    )
    assert read_marks(path).mitoses.tolist() == [[44, 4]]
    for objects, reason in ((cells, "no points"), ([("Mitosis", shapely.box(0, 0, 300, 9))], "over 200 px")):
        with pytest.raises(CaselockError, match=reason):
            read_marks(write_qupath_geojson(path, *objects))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("x,y,label\n1,1,1\n2,2,2\n3,3,3", 3),
        ("x,y,is_mitosis\n1,1,TRUE\n2,2,FALSE", 1),
        ("x,y,class\n1,1,\n2,2,hard negative", 1),
        ("x,y,Classification\n1,1,Mitosis\n2,2,\n3,3,", "2 have no class"),
        ("x,y,class\n1,1,0\n2,2,0", "class 0"),
        ("x,y,label\n1,1,1\n2,2,2\n3,3,1", r"unknown classes \(2\)"),
        ("slide,x,y\na,1,1\nb,2,2", "several images"),
    ],
)
def test_table_rows_are_mitoses_unless_a_column_makes_them_ambiguous(text, expected, tmp_path):
    (path := tmp_path / "a.csv").write_text(text)
    if isinstance(expected, int):
        assert len(read_marks(path).mitoses) == expected
    else:
        with pytest.raises(CaselockError, match=expected):
            read_marks(path)
