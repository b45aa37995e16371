"""The slide demo's data: simulated slides, and a small encoder with random weights."""

import json
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from caselock.slides.generated import generate_slide

_INPUT_PX = 48
_SMALL_RESNET = {
    "architecture": "resnet10t",
    "model_args": {"channels": [16, 32, 48, 64], "zero_init_last": False},
}
ENDPOINT = "malignancy"
SETTINGS = """\
[study]
name = "Slide demo"
data_note = "Generated slides and an untrained encoder: they show nothing about real tissue"

[intake]
settle_seconds = 0

[monitoring]
audit_rate = 0.5

[endpoints.malignancy.scorer]
kind = "slides"
encoder.folder = "untrained-encoder"

[endpoints.malignancy.targets]
npv = 0.9
ppv = 0.85
"""


def write_untrained_encoder(directory: Path, seed: int = 0, model: Mapping[str, Any] = _SMALL_RESNET) -> None:
    """Write an encoder with random weights, which separates simulated slides and is useless on tissue.

    Args:
        directory: Where to write model.safetensors and config.json.
        seed: The random seed of the weights.
        model: A timm `architecture` and its `model_args`.
    """
    import timm
    import torch
    from safetensors.torch import save_file

    side_px = model["model_args"].get("img_size", _INPUT_PX)
    config = {**model, "pretrained_cfg": {"input_size": [3, side_px, side_px]}}
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        network = timm.create_model(model["architecture"], num_classes=0, **model["model_args"])
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    save_file(network.state_dict(), directory / "model.safetensors")
    (directory / "config.json").write_text(json.dumps(config))


def draw_case(directory: Path, case_number: int, size_px: int = 1024) -> str:
    """Write the slides of case `case_number`, `size_px` a side, to `directory`, and return its CSV row.

    Every fifth case has two slides, with any tumour on the second.
    """
    directory.mkdir(mode=0o700, exist_ok=True)
    names = [f"G{case_number:03}-{block}.tif" for block in ("AB" if case_number % 5 == 0 else "A")]
    for index, name in enumerate(names):
        tumour = (0.3 + 0.1 * (case_number % 4)) * is_malignant(case_number) * (name == names[-1])
        generate_slide(directory / name, 2 * case_number + index, tumour, size_px=size_px)
    return f"G{case_number:03},P{case_number:03},{datetime.now(UTC):%Y-%m-%d},{';'.join(names)}"


def is_malignant(case_number: int) -> bool:
    """Return the simulated diagnosis of case `case_number`."""
    return case_number % 7 < 3


def build_case_csv(rows: Sequence[str]) -> bytes:
    """Return a case file with the `rows` from `draw_case`."""
    return "\n".join(["case_id,patient_id,accessioned_at,slides", *rows, ""]).encode()


def build_outcome_csv(case_numbers: Sequence[int]) -> bytes:
    """Return an outcome file for `case_numbers`, reported now."""
    now = datetime.now(UTC).isoformat()
    rows = [
        f"G{case_number:03},{ENDPOINT},{int(is_malignant(case_number))},{now}" for case_number in case_numbers
    ]
    return "\n".join(["case_id,endpoint,label,reported_at", *rows, ""]).encode()
