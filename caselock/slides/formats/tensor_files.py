"""Reading a single tensor saved by torch, as CLAM and BRAVE write it, without unpickling.

The file is a zip of the raw numbers and a pickle that describes them. The pickle is only disassembled.
"""

import math
import pickletools
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caselock.errors import UnusableSlideError

_STORAGES = {
    "torch FloatStorage": "<f4",
    "torch HalfStorage": "<f2",
    "torch DoubleStorage": "<f8",
    "torch BFloat16Storage": "<u2",
}
_INTEGER_OPCODES = {"BININT", "BININT1", "BININT2", "LONG1"}
_MAX_DESCRIPTION_BYTES = 1000
_NOT_A_TENSOR = "the .pt file holds something other than one tensor of features; save it as h5"


def read_tensor(path: Path, max_values: int) -> NDArray[Any]:
    """Return the tensor in `path` as an array.

    Raises:
        UnusableSlideError: If the file holds anything else, or more than `max_values` values.
    """
    with zipfile.ZipFile(path) as archive:
        descriptions = [member for member in archive.infolist() if member.filename.endswith("/data.pkl")]
        storages = [member for member in archive.infolist() if member.filename.split("/")[1:-1] == ["data"]]
        if len(descriptions) != 1 or len(storages) != 1 or descriptions[0].file_size > _MAX_DESCRIPTION_BYTES:
            raise UnusableSlideError(_NOT_A_TENSOR)
        dtype, offset, shape, strides = _parse_tensor_layout(archive.read(descriptions[0]))
        if max(storages[0].file_size // dtype.itemsize, math.prod(shape)) > max_values:
            raise UnusableSlideError(f"the feature file is over the limit of {max_values:,} values")
        data = archive.read(storages[0])
    size = dtype.itemsize
    values: NDArray[Any] = np.ndarray(
        shape, dtype, data, offset * size, [stride * size for stride in strides]
    )
    # bfloat16 is the upper half of a float32.
    return (values.astype(np.uint32) << 16).view(np.float32) if dtype.kind == "u" else values


def _parse_tensor_layout(pickled: bytes) -> tuple[np.dtype[Any], int, list[int], list[int]]:
    opcodes: list[tuple[str, Any]] = [
        (opcode.name, value) for opcode, value, _ in pickletools.genops(pickled)
    ]
    names = [value for opcode, value in opcodes if opcode == "GLOBAL"]
    is_plain_tensor = opcodes[1] == ("GLOBAL", "torch._utils _rebuild_tensor_v2") and names[2:] == [
        "collections OrderedDict"
    ]
    if not is_plain_tensor or names[1] not in _STORAGES:
        raise UnusableSlideError(_NOT_A_TENSOR)
    _, offset, *layout = (value for opcode, value in opcodes if opcode in _INTEGER_OPCODES)
    return np.dtype(_STORAGES[names[1]]), offset, layout[: len(layout) // 2], layout[len(layout) // 2 :]
