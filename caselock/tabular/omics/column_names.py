"""Naming conventions: a column's layer from its prefix or suffix, and the names of subtypes."""

import re
from collections.abc import Sequence

import numpy as np
import polars as pl
from numpy.typing import NDArray

from caselock.schemas.columns import normalize_category
from caselock.schemas.layers import CLINICAL, Layer
from caselock.tabular.leakage import is_post_treatment_column

ALL_PATIENTS = "all patients"
Strings = NDArray[np.str_]
LAYER_AFFIXES: dict[Layer, tuple[str, ...]] = {
    "rna": ("rna", "mrna"),
    "methylation": ("meth", "methyl", "methylation"),
    "protein": ("pro", "prot", "protein"),
    "phosphoprotein": ("phospro", "phospho", "phosphoprotein"),
    "copy_number": ("cnv",),
    "mutation": ("mut",),
}
"""Prefixes or suffixes of column names, as in meth_CDKN2A and MKI67_rna. Outputs use the first."""
_AFFIX_PATTERNS = {
    layer: re.compile("(?i)^({0})[_. ]|_({0})$".format("|".join(marks)))
    for layer, marks in LAYER_AFFIXES.items()
}
_LAYER_BY_MARK = {mark: layer for layer, marks in LAYER_AFFIXES.items() for mark in marks}
_MARK = f"(?P<mark>(?i:{'|'.join(_LAYER_BY_MARK)}))"
# Only a name in upper case is a gene here, so that ER_protein_status and TOTAL_MUT_COUNT remain clinical.
_GENE = (
    r"(?!(?:STATUS|COUNT|LEVEL|SCORE|QUALITY|RIN|CONC|YIELD|DATE|BATCH|ID|TYPE|"
    r"BURDEN|LOAD|RATE|TOTAL)(?![^_. ]))"
    r"(?P<gene>[A-Z](?:[A-Z\d_.-]|orf)+(?:@.*)?|\d\d?[pq][\d.]+|cg\d+)"
)
_INFIX_PATTERNS = (
    re.compile(rf"(?P<qualifier>.+?)[_. ]{_MARK}[_. ]{_GENE}"),
    re.compile(
        rf"{_GENE}_{_MARK}_(?P<qualifier>(?i:tpm|fpkm|cpm|counts|log2?|expr|expression|z|zscore|beta))"
    ),
)
"""The layer within a name, as in tnbc_rna_MKI67 and MKI67_rna_tpm."""
_SIGNS = {
    **dict.fromkeys(("1", "+", "+1", "pos", "positive", "true", "yes"), "+"),
    **dict.fromkeys(("0", "-", "-1", "neg", "negative", "false", "no"), "-"),
}


def infer_layer(column: str) -> str:
    """Return the layer that the prefix, suffix or infix of `column` names, or "clinical" if it has none.

    If two match, the earlier in `LAYER_AFFIXES` wins, since MUT is also a gene.
    """
    return _split_layer(column)[0]


def strip_layer_affix(column: str) -> str:
    """Return the name `column` without its layer's prefix, suffix or infix, and without any qualifier."""
    return _split_layer(column)[1]


def _split_layer(column: str) -> tuple[str, str]:
    for layer, pattern in _AFFIX_PATTERNS.items():
        if pattern.search(column):
            return layer, pattern.sub("", column, 1)
    for pattern in _INFIX_PATTERNS:
        # Columns of a layer are exempt from some leakage checks, which post_rna_MKI67 must not be.
        if (match := pattern.fullmatch(column)) and not is_post_treatment_column(match["qualifier"]):
            return _LAYER_BY_MARK[match["mark"].lower()], match["gene"]
    return CLINICAL, column


def is_receptor_status(column: pl.Series) -> bool:
    """Return whether most of `column` is positive or negative, and none of it is a score or percentage."""
    spellings = [_normalise_spelling(value) for value in column.drop_nulls()]
    others = [spelling for spelling in spellings if spelling not in _SIGNS]
    return 2 * len(others) < len(spellings) and not any(re.search(r"\d", spelling) for spelling in others)


def _normalise_spelling(value: object) -> str:
    return normalize_category(value).replace("\u2212", "-")


def label_subtypes(table: pl.DataFrame, columns: Sequence[str]) -> Strings:
    """Return each row's subtype, such as "ER+, HER2-", however the signs are spelt.

    Args:
        table: The cases.
        columns: The columns that define the subtype. With none, every row has `ALL_PATIENTS`.

    Returns:
        The subtypes, with an empty string for a row that lacks one of the values.
    """

    def format_part(column: str, value: object) -> str:
        spelling = _normalise_spelling(value)
        if spelling in _SIGNS:
            return re.sub(r"(?i)[\W_]*status$", "", column) + _SIGNS[spelling]
        return spelling.upper() if len(columns) == 1 else f"{column} {spelling}"

    rows = table.select(columns).iter_rows() if columns else [()] * table.height
    names = (
        "" if None in row else ", ".join(map(format_part, columns, row, strict=True)) or ALL_PATIENTS
        for row in rows
    )
    return np.array(list(names), np.str_)
