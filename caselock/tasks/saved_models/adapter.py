"""What saving and loading need of each kind of model, beyond its scorer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Self

import polars as pl

from caselock.errors import OptionError
from caselock.schemas.columns import Column
from caselock.schemas.settings import Conventions
from caselock.scorers import make_scorer
from caselock.scorers.protocol import Context, Scorer

ADAPTERS = {
    "therapy": "caselock.tasks.saved_models.therapy:TherapyAdapter",
    "response": "caselock.tasks.saved_models.response:ResponseAdapter",
    "tabular": "caselock.tasks.saved_models.adapter:ModelAdapter",
}


@dataclass(frozen=True)
class MatrixFiles:
    """The omics matrices of the patients to score, by layer, and how to read them."""

    paths: Mapping[str, Path]
    conventions: Conventions
    gene_map: Path | None = None


@dataclass(frozen=True)
class ModelAdapter[ScorerType: Scorer]:
    """A scorer with its model file. The defaults suit a model that holds only coefficients."""

    scorer: ScorerType
    model_file: bytes

    def list_inputs(self, context: Context) -> Sequence[Column]:
        """Return the inputs with their limits. One that a table may lack is `optional`."""
        return self.scorer.load(self.model_file, context).inputs

    def count_training_rows(self) -> int:
        """Return the number of training patients' rows in the model file."""
        return 0

    def contains_patient_data(self) -> bool:
        """Return whether the model file has any value of an individual training patient."""
        return self.count_training_rows() > 0

    def replace_weights(self, weights: Path | None) -> Self:
        """Return the model with `weights` as the path of TabPFN's weights.

        None keeps only the name of the present file, which is then looked for beside the model.
        """
        return self

    def attach_profiles(
        self, patients: pl.DataFrame | None, matrices: MatrixFiles, directory: Path, notes: list[str]
    ) -> pl.DataFrame | None:
        """Store the samples of `matrices` in `directory`, and add their digests to `patients`.

        Args:
            patients: The rows to score. Without any, each sample is a patient.
            matrices: The files.
            directory: The `profiles` of the scorer's context.
            notes: Sentences on how the files were interpreted are appended to it.

        Raises:
            CaselockError: The model does not read one of the layers, or a matrix cannot be read.
        """
        if matrices.paths:
            raise OptionError("This model reads no omics matrix.\nLeave out --matrix.")
        return patients


def choose_weights_path(weights: Path | None, current: str | None) -> str | None:
    """Return `weights` as text, or without it only the file name of the `current` path, if there is one."""
    return str(weights) if weights else current and Path(current).name


def create_adapter(settings: Mapping[str, Any], model_file: bytes) -> ModelAdapter[Any]:
    """Return the adapter of `model_file`, whose scorer `settings` have a kind that is in `ADAPTERS`."""
    adapter: type[ModelAdapter[Any]] = resolve_name(ADAPTERS[settings["kind"]])
    return adapter(make_scorer(settings, "model"), model_file)
