"""Against R: MRMCaov, iMRMC, geepack and irr."""

import json

import numpy as np
import polars as pl
import pytest

from caselock.stats.readers import ReaderAnalysis, analyze_agreement, analyze_readers

R_NAMES = {"reader": "reader_id", "case": "case_id", "treatment": "condition"}
IMRMC_NAMES = {"readerID": "reader_id", "caseID": "case_id", "modalityID": "condition", "score": "rating"}


@pytest.fixture
def load_dataset(shared_data):
    def read_dataset(name):
        directory = shared_data / "readers" / name
        reads = pl.read_csv(directory / "reads.csv", null_values="NA", infer_schema_length=None)
        return reads.rename(R_NAMES | IMRMC_NAMES, strict=False), json.loads(
            (directory / "expected.json").read_text()
        )

    return read_dataset


def approximate_value(value):
    return pytest.approx(value, rel=1e-6, abs=1e-9)


def assert_mrmcaov(actual, expected):
    for row in expected["modality_means"]:
        mean = actual.means[str(row["modality"])]
        assert (mean.estimate, mean.se, mean.df, mean.lower, mean.upper) == approximate_value(
            tuple(row[key] for key in ("Estimate", "StdErr", "df", "ci_lower", "ci_upper"))
        )
    assert len(actual.differences) == len(expected["differences"])
    for row in expected["differences"]:
        first, second = row["Comparison"].split(" - ")
        [difference] = [d for d in actual.differences if {d.condition, d.reference} == {first, second}]
        sign = 1 if difference.condition == first else -1
        assert (
            sign * difference.estimate,
            difference.se,
            difference.df,
            difference.p_value,
            *sorted([sign * difference.lower, sign * difference.upper]),
        ) == approximate_value(
            tuple(row[key] for key in ("Estimate", "StdErr", "df", "p-value", "ci_lower", "ci_upper"))
        )
    test, terms = expected["global_test"], expected["variance_components"]
    assert tuple(actual.test.model_dump().values()) == approximate_value(
        tuple(test[k] for k in ("F", "df1", "df2", "p-value"))
    )
    assert list(actual.components.model_dump().values()) == approximate_value(
        [test["MS(T)"], test["MS(T:R)"], *terms.values()]
    )


def assert_imrmc(actual, rows):
    for row in rows:
        first, second = (row[key].removeprefix("m_") for key in ("modalityA", "modalityB"))
        if second == "NO_MOD":
            estimate, sign, value, variance = actual.means[first], 1, row["AUCA"], row["varAUCA"]
        else:
            [estimate] = [d for d in actual.differences if {d.condition, d.reference} == {first, second}]
            sign, value = 1 if estimate.condition == first else -1, row["AUCAminusAUCB"]
            variance = row["varAUCAminusAUCB"]
        assert sign * estimate.estimate == approximate_value(value)
        if variance < 0:
            assert "negative" in estimate.note
            assert (estimate.lower, estimate.p_value) == (None, None)
        else:
            assert (estimate.se**2, estimate.df) == approximate_value((variance, row["dfBDG"]))
            assert min(sign * estimate.lower, sign * estimate.upper) == approximate_value(row["botCIBDG"])
            assert second == "NO_MOD" or estimate.p_value == approximate_value(row["pValueBDG"])


def assert_geepack(actual, expected, terms, logarithmic=True):
    for effect, term in zip(actual.effects, terms, strict=True):
        value = np.log(effect.published.estimate) if logarithmic else effect.published.estimate
        assert (value, effect.published.se, effect.published.p_value) == pytest.approx(
            tuple(expected[key][term] for key in ("coef", "robust_se", "p")), abs=1e-5
        )


@pytest.mark.parametrize("name", ["vandyke", "franken", "kundel"])
def test_ratings_agree_with_mrmcaov_imrmc_geepack_and_irr(load_dataset, name):
    reads, expected = load_dataset(name)
    actual = analyze_readers(reads, ReaderAnalysis(threshold=3)).overall
    assert_mrmcaov(actual.metrics["auc"], expected["auc"]["jackknife"])
    for metric in ("sensitivity", "specificity"):
        assert_mrmcaov(actual.metrics[metric], expected[metric])
    assert_imrmc(actual.u_statistic, expected["auc"]["imrmc"]["rows"])
    terms = [f"test{effect.level}" for effect in actual.gee["accuracy"].effects]
    assert_geepack(actual.gee["accuracy"], expected["gee_correct"][actual.gee["accuracy"].correlation], terms)

    graded = analyze_agreement(reads).groups
    for binary, raw in zip(actual.agreement, graded, strict=True):
        kappas = expected["fleiss_kappa"][binary.condition]
        assert binary.fleiss_kappa.estimate == approximate_value(kappas["binary"]["kappa"])
        assert raw.fleiss_kappa.estimate == approximate_value(kappas["raw_rating"]["kappa"])


