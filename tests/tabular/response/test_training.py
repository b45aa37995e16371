"""The response model's features, learners, cross-validation and leakage checks."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.special import logit
from scipy.stats import mannwhitneyu, norm, rankdata

from caselock.errors import CaselockError
from caselock.stats.rcb import classify_rcb
from caselock.tabular.folds import make_patient_folds
from caselock.tabular.leakage import is_outcome_copy, is_post_treatment_name
from caselock.tabular.omics.genes import Expression
from caselock.tabular.omics.imputation import fit_imputers
from caselock.tabular.omics.layer_transform import LayerTransform
from caselock.tabular.omics.normalisation import ExpressionReference, QuantileReference
from caselock.tabular.response import Cohort, ResponseModel, ResponsePlan, train_response, validate_externally
from caselock.tabular.response.grid import GRID, RATES, TREES, search_grid
from caselock.tabular.response.normal_scores import NormalScores
from caselock.tabular.response.subsets import iter_best_subsets, select_top_columns
from tests.tabular.cohorts import SETS, simulate_patients

LAYERS = {"grade": "clinical", "meth_A": "methylation", "meth_B": "methylation"}
LAYERS |= {"rna_growth": "rna", "rna_immune": "rna"}
QUICK = ResponsePlan(repeats=1, beside=())
TRAIN, NEW = simulate_patients(100, 1), simulate_patients(400, 2, "N")


@pytest.fixture(scope="module")
def trained():
    plan = ResponsePlan(learner="logistic", repeats=1, beside=("lightgbm", "ensemble", "transfer"), top=2)
    return train_response(Cohort(TRAIN.table), TRAIN.truth, LAYERS, plan)


def test_the_grid_agrees_with_grid_search_cv():
    from lightgbm import LGBMClassifier
    from sklearn.model_selection import GridSearchCV

    features, truth = TRAIN.table.select(list(LAYERS)).to_numpy()[:50], TRAIN.truth[:50] == 1
    folds = make_patient_folds(truth, np.arange(50), 0)
    model = LGBMClassifier(
        min_child_samples=2, max_depth=5, reg_alpha=0.2, reg_lambda=0.2, verbose=-1, n_jobs=1
    )
    search = GridSearchCV(model, {"learning_rate": RATES, "n_estimators": TREES}, scoring="roc_auc", cv=folds)
    results = search.fit(features, truth).cv_results_
    assert [tuple(parameters.values()) for parameters in results["params"]] == GRID
    assert search_grid(features, truth, folds)[0] == pytest.approx(results["mean_test_score"], abs=1e-12)


def test_features_are_ranked_by_rank_sum_with_ties_and_missing_values():
    random = np.random.default_rng(0)
    values, truth = random.integers(0, 6, (40, 30)).astype(float), np.arange(40) < 15
    values[random.random(values.shape) < 0.2] = np.nan
    p_values = mannwhitneyu(
        values[truth], values[~truth], False, nan_policy="omit", method="asymptotic"
    ).pvalue
    layers = np.array(["clinical"] * 10 + ["rna"] * 20)
    expected = [*range(10), *sorted(10 + np.argsort(p_values[10:])[:4])]
    assert select_top_columns(values, layers, truth, 4, "clinical").tolist() == expected


def test_the_exhaustive_search_does_at_least_as_well_as_the_greedy_one():
    values, layers = TRAIN.table.select(list(LAYERS)).to_numpy(), np.array([*LAYERS.values()])
    split = values, layers, TRAIN.truth == 1, np.arange(60), np.arange(60, 100)
    [(greedy, auc)], every = iter_best_subsets(*split, False), list(iter_best_subsets(*split, True))
    assert all(subset[0] == 0 for subset, _ in every)
    assert 3 in greedy
    assert every[GRID.index((0.2, 50))][1] >= auc


def test_the_search_keeps_clinical_features_and_those_chosen_often(trained):
    trees = trained.evaluation.subtypes[0].models[1]
    assert set(trees.features) == {
        name for name, frequency in trees.selection_frequency.items() if frequency >= 0.3
    }
    assert trees.selection_frequency["grade"] == 1
    assert trees.selection_frequency["rna_growth"] > trees.selection_frequency["meth_B"]


def test_cross_validation_predicts_the_external_auc_and_probabilities_are_calibrated(trained):
    result, _ = validate_externally(trained, Cohort(NEW.table), NEW.truth)
    by_layer = {
        model.layer: model.auc for model in trained.evaluation.performance if model.learner == "logistic"
    }
    assert by_layer[None].lower < result.auc.estimate < by_layer[None].upper
    assert by_layer["clinical"].estimate < by_layer["rna"].estimate - 0.2
    for learner in trained.models:
        plan = trained.evaluation.plan.model_copy(update={"learner": learner})
        chosen = replace(trained, evaluation=trained.evaluation.model_copy(update={"plan": plan}))
        external, _ = validate_externally(chosen, Cohort(NEW.table), NEW.truth)
        assert external.auc.estimate > (0.75 if learner == "lightgbm" else 0.82)
        assert 0.6 < external.calibration.slope.estimate < 1.6


@pytest.mark.parametrize("learner", ["logistic", "lightgbm", "ensemble", "transfer"])
def test_a_stored_model_scores_one_patient_as_in_a_batch_and_its_shap_values_add_up(trained, learner):
    together = trained.models[learner].predict(Cohort(NEW.table[:30]))
    stored = ResponseModel.model_validate_json(trained.models[learner].model_dump_json())
    assert stored.predict(Cohort(NEW.table[7])) == [together[7]]
    bases = [
        logit(prediction.probability) - sum(prediction.contributions.values()) for prediction in together
    ]
    assert np.ptp(bases) < 1e-9


def test_a_missing_layer_is_imputed_where_validated_and_is_flagged(trained):
    assert {check.feature: check.kept for check in trained.evaluation.imputation} == {
        "meth_A": True,
        "meth_B": False,
    }
    lacking, predictions = validate_externally(trained, Cohort(NEW.table.drop("meth_A", "meth_B")), NEW.truth)
    assert (predictions[0].imputed, predictions[0].missing) == (("meth_A",), ("meth_B",))
    assert (
        lacking.auc.estimate
        > validate_externally(trained, Cohort(NEW.table), NEW.truth)[0].auc.estimate - 0.02
    )


def test_imputation_is_validated_on_held_out_patients():
    random = np.random.default_rng(1)
    predictors = random.normal(size=(60, 200))
    targets = {str(index): random.normal(size=60) for index in range(12)} | {"real": predictors[:, 0] * 2}
    imputers, checks = fit_imputers(predictors, targets, np.arange(60))
    assert abs(np.mean([check.spearman for check in checks[:-1]])) < 0.15
    assert {check.held_out for check in checks} == {18}
    assert set(imputers) == {check.feature for check in checks if check.spearman > 0.1}
    assert max(imputers["real"].weights, key=imputers["real"].weights.get) == 0


def test_random_labels_score_as_chance_while_the_published_protocol_does_not():
    """150 features of noise, from which each fold picks its own."""
    aucs, published = {}, []
    for seed in range(8):
        random = np.random.default_rng(seed)
        table = pl.DataFrame(random.normal(size=(40, 150)), [f"f{index}" for index in range(150)])
        layers = dict.fromkeys(table.columns[:2], "clinical") | dict.fromkeys(table.columns[2:], "rna")
        plan = ResponsePlan(repeats=1, top=2, beside=("transfer", "lightgbm")[: 1 + (seed < 3)])
        evaluation = train_response(Cohort(table), random.permutation(40) < 17, layers, plan).evaluation
        published += filter(None, [evaluation.published_protocol_auc])
        for model in evaluation.performance[: len(plan.learners)]:
            aucs.setdefault(model.learner, []).append(model.auc.estimate)
    assert 0.43 < np.mean(aucs["transfer"]) < 0.57
    assert 0.43 < np.mean(aucs["logistic"]) < 0.57
    assert np.mean(aucs["lightgbm"]) < 0.57
    assert np.mean(published) > 0.6


def test_a_patients_rows_share_a_fold():
    random = np.random.default_rng(0)
    table = pl.DataFrame(
        np.repeat(random.normal(size=(40, 60)), 3, axis=0) + random.normal(0, 0.1, (120, 60))
    )
    arguments = Cohort(table), np.repeat(np.arange(40) % 2, 3), dict.fromkeys(table.columns, "rna"), QUICK
    assert train_response(*arguments).evaluation.cv_auc > 0.9
    assert train_response(*arguments, patients=np.repeat(np.arange(40), 3)).evaluation.cv_auc < 0.7


@pytest.mark.parametrize("pooled", [False, True])
def test_a_subtype_with_too_few_patients_gets_no_model(pooled):
    table = TRAIN.table.with_columns(er=pl.Series(["low"] * 4 + TRAIN.table["er"].to_list()[4:]))
    plan = QUICK.model_copy(update={"pooled": pooled})
    result = train_response(Cohort(table), TRAIN.truth, LAYERS, plan, subtype=["er"])
    assert list(result.model.models) == (["all patients"] if pooled else ["er+", "er-"])
    assert result.evaluation.untrained_subtypes == {"LOW": 4}
    assert [prediction.probability is None for prediction in result.model.predict(Cohort(table[3:5]))] == [
        True,
        False,
    ]


def test_matrices_become_pathway_scores_that_are_frozen():
    protein = replace(TRAIN.rna, values=np.where(np.arange(100)[:, None] < 10, np.nan, TRAIN.rna.values))
    cohort = Cohort(TRAIN.table, {"rna": TRAIN.rna, "protein": protein})
    fitted = train_response(cohort, TRAIN.truth, {}, QUICK, gene_sets=SETS)
    assert fitted.evaluation.lacking_layer == {"protein": 10}
    effects = fitted.evaluation.subtypes[0].models[0].effects
    assert not any(effect.feature.endswith("OTHER") for effect in effects[:2])
    new = Cohort(NEW.table, {"rna": NEW.rna})
    result, predictions = validate_externally(fitted, new, NEW.truth)
    assert result.auc.estimate > 0.8
    assert "protein: GROWTH" in predictions[5].imputed
    assert fitted.model.predict(new.select_rows(np.array([5]))) == [predictions[5]]


def test_tabpfn_is_a_learner_and_missing_weights_are_an_error(tmp_path):
    pytest.importorskip("tabpfn")
    from tests.tiny_tabpfn import write_checkpoint

    arguments = Cohort(TRAIN.table[:24]), TRAIN.truth[:24], {"rna_growth": "rna", "rna_immune": "rna"}
    plan = ResponsePlan(learner="tabpfn", beside=(), repeats=1, weights=str(tmp_path / "none.ckpt"))
    with pytest.raises(CaselockError, match="do not exist"):
        train_response(*arguments, plan)
    plan = plan.model_copy(update={"weights": str(write_checkpoint(tmp_path, "classifier"))})
    model = train_response(*arguments, plan).model
    stored = ResponseModel.model_validate_json(model.model_dump_json())
    together = model.predict(Cohort(NEW.table[:3]))
    assert stored.predict(Cohort(NEW.table[2])) == together[2:] != together[:1]


def test_quantile_normalisation_matches_bolstad_on_the_training_cohort():
    values = np.random.default_rng(0).gamma(2, size=(6, 40)) * np.arange(1, 7)[:, None]
    expected = np.sort(values).mean(0)[rankdata(values, axis=1).astype(int) - 1]
    assert QuantileReference.fit(values).normalise_samples(values) == pytest.approx(expected)


def test_proteins_that_most_samples_lack_are_dropped_and_loading_is_normalised_away():
    values = TRAIN.rna.values.copy()
    values[5:, 0] = 0
    reference = ExpressionReference.fit(replace(TRAIN.rna, values=values), protein=True)
    assert reference.genes == TRAIN.rna.genes[1:]
    twice = reference.compute_z_scores(
        Expression(["a", "b"], NEW.rna.genes, NEW.rna.values[:1] * [[1], [7]])
    ).values
    assert twice[0] == pytest.approx(twice[1])


@given(arrays(float, (12, 2), elements=st.sampled_from([-3, 0, 0.5, 1, 1e9, np.nan])))
def test_normal_scores_are_rankits_and_a_missing_value_is_zero(values):
    expected = norm.ppf((rankdata(values, axis=0, nan_policy="omit") - 0.5) / (~np.isnan(values)).sum(0))
    assert NormalScores.fit(values).transform(values) == pytest.approx(np.nan_to_num(expected))


def test_rcb_classes():
    assert classify_rcb([0, 0.01, 1.36, 1.37, 3.28, 3.29]).tolist() == [0, 1, 1, 2, 2, 3]
    with pytest.raises(CaselockError):
        classify_rcb([-1])


def test_leakage_is_detected_by_name_and_by_value():
    later = [
        "RCB.score",
        "resp.pCR",
        "pCR_consensus",
        "Chemo.NumCycles",
        "RelapseStaus",
        "DFS.month",
        "OS",
        "ypT",
    ]
    later += ["TIME_TO_RELAPSE", "vital_status", "ResponseGroup", "RCBindex", "ypTNM", "Surgery.type", "MP"]
    assert [name for name in later if not is_post_treatment_name(name)] == []
    before = ["OS9", "RESP18", "Recurrence score", "chemo_arm", "HALLMARK_UV_RESPONSE_UP", "postmenopausal"]
    assert list(filter(is_post_treatment_name, [*before, "Grade.pre.chemotherapy", "qPCR_ESR1"])) == []
    assert not any(
        map(is_post_treatment_name, ["OSBPL3", "MPO", "RCBTB1", "Chemokine", "TP53", "respiration"])
    )
    truth, noise = NEW.truth.astype(float), np.random.default_rng(0).random(400)
    assert is_outcome_copy((1 - truth) * (noise + 0.1), truth)
    assert not is_outcome_copy(NEW.table["rna_growth"].to_numpy(), truth)
    assert not is_outcome_copy(np.arange(8.0), np.repeat([0.0, 1.0], 4))


def test_a_small_panel_in_another_unit_has_no_features():
    known, new = (
        simulate_patients(60, seed).rna.select_genes([f"G{index}" for index in range(0, 80, 8)])
        for seed in (1, 2)
    )
    transform = LayerTransform.fit("rna", known)
    assert not any(transform.screen_samples(new)[1])
    for values in (np.log2(new.values), new.values * 100):
        assert np.isnan(transform.screen_samples(replace(new, values=values))[0]).all()


def test_a_model_of_counts_accepts_any_depth_but_not_tpm():
    rna = simulate_patients(60, 1).rna
    counts = replace(rna, values=(10 * rna.values).round())
    transform = LayerTransform.fit("rna", counts)
    deeper, problems = transform.screen_samples(replace(counts, values=7 * counts.values))
    assert (deeper, any(problems)) == (pytest.approx(transform.compute_features(counts)), False)
    assert "the model's were in counts" in transform.screen_samples(rna)[1][0]


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (((1 - pl.col("pCR")) * pl.col("meth_B")).alias("burden"), "burden all but copies"),
        (pl.col("meth_B").alias("Ki67_post"), "Ki67_post seems to follow treatment"),
    ],
)
def test_train_response_refuses_leaking_columns(column, message):
    table = TRAIN.table.with_columns(column)
    with pytest.raises(CaselockError, match=message):
        train_response(Cohort(table), TRAIN.truth, LAYERS | {table.columns[-1]: "clinical"}, QUICK)


def test_known_beforehand_exempts_a_column_name():
    cohort, layers = Cohort(TRAIN.table.rename({"grade": "LVI"})), {"LVI": "clinical"}
    result = train_response(cohort, TRAIN.truth, layers, QUICK, known_beforehand=["LVI"])
    assert result.evaluation.subtypes[0].models[0].features == ("LVI",)


@pytest.mark.parametrize(
    ("gene", "values", "message"),
    [("MARKER", TRAIN.truth, "all but copies"), ("DFS.months", np.arange(100), "seems to be an outcome")],
)
def test_train_response_refuses_outcomes_in_a_matrix(gene, values, message):
    rna = replace(TRAIN.rna, genes=[*TRAIN.rna.genes, gene], values=np.c_[TRAIN.rna.values, values])
    with pytest.raises(CaselockError, match=f"{gene} in the rna matrix {message}"):
        train_response(Cohort(TRAIN.table, {"rna": rna}), TRAIN.truth, {}, QUICK)


def test_train_response_puts_duplicate_rows_in_one_fold():
    table = pl.DataFrame(np.repeat(np.random.default_rng(0).normal(size=(40, 60)), 3, axis=0))
    truth, layers = np.repeat(np.arange(40) % 2, 3), dict.fromkeys(table.columns, "rna")
    result = train_response(Cohort(table), truth, layers, QUICK)
    assert (result.duplicate_count, result.evaluation.cv_auc < 0.7) == (80, True)


def test_validate_externally_refuses_training_patients(trained):
    mixed = NEW.table.vstack(TRAIN.table[:3])
    with pytest.raises(CaselockError, match="3 of its patients are in the training table"):
        validate_externally(trained, Cohort(mixed), mixed["pCR"])


def test_a_table_of_discrete_features_is_external_unless_it_is_the_training_table():
    result = train_response(Cohort(TRAIN.table), TRAIN.truth, {"grade": "clinical"}, QUICK)
    assert validate_externally(result, Cohort(NEW.table[:100]), NEW.truth[:100])[0].cases == 100
    with pytest.raises(CaselockError, match="100 of its patients are in the training table"):
        validate_externally(result, Cohort(TRAIN.table), TRAIN.truth)
