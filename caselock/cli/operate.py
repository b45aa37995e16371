"""Commands that run flows."""

import os
import sys
from contextlib import nullcontext

import click

from caselock.cli.output import (
    add_json_option,
    open_study,
    print_api_result,
    print_progress,
    print_result,
)
from caselock.errors import CaselockError
from caselock.reports.terminal import Line

_port = click.option(
    "--port", type=click.IntRange(0, 65535), help="Of the Prefect UI. Default: 4200, or any free one."
)
_web_port = click.option(
    "--web-port", type=click.IntRange(0, 65535), help="Of the web application. Default: port under [web]."
)


@click.command()
@add_json_option
def run() -> None:
    """Run the Prefect flow once: inbox, validate, score, decide, report."""
    from caselock.deployments.server_process import prestart_server

    address_file = click.get_current_context().obj / "prefect" / "address"  # that of a running `serve`
    has_server = os.environ.get("PREFECT_API_URL") or address_file.exists()
    with nullcontext() if has_server else prestart_server():
        study = open_study()
        print_progress("Running the flow")
        print_api_result(study.run())


@click.command()
@_port
@_web_port
def serve(port: int | None, web_port: int | None) -> None:
    """Run the schedules, the web application and the interfaces until Ctrl-C."""
    from caselock.cli.ingest_worker import INGEST_WORKER
    from caselock.deployments import local
    from caselock.deployments.server import get_password_file

    study = open_study()

    def print_addresses(address: str, is_local: bool, web_url: str | None) -> None:
        schedule = study.settings.schedule
        lines: list[Line] = [
            f"Serving {study.workspace.root}. Ctrl-C stops it.",
            ("Prefect UI" if is_local else "Prefect server", address),
            *([("Password in", str(get_password_file(study.workspace)))] if is_local else []),
            ("Web application", web_url or "disabled"),
            ("Scoring", schedule.scoring or "on demand"),
            ("Monitoring", schedule.monitoring or "on demand"),
        ]
        print_result({"prefect_url": address, "web_url": web_url}, lines)

    print_progress("Starting")
    local.serve_deployments(
        study, port, print_addresses, web_port, [INGEST_WORKER] if sys.platform == "linux" else []
    )
    print_progress("Stopped")


@click.command()
@click.option("--pool", required=True, metavar="NAME", help="The work pool.")
@click.option("--scoring-pool", metavar="NAME", help="Another for scoring, such as one with a GPU.")
@add_json_option
def deploy(pool: str, scoring_pool: str | None) -> None:
    """Register the deployments with work pools of your own Prefect server."""
    from caselock.deployments.server import get_configured_url, use_configured_server

    study = open_study()
    if not get_configured_url():
        raise CaselockError("No Prefect server is configured.\nSet PREFECT_API_URL, or use `caselock serve`.")
    from caselock.deployments.definitions import deploy_to_pools

    with use_configured_server():
        names = deploy_to_pools(study, pool, scoring_pool)
    need = f"Each worker needs caselock installed, and the workspace at {study.workspace.root}"
    print_result({"deployments": names}, [*(f"Deployed {name}" for name in names), need])


@click.command()
@_port
@_web_port
def systemd(port: int | None, web_port: int | None) -> None:
    """Print a systemd unit that keeps `serve` running."""
    from caselock.deployments.systemd import build_unit

    study = open_study()
    tables = (study.settings.web, study.settings.hl7, study.settings.dicom and study.settings.dicom.receiver)
    other_ports = [getattr(table, "port", None) for table in tables]
    click.echo(build_unit(study.workspace, port, web_port, *other_ports), nl=False)