@pytest.mark.parametrize("name", ["vandyke", "franken"])
def test_delong_covariance_agrees_with_mrmcaov(load_dataset, name):
    reads, expected = load_dataset(name)
    actual = analyze_readers(reads, ReaderAnalysis(covariance="delong")).overall
    assert_mrmcaov(actual.metrics["auc"], expected["auc"]["delong"])


def test_the_split_plot_viper_studies_agree_with_imrmc(load_dataset):
    reads, expected = load_dataset("viper")
    reads = reads.with_columns(truth="cancerStatus455", task="subStudyLabel", decision=pl.col("recall") == 1)
    for name, reference in expected["substudies"].items():
        study = analyze_readers(reads.filter(task=name))
        assert study.design.kind == "split-plot"
        assert_imrmc(study.overall.u_statistic, reference["auc"]["rows"])
        if "gee_correct" in reference:
            assert_geepack(
                study.overall.gee["accuracy"], reference["gee_correct"]["exchangeable"], ["testSFM"]
            )
        if "mrmcaov_attempt" in reference:
            assert_mrmcaov(study.overall.metrics["auc"], reference["mrmcaov_attempt"])


@pytest.mark.parametrize("covariance", ["jackknife", "delong"])
def test_the_ai_against_the_panel_agrees_with_mrmcaov(load_dataset, covariance):
    reads, expected = load_dataset("nico_cad_mammography")
    study = analyze_readers(reads, ReaderAnalysis(ai_reader="1", covariance=covariance))
    actual, reference = study.overall.against_ai["auc"], expected["cad_vs_radiologists"][covariance]
    [difference], [row], [cad, panel] = (
        actual.differences,
        reference["differences"],
        reference["modality_means"],
    )
    assert (difference.estimate, difference.se, difference.df, difference.p_value) == approximate_value(
        tuple(row[k] for k in ("Estimate", "StdErr", "df", "p-value"))
    )
    assert (actual.ai.estimate, actual.ai.lower) == approximate_value((cad["Estimate"], cad["ci_lower"]))
    assert study.primary.means["all reads"].lower == approximate_value(panel["ci_lower"])


@pytest.mark.parametrize("correlation", ["exchangeable", "independence"])
def test_a_crossover_study_agrees_with_r(load_dataset, correlation):
    reads, expected = load_dataset("simulated_crossover")
    study = analyze_readers(reads, ReaderAnalysis(correlation=correlation))
    for outcome, r_outcome in (("accuracy", "accuracy"), ("time", "log_time"), ("confidence", "confidence")):
        assert_geepack(
            study.overall.gee[outcome],
            expected["gee"][r_outcome][correlation],
            ["assisted"],
            outcome != "confidence",
        )
    corrected = study.overall.gee["accuracy"].effects[0].corrected
    assert corrected.se == pytest.approx(
        expected["accuracy_mancl_derouen_se"][correlation]["assisted"], abs=1e-4
    )
    for name, task in study.tasks.items():
        assert_geepack(
            task.gee["accuracy"], expected["gee_accuracy_by_task"][name][correlation], ["assisted"]
        )
        for metric in ("balanced_accuracy", "sensitivity", "specificity"):
            assert_mrmcaov(task.metrics[metric], expected["obuchowski_rockette"][name][metric])
        assert_imrmc(task.u_statistic, expected["imrmc_balanced_accuracy_all_reads"][name]["rows"])
        for group in task.agreement:
            assert group.fleiss_kappa.estimate == approximate_value(
                expected["fleiss_kappa"][name][group.condition]["kappa"]
            )


def test_sparse_til_scores_agree_with_irr(load_dataset):
    reads, expected = load_dataset("htt_stils")
    reads = reads.filter(pl.col("reader_id") != "expert2899", condition="camic-expert")
    reads = reads.select("reader_id", "case_id", "rating", "labelROI")
    [scores] = analyze_agreement(reads).groups
    actual = scores.icc.complete_case_agreement
    assert [actual.estimate, actual.lower, actual.upper] == approximate_value(
        [expected["icc"]["value"], *expected["icc"]["ci"]]
    )
    [labels] = analyze_agreement(reads.with_columns(decision="labelROI")).groups
    assert labels.fleiss_kappa.estimate == approximate_value(expected["fleiss_labelROI"]["kappa"])
    [high] = analyze_agreement(reads, ReaderAnalysis(threshold=10.001)).groups
    assert high.complete_case_kappa == approximate_value(expected["fleiss_score_over_10"]["kappa"])
    assert high.cases > high.complete_cases == 52
