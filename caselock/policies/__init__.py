"""What each kind of endpoint locks, decides, lists, monitors and reports.

A new kind is one module with a subclass of `EndpointPolicy`, and one line of `POLICIES`.
"""

from pkgutil import resolve_name

from caselock.errors import CaselockError
from caselock.policies.base import EndpointPolicy
from caselock.policies.combined import CombinedPolicy
from caselock.schemas.settings import EndpointSettings

# Where an endpoint has several policies, their rules apply in this order.
POLICIES = {
    "triage": "caselock.policies.triage:TriagePolicy",
    "second_review": "caselock.policies.second_review:SecondReviewPolicy",
    "survival": "caselock.policies.survival:SurvivalPolicy",
    "ranking": "caselock.policies.ranking:RankingPolicy",
    "therapy": "caselock.policies.therapy:TherapyPolicy",
}


def build_policy(settings: EndpointSettings) -> EndpointPolicy:
    """Return the policy that an endpoint's `settings` select, or the combination of several.

    An endpoint that selects none gets a plain `EndpointPolicy`, which cannot be locked.

    Raises:
        CaselockError: The settings name an unknown policy, or policies that cannot be combined.
    """
    classes: dict[str, type[EndpointPolicy]] = {name: resolve_name(path) for name, path in POLICIES.items()}
    selected = {name: policy(settings) for name, policy in classes.items() if policy.applies_to(settings)}
    if unknown := sorted(settings.policy.keys() - selected.keys()):
        raise CaselockError(f"policy.{unknown[0]}: unknown key")
    policies = list(selected.values()) or [EndpointPolicy(settings)]
    for policy in reversed(policies):
        policy.validate_settings(is_combined=len(policies) > 1)
    return CombinedPolicy(settings, policies) if len(policies) > 1 else policies[0]
