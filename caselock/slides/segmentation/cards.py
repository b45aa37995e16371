"""Read the metadata of a weights file without importing torch."""

from pathlib import Path

from pydantic import ValidationError
from safetensors import SafetensorError, safe_open

from caselock.errors import CaselockError
from caselock.schemas.segmentation import Card


def read_card(path: Path, role: str) -> Card:
    """Return the card in the weights file at `path`.

    Raises:
        CaselockError: If the file is missing or corrupt, has no card, or holds a network of another `role`.
    """
    metadata = read_metadata(path, role)
    if "caselock" not in metadata:
        raise CaselockError(
            f"{path.name} does not say what network it holds.\n"
            f"Convert it once with `caselock slides {role} import`."
        )
    try:
        card = Card.model_validate_json(metadata["caselock"])
    except ValidationError:
        raise CaselockError(f"{path.name} is damaged, or is from a later caselock.\nCopy it again.") from None
    if card.role != role:
        raise CaselockError(f"{path.name} is a {card.role}, not a {role}.\nPass the weights of a {role}.")
    return card


def read_metadata(path: Path, role: str) -> dict[str, str]:
    """Return the safetensors metadata of `path`. `role` names the network in errors.

    Raises:
        CaselockError: If the file is missing or is not a complete safetensors file.
    """
    if not path.is_file():
        raise CaselockError(
            f"The {role}'s weights, {path}, do not exist. None come with caselock.\n"
            f"Make them with `caselock slides {role} train`, or `caselock slides {role} import`."
        )
    try:
        with safe_open(path, "numpy") as file:
            return file.metadata() or {}
    except SafetensorError:
        raise CaselockError(
            f"{path.name} is not a complete safetensors file. Other formats are pickles, which run code.\n"
            "If you trust it, save its state_dict with safetensors.torch.save_file."
        ) from None
