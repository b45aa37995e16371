"""Simulated patients with known outcomes under every plan, whose treatment is confounded by prognosis."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.special import expit, logit, ndtr

from caselock.schemas.policy import Outcome
from caselock.stats.arrays import Flags, Floats, Ints
from caselock.stats.policy import NO_PLAN, Cohort

Scenario = Literal["no effect", "no interaction", "interaction", "non-linear", "frailty"]
PLANS = ("TP1", "TP2", "TP3", "TP4")
_NOISE = 1.0
FRAILTY_RULES: dict[str, Callable[[Floats], Flags]] = {
    "all of three": lambda x: (x[:, 1:4] > -0.5).all(axis=1),
    "all of four": lambda x: (x[:, 2:6] > -0.8).all(axis=1),
    "any of three": lambda x: (x[:, 1:4] > 1).any(axis=1),
    "either pair": lambda x: (x[:, 1:3] > 0.1).all(axis=1) | (x[:, 3:5] < -0.1).all(axis=1),
    "three of five": lambda x: (x[:, 1:6] > 0.25).sum(axis=1) >= 3,
    "sum of four": lambda x: x[:, 1:5].sum(axis=1) > 0.8,
}
"""Who is frail in the scenario "frailty", given the features. About a third of the patients are."""


@dataclass(frozen=True)
class Simulation:
    """A simulated cohort with its true outcomes, propensities and reference policies."""

    cohort: Cohort
    truth: dict[Outcome, Floats]
    """Each patient's expected outcome under each plan."""
    propensity: Floats
    standard: Ints
    reduced: Ints
    prognosis: Floats
    """Higher is better."""

    def __getitem__(self, rows: Ints) -> "Simulation":
        truth = {name: values[rows] for name, values in self.truth.items()}
        return Simulation(
            self.cohort[rows],
            truth,
            self.propensity[rows],
            self.standard[rows],
            self.reduced[rows],
            self.prognosis[rows],
        )

    @property
    def harmful(self) -> Ints:
        """The standard plan for likely responders, and one without anthracycline for the rest."""
        return np.where(self.prognosis > 0, self.standard, self.reduced)

    @property
    def best(self) -> Ints:
        """The eligible plan with the lowest expected RCB."""
        return np.asarray(np.where(self.cohort.allowed, self.truth["rcb"], np.inf).argmin(axis=1))

    def compute_value(self, policy: Ints, outcome: Outcome) -> float:
        """Return the true mean `outcome` under `policy`. `NO_PLAN` stands for observed care."""
        truth = self.truth[outcome]
        chosen = np.where(
            policy == NO_PLAN, (truth * self.propensity).sum(axis=1), truth[np.arange(len(truth)), policy]
        )
        return float(chosen.mean())


def simulate_cohort(
    patients: int, scenario: Scenario, seed: int, features: int = 8, frailty_rule: str = "all of three"
) -> Simulation:
    """Simulate a cohort. RCB is a normal variable truncated at 0, which is pCR. Feature 0 is HER2 status.

    By `scenario`, dropping the anthracycline has no effect, adds 0.5 before truncation, or helps those with a
    high feature 3 and harms the rest. A plan that breaks the HER2 rules adds 0.5 too, and 1% receive one. In
    "frailty" it has no effect and no rule is broken, but patients who meet `frailty_rule` have 1.5 more
    RCB and receive it with probability 0.9 instead of 0.1.
    """
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(patients, features))
    her2 = rng.random(patients) < 0.35
    x[:, 0] = her2
    prognosis = 0.8 * x[:, 1] + 0.5 * x[:, 2]
    reduction_logit = -0.8 - 0.8 * x[:, 1] + 0.3 * x[:, 3]
    if scenario == "non-linear":
        prognosis += 0.4 * np.tanh(2 * x[:, 1]) + 0.3 * x[:, 2] * x[:, 4]
        reduction_logit += 0.3 * np.abs(x[:, 2]) - 0.25
    baseline = 1 - prognosis - 0.4 * her2
    if scenario == "frailty":
        frail = FRAILTY_RULES[frailty_rule](x)
        prognosis, reduction_logit = np.where(frail, -1.0, 1.0), logit(np.where(frail, 0.9, 0.1))
        baseline = 1 + 1.5 * frail
    cost: dict[Scenario, Floats] = {
        "frailty": np.zeros(patients),
        "no effect": np.zeros(patients),
        "no interaction": np.full(patients, 0.5),
        "interaction": 0.3 - x[:, 3],
        "non-linear": np.where(x[:, 3] > 0.3, -0.7, 0.7),
    }
    eligible = her2[:, None] == np.array([True, False, True, False])
    violation_rate = 0 if scenario == "frailty" else 0.01
    is_reduced = np.array([0, 0, 1, 1])
    mean = baseline[:, None] + cost[scenario][:, None] * is_reduced + 0.5 * ~eligible
    propensity = np.where(
        is_reduced, expit(reduction_logit)[:, None], expit(-reduction_logit)[:, None]
    ) * np.where(eligible, 1 - violation_rate, violation_rate)
    received = (rng.random((patients, 1)) > propensity.cumsum(axis=1)[:, :-1]).sum(axis=1)
    rcb = np.maximum(mean[np.arange(patients), received] + _NOISE * rng.normal(size=patients), 0)
    z = mean / _NOISE
    return Simulation(
        Cohort(
            PLANS,
            received,
            {"pcr": (rcb == 0) * 1.0, "rcb": rcb},
            x,
            ("her2_status", *(f"x{index}" for index in range(1, features))),
            eligible,
            {"positive": her2, "negative": ~her2},
            "her2_status",
        ),
        {"pcr": ndtr(-z), "rcb": mean * ndtr(z) + _NOISE * np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi)},
        propensity,
        np.where(her2, 0, 1),
        np.where(her2, 2, 3),
        prognosis,
    )
