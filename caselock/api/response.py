"""Cross-validation of a response model."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Literal, Unpack

from caselock.api.arguments import (
    Data,
    FormatOptions,
    Names,
    PathInput,
    build_source,
    convert_to_names,
    convert_to_tuple,
    expand_keywords,
    resolve_input,
    resolve_optional_path,
    validate_options,
)
from caselock.api.evidence import OutputOptions
from caselock.api.model_arguments import (
    LayerColumns,
    Matrices,
    build_evaluation_result,
    check_patients_path,
    format_path,
    list_layer_columns,
    resolve_matrices,
)
from caselock.api.result import Result
from caselock.errors import OptionError
from caselock.schemas.layers import MATRIX_LAYERS

if TYPE_CHECKING:
    from caselock.intake.frames import TableInput
    from caselock.schemas.response import ResponseLearner


class ResponseOptions(FormatOptions, OutputOptions, total=False):
    """How to read the tables of `evaluate_response`, and the files to write."""


@expand_keywords(ResponseOptions)
def evaluate_response(
    data: Data,
    *,
    outcome: str,
    id: str | None = None,
    external: TableInput | Iterable[TableInput] | None = None,
    repeats: int | None = None,
    subtype: Names | None = None,
    pooled: bool | None = None,
    cohort: str | None = None,
    shared_inputs: bool = False,
    feature: Names | None = None,
    exclude: Names | None = None,
    keep: Names | None = None,
    categorical: Names | None = None,
    layer: LayerColumns | None = None,
    matrix: Matrices | None = None,
    external_matrix: Matrices | None = None,
    gene_sets: PathInput | None = None,
    gene_map: PathInput | None = None,
    impute_from: PathInput | None = None,
    stand_in: Names | None = None,
    stand_in_reference: TableInput | None = None,
    learner: ResponseLearner | None = None,
    beside: Names | None = None,
    search: Literal["greedy", "exhaustive", "none"] | None = None,
    top: int | None = None,
    weights: PathInput | None = None,
    seed: int | None = None,
    patients: PathInput | None = None,
    save_model: PathInput | None = None,
    progress: bool = False,
    **options: Unpack[ResponseOptions],
) -> Result:
    """Train a response model and evaluate it by nested cross-validation, like `caselock omics evaluate`.

    Args:
        data: A path or a frame with a row for each patient. Every column that could be known before treatment
            is a feature. One that leaks the outcome is omitted, and `remarks` names it.
        outcome: The column of pCR, or of an RCB score or class.
        id: The column of the patient. Default: the first that is named like an id.
        external: The cohorts to test on. One that shares patients with `data` is refused.
        repeats: The rounds of five-fold cross-validation. Default: 30.
        subtype: The columns whose values each get a model.
        pooled: Fit one model for all the subtypes.
        cohort: The column whose cohorts are left out in turn, or "none" for random folds. Default: one named
            cohort, study, trial, dataset or series.
        shared_inputs: Train only on the columns and genes that every external cohort has too.
        feature: Use only these columns. A name may contain *.
        exclude: Omit these columns. A name may contain *.
        keep: Use these columns, even if their names suggest that they follow treatment.
        categorical: The columns whose numbers are categories.
        layer: The columns of each layer, such as {"rna": "gene_*"}. Default: by their prefix.
        matrix: A matrix for each layer, in either orientation, such as {"rna": "counts.tsv"}.
        external_matrix: The same layers of the external cohort.
        gene_sets: A GMT file, to use pathway scores instead of the genes.
        gene_map: A file of other ids of genes, and their symbols.
        impute_from: A file of the genes that imputation may use.
        stand_in: The external columns that hold RNA instead of their layer's measurement.
        stand_in_reference: The cohort to rank those columns in. Default: the external one.
        learner: "logistic" (the default), "lightgbm", "ensemble", "tabpfn" or "transfer".
        beside: The learners to compare with, or "none". Default: "lightgbm".
        search: How LightGBM searches subsets of features. Default: "greedy".
        top: The number of each layer's features in that search. Default: 3.
        weights: The file of TabPFN's weights. Default: v2, from the hub.
        seed: The seed for the folds. Default: 0.
        patients: A .csv file in which to write each patient's score and SHAP values.
        save_model: A .caselock file in which to save the model, for `load_model`.
        progress: Show a progress bar on standard error.
        **options: See `ResponseOptions`.

    Returns:
        `cv_auc`, `external_auc` and the models. The main table has a row for each learner and layer, and the
        table "patients" one for each patient.

    Raises:
        CaselockError: An option is invalid, a table cannot be read, or an external cohort has training
            patients.
    """
    from caselock.schemas.response import ResponsePlan
    from caselock.tasks.omics import evaluate as step
    from caselock.tasks.omics.feature_table import Layout

    source = build_source(data, options)
    if source.mapping:
        raise OptionError("Name columns with --outcome, --id and --feature, in place of --column.")
    files = step.Files(
        matrices=resolve_matrices(matrix, MATRIX_LAYERS),
        gene_sets=resolve_optional_path(gene_sets),
        gene_map=resolve_optional_path(gene_map),
        impute_from=resolve_optional_path(impute_from),
        external=[resolve_input(table) for table in convert_to_tuple(external)],
        external_matrices=resolve_matrices(external_matrix, MATRIX_LAYERS),
        stand_in_reference=None if stand_in_reference is None else resolve_input(stand_in_reference),
    )
    check_patients_path(
        patients,
        [
            source.path,
            *files.external,
            *files.matrices.values(),
            *files.external_matrices.values(),
            files.gene_map,
            files.impute_from,
            files.stand_in_reference,
        ],
    )
    layout = validate_options(
        Layout,
        outcome=outcome,
        id=id,
        subtype=subtype,
        feature=feature,
        exclude=exclude,
        keep=keep,
        categorical=categorical,
        layer=list_layer_columns(layer),
        cohort=cohort,
    )
    learners = None if beside is None else convert_to_names(beside)
    plan = validate_options(
        ResponsePlan,
        learner=learner,
        beside=() if learners and "none" in learners else learners,
        pooled=pooled,
        search=search,
        top=top,
        repeats=repeats,
        weights=format_path(weights),
        seed=seed,
    )
    report, patient_table = step.evaluate(
        source,
        layout,
        plan,
        files,
        convert_to_names(stand_in),
        progress,
        shared_inputs=shared_inputs,
        model_path=resolve_optional_path(save_model),
    )
    return build_evaluation_result(report, patient_table, patients, source.path, options)
