"""One set of outlines in every annotation format gives one mask."""

import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from caselock.errors import UnusableSlideError
from caselock.schemas.biomarkers import Definitions
from caselock.slides.biomarkers import measure, read_mask
from caselock.slides.biomarkers.bitmaps import Box
from caselock.slides.biomarkers.overlays import write_overlays
from caselock.slides.formats.source import Level, Source
from caselock.slides.reading import Slide
from caselock.tasks.biomarkers.marks import read_marks

SIDE_PX = 64
OFFSET_PX = (30, 20)


def simulate_outlines(seed):
    """Return a square of stroma and then four triangles inside it, each as its class and its ring."""
    triangles = np.random.default_rng(seed).uniform(0, SIDE_PX, (4, 3, 2)).round(2).tolist()
    square = [[0, 0], [SIDE_PX, 0], [SIDE_PX, SIDE_PX], [0, SIDE_PX]]
    return [("Stroma", square), *zip(["Tumor", "Immune cells"] * 2, triangles, strict=True)]


def build_features(outlines, format_class=lambda name: {"name": name}, key="classification"):
    return [
        {
            "type": "Feature",
            "geometry": {"type": "Polygon", "coordinates": [[*ring, ring[0]]]},
            "properties": {"objectType": "annotation", key: format_class(name)},
        }
        for name, ring in outlines
    ]


def format_geojson(outlines, *arguments):
    return json.dumps({"type": "FeatureCollection", "features": build_features(outlines, *arguments)})


def format_nested_geojson(outlines, serialise=list):
    parent, *descendants = features = build_features(outlines)
    for feature, child in reversed(list(zip(features, descendants, strict=False))):
        feature["properties"]["childObjects"] = serialise([child])
    return json.dumps(parent)


def format_asap(outlines, annotation_type="Polygon", decimal="."):
    annotations = "".join(
        f'<Annotation Name="Annotation 1" Type="{annotation_type}" PartOfGroup="{name}"><Coordinates>'
        + "".join(
            f'<Coordinate Order="{order}" X="{x}" Y="{y}"/>'.replace(".", decimal)
            for order, (x, y) in sorted(enumerate(ring), key=lambda point: point[1])
        )
        + "</Coordinates></Annotation>"
        for name, ring in outlines
    )
    return (
        f'<?xml version="1.0"?><ASAP_Annotations><Annotations>{annotations}</Annotations></ASAP_Annotations>'
    )


FORMATS = {
    "nested": format_nested_geojson,
    "nested as text": lambda outlines: format_nested_geojson(outlines, json.dumps),
    "JSON text": lambda outlines: format_geojson(outlines, lambda name: json.dumps({"name": name})),
    "dict text": lambda outlines: format_geojson(outlines, lambda name: repr({"name": name})),
    "NumPy text": lambda outlines: format_geojson(
        outlines, lambda name: repr({"c": np.ones(3), "name": name})
    ),
    "flattened": lambda outlines: format_geojson(outlines, str, "classification.name"),
    "ASAP": format_asap,
    "ASAP with decimal commas": lambda outlines: format_asap(outlines, "Spline", ","),
}


def read_classes(path, text, origin_px=(0, 0), **options):
    path.write_text(text)
    return read_mask(path, 1, block_px=128, **options).read_classes(Box(*origin_px, SIDE_PX, SIDE_PX))


@pytest.mark.parametrize("name", FORMATS)
@settings(max_examples=5)
@given(st.integers(0, 1_000))
def test_every_annotation_format_gives_the_same_mask(tmp_path_factory, name, seed):
    outlines, path = simulate_outlines(seed), tmp_path_factory.getbasetemp() / "outlines"
    expected = read_classes(path, format_geojson(outlines))
    assert len(np.unique(expected)) > 1
    assert np.array_equal(read_classes(path, FORMATS[name](outlines)), expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("<Annotations><Annotation/></Annotations>", "not in ASAP's format"),
        (format_asap(simulate_outlines(0))[:-9], "not valid XML"),
        (format_asap([("Tumor", [["a", "1"]])]), "valid Type, X or Y"),
        (format_asap([("None", [[0, 0], [9, 9]])], "Rectangle"), "unknown classes"),
    ],
    ids=["another program", "truncated", "position", "no group"],
)
def test_invalid_xml_is_refused(tmp_path, text, message):
    with pytest.raises(UnusableSlideError, match=message):
        read_classes(tmp_path / "outlines.xml", text)


@pytest.fixture
def bounded_slide(tmp_path):
    level = Level(
        128, 128, 128, 128, lambda _column, _row, shrink: np.zeros((128 // shrink,) * 2 + (3,), np.uint8)
    )
    return Slide(Source("tiff", "direct", [level], [], bounds_offset_px=OFFSET_PX), 2, tmp_path)


def test_only_qupath_outlines_are_moved_by_the_bounds_offset(tmp_path):
    outlines, path = simulate_outlines(0), tmp_path / "outlines"
    expected = read_classes(path, text := format_geojson(outlines))
    assert np.array_equal(read_classes(path, text, OFFSET_PX, bounds_offset_px=OFFSET_PX), expected)
    for other_text in (format_asap(outlines), text.replace("objectType", "source")):
        assert np.array_equal(read_classes(path, other_text, bounds_offset_px=OFFSET_PX), expected)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qupath.csv", "Centroid X µm,Centroid Y µm\n10,14\n"),
        ("qupath.tsv", "Centroid X px\tCentroid Y px\n5\t7\n"),
        ("qupath.geojson", format_geojson([("Mitosis", [[4, 6], [6, 6], [6, 8]])])),
        ("plain.csv", "x,y\n35,27\n"),
        ("asap.xml", format_asap([("None", [[35, 27]])], "Dot")),
    ],
    ids=lambda value: value[:14],
)
def test_marks_are_in_the_pixels_of_a_slide_with_bounds(tmp_path, bounded_slide, name, text):
    (tmp_path / name).write_text(text)
    assert read_marks(tmp_path / name, slide=bounded_slide).to_pixels(2).mitoses.tolist() == [[35, 27]]


def test_an_overlay_starts_at_the_bounds_and_is_read_back_unchanged(tmp_path, bounded_slide):
    expected = read_classes(path := tmp_path / "in", format_geojson(simulate_outlines(0)))
    mask = replace(read_mask(path, 1, bounds_offset_px=OFFSET_PX), mpp=2)
    _, overlay = write_overlays(tmp_path / "out", measure(mask), Definitions(), bounded_slide)
    assert np.array_equal(read_classes(path, overlay.read_text()), expected)
