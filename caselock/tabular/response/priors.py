"""Published predictors of pCR, their prior effects, and their recognition among a model's features.

The gene lists are published ones. The prior effects are round numbers in the established direction, and were
not fitted to any cohort.
"""

import re
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from caselock.schemas.layers import CLINICAL
from caselock.stats.arrays import Flags, Ints
from caselock.tabular.response.cohort import FeatureMatrix

ROUTINE_CLINICAL = "routine clinical"
"""The name of a pseudo-layer: the clinical features that every hospital records at diagnosis."""
SIGNATURE_SUFFIX = " signature"
_CACHED_NAMES = 1 << 16
"""Every fold matches the name of every gene."""
_EXPRESSION_LAYERS = (CLINICAL, "rna", "protein", "phosphoprotein")


@dataclass(frozen=True)
class Prior:
    """One predictor of pCR, which several features may measure."""

    name: str
    effect: float
    """The prior mean, in log odds per standard deviation."""
    pattern: str
    """Matches the name of a feature, in lower case and with single spaces between its words."""
    genes: tuple[str, ...] = ()
    first_high_level: int = 1
    """In a categorical feature with numbered levels, the lowest level that counts as high."""


SIGNATURES = (
    # PAM50's proliferation score (Nielsen and others 2010), and Paik and others' (2004) proliferation group.
    Prior(
        "proliferation",
        0.35,
        r"\b(proliferation|ki ?67|ggi|mitosis\w*|mitotic|e2f targets|g2m checkpoint|myc targets)\b",
        (
            *("BIRC5", "CCNB1", "CDC20", "CEP55", "MKI67", "NDC80", "NUF2", "PTTG1", "RRM2", "TYMS", "UBE2C"),
            *("AURKA", "MYBL2"),
        ),
    ),
    # The interferon-gamma signature (Ayers and others 2017), and cytolytic activity (Rooney and others 2015).
    Prior(
        "immune",
        0.3,
        r"\b(immune|tils?|stils|lymphocytes?|cytolytic|cytscore|interferon|allograft rejection|inflammatory "
        r"response)\b",
        ("CXCL9", "CXCL10", "HLA-DRA", "IDO1", "IFNG", "STAT1", "GZMA", "PRF1"),
    ),
    # Paik and others' (2004) oestrogen and HER2 groups.
    Prior("ER", -0.3, r"\b(o?estrogen response|er signature)\b", ("ESR1", "PGR", "BCL2", "SCUBE2")),
    Prior("HER2", 0.2, r"\bher2 signature\b", ("ERBB2", "GRB7")),
)
_QUALIFIERS = r"( (status|stat|ihc|allred|score|percent|pct|pos|positive|binary|receptor|at|diagnosis|pre))*$"
_CLINICAL_PRIORS = (
    Prior("hormone receptor status", -0.4, rf"^(er|pr|pgr|hr|o?estrogen|progesterone|hormone){_QUALIFIERS}"),
    Prior("HER2 status", 0.3, rf"^her ?2(stat)?{_QUALIFIERS}"),
    Prior("grade", 0.25, r"^(?!.*\btoxicity\b).*\b(grade|g3)\b", first_high_level=3),
    Prior(
        "tumour size",
        -0.2,
        r"^(clinical |c ?)?t( ?stage)?$|^size( at diagnosis| mm| cm)?$|\btumou?r (size|diameter)\b",
        first_high_level=3,
    ),
    Prior(
        "nodal status",
        -0.1,
        rf"^(clinical |c ?)?(n|ln|nodes?|nodal|lymph nodes?)( ?stage)?{_QUALIFIERS}",
    ),
)
_OTHER_ROUTINE = re.compile(r"\b(age|histology|menopaus\w*|ki ?67|stage|subtype)\b")
_SUBTYPE = re.compile(r"\b(subtypes?|pam50)\b")
_NOT_EXPRESSION = re.compile(r"mut|meth|\b(cnv|cna|del|loss|amp)\b")
_LEVEL_SIGNS = {
    **dict.fromkeys(("+", "p", "pos", "positive", "yes", "true", "high", "amplified"), 1),
    **dict.fromkeys(("-", "-1", "n", "neg", "negative", "no", "false", "low"), -1),
}
_NUMBERED_LEVEL = re.compile(r"(?:c?[tn]|g|grade ?)?(\d|i{1,3})[a-d]?")


