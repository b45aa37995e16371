"""Pure statistics: arrays in, frozen results out.

What is imported here says `import scipy`, which loads `scipy.special` only when it is first used.
"""

from caselock.schemas.evidence.validation import Thresholds
from caselock.schemas.targets import SecondReviewTargets, Targets
from caselock.stats.binomial import compute_lower_bound, compute_min_trials, proportion
from caselock.stats.evidence.association import associate
from caselock.stats.evidence.auc_bootstrap import bootstrap_auc
from caselock.stats.evidence.c_index import c_index
from caselock.stats.evidence.characteristics import describe_characteristics
from caselock.stats.evidence.comparison import compare_aucs, compare_models
from caselock.stats.evidence.concordance import concordance
from caselock.stats.evidence.delong import auc_difference, auc_interval
from caselock.stats.evidence.prioritization import prioritize
from caselock.stats.evidence.subgroups import compare_subgroups
from caselock.stats.evidence.survival import survival_analysis
from caselock.stats.evidence.survival_comparison import compare_survival
from caselock.stats.evidence.validation import validate
from caselock.stats.second_review import select_second_review
from caselock.stats.sweep import compute_auc
from caselock.stats.thresholds import compute_trade_off, select_thresholds

__all__ = [
    "SecondReviewTargets",
    "Targets",
    "Thresholds",
    "associate",
    "auc_difference",
    "auc_interval",
    "bootstrap_auc",
    "c_index",
    "compare_aucs",
    "compare_models",
    "compare_subgroups",
    "compare_survival",
    "compute_auc",
    "compute_lower_bound",
    "compute_min_trials",
    "compute_trade_off",
    "concordance",
    "describe_characteristics",
    "prioritize",
    "proportion",
    "select_second_review",
    "select_thresholds",
    "survival_analysis",
    "validate",
]
