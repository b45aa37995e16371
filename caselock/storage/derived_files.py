"""Files in `cache/ledger/`, which cache the results of long computations on a large ledger.

Each has a checksum and the digest of the event as of which it was computed. A file that is damaged, belongs
to another chain or predates an erasure is ignored, so deleting any of them changes no result.
"""

import hashlib
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from caselock.storage.files import write_private

if TYPE_CHECKING:
    from caselock.storage.ledger import Ledger
    from caselock.storage.workspace import Workspace

MIN_CASE_COUNT = 20_000
"""With fewer case versions, nothing is stored."""


def read_derived_file(ledger: Ledger, name: str) -> bytes | None:
    """Return the content of the file `name` if it was computed from a prefix of `ledger`, or else None."""
    if not (ledger.reads_derived_files and is_caching_enabled(ledger)):
        return None
    try:
        with (_get_directory(ledger.workspace) / name).open("rb") as file:
            (event, checksum), content = file.readline(100).split(), file.read()
        digest = ledger.value(
            f"""SELECT max(digest) FROM {ledger.qualify_table("audit")}
                WHERE event = $event AND NOT EXISTS (FROM reseals WHERE event > $event)""",
            event=int(event[:18]),
        )
    except OSError, ValueError:
        return None
    return content if digest and checksum == _compute_checksum(digest, content) else None


def write_derived_file(ledger: Ledger, name: str, content: bytes) -> None:
    """Store `content` under `name`, as of the last event of `ledger`. A failure to write is ignored."""
    if is_caching_enabled(ledger):
        sql = f"SELECT event, digest FROM {ledger.qualify_table('audit')} ORDER BY event DESC LIMIT 1"
        event, digest = ledger.query(sql).row(0)
        header = b"%d %s\n" % (event, _compute_checksum(digest, content))
        with suppress(OSError):
            # A copy may be out of date, and have the data of a patient who has since been erased.
            if not ledger.is_copy or ledger.workspace.head_file.read_bytes().strip() == digest.encode():
                write_private(create_derived_directory(ledger.workspace) / name, header + content)


def create_derived_directory(workspace: Workspace) -> Path:
    """Return the directory of the derived files of `workspace`, creating it if necessary."""
    for directory in (workspace.cache, _get_directory(workspace)):
        directory.mkdir(mode=0o700, exist_ok=True)
    return directory


def is_caching_enabled(ledger: Ledger) -> bool:
    """Return whether `ledger` is intact, and large enough for derived files."""
    return not ledger.problems and ledger.estimate_row_count("cases") >= MIN_CASE_COUNT


def delete_derived_files(workspace: Workspace) -> None:
    """Delete every derived file of `workspace`."""
    shutil.rmtree(_get_directory(workspace), ignore_errors=True)


def erase_cases(workspace: Workspace, case_ids: Collection[str], patient_ids: Collection[str]) -> int:
    """Delete every derived file, whether or not it has any of `case_ids` or `patient_ids`.

    Returns:
        0, since no record is changed.
    """
    with suppress(FileNotFoundError):
        shutil.rmtree(_get_directory(workspace))
    return 0


def _compute_checksum(event_digest: str, content: bytes) -> bytes:
    checksum = hashlib.sha256(event_digest.encode())
    checksum.update(content)
    return checksum.hexdigest().encode()


def _get_directory(workspace: Workspace) -> Path:
    return workspace.cache / "ledger"
