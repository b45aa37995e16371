"""The files that settings, locks and models name, and which of those hold a secret."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from caselock.errors import CaselockError
from caselock.schemas.settings import Settings
from caselock.schemas.slides import EncoderSettings
from caselock.storage.ledger import Ledger

EXTERNAL_DIRECTORY = "external"
"""Where a backup, and so a restored workspace, has the named files from outside the workspace."""
_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z0-9 ]*PRIVATE KEY-----|AGE-SECRET-KEY-")
_MAX_PEM_BYTES = 4 << 20
_MAX_HEADER_BYTES = 16 << 20


@dataclass(frozen=True)
class NamedFiles:
    """The files that a workspace needs besides its own: `public` may be copied, and `secret` may not."""

    public: tuple[Path, ...]
    secret: tuple[Path, ...]

    def is_secret(self, path: Path | str) -> bool:
        """Return whether `path` is one of `secret`, under any name."""
        return any(_is_same_file(path, secret) for secret in self.secret)


def find_named_files(ledger: Ledger, settings: Settings) -> NamedFiles:
    """Return the existing files that `settings`, or any recorded settings, lock or model, name.

    Slides are not included. A file is secret if any of those settings names it as a `secret_file`, or if it
    contains a private key, as a certificate's PEM file may.
    """
    root = ledger.workspace.root
    records = [settings.model_dump(mode="json")]
    records += map(json.loads, ledger.query("SELECT DISTINCT record FROM settings").to_series())
    scorers = [json.loads(text)["scorer"] for text in ledger.query("SELECT record FROM models").to_series()]
    records += (json.loads(text)["settings"] for text in ledger.query("SELECT record FROM locks").to_series())
    encoders = [scorer["encoder"] for scorer in scorers if scorer.get("encoder")]
    values = set(_iterate_strings([records, scorers]))
    # An adapter names its base encoder in its own metadata.
    adapters = {_resolve_path(root, text) for _, text in values if text.lower().endswith(".safetensors")}
    encoders += filter(None, map(_read_base_encoder, adapters))
    values.update(_iterate_strings(encoders))
    secret, files = set[Path](), set(list_files(root / EXTERNAL_DIRECTORY))
    files.update(_find_downloaded_files(encoders, ("learner", "tabpfn") in set(_iterate_strings(scorers))))
    for key, text in values:
        path = _resolve_path(root, text)
        if path.is_file():
            (secret if key == "secret_file" else files).add(path)
        elif key == "folder" and not root.is_relative_to(path):
            files.update(list_files(path))
    named = NamedFiles((), tuple(sorted(secret | set(filter(_has_private_key, files)))))
    # An original precedes its restored copy, which has the same name in a backup.
    ordered = sorted(files, key=lambda path: (path.is_relative_to(root / EXTERNAL_DIRECTORY), path))
    return NamedFiles(tuple(path for path in ordered if not named.is_secret(path)), named.secret)


def list_files(directory: Path) -> list[Path]:
    """Return the files under `directory` in order, except hidden ones, which are temporary."""
    return [Path(path) for path in walk_files([str(directory)])] if directory.is_dir() else []


def walk_files(paths: Iterable[str]) -> Iterator[str]:
    """Yield the files that are among `paths` or under them, as `list_files` does."""
    for path in paths:
        try:
            with os.scandir(path) as iterator:
                entries = sorted(iterator, key=lambda entry: entry.name)
        except NotADirectoryError:
            if (file := Path(path)).is_file() and not file.name.startswith("."):
                yield path
            continue
        except OSError:
            continue
        for entry in entries:
            with suppress(OSError):  # a loop of symbolic links
                if entry.is_dir():
                    yield from walk_files([entry.path])
                elif entry.is_file() and not entry.name.startswith("."):
                    yield entry.path


def _iterate_strings(value: object, key: str = "") -> Iterator[tuple[str, str]]:
    """Yield each string in the JSON `value`, with its key."""
    if isinstance(value, dict):
        for child_key, child in value.items():
            yield from _iterate_strings(child, child_key)
    elif isinstance(value, list):
        for child in value:
            yield from _iterate_strings(child, key)
    elif isinstance(value, str) and value and "\0" not in value:
        yield key, value


def _resolve_path(root: Path, text: str) -> Path:
    # Path.expanduser raises an error for text such as "~5 mm".
    return Path(os.path.normpath(root / os.path.expanduser(text)))  # noqa: PTH111


def _read_base_encoder(path: Path) -> object:
    """Return the base encoder's settings if `path` is an adapter. The safetensors library is an extra."""
    with suppress(OSError, ValueError, LookupError, TypeError), path.open("rb") as file:
        header = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), _MAX_HEADER_BYTES)))
        return json.loads(header["__metadata__"]["caselock_adapter"])["base"]
    return None


def _find_downloaded_files(encoders: list[object], uses_tabpfn: bool) -> Iterator[Path]:
    """Yield the downloaded weights of trained models, since a restored machine may have no network."""
    for encoder in encoders:
        with suppress(ImportError, CaselockError, ValueError):  # without its extra, it cannot be in use here
            from caselock.slides.inference import model_files

            yield from model_files.list_downloaded_files(EncoderSettings.model_validate(encoder))
    if uses_tabpfn:
        with suppress(ImportError):
            from caselock.tabular import tabpfn

            yield from tabpfn.list_downloaded_files()


def _has_private_key(path: Path) -> bool:
    return path.stat().st_size <= _MAX_PEM_BYTES and bool(_PRIVATE_KEY.search(path.read_bytes()))


def _is_same_file(path: Path | str, other: Path) -> bool:
    try:
        return other.samefile(path)
    except FileNotFoundError:
        return False
