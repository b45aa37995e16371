"""A reader study of simulated slides that a visitor can take in five minutes."""

from typing import Any

import numpy as np

from caselock.schemas.reading import Assumptions, ReadingProtocol, ReadingTask
from caselock.stats.readers.table import SIMULATED_PREFIX
from caselock.tasks.reading.drafts import create_draft
from caselock.tasks.reading.locking import lock_protocol
from caselock.tasks.reading.rehearsal import submit_simulated_answers
from caselock.tasks.study import Study

NAME = "five-minute-study"
_CASE_COUNT = 8
_TILE_PX = 96
_INSTRUCTIONS = (
    "The slides are drawings, and the AI's results are simulated. A tumour is a patch of crowded, large, "
    "dark nuclei. The small rings are normal ducts. The AI is not always right."
)


def add_reader_study(study: Study, reader_account: str) -> str:
    """Add a locked study to `study`, in which `reader_account` is the only reader still to read.

    It is a crossover of eight cases without a washout. Five simulated readers have finished it, so that
    closing it gives a complete report. The account must exist, with the role reader.

    Returns:
        The study's name.
    """
    tumour_fractions = (0, 0.2, 0, 0.04, 0, 0.1, 0, 0.02, 0)
    rows = [
        write_case(study, number, fraction, is_ai_right=number not in (2, 7))
        for number, fraction in enumerate(tumour_fractions)
    ]
    task = ReadingTask(
        name="Biopsy",
        question="Is this biopsy benign or malignant?",
        classes=("Benign", "Malignant"),
        cases=_CASE_COUNT,
        practice_cases=1,
        time_limit_s=60,
    )
    colleagues = {f"{SIMULATED_PREFIX}reader-{n}": "senior" if n % 2 else "junior" for n in range(1, 6)}
    protocol = ReadingProtocol(
        title="Five-minute study",
        instructions=_INSTRUCTIONS,
        washout_days=0,
        assumptions=Assumptions(junior_accuracy=0.75, senior_accuracy=0.85, seconds=10),
        tasks=(task,),
        readers={reader_account: "junior", **colleagues},
    )
    create_draft(study.workspace, NAME, protocol, {task.name: rows})
    lock_protocol(study, NAME, "caselock demo", seed=0)
    submit_simulated_answers(study, NAME)
    return NAME


def write_case(
    study: Study, number: int, tumour_fraction: float, is_ai_right: bool = True, size_px: int = 1536
) -> dict[str, Any]:
    """Write the simulated slide and heatmap of case `number` to `study`, and return its case-table row.

    Args:
        study: The workspace.
        number: The case's number, which is also its seed.
        tumour_fraction: The fraction of the tissue that is tumour.
        is_ai_right: Whether the simulated AI's decision equals the truth.
        size_px: The side of the slide.
    """
    from caselock.slides.generated import generate_slide
    from caselock.slides.mil.heatmaps import TileMap, format_geojson

    stem, random = f"reader-study/RS{number:04}", np.random.default_rng(number)
    (study.context.files / stem).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    slide = generate_slide(
        study.context.files / f"{stem}.tif", 9_000 + number, tumour_fraction, size_px=size_px
    )
    side = size_px // _TILE_PX
    tissue, tumour = (
        mask[: side * _TILE_PX, : side * _TILE_PX].reshape(side, _TILE_PX, side, _TILE_PX).mean((1, 3))
        for mask in (slide.tissue, slide.tumour)
    )
    rows, columns = np.nonzero(tissue > 0.3)
    levels = np.maximum(
        is_ai_right * tumour[rows, columns] * random.uniform(0.6, 1, rows.size),
        0.5 * random.random(rows.size) ** 4,
    )
    tiles = TileMap(np.column_stack([columns, rows]) * _TILE_PX, _TILE_PX, levels / levels.sum(), levels)
    (study.context.files / f"{stem}.geojson").write_text(format_geojson(tiles, [f"{stem}.tif"]))
    certainty = random.uniform(0.82, 0.99) if is_ai_right else random.uniform(0.55, 0.7)
    return {
        "case_id": f"RS{number:04}",
        "patient_id": f"RSP{number:04}",
        "truth": "malignant" if tumour_fraction else "benign",
        "slides": f"{stem}.tif",
        "heatmaps": f"{stem}.geojson",
        "ai_score": float(certainty if bool(tumour_fraction) == is_ai_right else 1 - certainty),
    }
