import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from caselock.errors import UnusableSlideError
from caselock.schemas.slides import EncoderSettings, Tiling
from caselock.slides import embedding, read_ahead
from caselock.slides.cache import FeatureCache
from caselock.slides.embedding import embed_slide
from caselock.slides.encoders import load_encoder
from caselock.slides.generated import NOTE, generate_slide
from caselock.slides.reading import open_slide
from tests.slides.files import get_drawing, overwrite_bytes, write_dicom
from tests.slides.models import Process, save_small_encoder


@pytest.fixture
def encoder(tmp_path):
    save_small_encoder(tmp_path / "model")
    return load_encoder(EncoderSettings(folder=str(tmp_path / "model"), precision="float32"), "cpu")


@pytest.fixture
def slide(tmp_path):
    generate_slide(tmp_path / "Jane Doe.tif", 0, 0.3, size_px=1536)
    return tmp_path / "Jane Doe.tif"


@pytest.fixture
def cache(tmp_path):
    return FeatureCache(tmp_path / "cache")


def count_batches(encoder):
    calls = []
    encoder.network.register_forward_pre_hook(lambda *_: calls.append(1))
    return calls


def test_each_row_belongs_to_the_tile_at_its_position(slide, encoder):
    features = embed_slide(slide, encoder, Tiling())
    with open_slide(slide) as opened:
        tiles = np.stack([opened.read(x, y, 256, 256, 0.5) for x, y in features.coords])
    np.testing.assert_allclose(features.values, encoder.encode(tiles), atol=1e-6)
    assert (features.tile_size_level0, features.encoder, features.data_note) == (256, "model", NOTE)


def test_a_renamed_copy_comes_from_the_cache(slide, encoder, cache):
    first = embed_slide(slide, encoder, Tiling(), cache=cache)
    batches = count_batches(encoder)
    again = embed_slide(shutil.copy(slide, slide.with_name("copy")), encoder, Tiling(), cache=cache)
    assert not batches
    assert (again.values == first.values).all()
    assert (again.coords == first.coords).all()
    for path in [cache.directory, *cache.directory.rglob("*")]:
        assert path.stat().st_mode & 0o077 == 0
        assert path.is_dir() or b"Doe" not in path.read_bytes() + path.name.encode()


