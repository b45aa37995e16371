from contextlib import suppress
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from caselock.errors import UnusableSlideError
from caselock.slides.formats.features import Features, read_features, write_features
from caselock.slides.mil.heatmaps import build_tile_maps, draw_attention

VALUES = np.random.default_rng(0).integers(-64, 64, (300, 8)).astype(np.float32) / 8
COORDS = np.arange(600).reshape(300, 2) * 512


def write_h5(path, attributes=None, **datasets):
    """`attributes` is by dataset name, with "/" for the file's."""
    with h5py.File(path, "w") as file:
        file.update(datasets)
        for name, values in (attributes or {}).items():
            file[name].attrs.update(values)
    return path


def test_trident_files_are_read(tmp_path):
    attributes = {
        "features": {"encoder": "virchow2"},
        "coords": {"patch_size": 256, "patch_size_level0": 512},
    }
    features = read_features(write_h5(tmp_path / "s.h5", attributes, features=VALUES, coords=COORDS))
    assert (features.values == VALUES).all()
    assert (features.coords == COORDS).all()
    assert (features.tile_size_level0, features.encoder) == (512, "virchow2")


def test_clam_files_are_read(tmp_path):
    features = read_features(write_h5(tmp_path / "s.h5", features=VALUES, coords=COORDS.astype(np.int32)))
    assert (features.coords == COORDS).all()
    assert (features.tile_size_level0, features.encoder) == (None, None)


def test_stamps_micrometres_are_never_taken_for_pixels(tmp_path):
    attributes = {"/": {"extractor": "uni2", "tile_size_um": 256.0, "tile_size_px": 224}}
    path = write_h5(tmp_path / "s.h5", attributes, feats=VALUES.astype(np.float16), coords=COORDS / 4)
    features, positioned = read_features(path), read_features(path, mpp=0.25)
    assert (features.values.dtype, features.coords, features.encoder) == (np.float32, None, "uni2")
    assert (features.values == VALUES).all()
    assert (positioned.coords == COORDS).all()
    assert positioned.tile_size_level0 == 1024


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("view", [lambda t: t, lambda t: t.T, lambda t: t[5::2, 1:], lambda t: t[None]])
def test_a_saved_tensor(tmp_path, dtype, view):
    tensor = view(torch.tensor(VALUES, dtype=dtype))
    torch.save(tensor, tmp_path / "data.pt")
    np.testing.assert_array_equal(read_features(tmp_path / "data.pt").values, tensor.float().squeeze(0))


class FileCreatingPickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_nothing_in_a_pt_file_is_run(tmp_path):
    torch.save([torch.tensor(VALUES), FileCreatingPickle(tmp_path / "ran")], tmp_path / "s.pt")
    with pytest.raises(UnusableSlideError, match="other than one tensor"):
        read_features(tmp_path / "s.pt")
    assert not (tmp_path / "ran").exists()


def test_an_export_round_trips_and_has_tridents_layout(tmp_path):
    write_features(
        tmp_path / "s.h5", Features(VALUES, COORDS, 512, "uni", "constructed"), precision="float32"
    )
    features = read_features(tmp_path / "s.h5")
    assert (features.tile_size_level0, features.encoder, features.data_note) == (512, "uni", "constructed")
    with h5py.File(tmp_path / "s.h5") as file:
        assert (file["features"][()] == VALUES).all()
        assert (file["coords"][()] == COORDS).all()
        assert file["coords"].attrs["patch_size_level0"] == 512


@pytest.mark.parametrize(
    ("datasets", "reason"),
    [
        ({"features": np.empty((0, 8))}, "no tiles"),
        ({"features": np.empty(0), "coords": np.empty(0)}, "no tiles"),
        ({"features": VALUES[0]}, "a row of numbers"),
        ({"features": np.where(VALUES[7, 7] == VALUES, np.nan, VALUES)}, "non-finite"),
        ({"features": VALUES.astype(float) * 1e300}, "non-finite"),
        ({"features": VALUES, "coords": COORDS[1:]}, "one position for each"),
        ({"features": VALUES, "coords": COORDS * np.nan}, "on no slide"),
        ({"coords": COORDS}, "no dataset called"),
    ],
)
def test_an_unusable_file_says_why(tmp_path, datasets, reason):
    with pytest.raises(UnusableSlideError, match=reason):
        read_features(write_h5(tmp_path / "s.h5", **datasets))


@given(
    corner=st.floats() | st.integers(-(2**40), 2**40),
    size=st.floats() | st.integers(-9, 2**40) | st.text("12x", max_size=3),
)
def test_any_positions_are_refused_or_can_be_drawn(tmp_path_factory, corner, size):
    path = write_h5(
        tmp_path_factory.mktemp("placed") / "s.h5", features=VALUES[:2], coords=[[0, 0], [corner, 9]]
    )
    with h5py.File(path, "r+") as file:
        file["coords"].attrs["patch_size_level0"] = size
    with suppress(UnusableSlideError):
        [tiles] = build_tile_maps([read_features(path)], np.log([0.3, 0.7]))
        assert draw_attention(tiles).width < 1100


def test_rows_that_were_never_written_are_not_read_as_zeros(tmp_path):
    with h5py.File(tmp_path / "s.h5", "w") as file:
        file.create_dataset("features", (300, 8), np.float32, chunks=(1, 8))[:200] = VALUES[:200]
    with pytest.raises(UnusableSlideError, match="never written"):
        read_features(tmp_path / "s.h5")


def test_a_link_to_another_file_is_not_followed(tmp_path):
    other = write_h5(tmp_path / "other.h5", features=VALUES)
    with pytest.raises(UnusableSlideError, match="other files"):
        read_features(write_h5(tmp_path / "s.h5", features=h5py.ExternalLink(other, "features")))


@given(kind=st.sampled_from(["h5", "pt"]), share=st.floats(0, 0.999), cut=st.booleans())
def test_a_damaged_file_is_refused_or_read_correctly(tmp_path_factory, kind, share, cut):
    path = tmp_path_factory.mktemp("damaged") / f"s.{kind}"
    write_features(path, Features(VALUES)) if kind == "h5" else torch.save(torch.tensor(VALUES), path)
    data = path.read_bytes()
    offset = int(share * len(data))
    path.write_bytes(
        data[:offset] if cut else data[:offset] + bytes([data[offset] ^ 0x55]) + data[offset + 1 :]
    )
    with suppress(UnusableSlideError):
        np.testing.assert_array_equal(read_features(path).values, VALUES)
        assert not cut
