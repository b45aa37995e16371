"""The fixture of trained networks, shared by the segmentation and the biomarker study tests."""

import json
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace

import pytest
from click.testing import CliRunner
from filelock import FileLock

from caselock.cli import caselock
from caselock.demos.biomarker_data import (
    TINY_DETECTOR,
    TINY_SEGMENTER,
    write_detector_table,
    write_segmenter_table,
)


@pytest.fixture(scope="session")
def trained(shared_directory):
    """A tiny segmenter and detector with their tables and JSON output, each trained on first use."""
    directory = shared_directory / "networks"
    directory.mkdir(exist_ok=True)

    def train_network(role, make_table, settings):
        weights, saved = directory / f"{role}.safetensors", directory / f"{role}.json"
        changes = [f"--set={key}={value}" for key, value in settings.model_dump(exclude_unset=True).items()]
        with FileLock(directory / f"{role}.lock"):
            if not saved.exists():
                table = str(make_table(directory, range(4)))
                command = ["slides", role, "train", table, "--out", str(weights), *changes, "--json"]
                result = CliRunner().invoke(caselock, command, catch_exceptions=False)
                assert result.exit_code == 0, result.output
                saved.write_text(json.dumps([table, json.loads(result.stdout)]))
        table, output = json.loads(saved.read_text())
        return SimpleNamespace(weights=weights, table=Path(table), result=output)

    class TrainedNetworks:
        @cached_property
        def segmenter(self):
            return train_network("segmenter", write_segmenter_table, TINY_SEGMENTER)

        @cached_property
        def detector(self):
            return train_network("detector", write_detector_table, TINY_DETECTOR)

    return TrainedNetworks()