def test_the_key_changes_with_all_that_changes_features(slide, encoder, cache):
    identity, times = encoder.identity, slide.stat()
    keys = [
        cache.compute_key(slide, identity, Tiling()),
        cache.compute_key(slide, identity, Tiling(), mpp=0.25),
        cache.compute_key(slide, identity, Tiling(tile_px=224)),
        cache.compute_key(slide, identity.model_copy(update={"precision": "float16"}), Tiling()),
        cache.compute_key(slide, identity.model_copy(update={"digest": "other"}), Tiling()),
    ]
    overwrite_bytes(slide, times.st_size // 2, b"changed")
    os.utime(slide, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert len({*keys, cache.compute_key(slide, identity, Tiling())}) == 6


@pytest.mark.parametrize("name", ["slide.mrxs", "slide.vms", "slide.dcm"])
def test_the_key_covers_a_slides_other_files(tmp_path, cache, name):
    (tmp_path / "slide").mkdir()
    (tmp_path / "slide.mrxs").write_text("the same in every slide")
    (tmp_path / "slide.vms").write_text("[Virtual Microscope Specimen]\nImageFile(1,0)=part.dcm\n")
    write_dicom(tmp_path / "slide.dcm", get_drawing()[:128], series="1.2.3")
    digests = set()
    for rows in (128, 256):
        write_dicom(tmp_path / "part.dcm", get_drawing()[:rows], series="1.2.3")
        (tmp_path / "slide/Data0000.dat").write_bytes(bytes(rows))
        digests.add(cache.get_content_digest(tmp_path / name))
    assert len(digests) == 2


def test_a_damaged_entry_is_computed_again(slide, encoder, cache):
    first = embed_slide(slide, encoder, Tiling(), cache=cache)
    (entry,) = cache.directory.glob("*.h5")
    overwrite_bytes(entry, entry.read_bytes().index(first.values[3].tobytes()), bytes(4))
    assert cache.get(entry.stem) is None
    assert (embed_slide(slide, encoder, Tiling(), cache=cache).values == first.values).all()


def embed_until_killed(slide, model, cache_directory):
    torch.set_num_threads(1)  # the parent's threads are not forked
    cache, encoder = (
        FeatureCache(cache_directory),
        load_encoder(EncoderSettings(folder=model, precision="float32"), "cpu"),
    )
    embedding.CHECKPOINT_INTERVAL_S, put_checkpoint = 0, cache.put_checkpoint
    cache.put_checkpoint = lambda key, start, values: (
        os.kill(os.getpid(), signal.SIGKILL) if start >= 16 else put_checkpoint(key, start, values)
    )
    embed_slide(slide, encoder, Tiling(), cache=cache)


def test_a_killed_process_is_resumed_within_the_slide(tmp_path, slide, encoder, cache):
    arguments = (slide, str(tmp_path / "model"), cache.directory)
    process = Process(target=embed_until_killed, args=arguments)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    expected, batches = embed_slide(slide, encoder, Tiling()), count_batches(encoder)
    assert (embed_slide(slide, encoder, Tiling(), cache=cache).values == expected.values).all()
    assert len(batches) == -(-(len(expected.values) - 16) // encoder.batch_size)
    assert not list(cache.directory.glob("*.parts"))


@pytest.mark.parametrize("change", [None, "replaced", "truncated"])
def test_the_next_slide_is_read_ahead_unless_it_changes(slide, encoder, cache, monkeypatch, change):
    following, opened_paths, stream_isolated = slide.with_name("b.tif"), [], embedding.stream_isolated
    generate_slide(following, 1, size_px=768)
    if change == "truncated":
        following.write_bytes(following.read_bytes()[:5000])

    def record_stream(function, path, *arguments):
        opened_paths.append(path)
        return stream_isolated(function, path, *arguments)

    monkeypatch.setattr(embedding, "stream_isolated", record_stream)
    embed_slide(slide, encoder, Tiling(), cache=cache, next_slide=(following, None))
    read_ahead._pending[following].result()
    assert opened_paths == [slide, following]
    if change == "truncated":
        with pytest.raises(UnusableSlideError, match=r"truncated|damaged"):
            embed_slide(following, encoder, Tiling(), cache=cache)
        return
    if change:
        generate_slide(following, 2, size_px=768)
    features = embed_slide(following, encoder, Tiling(), cache=cache)
    assert opened_paths.count(following) == (2 if change else 1)
    assert np.array_equal(features.values, embed_slide(following, encoder, Tiling()).values)


def test_an_incomplete_stored_digest_is_computed_again(slide, cache):
    expected = cache.get_content_digest(slide)
    [path] = cache.directory.glob("digests/*")
    for content in (b"", bytes(64), expected[:10].encode()):
        path.write_bytes(content)
        assert cache.get_content_digest(slide) == path.read_text() == expected


def test_concurrent_callers_embed_a_slide_once(slide, encoder, cache):
    batches = count_batches(encoder)
    with ThreadPoolExecutor(3) as pool:
        results = list(
            pool.map(
                lambda _: embed_slide(slide, encoder, Tiling(), cache=FeatureCache(cache.directory)), range(3)
            )
        )
    assert len(batches) == -(-len(results[0].values) // encoder.batch_size)
    assert all((features.values == results[0].values).all() for features in results)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_non_finite_feature_goes_to_review_and_is_not_cached(slide, encoder, cache, value):
    encoder.network.register_forward_hook(lambda _, __, out: out[1, 2].fill_(value) is None or None)
    with pytest.raises(UnusableSlideError, match="non-finite"):
        embed_slide(slide, encoder, Tiling(), cache=cache)
    assert cache.compute_key(slide, encoder.identity, Tiling()) not in cache


def test_a_slide_that_is_still_being_written_is_not_cached(slide, encoder, cache):
    encoder.network.register_forward_pre_hook(
        lambda *_: overwrite_bytes(slide, slide.stat().st_size, b"more")
    )
    with pytest.raises(UnusableSlideError, match="changed while"):
        embed_slide(slide, encoder, Tiling(), cache=cache)
    assert not list(cache.directory.glob("*.h5"))


def test_progress_gives_the_time_remaining_and_no_name(slide, encoder, capsys, monkeypatch):
    monkeypatch.setattr("caselock.runtime.progress._LOG_INTERVAL_S", 0)
    embed_slide(slide, encoder, Tiling(), progress=True)
    captured = capsys.readouterr()
    assert "<00:00" in captured.err
    assert "Doe" not in captured.err
    assert not captured.out
