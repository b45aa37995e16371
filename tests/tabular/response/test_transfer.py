"""The transfer learner, its priors and ranks, leaving out cohorts, and the check for preselected columns."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from scipy.optimize import minimize
from scipy.special import log_expit, logit
from scipy.stats import mannwhitneyu, norm, rankdata

from caselock.stats.sweep import compute_auc
from caselock.tabular.response import Cohort, ResponseModel, ResponsePlan, train_response, validate_externally
from caselock.tabular.response.cohort import FeatureMatrix
from caselock.tabular.response.preselection import check_preselection
from caselock.tabular.response.priors import match_priors
from tests.tabular.cohorts import PLATFORM_GENES, simulate_platform

PLAN = ResponsePlan(learner="transfer", repeats=1, beside=())
(TABLE, RNA), (NEW, NEW_RNA) = simulate_platform(60, 1), simulate_platform(300, 2, "N", probe_sd=0.7)


@pytest.fixture(scope="module")
def trained():
    plan = PLAN.model_copy(update={"beside": ("logistic",)})
    return train_response(Cohort(TABLE, {"rna": RNA}), TABLE["pCR"], {"grade": "clinical"}, plan)


def predict_probabilities(model, table, rna=None):
    predictions = model.predict(Cohort(table, {"rna": rna} if rna else {}))
    return np.array([prediction.probability for prediction in predictions], float)


def test_another_platform_keeps_its_auc_where_the_logistic_model_loses_its_rna(trained):
    linear = replace(NEW_RNA, values=2**NEW_RNA.values).select_genes(
        PLATFORM_GENES[::3] + PLATFORM_GENES[1::3]
    )
    result, predictions = validate_externally(trained, Cohort(NEW, {"rna": linear}), NEW["pCR"])
    assert result.auc.estimate > 0.7 > 0.62 > result.auc_by_learner["logistic"].estimate
    assert result.auc.estimate - result.clinical_auc.estimate == pytest.approx(
        result.gain_over_clinical.estimate
    )
    assert 0.7 < result.calibration.slope.estimate < 1.8
    assert (result.ranked_cases, predictions[0].problem) == (300, None)
    assert "on a linear scale" in predictions[0].platform_warning


def test_a_score_depends_neither_on_the_unit_nor_on_the_batch(trained):
    model = ResponseModel.model_validate_json(trained.model.model_dump_json())
    cohort = Cohort(NEW, {"rna": NEW_RNA}).select_rows(np.arange(20))
    together = trained.model.predict(cohort)
    assert model.predict(cohort.select_rows(np.array([7]))) == [together[7]]
    rescaled = replace(cohort.matrices["rna"], values=3 * 2 ** cohort.matrices["rna"].values)
    assert predict_probabilities(model, cohort.table, rescaled).tolist() == [p.probability for p in together]
    assert np.ptp([logit(p.probability) - sum(p.contributions.values()) for p in together]) < 1e-9


def test_samples_that_were_centred_by_gene_are_recognised(trained):
    centred = replace(NEW_RNA, values=NEW_RNA.values - NEW_RNA.values.mean(0))
    assert compute_auc(predict_probabilities(trained.model, NEW, centred), NEW["pCR"].to_numpy() == 1) > 0.7


def test_a_sample_with_too_few_genes_to_rank_has_a_problem(trained):
    [prediction] = trained.model.predict(
        Cohort(NEW, {"rna": NEW_RNA.select_genes(PLATFORM_GENES[:20])}).select_rows(np.array([0]))
    )
    assert ("too many" in prediction.problem, prediction.platform_warning) == (True, None)
    assert prediction.lacking_weight > 0.8


def test_gene_columns_are_ranked_as_a_matrix_is():
    def build_table(table, values):
        return table.hstack(pl.DataFrame(values, [f"rna_{gene}" for gene in PLATFORM_GENES], orient="row"))

    table = build_table(TABLE, RNA.values)
    fitted = train_response(Cohort(table), TABLE["pCR"], dict.fromkeys(table.columns[3:], "rna"), PLAN)
    result, _ = validate_externally(fitted, Cohort(build_table(NEW, 2**NEW_RNA.values)), NEW["pCR"])
    assert (result.off_scale, result.lacking_weight, result.auc.estimate > 0.75) == ((), 0, True)


def test_the_first_stage_is_the_posterior_mode():
    values = np.random.default_rng(0).normal(size=(20, 2))
    truth, table = np.arange(20) % 3 == 0, pl.DataFrame(values, ["TILs", "Ki67"], orient="row")
    fitted = train_response(Cohort(table), truth, dict.fromkeys(table.columns, "clinical"), PLAN)
    scores = norm.ppf((rankdata(values, axis=0) - 0.5) / 20)
    scores /= scores.std(0)

    def compute_loss(weights):
        log_odds = weights[0] + scores @ weights[1:]
        return (
            -log_expit(np.where(truth, log_odds, -log_odds)).sum()
            - norm.logpdf(weights[1:], [0.3, 0.35], 0.2).sum()
        )

    effects = {prior.name: prior.effect for prior in fitted.evaluation.subtypes[0].models[0].priors}
    expected = minimize(compute_loss, np.zeros(3)).x[1:]
    assert [effects["immune"], effects["proliferation"]] == pytest.approx(expected, abs=1e-4)


def test_data_that_contradict_a_prior_override_it():
    random = np.random.default_rng(0)
    er = random.integers(1, 3, 150)  # 2 is negative
    fitted = train_response(
        Cohort(pl.DataFrame({"ER": er})), random.logistic(size=150) < 2 * er - 3.5, {"ER": "clinical"}, PLAN
    )
    [prior] = fitted.evaluation.subtypes[0].models[0].priors
    assert (prior.contradicted, prior.effect > 0.6) == (True, True)


@pytest.mark.parametrize(
    ("name", "layer", "expected"),
    [
        ("ER.status = pos", "clinical", ("hormone receptor status", 1)),
        ("er = negative", "clinical", ("hormone receptor status", -1)),
        ("Her2stat", "clinical", ("HER2 status", 1)),
        ("Histologic_Grade = ii", "clinical", ("grade", -1)),
        ("T = t4b", "clinical", ("tumour size", 1)),
        ("cN = n0", "clinical", ("nodal status", -1)),
        ("Ki-67", "clinical", ("proliferation", 1)),
        ("ESR1.log2.tpm", "clinical", ("ER", 1)),
        ("rna: HLA-DRA", "rna", ("immune", 1)),
        ("pro_HALLMARK_E2F_TARGETS", "protein", ("proliferation", 1)),
        ("HER2 = equivocal", "clinical", None),
        ("meth_ESR1", "methylation", None),
        ("ERBB2_mutation", "clinical", None),
        ("rna: STIL", "rna", None),
        ("rna: BCL2L1", "rna", None),
        ("rna: BCL2-AS1", "rna", None),
        ("Danaher.T.cells", "clinical", None),
    ],
)
def test_predictors_are_recognised_by_name(name, layer, expected):
    matches = match_priors(FeatureMatrix([name], np.array([layer]), np.empty((0, 1))))
    assert [(match.name, match.signs[0]) for match in matches] == ([expected] if expected else [])


def test_leaving_out_cohorts_removes_a_batch_effect_that_random_folds_reward():
    random, cohorts = np.random.default_rng(0), np.arange(180) % 3
    truth = random.random(180) < np.array([0.15, 0.5, 0.85])[cohorts]
    table = pl.DataFrame(random.normal(size=(180, 5)) + 2 * cohorts[:, None])
    plan = PLAN.model_copy(update={"learner": "logistic"})
    arguments = Cohort(table), truth, dict.fromkeys(table.columns, "rna"), plan
    assert train_response(*arguments).evaluation.cv_auc > 0.75
    fitted = train_response(*arguments, cohorts=cohorts)
    spread = fitted.evaluation.left_out_cohorts
    aucs = [compute_auc(fitted.held_out[cohorts == k], truth[cohorts == k]) for k in range(3)]
    assert [cohort.auc.estimate for cohort in spread.cohorts] == pytest.approx(aucs)
    assert fitted.evaluation.cv_auc == pytest.approx(spread.mean_auc) == pytest.approx(0.5, abs=0.12)
    assert spread.sd_auc == pytest.approx(np.std(aucs, ddof=1))


def test_a_subtype_that_one_cohort_alone_has_is_not_scored_when_it_is_left_out():
    table = NEW[:120].with_columns(kind=pl.Series(["a"] * 90 + ["b"] * 30))
    arguments = Cohort(table), table["pCR"], {"grade": "clinical"}, PLAN
    fitted = train_response(*arguments, subtype=["kind"], cohorts=np.arange(120) >= 45)
    assert np.isnan(fitted.held_out).tolist() == [False] * 90 + [True] * 30
    assert fitted.evaluation.subtypes[1].cv_auc.estimate is None
    nested = train_response(*arguments, subtype=["kind"], cohorts=table["kind"])
    assert (nested.evaluation.evidence, nested.evaluation.left_out_cohorts) == ("internal", None)


def check_columns(values, truth, strata=None):
    names, rows = [f"x{index}" for index in range(values.shape[1])], np.arange(truth.size)
    features = FeatureMatrix(names, np.full(len(names), "rna"), values)
    return check_preselection(features, truth, rows, 0 * rows if strata is None else strata)[0]


def test_columns_chosen_on_the_outcome_are_flagged_and_unselected_ones_are_not():
    values, truth = np.random.default_rng(0).normal(size=(60, 500)), np.arange(60) < 25
    p_values = mannwhitneyu(values[truth], values[~truth], use_continuity=False, method="asymptotic").pvalue
    whole = check_columns(values, truth)
    assert (whole.associated, whole.flagged) == ((p_values < 0.05).sum(), False)
    assert check_columns(values[:, p_values.argsort()[:15]], truth).flagged


def test_differences_between_subtypes_or_one_correlated_block_are_not_preselection():
    random, strata = np.random.default_rng(0), np.arange(200) % 2
    truth = random.random(200) < 0.15 + 0.5 * strata
    values = random.normal(size=(200, 20)) + 2 * strata[:, None]
    assert (check_columns(values, truth).flagged, check_columns(values, truth, strata).flagged) == (
        True,
        False,
    )
    blocks = (random.normal(size=(200, 1)) + random.normal(0, 0.05, (200, 10)) for _ in range(200))
    assert sum(check_columns(block, truth).flagged for block in blocks) <= 5
