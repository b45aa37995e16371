"""Report an adaptation as a page, and as text for a terminal or the Prefect UI."""

import numpy as np

from caselock.reports.formats import format_count, format_percent
from caselock.reports.page import Chart, Facts, Page, Panels, Series
from caselock.schemas.adapt import COLLAPSE_LIMITS, Adaptation, Progress

_BLOCKS = " ▁▂▃▄▅▆▇█"
_TARGETS = {"query-value": "the query and value projections", "qkv-proj": "all of qkv and proj"}


def draw_loss_curve(progress: Progress, width: int = 50, height: int = 5) -> list[str]:
    """Return the loss curve as `height` rows of up to `width` block characters, or none if it has one point.

    If there are several rows, the first and the last end with the maximum and the minimum loss.
    """
    losses = [check.loss for check in progress.checks]
    if len(losses) < 2:
        return []
    values = np.array([part.mean() for part in np.array_split(losses, min(width, len(losses)))])
    eighths = np.rint(1 + (values - values.min()) / (np.ptp(values) or 1) * (8 * height - 1)).astype(int)
    columns = eighths.repeat(width // len(values))
    rows = ["".join(_BLOCKS[n] for n in (columns - 8 * row).clip(0, 8)) for row in reversed(range(height))]
    if height > 1:
        rows[0], rows[-1] = f"{rows[0]} {values.max():.3f}", f"{rows[-1]} {values.min():.3f}"
    return rows


def format_headline(result: Adaptation) -> str:
    """Summarise `result` in one sentence."""
    progress = result.progress
    if progress.collapse:
        return f"Training collapsed at step {progress.step:,} of {progress.steps:,}: {progress.collapse}."
    return (
        f"Adapted {result.base.name} on {format_count(result.tiles, 'tile')} of "
        f"{format_count(result.slides, 'slide')}, in {format_count(progress.steps, 'step')}."
    )


def format_next_step(result: Adaptation) -> str:
    """Return what the user should do after `result`."""
    if result.progress.collapse:
        return "No adapter was written. Run again with a lower --learning-rate or a larger --batch."
    return "A falling loss does not show that it helps: `caselock slides compare` does that."


def list_facts(result: Adaptation) -> list[tuple[str, str]]:
    """Return the labelled facts of `result`: exclusions, adapter, licence, loss and time."""
    settings, progress = result.settings, result.progress
    lines = [("Left out", f"{number:,}: {cause}.") for cause, number in result.left_out.items()]
    if result.adapter:
        lines += [
            ("Adapter", result.adapter),
            ("Digest", str(result.digest)),
            ("LoRA", f"{result.weights:,} weights, the {settings.keep}'s, on {_TARGETS[settings.targets]}"),
        ]
    lines.append(("Base's licence", result.licence))
    if checks := progress.checks:
        lines.append(("Loss", f"{checks[0].loss:.3f} at step {checks[0].step:,}, {checks[-1].loss:.3f} last"))
    resumed = f", resumed from step {progress.resumed_from:,}" if progress.resumed_from else ""
    waiting = format_percent(progress.waiting_s / progress.seconds)
    return [*lines, ("Time", f"{progress.seconds:,.0f} s, {waiting} of it waiting for data{resumed}")]


def build_page(result: Adaptation) -> Page:
    """Build the report page of `result`, with its loss and collapse charts."""
    settings, checks = result.settings, result.progress.checks
    steps = [check.step for check in checks]
    loss = Series("", steps, [check.loss for check in checks], "line" if len(steps) > 1 else "points")
    metrics = [
        Series(name.capitalize(), [0, *steps], [1, *(getattr(check, name) for check in checks)])
        for name in COLLAPSE_LIMITS
    ]
    metrics.append(Series("", (0, result.progress.step), (0, 0), "reference"))
    charts = [
        Chart("loss", "The mean loss between checks.", "Step", "Loss", [loss], None, None),
        Chart(
            "collapse",
            "Three signs of collapse, which would take one of them towards 0.",
            "Step",
            "Against the start",
            metrics,
            None,
            None,
        ),
    ]
    limits = ", ".join(f"{name} {minimum:g}" for name, (minimum, _) in COLLAPSE_LIMITS.items())
    return Page(
        title="Encoder adaptation",
        headline=format_headline(result),
        sentences=[format_next_step(result).replace("`", "")],
        sections={"Training": [Panels(charts)] if checks else [], "The run": [Facts(list_facts(result))]},
        method=[
            f"The base is frozen. LoRA of rank {settings.rank} and alpha {settings.alpha:g} is trained by "
            f"DINO on 2 global and {settings.local_views} local views of each tile, {settings.batch:,} tiles "
            f"a step, with AdamW at up to {settings.learning_rate:g}, in {settings.precision}. The teacher's "
            f"momentum is {settings.momentum:g}.",
            "Fixed tiles are watched for the spread of their features, for those features' effective number "
            "of dimensions, and for the information that the teacher's answer holds about the tile. The run "
            f"stops if one falls below its limit: {limits}.",
        ],
    )


def render_adaptation(result: Adaptation) -> str:
    """Render `result` as HTML."""
    from caselock.reports.frame import render_template

    origin = {"source": result.source, "ledger": None, "data_note": result.data_note}
    return render_template("page.html", report=origin, page=build_page(result), account=[])
