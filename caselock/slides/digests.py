"""SHA-256 digests of file contents and of settings."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

from caselock.runtime.threads import map_in_threads


def digest_files(paths: Sequence[Path]) -> str:
    """Return one hex digest of the contents of `paths`, independent of their names and order."""
    digests = (map_in_threads if len(paths) > 1 else map)(_digest_file, paths)
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()


def digest_values(values: object) -> str:
    """Return the hex digest of the JSON-serialisable `values`."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def _digest_file(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
