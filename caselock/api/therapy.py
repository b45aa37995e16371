"""Cross-validation of a therapy recommender, and the comparison of its learners."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal, Unpack

from caselock.api.arguments import (
    Data,
    Names,
    PathInput,
    TableOptions,
    build_source,
    convert_to_names,
    expand_keywords,
    normalise_options,
    resolve_input,
    resolve_optional_path,
    validate_options,
)
from caselock.api.evidence import OutputOptions, build_report_result
from caselock.api.model_arguments import (
    build_evaluation_result,
    check_patients_path,
    format_path,
)
from caselock.api.result import Result
from caselock.errors import OptionError

if TYPE_CHECKING:
    from caselock.intake.frames import TableInput
    from caselock.schemas.therapy import Learner


class TherapyOptions(TableOptions, OutputOptions, total=False):
    """How to read the tables of `evaluate_therapy` and `compare_therapy`, and the files to write."""


@expand_keywords(TherapyOptions)
def evaluate_therapy(
    data: Data,
    *,
    external: TableInput | None = None,
    settings: PathInput | None = None,
    plan: Names | None = None,
    feature: Names | None = None,
    categorical: Names | None = None,
    exclude: Names | None = None,
    signed: Names | None = None,
    outcome: Literal["rcb", "pcr"] | None = None,
    learner: Learner | None = None,
    strategy: Literal["single", "per_plan"] | None = None,
    compare: Names | None = None,
    weights: PathInput | None = None,
    device: str | None = None,
    min_similar: int | None = None,
    randomised: bool | None = None,
    folds: int | None = None,
    repeats: int | None = None,
    seed: int | None = None,
    patients: PathInput | None = None,
    save_model: PathInput | None = None,
    progress: bool = False,
    **options: Unpack[TherapyOptions],
) -> Result:
    """Cross-validate a recommender and compare it with observed care, as `caselock therapy evaluate` does.

    Args:
        data: A path or a frame with a row for each patient: the features, the plan in `received` (or a 0/1
            column for each plan), and `rcb`, `response` (1 is pCR) or both.
        external: A cohort to test on, once.
        settings: A caselock.toml. Default: the therapy template.
        plan: The plans to use.
        feature: The numeric features: a name, "NAME*" or "FIRST..LAST".
        categorical: Likewise, the features that are categories.
        exclude: The columns to omit from the features.
        signed: The features that may be negative, although none is in `data`.
        outcome: "rcb" (the default, if `data` has it) or "pcr".
        learner: "tabpfn" (the default), "shrinkage", "lightgbm" or another of `Learner`.
        strategy: "single" (the default) fits one model with plan indicators, and "per_plan" one for each
            plan.
        compare: Other learners to report beside it.
        weights: The file of TabPFN's weights. Default: v2, from the hub.
        device: TabPFN's device. Default: a GPU, if there is one.
        min_similar: The number of similar patients who must have received a plan. Default: 10.
        randomised: Plans were assigned at random.
        folds: The number of folds. Default: 5.
        repeats: The splits into folds that are averaged. Default: 20, and fewer for TabPFN or a large cohort.
        seed: The seed for the folds and refits. Default: 0.
        patients: A .csv file in which to write each patient's predictions and advice.
        save_model: A .caselock file in which to save the recommender, for `load_model`.
        progress: Show a progress bar on standard error.
        **options: See `TherapyOptions`.

    Returns:
        The `cross_validated` and `external` analyses. The main table has a row for each cohort and policy,
        and the table "patients" one for each patient.

    Raises:
        CaselockError: An option is invalid, a feature leaks the outcome, or a table cannot be read.
    """
    from caselock.schemas.therapy import Method
    from caselock.tasks.therapy import evaluate as step
    from caselock.tasks.therapy.options import Options

    source = build_source(data, options)
    method = {
        "outcome": outcome,
        "learner": learner,
        "strategy": strategy,
        "weights": format_path(weights),
        "min_similar": min_similar,
        "repeats": repeats,
        "seed": seed,
    }
    step_options = validate_options(
        Options,
        settings=resolve_optional_path(settings),
        external=None if external is None else resolve_input(external),
        plan=plan,
        feature=feature,
        categorical=categorical,
        exclude=exclude,
        signed=signed,
        method=normalise_options(Method, method),
        compare=compare,
        folds=folds,
        randomised=randomised,
        device=device,
        save_model=resolve_optional_path(save_model),
    )
    check_patients_path(patients, [source.path, step_options.external])
    report, patient_table = step.evaluate_recommender(source, step_options, progress)
    return build_evaluation_result(report, patient_table, patients, source.path, options)


@expand_keywords(TherapyOptions)
def compare_therapy(
    data: Data,
    *,
    external: TableInput | None = None,
    feature_set: Mapping[str, Names] | None = None,
    learner: Names | None = None,
    settings: PathInput | None = None,
    plan: Names | None = None,
    categorical: Names | None = None,
    exclude: Names | None = None,
    outcome: Literal["rcb", "pcr"] | None = None,
    strategy: Literal["single", "per_plan"] | None = None,
    weights: PathInput | None = None,
    device: str | None = None,
    min_similar: int | None = None,
    randomised: bool | None = None,
    folds: int | None = None,
    repeats: int | None = None,
    seed: int | None = None,
    progress: bool = False,
    **options: Unpack[TherapyOptions],
) -> Result:
    """Compare every learner on every feature set, as `caselock therapy compare` does.

    Args:
        data: A path or a frame, as for `evaluate_therapy`.
        external: A second cohort. It adds cross-validation within it and within both, and a test on it.
        feature_set: The columns of each set, as in {"clinical": "age..grade"}. Default: those of `settings`.
        learner: The learners. Default: every one that is available, and the report names the others.
        settings: A caselock.toml. Default: the therapy template.
        plan: The plans to use.
        categorical: The features whose numbers are categories.
        exclude: The columns to omit from every set.
        outcome: "rcb" (the default, if `data` has it) or "pcr".
        strategy: "single" (the default) or "per_plan".
        weights: The file of TabPFN's weights. Default: v2, from the hub.
        device: TabPFN's device. Default: a GPU, if there is one.
        min_similar: The number of similar patients who must have received a plan. Default: 10.
        randomised: Plans were assigned at random.
        folds: The number of folds. Default: 5.
        repeats: The splits into folds that are averaged. Default: 5, and fewer for a large cohort.
        seed: The seed for the folds and the learners. Default: 0.
        progress: Show a progress bar on standard error.
        **options: See `TherapyOptions`.

    Returns:
        `cells`, which is also the main table: a row for each evaluation, feature set and learner.

    Raises:
        CaselockError: An option is invalid, a feature leaks the outcome, or a table cannot be read.
    """
    from caselock.schemas.therapy import Method
    from caselock.tasks.therapy.compare import ComparisonOptions, compare_learners

    if not isinstance(feature_set, Mapping | None):
        raise OptionError(
            'A feature set needs a name.\nPass a mapping, as in feature_set={"clinical": "age"}.'
        )
    source = build_source(data, options)
    method = {
        "outcome": outcome,
        "strategy": strategy,
        "weights": format_path(weights),
        "min_similar": min_similar,
        "repeats": repeats,
        "seed": seed,
    }
    step_options = validate_options(
        ComparisonOptions,
        external=None if external is None else resolve_input(external),
        feature_set={name: convert_to_names(columns) for name, columns in (feature_set or {}).items()},
        learner=learner,
        settings=resolve_optional_path(settings),
        plan=plan,
        categorical=categorical,
        exclude=exclude,
        method=normalise_options(Method, method),
        folds=folds,
        randomised=randomised,
        device=device,
    )
    report = compare_learners(source, step_options, progress)
    return build_report_result(report, options.get("report"), options.get("figures"), source.path)
