"""The accuracy figures of docs/response-methods.md.

python -m benchmarks.response_accuracy learners|external|artemis|shuffled|coverage [DATA_DIRECTORY]
"""

import sys
from pathlib import Path

import numpy as np
import polars as pl

from caselock.reports.formats import format_with_interval
from caselock.schemas.response import ResponseEvaluation, ResponsePlan
from caselock.stats.sweep import compute_auc
from caselock.tabular.response import Cohort, train_response
from caselock.tasks.ingestion.source import Source
from caselock.tasks.omics.evaluate import Files, evaluate
from caselock.tasks.omics.feature_table import Layout, read_training_table

SUBTYPES = ("ER-HER2-", "ER-HER2+", "ER+HER2+")
PCR, TRANSNEO = Layout(outcome="pCR"), Layout(outcome="resp.pCR", exclude=("TP?",))
ALONE = ResponsePlan(learner="logistic", beside=(), repeats=10)
ALL = ALONE.model_copy(update={"beside": ("lightgbm", "ensemble")})


def _run_evaluation(
    table: Path, layout: Layout, plan: ResponsePlan, files: Files, *stand_ins: str
) -> ResponseEvaluation:
    result = evaluate(Source(table), layout, plan, files, stand_ins)[0].result
    assert isinstance(result, ResponseEvaluation)
    return result


def _find_gdph_table(data: Path, subtype: str) -> Path:
    return next(data.glob(f"mopcr_gdph/train/*{subtype}*"))


def compare_learners(data: Path) -> None:
    """Print each learner's nested AUC on the training tables under `data`."""
    raw = Files({"rna": data / "gse25055_tnbc/expression_log2.csv.gz"}, next(data.glob("hallmark/*.gmt")))
    jobs = {subtype: (_find_gdph_table(data, subtype), PCR, Files()) for subtype in SUBTYPES}
    jobs["GSE25055"] = data / "gse25055_tnbc/clinical.csv", PCR, raw
    jobs["TransNEO"] = data / "fdr_transneo_artemis/multi_TransNEO.csv", TRANSNEO, Files()
    for name, (table, layout, files) in jobs.items():
        result = _run_evaluation(table, layout, ALL, files)
        aucs = {
            model.layer or model.learner: round(model.auc.estimate or 0, 3) for model in result.performance
        }
        print(
            name,
            format_with_interval(result.cv_auc_interval),
            aucs,
            result.published_protocol_auc,
            flush=True,
        )
    unselected = Layout(
        outcome="pCR",
        subtype=("subtype",),
        feature=("T", "N", "Ki.67", "Histologic_Grade", "HALLMARK_*", "pro_HALLMARK_*", "phospro_HALLMARK_*"),
        layer=(("rna", "HALLMARK_*"),),
    )
    for subtype_result in _run_evaluation(
        data / "mopcr_gdph/gdph_149_all_markers.tsv", unselected, ALONE, Files()
    ).subtypes:
        print(subtype_result.subtype, "with every pathway", format_with_interval(subtype_result.cv_auc))


def validate_gdph_models(data: Path) -> None:
    """Print the GDPH models' AUCs on the authors' external tables under `data`."""
    for subtype in SUBTYPES:
        files = Files(external=sorted(data.glob(f"mopcr_gdph/external/*{subtype}*")))
        runs = [
            _run_evaluation(_find_gdph_table(data, subtype), PCR, ALONE, files, *stand_ins)
            for stand_ins in ((), ("meth_*", "Ki-67"))
        ]
        for plain, declared in zip(runs[0].external, runs[1].external, strict=True):
            print(
                plain.name,
                plain.cases,
                format_with_interval(plain.auc),
                format_with_interval(declared.auc),
                flush=True,
            )


def validate_on_artemis(data: Path) -> None:
    """Train on TransNEO, and print the results on ARTemis. Both are under `data`."""
    directory, plan = (
        data / "fdr_transneo_artemis",
        ALL.model_copy(update={"repeats": 30, "beside": (*ALL.beside, "transfer")}),
    )
    files = Files(external=[directory / "multi_ARTemis.csv"])
    print(
        _run_evaluation(directory / "multi_TransNEO.csv", TRANSNEO, plan, files)
        .external[0]
        .model_dump(exclude={"curves"})
    )


def evaluate_shuffled_labels(data: Path) -> None:
    """Print the mean AUCs over 40 shuffles of the labels of one GDPH table under `data`."""
    table, random, results = (
        read_training_table(Source(_find_gdph_table(data, SUBTYPES[0])), PCR),
        np.random.default_rng(0),
        [],
    )
    for seed in range(40):
        labels, plan = (
            random.permutation(table.patients.responded),
            ResponsePlan(learner="logistic", repeats=1, seed=seed),
        )
        evaluation = train_response(Cohort(table.patients.table), labels, table.layers, plan).evaluation
        results.append(
            [evaluation.cv_auc, evaluation.performance[1].auc.estimate, evaluation.published_protocol_auc]
        )
    aucs = np.array(results)
    print("logistic, LightGBM, published protocol:", aucs.mean(0), "SE", aucs.std(0) / np.sqrt(len(aucs)))


def measure_coverage(_: Path) -> None:
    """Print how often the interval covers the final model's AUC on new simulated patients."""
    random, plan = np.random.default_rng(0), ResponsePlan(learner="logistic", beside=(), repeats=2)
    for size, signal in ((50, 0.0), (50, 0.5), (150, 0.3)):
        covered = []
        for _run_number in range(200):
            truth = np.arange(size + 1_000) % 5 < 2
            shift = signal * truth[:, None] * (np.arange(20) < 8)
            table = pl.DataFrame(random.normal(shift, 1))
            trained = train_response(
                Cohort(table[:size]), truth[:size], dict.fromkeys(table.columns, "rna"), plan
            )
            true = compute_auc(
                np.array(
                    [prediction.probability for prediction in trained.model.predict(Cohort(table[size:]))]
                ),
                truth[size:],
            )
            limits = trained.evaluation.cv_auc_interval
            covered.append((limits.lower or 0) <= (true or 0) <= (limits.upper or 1))
        print(size, "patients, effect", signal, "covered", np.mean(covered), flush=True)


if __name__ == "__main__":
    job = {
        "learners": compare_learners,
        "external": validate_gdph_models,
        "artemis": validate_on_artemis,
        "shuffled": evaluate_shuffled_labels,
        "coverage": measure_coverage,
    }[sys.argv[1]]
    job(Path(sys.argv[2] if len(sys.argv) > 2 else "../shared/data/tabular"))
