"""A model outside a workspace."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, Unpack, get_args

from caselock.api.arguments import (
    Data,
    PathInput,
    TableOptions,
    build_source,
    expand_keywords,
    resolve_optional_path,
    resolve_path,
)
from caselock.api.evidence import OutputOptions
from caselock.api.model_arguments import (
    Matrices,
    build_evaluation_result,
    check_patients_path,
    resolve_matrices,
)
from caselock.api.result import Result
from caselock.errors import CaselockError, OptionError

if TYPE_CHECKING:
    from caselock.schemas.saved_model import ModelDescription
    from caselock.tasks.saved_models.files import LoadedModel


class PredictOptions(TableOptions, OutputOptions, total=False):
    """How to read the table of `SavedModel.predict`, and the files to write."""


class SavedModel:
    """A model from a file, which scores new patients without a workspace. Get one from `load_model`."""

    def __init__(self, model: LoadedModel, device: str = "auto") -> None:
        self._model, self._device = model, device

    @cached_property
    def _cache(self) -> TemporaryDirectory[str]:
        """A private directory that lasts as long as this object, so that later calls reuse the fit."""
        return TemporaryDirectory(prefix="caselock-model-")

    def __del__(self) -> None:
        if "_cache" in vars(self):
            self._cache.cleanup()

    def describe(self) -> Result:
        """Return the model's origin, evidence and inputs, as `caselock model show` does."""
        return build_model_result(self._model.description, self._model.path, show_inputs=True)

    @expand_keywords(PredictOptions)
    def predict(
        self,
        data: Data | Mapping[str, Any] | None = None,
        *,
        matrix: Matrices | None = None,
        gene_map: PathInput | None = None,
        patients: PathInput | None = None,
        **options: Unpack[PredictOptions],
    ) -> Result:
        """Score new patients, as `caselock model predict` does.

        Args:
            data: One patient's values by input name, as a dictionary or a pandas Series. Or a path or a frame
                with a row for each patient.
            matrix: The patients' omics matrix for each layer, as in {"rna": counts}.
            gene_map: A table of Ensembl ids and symbols, for the matrices.
            patients: A .csv file in which to write each patient's result.
            **options: See `PredictOptions`.

        Returns:
            `patients`, each with a `score`, any `recommended` plan and `advice`, or the `failure` that
            prevented them. The main table has a row for each patient. `error` is set if none has a result.

        Raises:
            CaselockError: A table cannot be read or lacks an input, or the learner cannot be run here.
        """
        from caselock.schemas.layers import MatrixLayer
        from caselock.schemas.settings import Conventions
        from caselock.tasks.saved_models.adapter import MatrixFiles
        from caselock.tasks.saved_models.predict import predict_patients

        source = None if data is None else build_source(_convert_values(data), options)
        paths = resolve_matrices(matrix, get_args(MatrixLayer))
        conventions = Conventions.from_user({"decimal": options.get("decimal")}, "options")
        check_patients_path(patients, [source.path if source else None, *paths.values()])
        report, patient_table = predict_patients(
            self._model,
            source,
            MatrixFiles(paths, conventions, resolve_optional_path(gene_map)),
            Path(self._cache.name),
            self._device,
        )
        result = build_evaluation_result(
            report, patient_table, patients, source.path if source else self._model.path, options
        )
        if not report.analysed_rows:
            result.error = CaselockError("The model gives no result for any patient.")
        return result

    def __repr__(self) -> str:
        return repr(self.describe())


def load_model(path: PathInput, *, weights: PathInput | None = None, device: str | None = None) -> SavedModel:
    """Load a model file, after checking its format, size and digest. No code in it is run.

    Args:
        path: A file from `save_model=` or `Study.export_model`.
        weights: The file of TabPFN's weights. Default: the hub's, or the file of that name beside `path`.
        device: TabPFN's device. Default: a GPU, if there is one.

    Raises:
        FileError: It is not a model file that this version can use.
        IntegrityError: It is truncated or changed.
    """
    from caselock.tasks.saved_models import files

    return SavedModel(files.load_model(resolve_path(path), resolve_optional_path(weights)), device or "auto")


def build_model_result(model: ModelDescription, path: Path, show_inputs: bool = False) -> Result:
    """Return the description of the `model` at `path`, whose summary lists its inputs if `show_inputs`."""
    from caselock.reports.evidence.predictions import describe_inputs, describe_model
    from caselock.reports.terminal import Line

    lines: list[Line] = [f"Model file: {path}", *model.attributions, *describe_model(model)]
    if show_inputs:
        lines += ["Inputs:", *describe_inputs(model)]
    return Result(
        "model",
        {**model.model_dump(), "file": path},
        lines,
        data_note=model.data_note,
        source=path,
    )


def _convert_values(data: Any) -> Data:
    """Return one patient's values as a one-row table of text, and any other `data` unchanged."""
    import numpy as np
    import polars as pl

    from caselock.intake.cells import format_cell
    from caselock.intake.frames import build_frame_path

    if type(data).__name__ == "Series" and hasattr(data, "to_dict"):
        data = data.astype(object).where(data.notna(), None).to_dict()
    if not isinstance(data, Mapping):
        table: Data = data
        return table
    if not data or any(isinstance(value, list | tuple | Mapping) for value in data.values()):
        raise OptionError(
            "A dictionary holds one patient, with one value for each input.\nPass a frame for several."
        )
    cells = {
        str(name): [format_cell(value.item() if isinstance(value, np.generic) else value, "number")]
        for name, value in data.items()
    }
    return build_frame_path(pl.DataFrame(cells, dict.fromkeys(cells, pl.String)), "The values given")
