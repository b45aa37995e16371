"""A response model as a saved model, with the omics matrices of the patients that it scores."""

from functools import cached_property
from pathlib import Path
from typing import Self, override

import polars as pl

from caselock.errors import CaselockError, OptionError
from caselock.intake.cells import ROW
from caselock.intake.gene_maps import read_gene_map
from caselock.intake.table import format_file_name
from caselock.runtime.names import join_names
from caselock.schemas.columns import Column
from caselock.scorers.protocol import Context
from caselock.scorers.response import ResponseScorer
from caselock.storage.profiles import save_profiles
from caselock.tabular.response import ResponseModel
from caselock.tabular.response.learners import TabPFNLearner
from caselock.tasks.omics.expression import MatrixReader
from caselock.tasks.saved_models.adapter import MatrixFiles, ModelAdapter, choose_weights_path
from caselock.tasks.saved_models.patients import ID


class ResponseAdapter(ModelAdapter[ResponseScorer]):
    """The model screens its own inputs, and reports those that it needs and lacks."""

    @cached_property
    def _model(self) -> ResponseModel:
        return ResponseModel.model_validate_json(self.model_file)

    @override
    def list_inputs(self, context: Context) -> list[Column]:
        limited = {column.name: column for column in self._model.inputs.columns}
        return [
            limited.get(column.name, column).model_copy(
                update={"optional": column.name not in self.scorer.subtype}
            )
            for column in self.scorer.columns
        ]

    @override
    def count_training_rows(self) -> int:
        learners = (model.fitted for model in self._model.models.values())
        return sum(len(learner.truth) for learner in learners if isinstance(learner, TabPFNLearner))

    @override
    def contains_patient_data(self) -> bool:
        """Normal scores are looked up in each feature's sorted training values."""
        return True

    @override
    def replace_weights(self, weights: Path | None) -> Self:
        if self.scorer.learner != "tabpfn":
            return self
        name = choose_weights_path(weights, self.scorer.weights)
        models = {
            subtype: model.model_copy(update={"fitted": model.fitted.model_copy(update={"file": name})})
            if isinstance(model.fitted, TabPFNLearner)
            else model
            for subtype, model in self._model.models.items()
        }
        return type(self)(
            scorer=self.scorer.model_copy(update={"weights": name}),
            model_file=self._model.model_copy(update={"models": models}).model_dump_json().encode(),
        )

    @override
    def attach_profiles(
        self, patients: pl.DataFrame | None, matrices: MatrixFiles, directory: Path, notes: list[str]
    ) -> pl.DataFrame | None:
        layers = self.scorer.matrices
        if unread := matrices.paths.keys() - set(layers):
            raise OptionError(
                f"The model reads no {min(unread)} matrix. It reads: {join_names(layers) or 'none'}.\n"
                "Correct --matrix."
            )
        if not matrices.paths and (required := set(layers) - set(self.scorer.optional_layers)):
            raise OptionError(f"The model reads omics values.\nAdd --matrix {min(required)}=FILE.")
        reader = MatrixReader(matrices.conventions, read_gene_map(matrices.gene_map, notes), notes)
        for layer, path in matrices.paths.items():
            ids = set() if patients is None else set(patients[ID].drop_nulls().str.to_uppercase())
            genes = [gene for step in self._model.transforms if step.layer == layer for gene in step.genes]
            matrix = reader.read_expression(path, layer, ids, genes).drop_empty_samples()
            if patients is None:
                patients = pl.DataFrame({ID: matrix.samples}, {ID: pl.String}).with_row_index(ROW, 1)
            digests = dict(zip(matrix.samples, save_profiles(directory, matrix), strict=True))
            patients = patients.with_columns(_match_profiles(patients[ID], digests, path).alias(layer))
        return patients


def _match_profiles(ids: pl.Series, digests: dict[str, str], path: Path) -> pl.Series:
    """Return the digest of each patient's sample. One patient without an id gets the only sample."""
    if ids.to_list() == [None] and len(digests) == 1:
        return pl.Series(list(digests.values()))
    by_id = {sample.upper(): digest for sample, digest in digests.items()}
    matched = ids.str.to_uppercase().replace_strict(by_id, default=None, return_dtype=pl.String)
    if not matched.count():
        raise CaselockError(
            f"{format_file_name(path)}: none of its samples ({join_names(digests, 3)}) has a patient's id.\n"
            "Give each patient a case_id or a patient_id that is their sample's name."
        )
    return matched
