"""Train an adapter from slide files."""

import math
import shutil
from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

import torch

from caselock.errors import CaselockError
from caselock.runtime.step_logging import log_step
from caselock.schemas.adapt import Adaptation, AdaptSettings, OnProgress, Progress, Provenance, Resources
from caselock.schemas.slides import EncoderSettings, Tiling
from caselock.slides.adapt.job import Job
from caselock.slides.adapt.launch import launch_processes
from caselock.slides.adapt.process_group import get_rank_and_size, join_process_group
from caselock.slides.adapt.samples import ScannedSlide, sample_slides
from caselock.slides.encoders import compute_encoder_digest
from caselock.slides.inference.adapters import Adapter
from caselock.slides.inference.devices import choose_device
from caselock.slides.inference.model_files import find_model, find_preset
from caselock.slides.inference.networks import create_backbone, read_encoder_config

_MIN_TILE_COUNT = 16
# After this many time constants, 5% of the teacher's initial weights remain.
_TEACHER_TIME_CONSTANTS = 3
_DEFAULT_SETTINGS, _TILING, _ONE_PROCESS = AdaptSettings(), Tiling(), Resources()


@log_step("adapt encoder", "slides", "progress.step", "progress.steps")
def adapt_encoder(
    slides: Sequence[Path | str | ScannedSlide],
    encoder: EncoderSettings,
    out: Path | str,
    settings: AdaptSettings = _DEFAULT_SETTINGS,
    tiling: Tiling = _TILING,
    resources: Resources = _ONE_PROCESS,
    *,
    cache: Path | None = None,
    restart: bool = False,
    left_out: Mapping[str, int] | None = None,
    data_note: str | None = None,
    progress: bool = False,
    on_progress: OnProgress | None = None,
) -> Adaptation | None:
    """Train a LoRA adapter on `slides` with DINO. A repeated call resumes an interrupted run.

    It has no workspace, and so cannot know which patients are held out. In a study, call `adapt_in_study`.

    Args:
        slides: Paths, or pairs of a path and its microns per pixel.
        encoder: The base encoder, which must be a plain vision transformer.
        out: The safetensors file to write. It must not exist.
        settings: The LoRA and DINO settings.
        tiling: The size and resolution of the tiles.
        resources: The device, process count and micro-batch size.
        cache: The directory for sampled tiles. If None, they are stored next to `out` until the run ends.
        restart: Discard the checkpoint of an unfinished run.
        left_out: The numbers of slides that the caller excluded, by cause, for the adapter's record.
        data_note: Overrides the slides' data notes.
        progress: Show a progress bar while sampling.
        on_progress: Called after each training step.

    Returns:
        The result, whose `adapter` is None after a collapse. Under torchrun, every rank but 0 returns None.

    Raises:
        CaselockError: If `out` exists, the encoder cannot be adapted, there are too few tiles, or a
            checkpoint belongs to another run.
    """
    out, (rank, size) = Path(out).resolve(), get_rank_and_size()
    if not EncoderSettings(name=out.name).is_adapter:
        raise CaselockError("An adapter is a safetensors file.\nEnd its name with .safetensors.")
    if out.exists():
        raise CaselockError(f"{out} exists, and a lock may depend on it.\nGive the new adapter another name.")
    if size > 1 and resources.processes > 1:
        raise CaselockError("torchrun has already started the processes.\nLeave out --processes.")
    device = choose_device(resources.device)
    base, digest, licence = _describe_base(encoder)
    _, preset = find_preset(encoder)
    tiling = tiling.apply_default_size(preset.tile_px if preset else None)
    work_directory = cache / "adapt" / out.name if cache else out.with_name(f".{out.stem}.work")
    for directory in (out.parent, work_directory):
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)

    scanned = [slide if isinstance(slide, tuple) else (Path(slide), None) for slide in slides]
    start = rank * len(scanned) // size  # so that processes sample different slides at a time
    samples, unusable = sample_slides(
        scanned[start:] + scanned[:start], tiling, settings, cache or work_directory, progress and not rank
    )
    unusable, tiles = unusable + Counter(left_out or {}), sum(sample.tiles for sample in samples)
    if tiles < _MIN_TILE_COUNT:
        causes = "".join(f"\nLeft out {number:,}: {cause}." for cause, number in unusable.most_common(5))
        raise CaselockError(
            f"Adapting needs {_MIN_TILE_COUNT} tiles, and there are {tiles}. Add slides.{causes}"
        )
    notes = [data_note] if data_note else sorted({sample.data_note for sample in samples if sample.data_note})
    provenance = Provenance(
        base=base,
        base_digest=digest,
        licence=licence,
        settings=_resolve_settings(settings, tiles, device, max(size, resources.processes)),
        tiling=tiling,
        slides=tuple(sample.slide_digest for sample in samples),
        tiles=tiles,
        left_out=unusable,
        data_note="; ".join(notes) or None,
        software={name: version(name) for name in ("caselock", "torch", "timm", "peft", "lightly")},
        started_at=datetime.now(UTC),
    )
    job = Job(
        provenance=provenance, samples=tuple(samples), resources=resources, adapter=out, work=work_directory
    )
    if restart:
        job.checkpoint.unlink(missing_ok=True)
    final_progress = _run_job(job, on_progress or (lambda _: None))
    if rank:
        return None
    shutil.rmtree(work_directory, ignore_errors=True)
    adapter = None if final_progress.collapse else Adapter.read(out)
    return Adaptation(
        source=out.name,
        adapter=str(out) if adapter else None,
        digest=adapter.compute_digest(digest) if adapter else None,
        weights=sum(weight.numel() for weight in adapter.weights.values()) if adapter else 0,
        slides=len(samples),
        progress=final_progress,
        **provenance.model_dump(exclude={"slides"}),
    )


