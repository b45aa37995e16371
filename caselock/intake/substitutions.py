"""The 96 trinucleotide channels of single-base substitutions, and the reader of tables of them."""

import re
from collections import Counter
from itertools import product
from pathlib import Path

import numpy as np

from caselock.errors import FileError
from caselock.intake.lines import prefix_file_errors, read_lines
from caselock.intake.matrix import read_matrix
from caselock.runtime.names import join_names
from caselock.schemas.settings import Conventions
from caselock.stats.arrays import Floats

CHANNELS = tuple(
    f"{before}[{change}]{after}"
    for change, before, after in product(("C>A", "C>G", "C>T", "T>A", "T>C", "T>G"), "ACGT", "ACGT")
)
_COMPLEMENTS = str.maketrans("ACGT", "TGCA")
_CHANNEL_SPELLINGS = tuple(
    re.compile(rf"(?<![A-Z]){pattern}(?![A-Z])")
    for pattern in (
        # A[C>T]G, and A.C.T.G as R respells it.
        r"(?P<before>[ACGT])[\[(.](?P<reference>[ACGT])[>.](?P<variant>[ACGT])[\]).](?P<after>[ACGT])",
        # ACG>ATG.
        r"(?P<before>[ACGT])(?P<reference>[ACGT])(?P<after>[ACGT])>(?P=before)(?P<variant>[ACGT])(?P=after)",
        # C>T and ACG, in one cell or in two.
        r"(?P<reference>[ACGT])>(?P<variant>[ACGT])[^A-Z0-9]+(?P<before>[ACGT])(?P=reference)(?P<after>[ACGT])",
    )
)
_MAX_LABEL_LENGTH = 60


def format_channel(trinucleotide: str, variant: str) -> str:
    """Return the channel of `variant` at the centre of `trinucleotide`, on the strand with a pyrimidine."""
    if trinucleotide[1] in "AG":
        trinucleotide, variant = trinucleotide[::-1].translate(_COMPLEMENTS), variant.translate(_COMPLEMENTS)
    return f"{trinucleotide[0]}[{trinucleotide[1]}>{variant}]{trinucleotide[2]}"


def parse_channel(label: str) -> str | None:
    """Return the member of `CHANNELS` that the start of `label` spells, or None."""
    text = label[:_MAX_LABEL_LENGTH].upper()
    for match in filter(None, (spelling.search(text) for spelling in _CHANNEL_SPELLINGS)):
        if match["reference"] != match["variant"]:
            return format_channel(match["before"] + match["reference"] + match["after"], match["variant"])
    return None


def read_channel_table(path: Path, conventions: Conventions) -> tuple[list[str], Floats]:
    """Read a signature catalogue or a table of counts, whose rows or columns are the channels in any order.

    Returns:
        The names of the signatures or samples, and their values by `CHANNELS`.

    Raises:
        FileError: A channel is absent or repeated, a name is empty or repeated, a value is empty or negative,
            or a column is not numeric.
    """
    matrix = read_matrix(path, conventions)
    by_row, by_column = list(map(parse_channel, matrix.rows)), list(map(parse_channel, matrix.columns))
    is_misplaced = False
    with prefix_file_errors(path):
        if any(by_column):
            channels, names, values = by_column, matrix.rows, matrix.values
        else:
            channels, names, values = by_row, matrix.columns, matrix.values.T
            if not any(channels):  # a channel may be spread over two columns
                is_misplaced = bool(matrix.name_header) and not re.search("(?i)[ACGT]", "".join(matrix.rows))
                channels = [*filter(None, map(parse_channel, read_lines(path, conventions.sheet).lines))]
        counts = Counter(filter(None, channels))
        if repeated := [channel for channel, count in counts.items() if count > 1]:
            raise FileError(f"{repeated[0]} occurs more than once.\nGive the 96 channels, without strands.")
        if absent := [channel for channel in CHANNELS if channel not in counts]:
            raise FileError(
                f"it lacks {len(absent)} of the 96 substitution channels: {join_names(absent, 3)}.\n"
                "Put the channels in the first column or in the header."
            )
        if is_misplaced:  # the first column was taken for the rows' names, so its values would be lost
            raise FileError(f'its first column is "{matrix.name_header[:40]}".\nPut the channels first.')
        if len(channels) != values.shape[1]:
            raise FileError("some of its rows are not channels.\nRemove them.")
        values = values[:, [channels.index(channel) for channel in CHANNELS]]
        check_named_values(names, values)
    return names, values


def check_named_values(names: list[str], values: Floats) -> None:
    """Raise `FileError` unless `names` are distinct, and their rows of `values` complete and non-negative."""
    for name, count in Counter(name.upper() for name in names).items():
        if count > 1 or not name:
            raise FileError(
                f'"{name[:40]}" is empty or repeated.\nGive each sample or signature its own name.'
            )
    for index in np.flatnonzero(~(values >= 0).all(1)):
        raise FileError(f'"{names[index][:40]}" has an empty or negative value.\nWrite 0 for no mutation.')
