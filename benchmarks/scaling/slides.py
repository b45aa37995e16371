"""Generated slides and a very small transformer, so that the times are caselock's and not an encoder's.

`python -m benchmarks slides` times real encoders. The study's jobs each need the one before.
"""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.scaling.job import Job, build_command_job, build_python_job
from benchmarks.slide_files import BLOCK_PX, write_large_slide
from caselock.demos.slide_data import write_untrained_encoder
from caselock.schemas.records import Cohort
from caselock.slides.generated import NOTE, draw_slide
from caselock.slides.pyramid import write_pyramid
from caselock.tasks.ingest_cases import ingest_cases
from caselock.tasks.ingestion.outcomes import ingest_outcomes
from caselock.tasks.study import Study

_SETTINGS = """\
intake = { undated = true, settle_seconds = 0 }

[endpoints.malignancy]
targets = { npv = 1.0, method = "empirical" }
scorer = { kind = "slides", encoder.folder = "encoder", training.max_epochs = 5 }
"""
_SMALL_VIT = {
    "architecture": "vit_tiny_patch16_224",
    "model_args": {"img_size": 96, "patch_size": 32, "embed_dim": 48, "depth": 2},
}
_SMALL_DINO = {"batch": 8, "local_views": 2, "prototypes": 256, "head_width": 64}
_FLOW = """
from caselock.cli import tune_garbage_collector; tune_garbage_collector()
from caselock.deployments.server import start_local_server
from caselock.flows.adapt import adapt, run_encoder_comparison
from caselock.tasks.study import Study
with start_local_server(Study.open("study").workspace):
    {}
"""


def jobs(directory: Path, scale: int) -> Iterator[Job]:
    """Yield the slide commands to time in `directory`, with inputs `scale` times the base size."""
    study = Study.create(directory / "study", _SETTINGS)
    write_untrained_encoder(study.workspace.root / "encoder", model=_SMALL_VIT)
    if scale == 1:  # its time does not depend on scale
        yield build_command_job("slides encoders", "the presets")
    write_large_slide(directory / "large.svs", 0.5, 10 * BLOCK_PX, (scale, 2))
    size = f"{450 * scale:,} tiles, 38,400 px"
    yield build_command_job("slides info", size, "large.svs")
    yield build_command_job("slides embed", size, "large.svs --encoder study/encoder")
    yield from _generate_study_jobs(study, scale)


def _generate_study_jobs(study: Study, scale: int) -> Iterator[Job]:
    drawings = [draw_slide(seed, 0.4 * (seed % 2), size_px=768).image for seed in range(8)]

    def add_cohort(cohort: Cohort, count: int) -> str:
        rows = ["case_id,patient_id,slides,label"]
        for number in range(count):
            name = f"{cohort}-{number}-of-{count}"
            # The note gives each file a distinct digest.
            path, image = study.context.files / f"{name}.tif", drawings[number % len(drawings)]
            write_pyramid(path, image, 0.5, note=f"{NOTE}, {name}")
            rows.append(f"{name},{name},{path.name},{number % 2}")
        (table := study.workspace.root / "cases.csv").write_text("\n".join(rows))
        ingest_cases(study, table, cohort)
        if cohort != "prospective":
            ingest_outcomes(study, table)
        return f"{count:,} slides of 9 tiles"

    training, calibration = add_cohort("training", 20 * scale), add_cohort("calibration", 10 * scale)
    yield build_command_job("train", f"{training}, 5 epochs", "malignancy", "study")
    yield build_command_job("lock", calibration, "malignancy --by benchmark", "study")

    dino = _SMALL_DINO | {"steps": 10 * scale}
    options = " ".join(f"--{name.replace('_', '-')}={value}" for name, value in dino.items())
    adapting, comparing = f"{20 * scale} slides, {dino['steps']} steps of 8", f"{30 * scale} slides"
    yield build_command_job("slides adapt", adapting, options, "study")
    yield build_command_job("slides compare", f"{comparing}, one encoder new", "adapter.safetensors", "study")
    yield build_python_job("flow adapt", adapting, _FLOW.format(f"adapt('study', 'again', settings={dino})"))
    compare = "run_encoder_comparison('study', ['adapter.safetensors'])"
    yield build_python_job("flow encoder_comparison", f"{comparing}, all embedded", _FLOW.format(compare))

    yield build_command_job("score", add_cohort("prospective", 5 * scale), "", "study")
    case = f"prospective-1-of-{5 * scale}"
    yield build_command_job("export heatmaps", f"one case of {5 * scale}", f"{case} heatmaps", "study")
    yield build_command_job("run", add_cohort("prospective", 4 * scale), "", "study")