def _describe_base(encoder: EncoderSettings) -> tuple[EncoderSettings, str, str]:
    if encoder.is_adapter:
        raise CaselockError(f"{encoder.name} is already an adapter.\nName its base with --encoder.")
    files = find_model(encoder)
    config = read_encoder_config(files, encoder.pooling)
    with torch.device("meta"):
        backbone = create_backbone(config)
    if type(backbone).__name__ != "VisionTransformer" or type(backbone.blocks[0]).__name__ != "Block":
        raise CaselockError(
            f"{files.name} is not a plain vision transformer, so it cannot be adapted.\n"
            "Name one with --encoder: a preset, or facebook/dinov2-small for a trial."
        )
    directory = str(files.directory.resolve()) if encoder.folder else None
    base = EncoderSettings(
        name=files.name, folder=directory, revision=encoder.revision, pooling=encoder.pooling
    )
    return base, compute_encoder_digest(files, config), files.licence


def _resolve_settings(
    settings: AdaptSettings, tiles: int, device: torch.device, processes: int
) -> AdaptSettings:
    batch = min(settings.batch, tiles)
    if batch < processes:
        raise CaselockError(f"A batch of {batch} cannot be shared by {processes} processes.\nRaise --batch.")
    steps = settings.steps or math.ceil(settings.epochs * tiles / batch)
    automatic = {
        "precision": "float16" if device.type == "cuda" else "float32",
        "keep": "teacher" if steps * (1 - settings.momentum) >= _TEACHER_TIME_CONSTANTS else "student",
    }
    chosen = {name: value for name, value in automatic.items() if getattr(settings, name) == "auto"}
    return settings.model_copy(
        update={"batch": batch, "steps": steps, "epochs": steps * batch / tiles} | chosen
    )


def _run_job(job: Job, on_progress: OnProgress) -> Progress:
    if job.resources.processes > 1:
        return launch_processes(job, on_progress)
    from caselock.slides.adapt.training import train_adapter

    with join_process_group(job.resources.device) as group:
        return train_adapter(job, group, on_progress)
