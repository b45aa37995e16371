"""Atomic, owner-only files, and files named by their digest."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from caselock.errors import IntegrityError
from caselock.runtime.atomic_files import atomic_write


@contextmanager
def open_private_file(path: Path) -> Iterator[BinaryIO]:
    """Yield an owner-only file that atomically replaces `path` once the block has succeeded."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with atomic_write(path) as temporary_path, temporary_path.open("wb") as file:
        yield file


@contextmanager
def create_file_atomically(path: Path) -> Iterator[BinaryIO]:
    """Yield an owner-only file that gets the new name `path` once the block has succeeded.

    On Linux it has no name until then, so a kill leaves nothing behind.
    """
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        descriptor = os.open(path.parent, os.O_TMPFILE | os.O_RDWR, 0o600)
    except AttributeError, OSError:  # another platform, or a file system such as NFS
        descriptor = None
    if descriptor is None:
        with open_private_file(path) as named_file:
            yield named_file
        return
    with os.fdopen(descriptor, "w+b") as file:
        yield file
        file.flush()
        os.fsync(descriptor)
        # Passing a directory descriptor selects linkat(), which follows the link in /proc.
        os.link(f"/proc/self/fd/{descriptor}", path, src_dir_fd=descriptor, follow_symlinks=True)


def write_private(path: Path, data: bytes) -> None:
    """Atomically write `data` to the owner-only file `path`, creating its directory if necessary."""
    with open_private_file(path) as file:
        file.write(data)


def save_by_digest(directory: Path, data: bytes) -> str:
    """Store `data` in `directory` under its SHA-256, and return that digest."""
    digest = hashlib.sha256(data).hexdigest()
    if not (path := directory / digest).is_file() or path.read_bytes() != data:
        write_private(path, data)
    return digest


def load_by_digest(directory: Path, digest: str, description: str, remedy: str) -> bytes:
    """Return the file `digest` of `directory`, after checking its SHA-256.

    Raises:
        IntegrityError: It is missing or changed. The message includes `description` and `remedy`.
    """
    path = directory / digest
    data = path.read_bytes() if path.is_file() else None
    if data is None or hashlib.sha256(data).hexdigest() != digest:
        raise IntegrityError(
            f"The {description} {directory.name}/{digest} "
            f"{'is missing' if data is None else 'has been changed'}.\nRestore it from a backup, or {remedy}."
        )
    return data
