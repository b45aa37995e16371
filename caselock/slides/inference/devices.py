"""Selection of the compute device and the default precision."""

import platform

import torch

from caselock.errors import CaselockError
from caselock.schemas.slides import Precision

ON_X86 = platform.machine() in ("x86_64", "AMD64") and torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]


def choose_device(name: str) -> torch.device:
    """Return the device `name`: "auto" (CUDA, then MPS, then the CPU), "cuda", "cuda:N", "mps" or "cpu".

    Raises:
        CaselockError: If the device is not available.
    """
    counts = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available()), "cpu": 1}
    available = [kind for kind, count in counts.items() if count]
    kind, _, index = (available[0] if name == "auto" else name).partition(":")
    if kind not in available or not (index or "0").isdecimal() or int(index or 0) >= counts[kind]:
        raise CaselockError(
            f'There is no device "{name}" here. Use auto, {" or ".join(available)}, or install '
            "the driver and a build of torch for it."
        )
    return torch.device(f"{kind}:{index}" if index else kind)


def get_fastest_precision(device: torch.device, int8: bool = False) -> Precision:
    """Return the default precision on `device`. Set `int8` if the encoder's accuracy in int8 is verified."""
    if device.type != "cpu":
        return "float16"
    return "int8" if int8 and ON_X86 else "float32"
