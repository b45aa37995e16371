"""Matching of a matrix's sample names with patient ids, through what R, pipelines and TCGA add to an id."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product, takewhile

_FILE_SUFFIX = re.compile(r"\.(BAM|SAM|CRAM|CEL|IDAT|FASTQ|FQ|SF|TXT|TSV|TAB|CSV|RAW|MZML|RESULTS)(\.GZ)?$")
_PIPELINE_SUFFIX = re.compile(
    r"([._-]?ALIGNED|[._-]?READSPERGENE|[._ -](SORT(ED)?(BY\w+)?|OUT|DEDUP|M(ARK)?DUPS?|RMDUP|MD|TRIMMED|STAR"
    r"|HISAT2?|HTSEQ|GENES|(READ_?)?COUNTS?|TPM|FPKM|RNA(_?SEQ)?|HG19|HG38|(S\d+_)?L00\d(_R[12]_001)?))$"
)
_PIPELINE_PREFIX = re.compile(r"^(.*[/\\]|(LFQ[ ._])?INTENSITY[ ._]|(COUNTS?|TPM|FPKM|RNA)[._])")
# In a TCGA barcode, the sample type 01 is the primary tumour. 11 is normal tissue, and 06 a metastasis.
_TCGA_SAMPLE = re.compile(
    r"(?P<patient>TCGA[-._]\w\w[-._]\w{4})[-._](?P<type>\d\d)(?P<vial>[A-Z]?)([-._].*)?"
)
_SEPARATOR = re.compile(r"[\W_]")
_MAX_AFFIX_TOKENS = 24


@dataclass(frozen=True)
class SampleMatches:
    """The id of each sample name that matches one. Both are in upper case."""

    ids: dict[str, str]
    affixed_count: int
    """The number of names that match only without a prefix or suffix."""
    ambiguous: list[str]
    """The names that are not matched, because several of them give the same id."""
    common_affixes: tuple[str, str] = ("", "")
    """A prefix and a suffix of every name, which no known tool adds."""


def match_samples(samples: Collection[str], ids: Collection[str]) -> SampleMatches:
    """Match each of `samples` with one of `ids`, in any letter case.

    An id itself is preferred to R's spelling of it (X01.A for 01-A), and that to a name with affixes, such as
    aligned/01-A.sorted.bam. An id is never shortened, and is never given to two samples.
    """
    spellings, names = _index_id_spellings(ids), sorted({sample.upper() for sample in samples})
    matches = {name: name for name in names if spellings.get(name) == name}
    respelt = {spellings[name]: name for name in names if name in spellings}
    matches |= {name: patient_id for patient_id, name in respelt.items() if patient_id not in matches}
    candidates = {
        name: patient_id
        for name in names
        if name not in matches and (patient_id := _find_id(name, spellings))
    }
    affixes = "", ""
    if not (matches or candidates):
        affixes, candidates = _match_without_common_affixes(names, spellings)
    id_counts = Counter([*matches.values(), *candidates.values()])
    affixed = {name: patient_id for name, patient_id in candidates.items() if id_counts[patient_id] == 1}
    return SampleMatches(matches | affixed, len(affixed), sorted(candidates.keys() - affixed), affixes)


def _index_id_spellings(ids: Collection[str]) -> dict[str, str]:
    """Map each id in upper case, and each spelling by R that only one id has, to the id in upper case."""
    upper_ids = {patient_id.upper() for patient_id in ids}
    pairs = {
        (spelling, patient_id)
        for patient_id in upper_ids
        for dotted in [re.sub(r"[^\w.]", ".", patient_id)]
        for spelling in (dotted, re.sub(r"^(?=[\d_])", "X", dotted))
    }
    counts = Counter(spelling for spelling, _ in pairs)
    return {spelling: patient_id for spelling, patient_id in pairs if counts[spelling] == 1} | {
        patient_id: patient_id for patient_id in upper_ids
    }


def _find_id(name: str, spellings: Mapping[str, str]) -> str | None:
    if name.isalnum() and "ALIGNED" not in name:  # the fast path, which nearly every gene takes
        return None
    return next(filter(None, map(spellings.get, _iter_shortened_names(name))), None)


def _iter_shortened_names(name: str) -> Iterator[str]:
    """Yield `name` without more and more of the affixes that known tools add."""
    yield (name := _PIPELINE_PREFIX.sub("", name))
    yield (name := _FILE_SUFFIX.sub("", name))
    while suffix := _PIPELINE_SUFFIX.search(name):
        yield (name := name[: suffix.start()])
    if barcode := _TCGA_SAMPLE.fullmatch(name):
        yield name[: barcode.end("vial")]
        yield name[: barcode.end("type")]
        if barcode["type"] == "01":
            yield barcode["patient"]


def _find_common_prefix(names: Sequence[str]) -> str:
    pairs = zip(min(names), max(names), strict=False)
    return "".join(character for character, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def _match_without_common_affixes(
    names: Sequence[str], spellings: Mapping[str, str]
) -> tuple[tuple[str, str], dict[str, str]]:
    """Return the shortest prefix and suffix of all `names` without which the most match, and the matches."""
    if len(names) < 2:
        return ("", ""), {}
    prefix, suffix = _find_common_prefix(names), _find_common_prefix([name[::-1] for name in names])[::-1]
    prefixes = [prefix[: match.end()] for match in _SEPARATOR.finditer(prefix)][-_MAX_AFFIX_TOKENS:]
    suffixes = [suffix[match.start() :] for match in _SEPARATOR.finditer(suffix)][:_MAX_AFFIX_TOKENS]

    def match_without(start: str, end: str) -> dict[str, str]:
        # Sample_7 and batch_7 need not be patient 7. A directory, also as R spells it, is no such label.
        is_directory = start.endswith(("/", "\\", ".")) and _FILE_SUFFIX.search(suffix)
        stems = {name: name.removeprefix(start).removesuffix(end) for name in names}
        return {
            name: patient_id
            for name, stem in stems.items()
            if (patient_id := spellings.get(stem) or (is_directory and _find_id(stem, spellings)))
            and (is_directory or not (start and patient_id.isdecimal()))
        }

    return max(
        ((affixes, match_without(*affixes)) for affixes in product(["", *prefixes], ["", *suffixes[::-1]])),
        key=lambda option: len(option[1]),
    )
