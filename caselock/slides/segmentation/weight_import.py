"""Import externally trained weights as a segmenter or a detector."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from safetensors.torch import load_file

from caselock.errors import CaselockError
from caselock.schemas.segmentation import Card, Role
from caselock.slides.biomarkers.classes import ClassMap, Tissue, normalise_name
from caselock.slides.biomarkers.mitoses import classify_point
from caselock.slides.segmentation.cards import read_metadata
from caselock.slides.segmentation.detecting import MITOSIS, OTHER
from caselock.slides.segmentation.network import Network

# These arguments affect no weight that inference uses, and an activation would be applied twice.
_IGNORED_ARGUMENTS = ("classes", "encoder_weights", "activation")


def import_weights(
    path: Path | str,
    role: Role,
    outputs: Sequence[str],
    mpp: float,
    arguments: Mapping[str, Any] | None = None,
    **card: Any,
) -> Network:
    """Build a network from segmentation-models-pytorch weights.

    Args:
        path: A directory written by `save_pretrained`, or a safetensors file of a state dict.
        role: "segmenter" or "detector".
        outputs: The class of each output channel, in order.
        mpp: The resolution that it was trained at, in microns per pixel.
        arguments: Constructor arguments, which override config.json. A state dict needs `encoder_name`.
        **card: Other `Card` fields, such as `mean`, `std` and `threshold`.

    Raises:
        CaselockError: If the weights are unreadable or do not match the arguments or `outputs`.
    """
    path, config = Path(path), {}
    if path.is_dir():
        try:
            config = dict(json.loads((path / "config.json").read_bytes()))
        except (OSError, ValueError, TypeError):
            raise CaselockError(f"{path} has no readable config.json.\nGive the weights file.") from None
        path = path / "model.safetensors"
    read_metadata(path, role)
    model_arguments = config | dict(arguments or {})
    if "encoder_name" not in model_arguments:
        raise CaselockError("A state_dict file does not name its encoder.\nGive it with --encoder.")
    card_fields = {
        "role": role,
        "architecture": config.get("_model_class", "Unet"),
        "arguments": {
            key: value
            for key, value in model_arguments.items()
            if key not in _IGNORED_ARGUMENTS and key[0] != "_"
        },
        "outputs": _parse_segmenter_outputs(outputs)
        if role == "segmenter"
        else _parse_detector_outputs(outputs),
        "mpp": mpp,
    }
    network = Network.from_card(Card.from_user(card_fields | card, "options"))
    return network.load_weights(load_file(path)).finalise_card()


def _parse_segmenter_outputs(outputs: Sequence[str]) -> list[str]:
    tissues = [ClassMap({}).get_class(normalise_name(name)) for name in outputs]
    if None in tissues or len(tissues) < 2:
        raise CaselockError(
            "--outputs must give the class of each of the network's channels, in order.\n"
            f"The classes are {', '.join(tissue.label for tissue in Tissue)}, and one may repeat."
        )
    return [tissue.label for tissue in tissues if tissue is not None]


def _parse_detector_outputs(outputs: Sequence[str]) -> list[str]:
    labels = [MITOSIS if classify_point(name) == "mitosis" else OTHER for name in outputs]
    if labels.count(MITOSIS) != 1:
        raise CaselockError('--outputs must name each channel, and one of them "mitosis".')
    return labels
