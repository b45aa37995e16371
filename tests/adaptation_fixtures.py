"""Fixtures shared by the adaptation tests with and without a workspace."""

import pytest
import torch

from caselock.slides.generated import generate_slide
from tests.slides.models import save_small_encoder


@pytest.fixture(scope="module", autouse=True)
def _one_thread():
    """Use one thread, as the child process does, so that both round identically."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    directory = tmp_path_factory.mktemp("encoder") / "small"
    save_small_encoder(directory, depth=2, side=64, patch_size=16)
    return directory


@pytest.fixture(scope="session")
def slides(tmp_path_factory):
    paths = [tmp_path_factory.mktemp("slides") / f"{seed}.tif" for seed in range(2)]
    for seed, path in enumerate(paths):
        generate_slide(path, seed, 0.5 * seed, size_px=1280)
    return paths
