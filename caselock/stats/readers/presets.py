"""Simulation models by name."""

from collections.abc import Mapping
from typing import Any

from caselock.errors import CaselockError
from caselock.schemas.reader_models import Panel, RoeMetz, Task

# Accuracies and sizes are those that the BRAVE study reports. Its kappas imply almost no shared case
# difficulty.
BRAVE = Panel(
    difficulty=0.02,
    habit=0.05,
    typical=True,
    tasks=(
        Task(name="biopsy", junior_accuracy=0.826, senior_accuracy=0.942, ai_accuracy=0.999, seconds=120),
        Task(
            name="frozen",
            junior_accuracy=0.842,
            senior_accuracy=0.959,
            ai_accuracy=0.955,
            seconds=170,
            time_limit=600,
        ),
        Task(
            name="pcr", cases=39, junior_accuracy=0.823, senior_accuracy=0.918, ai_accuracy=0.878, seconds=225
        ),
    ),
)
PRESETS: dict[str, Panel | RoeMetz] = {"brave": BRAVE, "panel": Panel(), "roe-metz": RoeMetz()}


def make_model(preset: str, changes: Mapping[str, Any]) -> Panel | RoeMetz:
    """Return the model named `preset` with `changes` applied. A task setting applies to every task.

    Raises:
        CaselockError: The preset or a setting is unknown, or a value is invalid.
    """
    if preset not in PRESETS:
        raise CaselockError(f'There is no preset "{preset}". There are: {", ".join(PRESETS)}.')
    model = PRESETS[preset]
    values = model.model_dump() | dict(changes)
    if isinstance(model, Panel):
        task_changes = {name: values.pop(name) for name in changes if name in Task.model_fields}
        tasks = type(model).from_user(values, "settings").tasks
        values["tasks"] = [Task.from_user(task.model_dump() | task_changes, "settings") for task in tasks]
    return type(model).from_user(values, "settings")
