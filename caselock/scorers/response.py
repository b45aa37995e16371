"""The scorer of response to neoadjuvant therapy, from case columns and omics matrices."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Self

import polars as pl
from pydantic import Field, model_validator

from caselock.errors import CaselockError
from caselock.schemas.columns import Column
from caselock.schemas.layers import CLINICAL, MatrixLayer
from caselock.schemas.response import MAX_LACKING_WEIGHT, ResponsePlan
from caselock.schemas.settings import EndpointSettings, Name
from caselock.scorers.protocol import Context, Predictor, Training

if TYPE_CHECKING:
    from caselock.tabular.response import Cohort
    from caselock.tabular.response.model import Prediction
    from caselock.tabular.response.training import TrainedResponse

_RESULT_SCHEMA = {"score": pl.Float64, "failure": pl.String, "waiting": pl.String, "details": pl.String}
_BATCH_SIZE = 200
_STORED_CONTRIBUTIONS = 20


class ResponseScorer(ResponsePlan):
    """The settings of a scorer with `kind = "response"`."""

    kind: Literal["response"]
    subtype: tuple[Name, ...] = ()
    clinical: tuple[Name, ...] = ()
    categorical: tuple[Name, ...] = ()
    layers: dict[Name, tuple[Name, ...]] = Field(default_factory=dict)
    """Omics features that are columns of the case file."""
    matrices: tuple[MatrixLayer, ...] = ()
    gene_sets: Name | None = None
    impute_from: Name | None = None
    optional_layers: tuple[Name, ...] = ()
    """The layers that a case may lack and still be ruled out or in."""
    # Omitted when empty, so that an unused setting does not enter a lock or its digest.
    known_beforehand: tuple[Name, ...] = Field((), exclude_if=lambda names: not names)
    """Columns that are known before treatment, although their names suggest otherwise."""
    score_other_platforms: bool = Field(False, exclude_if=lambda is_set: not is_set)
    """Whether RNA unlike the training cohort's is scored by its ranks. The case still goes to review."""

    @model_validator(mode="after")
    def _check_inputs(self) -> Self:
        names = [column.name for column in self.columns]
        if len(names) == len(self.subtype) or len(set(names)) < len(names):
            raise ValueError("list each input once, under clinical, categorical, layers or matrices")
        if CLINICAL in self.layers or not set(self.optional_layers) <= {*self.layers, *self.matrices}:
            raise ValueError("layers and optional_layers name omics layers, such as those under matrices")
        return self

    @property
    def columns(self) -> list[Column]:
        """The case columns that the model reads. A matrix layer's column holds its profile's digest."""
        numbers = [*self.clinical, *(name for names in self.layers.values() for name in names)]
        return [
            *(Column(name=name, kind="number") for name in numbers),
            *(Column(name=name, kind="category") for name in (*self.categorical, *self.subtype)),
            *(Column(name=layer, kind="text", from_matrix=True) for layer in self.matrices),
        ]

    def locate_gene_sets(self, context: Context) -> Path | None:
        """Return the path of the GMT file within the workspace of `context`, or None if there is none."""
        return _resolve_path(context, self.gene_sets) if self.gene_sets else None

    def train(self, cases: pl.DataFrame, endpoint: EndpointSettings, context: Context) -> Training:
        """Train and evaluate a response model on the labelled `cases`.

        Raises:
            CaselockError: If `endpoint` is a survival endpoint, an input has no value or leaks the outcome,
                or there are too few patients.
        """
        from caselock.intake.gene_maps import read_gene_map
        from caselock.intake.gene_sets import read_gene_sets, read_symbols
        from caselock.tabular.response import train_response
        from caselock.tabular.response.learners import TabPFNRuntime

        layers = dict.fromkeys([*self.clinical, *self.categorical], CLINICAL)
        layers |= {name: layer for layer, names in self.layers.items() for name in names}
        for refusal in self._iter_input_errors(cases, endpoint, layers):
            raise CaselockError(refusal)
        cohort = self._load_cohort(cases, context)
        # Ingestion has already left outcome names out of the matrices.
        genes = {gene for matrix in cohort.matrices.values() for gene in matrix.genes}
        gene_map, sets = read_gene_map(context.gene_map), self.locate_gene_sets(context)
        imputation_genes = _resolve_path(context, self.impute_from) if self.impute_from else None
        trained = train_response(
            cohort,
            cases["label"],
            layers,
            ResponsePlan.model_validate(self.model_dump(include=set(ResponsePlan.model_fields))),
            patients=cases["patient_id"].rank("dense"),
            subtype=self.subtype,
            gene_sets=read_gene_sets(sets, gene_map) if sets else None,
            impute_from=read_symbols(imputation_genes, gene_map) if imputation_genes else (),
            known_beforehand={*self.known_beforehand, *genes},
            machine=TabPFNRuntime(context.device, context.root),
            progress=context.progress,
        )
        unused = pl.Series(trained.held_out).is_nan()
        return replace(
            describe_training(trained),
            failure=pl.select(pl.when(unused).then(pl.lit("the subtype is missing or too rare"))).to_series(),
            report=trained.evaluation.to_report("The training cohort", context.data_note, {}),
        )

    def _iter_input_errors(
        self, cases: pl.DataFrame, endpoint: EndpointSettings, layers: Mapping[str, str]
    ) -> Iterator[str]:
        if endpoint.survival:
            yield 'A response model does not predict survival.\nUse kind = "tabular" with learner = "cox".'
        for layer in (layer for layer in self.matrices if not cases[layer].count()):
            yield f"No training case has {layer} values.\nRun `caselock ingest matrix FILE --layer {layer}`."
        for name in (name for name in layers if not cases[name].count()):
            yield f"No training case has a value for {name}.\nIngest their file again."

    def load(self, model_file: bytes | None, context: Context) -> Predictor:
        """Return a predictor for the stored `model_file`. A case without any omics profile waits."""
        from caselock.tabular.response import ResponseModel
        from caselock.tabular.response.learners import TabPFNRuntime

        model = ResponseModel.model_validate_json(model_file or b"")
        runtime = TabPFNRuntime(context.device, context.root, context.cache)
        required_layers = [layer for layer in self.matrices if layer not in self.optional_layers]

        def predict(cases: pl.DataFrame) -> pl.DataFrame:
            rows = []
            for batch in cases.iter_slices(_BATCH_SIZE):
                predictions = model.predict(self._load_cohort(batch, context), runtime)
                for case, prediction in zip(batch.iter_rows(named=True), predictions, strict=True):
                    is_waiting = required_layers and not any(case[layer] for layer in self.matrices)
                    rows.append(
                        (None, None, "no omics profile has come", None)
                        if is_waiting
                        else self._build_result_row(prediction)
                    )
            return pl.DataFrame(rows, _RESULT_SCHEMA, orient="row")

        tolerance = 1e-4 if self.learner == "tabpfn" else 1e-9
        return Predictor(self.columns, predict, _BATCH_SIZE if required_layers else None, tolerance)

    def _build_result_row(self, prediction: Prediction) -> tuple[float | None, str | None, None, str]:
        missing_layers = [
            layer for layer in prediction.incomplete_layers if layer not in self.optional_layers
        ]
        problem = prediction.problem or (None if self.score_other_platforms else prediction.platform_warning)
        cautions = [f"{' and '.join(missing_layers)} inputs are missing"] if missing_layers else []
        if missing_layers and prediction.lacking_weight > MAX_LACKING_WEIGHT:
            cautions[0] += f" ({prediction.lacking_weight:.0%} of the model's weight)"
        if prediction.platform_warning:
            cautions.append(
                f"{prediction.platform_warning}, so the score uses their ranks and may be shifted"
            )
        largest = sorted((prediction.contributions or {}).items(), key=lambda entry: -abs(entry[1]))
        details = {
            "subtype": prediction.subtype,
            "imputed": prediction.imputed,
            "missing": prediction.missing,
            "shap": {name: round(value, 4) for name, value in largest[:_STORED_CONTRIBUTIONS]},
        }
        # An invalid value suppresses the score. A missing one does not, so that the reviewer can see it.
        return (
            None if problem else prediction.probability,
            problem or "; ".join(cautions) or None,
            None,
            json.dumps(details),
        )

    def _load_cohort(self, cases: pl.DataFrame, context: Context) -> Cohort:
        from caselock.storage.profiles import load_profiles
        from caselock.storage.workspace import Workspace
        from caselock.tabular.response import Cohort

        profile_directory = context.profiles or Workspace(context.root).profiles
        return Cohort(
            cases,
            {layer: load_profiles(profile_directory, cases[layer].to_list()) for layer in self.matrices},
        )


def describe_training(trained: TrainedResponse) -> Training:
    """Return the final model of `trained` as a model file, with its description and held-out AUC."""
    evaluation = trained.evaluation
    spread = evaluation.left_out_cohorts
    return Training(
        trained.model.model_dump_json().encode(),
        "; ".join(
            f"{subtype.models[0].description} for {subtype.subtype}" for subtype in evaluation.subtypes
        ),
        f"leaving out each of {len(spread.cohorts)} cohorts"
        if spread
        else f"nested cross-validation over patients ({evaluation.plan.repeats} x 5 folds)",
        evaluation.cv_auc,
    )


def _resolve_path(context: Context, name: str) -> Path:
    return context.root / Path(name).expanduser()
