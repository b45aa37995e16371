"""A workspace as one zip file, which may be encrypted."""

import hashlib
import io
import os
import shutil
import tempfile
import time
import zipfile
import zlib
from collections.abc import Buffer, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from filelock import lock_descriptor

from caselock.errors import CaselockError
from caselock.storage import encryption
from caselock.storage.files import create_file_atomically
from caselock.storage.named_files import EXTERNAL_DIRECTORY, NamedFiles, list_files, walk_files
from caselock.storage.sqlite_copies import list_databases, open_snapshot
from caselock.storage.workspace import Workspace

MAX_FILES = 1_000_000
MAX_EXPANSION = 100
_ALWAYS_ALLOWED_BYTES = 1 << 30
_MAX_STORED_BYTES, _MAX_SMALL_FILE_BYTES = 512, 1 << 20
_COPY_BUFFER_BYTES = 8 << 20
_MIN_TIME, _MAX_TIME = 316_000_000, 4_354_000_000  # a zip file has times from 1980 to 2107
# zipfile raises RuntimeError for an encrypted member, and ValueError for an invalid name or offset.
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError)


class _DigestingWriter(io.RawIOBase):
    """Writes to `target`, and computes the SHA-256 of what it has written."""

    def __init__(self, target: IO[bytes]) -> None:
        self._target, self.digest = target, hashlib.sha256()

    def writable(self) -> bool:
        return True

    def write(self, data: Buffer) -> int:
        self.digest.update(data)
        return self._target.write(data)


@dataclass(frozen=True)
class CapturedRecords:
    """A snapshot of each SQLite database, and the archive's entries, as of one event of the ledger."""

    snapshots: dict[Path, IO[bytes]]
    archive_paths: list[str]


class BackupWriter:
    """Adds the files of `workspace` to `archive`, each once. `sha256` is set once the backup is complete."""

    def __init__(self, workspace: Workspace, archive: zipfile.ZipFile) -> None:
        self._workspace, self._archive = workspace, archive
        self._names: set[str] = set()
        self.sha256 = ""

    def capture_records(self, stack: ExitStack, named: NamedFiles) -> CapturedRecords:
        """Add the small files that must agree with the ledger, and return the state of the large ones.

        The caller holds the inbox and the ledger. The secrets of `named` are omitted, and the snapshots stay
        open until `stack` closes.
        """
        workspace = self._workspace
        self.add_files([workspace.head_file])
        for file in list_files(workspace.inbox):
            with suppress(FileNotFoundError):  # a sender renames its file without holding the inbox
                self.add_files([] if named.is_secret(file) else [file])
        snapshots = {path: stack.enter_context(open_snapshot(path)) for path in list_databases(workspace)}
        archive_paths = [
            path for child in _list_children(workspace.archive) for path in _list_children(child)
        ]
        # One that was requested while the caller held the ledger is not recorded yet.
        self.add_files(workspace.state.glob("suspension-*.json"))
        return CapturedRecords(snapshots, archive_paths)

    def add_databases(self, ledger_file: IO[bytes], records: CapturedRecords) -> None:
        """Add `ledger_file` and the snapshots of `records`."""
        workspace = self._workspace
        for path, source in {workspace.ledger_file: ledger_file, **records.snapshots}.items():
            self._names.add(name := _get_member_name(workspace, path))
            with self._archive.open(name, "w", force_zip64=True) as member:
                shutil.copyfileobj(source, member, _COPY_BUFFER_BYTES)

    def add_stored_files(self, records: CapturedRecords, named: NamedFiles) -> None:
        """Add the archive of `records`, the models and the profiles, except the secrets of `named`."""
        workspace = self._workspace
        files = walk_files([str(workspace.models), str(workspace.profiles), *records.archive_paths])
        self.add_files(file for file in files if not named.is_secret(file))

    def add_files(self, files: Iterable[Path | str]) -> None:
        """Add `files`. Those outside the workspace are stored under `external/`, by their absolute path."""
        for file in files:
            if (name := _get_member_name(self._workspace, file)) not in self._names:
                self._add_file(file, name)
                self._names.add(name)

    def _add_file(self, path: Path | str, name: str) -> None:
        """`ZipFile.write` takes three times as long for a small file, of which a year has 70,000."""
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            status = os.fstat(file.fileno())
            if status.st_size > _MAX_SMALL_FILE_BYTES:
                self._archive.write(path, name)
                return
            content = file.readall()
        member = zipfile.ZipInfo(name, time.localtime(min(max(status.st_mtime, _MIN_TIME), _MAX_TIME))[:6])
        member.external_attr = (status.st_mode & 0xFFFF) << 16
        method = zipfile.ZIP_DEFLATED if len(content) > _MAX_STORED_BYTES else zipfile.ZIP_STORED
        self._archive.writestr(member, content, method, self._archive.compresslevel)


def _list_children(path: Path | str) -> list[str]:
    """Return the paths in the directory `path`. A file is its own only child, and a missing path has none."""
    try:
        with os.scandir(path) as entries:
            return sorted(entry.path for entry in entries)
    except NotADirectoryError:
        return [str(path)]
    except FileNotFoundError:
        return []


