"""The reader of single bases of a reference genome in FASTA format, in one pass and without an index."""

import gzip
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from caselock.errors import FileError
from caselock.intake.lines import prefix_file_errors
from caselock.stats.arrays import Ints

_BLOCK_BYTES, _MAX_HEADER_BYTES = 1 << 24, 1 << 16
_ALIASES = {"M": "MT", "23": "X", "24": "Y"}


def normalise_chromosome(name: str) -> str:
    """Return `name` as Ensembl spells it: "chr1" becomes "1", and "chrM" becomes "MT"."""
    name = name.upper().removeprefix("CHR")
    return _ALIASES.get(name, name)


def read_bases(path: Path, positions: Mapping[str, Ints]) -> dict[str, NDArray[np.uint8]]:
    """Return the ASCII codes of the bases at `positions` in the FASTA file `path`, which may be gzipped.

    Args:
        path: The file.
        positions: For each normalised chromosome, an array of positions that start at 1.

    Returns:
        An array of the same shape for each chromosome. A position that the file lacks is N.

    Raises:
        FileError: The file is unreadable, or is not FASTA.
    """
    bases = {name: np.full(array.shape, ord("N"), np.uint8) for name, array in positions.items()}
    with prefix_file_errors(path):
        try:
            for name, offset, sequence in _iterate_blocks(path):
                if name in positions:
                    indices = positions[name] - 1 - offset
                    is_inside = (indices >= 0) & (indices < len(sequence))
                    bases[name][is_inside] = np.frombuffer(sequence, np.uint8)[indices[is_inside]]
        except (OSError, EOFError, zlib.error) as error:
            raise FileError(f"it cannot be read ({type(error).__name__}).\nCopy it again.") from None
    return bases


def _iterate_blocks(path: Path) -> Iterator[tuple[str, int, bytes]]:
    """Yield consecutive parts of each sequence, with its name and the number of bases that precede them."""
    name, offset = None, 0
    with (gzip.open if path.suffix.lower() in (".gz", ".bgz") else open)(path, "rb") as file:
        while block := file.read(_BLOCK_BYTES):
            continuation, *records = (block + file.readline(_MAX_HEADER_BYTES)).split(b">")
            if name is not None:
                yield name, offset, (sequence := continuation.translate(None, b"\r\n \t"))
                offset += len(sequence)
            elif continuation.removeprefix(b"\xef\xbb\xbf").strip():
                break
            for record in records:
                header, _, lines = record.partition(b"\n")
                name = normalise_chromosome("".join(header.decode(errors="replace").split()[:1]))
                yield name, 0, (sequence := lines.translate(None, b"\r\n \t"))
                offset = len(sequence)
    if name is None:
        raise FileError(
            'it is not FASTA, which starts with ">".\nGive the reference genome\'s .fa or .fa.gz.'
        )
