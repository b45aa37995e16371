"""The file format of a model outside a workspace: three lines of UTF-8 text.

The header is `caselock-model VERSION sha256:DIGEST`. The manifest and the model store's file follow, each as
one line of JSON. The digest covers both. Nothing is compressed, and nothing is executed on loading.
"""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path

from caselock.errors import FileError, IntegrityError
from caselock.storage.files import write_private

FORMAT_VERSION = 1
SUFFIX = ".caselock"
MAX_FILE_BYTES, MAX_MANIFEST_BYTES = 256 << 20, 8 << 20
_MAGIC, _BYTE_ORDER_MARK, _MAX_HEADER_BYTES = b"caselock-model ", b"\xef\xbb\xbf", 200
_DAMAGE_REMEDY = "Copy the original file again, or save the model again."


@dataclass(frozen=True)
class Container:
    """The JSON of a model's `manifest` and `model_file`."""

    manifest: bytes
    model_file: bytes

    @property
    def sha256(self) -> str:
        """The digest of both parts."""
        digest = hashlib.sha256(self.manifest + b"\n")
        digest.update(self.model_file)
        return digest.hexdigest()


def write_container(path: Path, container: Container) -> None:
    """Atomically write `container` to the owner-only file `path`.

    Raises:
        FileError: The file would exceed the limits of `read_container`.
    """
    header = _MAGIC + f"{FORMAT_VERSION} sha256:{container.sha256}".encode()
    content = b"\n".join([header, container.manifest, container.model_file, b""])
    if len(content) > MAX_FILE_BYTES or len(container.manifest) > MAX_MANIFEST_BYTES:
        raise FileError(
            f"The model needs {len(content) >> 20:,} MB, and the limits are {MAX_FILE_BYTES >> 20} MB in all "
            f"and {MAX_MANIFEST_BYTES >> 20} MB of settings.\nTrain it with fewer features or patients."
        )
    write_private(path, content)


def is_container(path: Path) -> bool:
    """Return whether the file `path` starts as a model file does."""
    with path.open("rb") as file:
        return file.read(_MAX_HEADER_BYTES).removeprefix(_BYTE_ORDER_MARK).startswith(_MAGIC)


def read_container(path: Path) -> Container:
    """Read the model file `path`, and verify its digest. Line endings may have been converted in transit.

    Raises:
        FileError: It is unreadable, too large, not a model file, or of a later format version.
        IntegrityError: It is truncated or changed.
    """
    if not path.is_file():
        raise FileError(f"{path} is not a file.\nName a model file, such as model{SUFFIX}.")
    try:
        if not is_container(path):
            raise FileError(
                f"{path.name} is not a caselock model file. Other formats, such as a pickle, are never "
                "loaded.\nWrite one with --save-model, or with `caselock export model`."
            )
        if path.stat().st_size > MAX_FILE_BYTES:
            raise FileError(f"{path.name} exceeds the limit of {MAX_FILE_BYTES >> 20} MB.\n{_DAMAGE_REMEDY}")
        with path.open("rb") as file:
            header = file.readline(_MAX_HEADER_BYTES).removeprefix(_BYTE_ORDER_MARK).removeprefix(_MAGIC)
            _check_version(path, header)
            container = Container(file.readline(MAX_MANIFEST_BYTES + 2).rstrip(), file.read().rstrip())
    except OSError as error:
        raise FileError(f"{path} cannot be read ({error.strerror}).") from None
    if header.rstrip() != f"{FORMAT_VERSION} sha256:{container.sha256}".encode():
        raise IntegrityError(
            f"{path.name} is truncated or has been changed: its content does not match its SHA-256.\n"
            + _DAMAGE_REMEDY
        )
    return container


def _check_version(path: Path, header: bytes) -> None:
    if (match := re.match(rb"\d+", header)) and int(match[0]) > FORMAT_VERSION:
        raise FileError(
            f"{path.name} has format version {int(match[0])}, and this caselock reads version "
            f"{FORMAT_VERSION}.\nUpgrade caselock."
        )