@contextmanager
def open_backup(workspace: Workspace, path: Path, recipients: Sequence[str]) -> Iterator[BackupWriter]:
    """Yield the writer of a backup, which gets the new name `path` once the block has succeeded.

    Args:
        workspace: The workspace.
        path: The backup file.
        recipients: The public keys to encrypt it to. Without any, it is a plain zip file.

    Raises:
        CaselockError: The file does not read back as it was written. It has been deleted.
    """
    with create_file_atomically(path) as target:
        digesting = _DigestingWriter(target)
        with (
            io.BufferedWriter(digesting) as output,
            encryption.encrypt_stream(output, recipients) if recipients else nullcontext(output) as stream,
            zipfile.ZipFile(
                stream, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False
            ) as archive,
        ):
            yield (writer := BackupWriter(workspace, archive))
    writer.sha256 = digesting.digest.hexdigest()
    if read_digest(path) != writer.sha256:
        path.unlink()
        raise CaselockError(f"{path} does not read back as it was written.\nCheck that disk.")


def read_digest(path: Path) -> str:
    """Return the SHA-256 of the file `path`, from the disk and not the page cache where that is possible."""
    with path.open("rb") as file:
        with suppress(AttributeError, OSError):
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return hashlib.file_digest(file, "sha256").hexdigest()


def _get_member_name(workspace: Workspace, file: Path | str) -> str:
    # pathlib would take seconds for the archive of a year.
    name = str(file).removeprefix(f"{workspace.root}{os.sep}")
    if name == str(file):
        name = str(Path(EXTERNAL_DIRECTORY, *Path(file).parts[1:]))
    return name.replace(os.sep, "/").encode(errors="replace").decode()


@contextmanager
def unpack_backup(
    path: Path, destination: Path, identity_file: Path | None = None, passphrase: str | None = None
) -> Iterator[Workspace]:
    """Extract the backup `path` into DESTINATION.incomplete-restore, for the block to verify and rename.

    The directory is deleted afterwards. One that a kill leaves is deleted by the next attempt.
    `encryption.decrypt_file` describes `identity_file` and `passphrase`.

    Raises:
        CaselockError: The file cannot be decrypted, is not an intact backup or is too large, or another
            restore is in progress.
    """
    staging = Workspace(destination.with_name(f"{destination.name}.incomplete-restore"))
    staging.root.mkdir(mode=0o700, parents=True, exist_ok=True)
    with ExitStack() as stack:
        if os.name == "posix":
            descriptor = os.open(staging.root, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            if not _try_lock_directory(descriptor):
                raise CaselockError(
                    f"Another restore into {destination} is in progress.\nWait for it to end."
                )
        stack.callback(shutil.rmtree, staging.root, ignore_errors=True)
        for leftover in staging.root.iterdir():
            shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()
        try:
            with (
                _open_plaintext(path, staging, identity_file, passphrase) as plaintext,
                zipfile.ZipFile(plaintext) as archive,
            ):
                _check_contents(archive, path, staging)
                archive.extractall(staging.root)
        except _ZIP_ERRORS:
            raise CaselockError(f"{path.name} is damaged, or is not a caselock backup.") from None
        for file in staging.root.rglob("*"):
            file.chmod(0o700 if file.is_dir() else 0o600)
        staging.create_directories()
        yield staging


@contextmanager
def _open_plaintext(
    path: Path, staging: Workspace, identity_file: Path | None, passphrase: str | None
) -> Iterator[IO[bytes]]:
    """zipfile must seek, so the plaintext goes to a file without a name, on the disk of the workspace."""
    if not encryption.is_encrypted(path):
        with path.open("rb") as file:
            yield file
        return
    with tempfile.TemporaryFile(dir=staging.root) as plaintext:
        encryption.decrypt_file(path, plaintext, identity_file, passphrase)
        yield plaintext


def _try_lock_directory(descriptor: int) -> bool:
    try:
        return lock_descriptor(descriptor, blocking=False)
    except OSError:  # NFS cannot lock a directory exclusively
        return True


def _check_contents(archive: zipfile.ZipFile, path: Path, staging: Workspace) -> None:
    """Check the declared sizes. zipfile enforces them only for stored and deflated members."""
    members = archive.infolist()
    deflated = all(member.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members)
    if not (deflated and {staging.settings_file.name, staging.ledger_file.name} <= set(archive.namelist())):
        raise zipfile.BadZipFile
    size = sum(member.file_size for member in members)
    if len(members) > MAX_FILES or size > max(_ALWAYS_ALLOWED_BYTES, MAX_EXPANSION * path.stat().st_size):
        raise CaselockError(
            f"{path.name} is over the limit of {MAX_FILES:,} files, or of {MAX_EXPANSION} times its size "
            "unpacked.\nIf you trust it, unzip it into a private directory and run `caselock verify` there."
        )
    if size > shutil.disk_usage(staging.root).free:
        raise CaselockError(f"{path.name} unpacks to more than the free disk space.")
