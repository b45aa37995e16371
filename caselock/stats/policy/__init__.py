"""Off-policy evaluation: the value of a treatment policy, estimated from observed treatments."""

from caselock.stats.policy.analysis import analyse_policy
from caselock.stats.policy.cohort import NO_PLAN, Cohort
from caselock.stats.policy.runs import Run

__all__ = ["NO_PLAN", "Cohort", "Run", "analyse_policy"]
