"""The overlap and balance plots."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from caselock.reports.figures.axes import create_axes
from caselock.reports.figures.style import BLUE, MUTED
from caselock.reports.formats import shorten_label
from caselock.schemas.policy import Balance, Following, Outcome, Overlap

BALANCE_THRESHOLD = 0.1


def plot_overlap(counts: Overlap, runs: int) -> Figure:
    """Plot mirrored propensity histograms of followers and others, with `counts` averaged over `runs`."""
    figure, axes = create_axes()
    edges = np.array(counts.edges)
    for label, heights, colour, sign in (
        ("Followed", counts.following, BLUE, 1),
        ("Did not follow", counts.not_following, MUTED, -1),
    ):
        axes.bar(
            edges[:-1],
            sign * np.array(heights) / runs,
            np.diff(edges) * 0.9,
            align="edge",
            color=colour,
            label=label,
        )
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{abs(value):g}"))
    axes.set(xlim=(0, 1), xlabel="Chance of receiving the recommended plan", ylabel="Patients")
    axes.legend()
    return figure


def plot_balance(features: Sequence[Balance]) -> Figure:
    """Plot the standardised difference of each of `features`, before and after weighting."""
    figure, axes = create_axes()
    figure.subplots_adjust(left=0.4, top=0.91)
    rows = range(len(features))
    axes.axvspan(-BALANCE_THRESHOLD, BALANCE_THRESHOLD, color=MUTED, alpha=0.12, linewidth=0)
    axes.plot(
        [feature.unweighted for feature in features],
        rows,
        "o",
        color=MUTED,
        fillstyle="none",
        label="As treated",
    )
    axes.plot(
        [feature.weighted for feature in features], rows, "o", color=BLUE, markersize=4.5, label="Weighted"
    )
    axes.set_yticks(rows, [shorten_label(feature.feature, 20) for feature in features])
    axes.set(ylim=(len(features) - 0.4, -0.6), xlabel="Difference, in standard deviations")
    axes.legend(ncols=2, loc="lower center", bbox_to_anchor=(0.5, 0.98))
    return figure


def plot_following(learners: Mapping[str, Following], outcome: Outcome) -> Figure:
    """Plot the mean `outcome` of the patients who did and did not follow each of `learners`."""
    figure, axes = create_axes(1 + 0.28 * len(learners))
    figure.subplots_adjust(left=0.36, top=1 - 0.3 / figure.get_figheight())
    scale = 100 if outcome == "pcr" else 1
    for name, label, colour, offset in (
        ("following", "Followed", BLUE, -0.15),
        ("not_following", "Did not follow", MUTED, 0.15),
    ):
        means = [getattr(getattr(groups, name), outcome) for groups in learners.values()]
        points, lower, upper = scale * np.array([(m.estimate, m.lower, m.upper) for m in means], np.float64).T
        rows = np.arange(len(learners)) + offset
        axes.hlines(rows, lower, upper, color=colour, linewidth=1.2)
        axes.plot(points, rows, "o", color=colour, markersize=4.5, label=label)
    axes.set_yticks(range(len(learners)), list(learners))
    axes.set(ylim=(len(learners) - 0.5, -0.5), xlabel="pCR rate, %" if outcome == "pcr" else "Mean RCB score")
    axes.legend(ncols=2, loc="lower center", bbox_to_anchor=(0.5, 0.98))
    return figure