@dataclass(frozen=True)
class PriorMatch:
    """The indices of the features that measure one predictor, and whether each rises (1) or falls (-1)."""

    name: str
    effect: float
    columns: Ints
    signs: Ints


def match_priors(features: FeatureMatrix) -> list[PriorMatch]:
    """Return the published predictors that `features` measure, judging by their names and layers.

    Each level of a subtype is a predictor of its own, with a prior effect of 0.
    """
    return _match_names(tuple(features.names), tuple(features.layers.tolist()))


def flag_layer(features: FeatureMatrix, layer: str | None) -> Flags:
    """Return which of `features` are in `layer`, which may be `ROUTINE_CLINICAL`, or None for all."""
    if layer != ROUTINE_CLINICAL:
        return np.asarray(features.layers == layer) if layer else np.ones(features.layers.size, np.bool_)
    flags: Flags = features.layers == CLINICAL
    for index in np.flatnonzero(flags):
        flags[index] = _is_routine(features.names[index])
    return flags


@lru_cache(maxsize=_CACHED_NAMES)
def _is_routine(name: str) -> bool:
    words = _split_words(name.partition(" = ")[0])
    return bool(_OTHER_ROUTINE.search(words)) or any(re.search(p.pattern, words) for p in _CLINICAL_PRIORS)


@lru_cache(maxsize=8)
def _match_names(names: tuple[str, ...], layers: tuple[str, ...]) -> list[PriorMatch]:
    members: dict[Prior, list[tuple[int, int]]] = {prior: [] for prior in (*SIGNATURES, *_CLINICAL_PRIORS)}
    has_scores = any(name.startswith("rna: ") and name.endswith(SIGNATURE_SUFFIX) for name in names)
    for index, (name, layer) in enumerate(zip(names, layers, strict=True)):
        column, _, level = name.partition(" = ")
        words = _split_words(column)
        if level and _SUBTYPE.search(words):
            members[Prior(name, 0, "")] = [(index, 1)]
            continue
        # A gene must not count again beside its signature's score.
        prior = _find_prior(words, layer, match_genes=not (has_scores and layer == "rna"))
        if prior and (sign := _find_level_sign(level, prior) if level else 1):
            members[prior].append((index, sign))
    return [
        PriorMatch(prior.name, prior.effect, *np.array(pairs).T) for prior, pairs in members.items() if pairs
    ]


@lru_cache(maxsize=_CACHED_NAMES)
def _split_words(name: str) -> str:
    return " ".join(re.findall(r"[a-z\d]+", name.casefold()))


@lru_cache(maxsize=_CACHED_NAMES)
def _find_prior(words: str, layer: str, match_genes: bool) -> Prior | None:
    if layer not in _EXPRESSION_LAYERS or _NOT_EXPRESSION.search(words):
        return None
    for prior in _CLINICAL_PRIORS if layer == CLINICAL else ():
        if re.search(prior.pattern, words):
            return prior
    for prior in SIGNATURES:
        if re.search(prior.pattern, words) or (match_genes and _compile_genes(prior.genes).search(words)):
            return prior
    return None


@lru_cache
def _compile_genes(genes: tuple[str, ...]) -> re.Pattern[str]:
    """Return a pattern for `genes`. Antisense and interacting genes such as BCL2-AS1 do not match."""
    return re.compile(rf"\b({'|'.join(map(_split_words, genes))})\b(?! (as|it|dt)\d*\b)")


def _find_level_sign(level: str, prior: Prior) -> int:
    """Return 1 for a high `level` of a categorical feature, -1 for a low one, and 0 for any other."""
    if match := _NUMBERED_LEVEL.fullmatch(level.casefold()):
        number = int(match[1]) if match[1].isdecimal() else len(match[1])
        return 1 if number >= prior.first_high_level else -1
    return _LEVEL_SIGNS.get(level.casefold(), 0)
