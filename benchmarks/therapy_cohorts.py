"""Every learner but TabPFN on the public cohorts: `python -m benchmarks.therapy_cohorts DATA [LEARNER]...`.

DATA holds the directories fdr_transneo_artemis and fdr_geo_clinical, with the paper's published tables.
"""

import sys
from pathlib import Path
from typing import get_args

from caselock.reports.formats import format_fixed, format_percent
from caselock.reports.therapy.formatting import format_estimate
from caselock.schemas.therapy import Learner, TherapyEvaluation
from caselock.tasks.ingestion.source import Source
from caselock.tasks.therapy.evaluate import evaluate_recommender
from caselock.tasks.therapy.options import Options


def _evaluate_table(table: Path, learner: str, **options: object) -> TherapyEvaluation:
    report, _ = evaluate_recommender(
        Source(table), Options.model_validate(options | {"method": {"learner": learner, "repeats": 1}})
    )
    assert isinstance(report.result, TherapyEvaluation)
    return report.result


def main(data: Path, learners: list[str]) -> None:
    """Print the results of `learners` on the cohorts in the directory `data`."""
    omics = data / "fdr_transneo_artemis"
    for learner in learners or get_args(Learner)[1:]:
        transneo = _evaluate_table(
            omics / "multi_TransNEO.csv",
            learner,
            external=omics / "multi_ARTemis.csv",
            feature=["Age.at.diagnosis..Danaher.Treg"],
            exclude=["*.gsva", "*.ssgsea.norm"],  # their values depend on the rest of the cohort
            signed=["*.log2*", "Danaher.*"],
        )
        trial = _evaluate_table(
            data / "fdr_geo_clinical" / "GSE41998.csv",
            learner,
            plan=["Ixabepilone", "Paclitaxel"],
            feature=["Age", "Basetms..Her2stat", "Mnssl"],
            randomised=True,
        )
        tests = {
            "TransNEO": transneo.cross_validated,
            "ARTemis": transneo.external,
            "GSE41998": trial.cross_validated,
        }
        for name, tested in tests.items():
            assert tested is not None
            _, leading, plain, *_ = tested.policies
            outcome = tested.outcome
            figures = [
                f"{learner}, {name}: AUC {format_fixed(tested.auc)}",
                f"{tested.bases}, {tested.rule_violations} break a rule",
                f"ours {format_estimate(tested.difference, outcome, True)}, CAU "
                f"{format_fixed(tested.cau.estimate)}",
                f"leading {format_estimate(getattr(leading, outcome).minus_observed, outcome, True)}",
                f"plain: {format_percent(plain.ineligible_share)} break a rule, CAU "
                f"{format_fixed(plain.cau.estimate)}",
            ]
            print("; ".join(figures), flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
