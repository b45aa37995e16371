"""The files behind the mutational signatures of `omics discover`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from caselock.errors import FileError, OptionError
from caselock.intake.lines import prefix_file_errors
from caselock.intake.matrix import read_matrix
from caselock.intake.substitutions import CHANNELS, check_named_values, read_channel_table
from caselock.runtime.names import check_choice, join_names
from caselock.schemas.settings import Conventions
from caselock.tabular.omics.discovery.exposures import SignatureData
from caselock.tabular.omics.genes import Expression
from caselock.tasks.omics.discovery_inputs import DiscoveryInputs
from caselock.tasks.omics.expression import MatrixReader
from caselock.tasks.omics.mutations import is_maf
from caselock.tasks.omics.sample_names import match_samples
from caselock.tasks.omics.substitution_counts import count_substitutions

_MAX_SIGNATURES = 500
_NOT_A_SIGNATURE = re.compile(r"(?i)total|cosine|similarity|^(sum|mutations|pcr|f_.*)$")


@dataclass(frozen=True)
class SignatureFiles:
    """A `catalogue` with the `counts` to fit it to, or else `exposures` that another tool has fitted."""

    catalogue: Path | None = None
    counts: Path | None = None
    """A table of the 96 channels, or a MAF file. The default is the mutation layer's MAF file."""
    genome: Path | None = None
    exposures: Path | None = None
    names: Sequence[str] = ()
    """The signatures of `catalogue` to use. The default is all of them."""

    def __post_init__(self) -> None:
        if self.exposures and (self.catalogue or self.counts):
            raise OptionError(
                "--exposures are already fitted.\nLeave out --signatures and --mutation-counts."
            )
        if not self.catalogue and (self.counts or self.genome or self.names):
            raise OptionError(
                "Fitting signatures needs a catalogue, and caselock includes none.\n"
                "Give one with --signatures, such as COSMIC's table of single-base substitutions."
            )

    @property
    def paths(self) -> list[Path]:
        """The files that were given."""
        return [path for path in (self.catalogue, self.counts, self.genome, self.exposures) if path]

    def read_data(self, inputs: DiscoveryInputs, notes: list[str]) -> SignatureData | None:
        """Return a row for each patient of `inputs`, or None without files. Remarks are added to `notes`.

        Raises:
            CaselockError: A file cannot be read or has no patient, or there are no substitutions to fit.
        """
        reader, ids = MatrixReader(inputs.conventions, notes=notes), inputs.patients.ids
        if self.exposures:
            exposures = _read_exposures(self.exposures, inputs.conventions, ids, notes)
            return SignatureData(reader.align_samples(exposures, self.exposures, ids))
        if not self.catalogue:
            return None
        catalogue = self._read_catalogue(self.catalogue, inputs.conventions)
        if not (path := self.counts or inputs.maf):
            raise OptionError(
                "--signatures has no substitutions to fit.\n"
                "Give a MAF file or a table of the 96 channels with --mutation-counts."
            )
        if is_maf(path):
            counts = count_substitutions(path, self.genome, notes)
        else:
            samples, values = read_channel_table(path, inputs.conventions)
            counts = Expression(samples, list(CHANNELS), values)
        return SignatureData(reader.align_samples(counts, path, ids), catalogue)

    def _read_catalogue(self, path: Path, conventions: Conventions) -> Expression:
        names, values = read_channel_table(path, conventions)
        with prefix_file_errors(path):
            if len(names) > _MAX_SIGNATURES:
                raise FileError(f"it has more than {_MAX_SIGNATURES} signatures, which is the limit.")
            for index in np.flatnonzero(~values.any(1)):
                raise FileError(f'every value of "{names[index][:40]}" is 0.\nRemove that signature.')
        for name in self.names:
            check_choice("signature", name, names)
        catalogue = Expression(names, list(CHANNELS), values)
        return catalogue.select_rows(np.isin(names, self.names)) if self.names else catalogue


def _read_exposures(path: Path, conventions: Conventions, ids: Sequence[str], notes: list[str]) -> Expression:
    """Return samples by signatures, from a matrix in either orientation, without empty samples or totals."""
    matrix = read_matrix(path, conventions)
    exposures = max(
        Expression(matrix.rows, matrix.columns, matrix.values),
        Expression(matrix.columns, matrix.rows, matrix.values.T),
        key=lambda candidate: len(match_samples(candidate.samples, ids).ids),
    )
    if ignored := [name for name in exposures.genes if _NOT_A_SIGNATURE.search(name)]:
        notes.append(f"Left out of the exposures, because they are no signatures: {join_names(ignored)}.")
    with prefix_file_errors(path):
        is_signature = ~np.isin(exposures.genes, ignored)
        names = [name for name in exposures.genes if name not in ignored]
        exposures = Expression(
            exposures.samples, names, exposures.values[:, is_signature]
        ).drop_empty_samples()
        check_named_values(exposures.samples, exposures.values)
        check_named_values(exposures.genes, exposures.values.T)
    return exposures
