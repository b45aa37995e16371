"""On-demand flows that adapt and compare encoders. Prefect receives only paths, options and loss curves."""

from pathlib import Path
from typing import Literal, cast
from uuid import UUID

from prefect import flow, task
from prefect.artifacts import create_markdown_artifact, create_progress_artifact, update_progress_artifact
from prefect.cache_policies import NO_CACHE

from caselock.errors import CaselockError
from caselock.flows.cluster import attach_cluster
from caselock.flows.redaction import redact_exceptions
from caselock.reports.adaptation import draw_loss_curve, format_headline, format_next_step
from caselock.schemas.adapt import Adaptation, AdaptSettings, Progress, Resources
from caselock.tasks.adaptation.adapt import adapt_in_study, resolve_encoder
from caselock.tasks.adaptation.compare_encoders import compare_encoders
from caselock.tasks.evidence import build_report_page, write_report
from caselock.tasks.study import Study


@flow(name="caselock-adapt", flow_run_name="adapt an encoder", persist_result=False)
def adapt(
    workspace: str,
    name: str = "adapter",
    encoder: str = "",
    settings: AdaptSettings | None = None,
    resources: Resources | None = None,
    restart: bool = False,
) -> str:
    """Adapt an encoder to the training cohort's slides, and return the adapter's path. A rerun resumes.

    Args:
        workspace: The workspace directory.
        name: The adapter's name in models/adapters.
        encoder: A preset, a hub repository or a directory. Default: the workspace's.
        settings: The LoRA and DINO settings.
        resources: The device and the number of processes.
        restart: Discard an unfinished run of that name.
    """
    return train_adapter(workspace, name, encoder, settings or AdaptSettings(), resources, restart)


@flow(name="caselock-compare-encoders", flow_run_name="compare encoders", persist_result=False)
def run_encoder_comparison(
    workspace: str,
    encoders: list[str] | None = None,
    endpoints: list[str] | None = None,
    cohorts: list[Literal["training", "calibration", "external"]] | None = None,
) -> str:
    """Compare encoders over the slide endpoints, and return the report's path.

    Args:
        workspace: The workspace directory.
        encoders: Presets, hub repositories, directories or adapters. A single adapter is compared with its
            base.
        endpoints: Default: all that read slides.
        cohorts: The cohorts to evaluate on. Default: training, or calibration if an encoder is an adapter.
    """
    return train_and_compare(workspace, encoders or [], endpoints or [], list(cohorts or []))


@task(name="train the adapter", cache_policy=NO_CACHE, persist_result=False)
def train_adapter(
    workspace: str,
    name: str,
    encoder: str,
    settings: AdaptSettings,
    resources: Resources | None,
    restart: bool,
) -> str:
    """Train the adapter `name` with progress artifacts, and return its path. A collapse fails the task."""
    bar, published_percent = cast(UUID, create_progress_artifact(0, description="Training")), -1

    def publish_progress(progress: Progress) -> None:
        nonlocal published_percent
        if (percent := 100 * progress.step // progress.steps) > published_percent:
            update_progress_artifact(bar, percent)
            if published_percent < 0 or percent // 2 > published_percent // 2:
                _publish_loss_curve(f"Step {progress.step:,} of {progress.steps:,}", progress)
            published_percent = percent

    def run_step(study: Study) -> Adaptation:
        adaptation = adapt_in_study(
            study,
            settings,
            resources or Resources(device=study.settings.compute.device),
            encoder=resolve_encoder(study, encoder) if encoder else None,
            out=study.workspace.adapters / f"{name.removesuffix('.safetensors')}.safetensors",
            restart=restart,
            on_progress=publish_progress,
        )
        assert adaptation is not None
        result, page = adaptation
        _publish_loss_curve(
            format_headline(result), result.progress, result.data_note or "", f"`reports/{page.name}`"
        )
        if result.progress.collapse:
            raise CaselockError(f"{format_headline(result)}\n{format_next_step(result)}")
        return result

    return str(redact_exceptions(workspace, run_step).adapter)


@task(name="train and compare", cache_policy=NO_CACHE, persist_result=False)
def train_and_compare(workspace: str, encoders: list[str], endpoints: list[str], cohorts: list[str]) -> str:
    """Compare `encoders`, publish the headline as an artifact, and return the report's path."""

    def run_step(study: Study) -> tuple[list[str], Path]:
        with attach_cluster(study) as cluster_study:
            report, page = compare_encoders(cluster_study, encoders, endpoints, cohorts)
        write_report(report, page)
        return [report.data_note or "", build_report_page(report).headline, f"`reports/{page.name}`"], page

    lines, page = redact_exceptions(workspace, run_step)
    create_markdown_artifact(
        "\n\n".join(filter(None, lines)), key="encoders", description="Encoders compared"
    )
    return str(page)


def _publish_loss_curve(title: str, progress: Progress, *paragraphs: str) -> None:
    curve = "\n".join(draw_loss_curve(progress, height=8))
    lines = [f"## {title}", f"Loss:\n\n```\n{curve}\n```" if curve else "", *paragraphs]
    create_markdown_artifact("\n\n".join(filter(None, lines)), key="adaptation", description=title)
