"""The SHAP summary plot."""

from collections.abc import Sequence

import numpy as np
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure

from caselock.reports.figures.axes import create_axes
from caselock.reports.figures.style import BLUE, MUTED, ORANGE, RULE, SMALL_FONT
from caselock.reports.formats import shorten_label
from caselock.schemas.response import FeatureEffect

_SHADES = LinearSegmentedColormap.from_list("", [BLUE, "#c5cad1", ORANGE], N=7)


def draw_shap_summary(effects: Sequence[FeatureEffect]) -> Figure:
    """Draw a row of SHAP values for each of `effects`. Names go above the rows, to use the full width."""
    height = 0.85 + 0.4 * len(effects)
    figure, axes = create_axes(height)
    figure.subplots_adjust(left=0.04, right=0.96, top=1 - 0.25 / height)
    shap, scores = (
        np.array([getattr(effect, name) for effect in effects]) for name in ("shap", "normal_scores")
    )
    rows = np.arange(len(effects))[:, None] + np.random.default_rng(0).uniform(-0.18, 0.18, shap.shape)
    # One marker series for each shade renders faster, and to a smaller SVG, than a colour for each point.
    shades = np.rint(2 * scores + 3).clip(0, 6)
    for shade in (3, 2, 4, 1, 5, 0, 6):
        label = {0: "Low value", 6: "High value"}.get(shade)
        has_shade = shades == shade
        axes.plot(
            shap[has_shade],
            rows[has_shade],
            "o",
            color=_SHADES(shade),
            markersize=3,
            markeredgewidth=0,
            label=label,
        )
    axes.axvline(0, color=MUTED, linewidth=0.8, alpha=0.4, zorder=1)
    for row_index, effect in enumerate(effects):
        name = shorten_label(effect.feature, 50)
        axes.axhline(row_index + 0.33, color=RULE, linewidth=0.8)
        axes.text(0, row_index - 0.32, name, transform=axes.get_yaxis_transform(), fontsize=SMALL_FONT)
    axes.set(ylim=(len(effects) - 0.67, -0.7), yticks=[], xlabel="SHAP value: towards response, in log odds")
    axes.grid(False)
    axes.spines["left"].set_visible(False)
    figure.legend(loc="upper right", ncols=2, handletextpad=0, borderaxespad=0.1, markerscale=1.6)
    return figure
