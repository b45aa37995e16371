"""Commands that ingest files, dismiss unmatched outcomes, merge patients and cancel cases."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

import click

from caselock.cli.output import (
    add_json_option,
    open_study,
    print_api_result,
)
from caselock.cli.paths import FILE
from caselock.schemas.layers import MATRIX_LAYERS

if TYPE_CHECKING:
    from caselock.schemas.records import Cohort

_BY = click.option("--by", required=True, metavar="NAME", help="The person responsible.")
_REASON = click.option("--reason", required=True, help="Why. Name no patient.")
_CASE_IDS = click.argument("case_ids", metavar="CASE_ID...", nargs=-1, required=True)


@contextmanager
def _prepare_ingestion(file: Path, validates: bool = True) -> Iterator[None]:
    """Let the worker of a running `serve` execute the command instead of the block, if it can.

    Otherwise, if the command `validates`, Great Expectations is imported on another core.
    """
    from caselock.cli.ingest_channel import forward_command

    context = click.get_current_context()
    if not context.meta.get("is_own_process"):
        yield
        return
    if (exit_status := forward_command(context.obj, file, sys.argv[1:])) is not None:
        context.exit(exit_status)
    from caselock.intake.expectations import validate_in_child_process

    with validate_in_child_process() if validates else nullcontext():
        yield


@click.group()
def ingest() -> None:
    """Validate and store a CSV, TSV, xlsx, Parquet or JSON Lines file."""


@ingest.command()
@click.argument("file", type=FILE)
@click.option(
    "--cohort",
    type=click.Choice(["training", "calibration", "external", "prospective"], case_sensitive=False),
    help="Default: prospective. Cases already stored keep their cohort.",
)
@click.option("--move", is_flag=True, help="Move cases that are stored in another cohort to this one.")
@click.option(
    "--correct-patient-ids",
    is_flag=True,
    help="Accept a changed patient_id as the correction of a mistyped one, instead of quarantining the row.",
)
@add_json_option
def cases(file: Path, cohort: Cohort | None, move: bool, correct_patient_ids: bool) -> None:
    """Cases: case_id, patient_id, accessioned_at and the scorer's inputs, in one file or several."""
    with _prepare_ingestion(file):
        print_api_result(
            open_study().ingest_cases(file, cohort, move=move, correct_patient_ids=correct_patient_ids)
        )


@ingest.command()
@click.argument("file", type=FILE)
@add_json_option
def outcomes(file: Path) -> None:
    """Reference labels: case_id, endpoint, label and reported_at."""
    with _prepare_ingestion(file):
        print_api_result(open_study().ingest_outcomes(file))


@ingest.command()
@click.argument("file", type=FILE)
@click.option("--layer", type=click.Choice(MATRIX_LAYERS, case_sensitive=False), required=True)
@add_json_option
def matrix(file: Path, layer: str) -> None:
    """An omics matrix, either way round, with each sample named by its case id."""
    with _prepare_ingestion(file, validates=False):
        print_api_result(open_study().ingest_matrix(file, layer))


@click.command("dismiss-outcomes")
@click.argument("outcome_ids", metavar="[OUTCOME_ID]...", type=int, nargs=-1)
@click.option("--all", "dismiss_all", is_flag=True, help="Close every stored outcome that matches no case.")
@_BY
@click.option("--reason", required=True, help="Why they will not match. Name no patient.")
@add_json_option
def dismiss_outcomes(outcome_ids: tuple[int, ...], dismiss_all: bool, by: str, reason: str) -> None:
    """Close outcomes that will never match a case. `export unmatched` lists their ids."""
    if dismiss_all == bool(outcome_ids):
        raise click.UsageError("Give either OUTCOME_ID... or --all.")
    print_api_result(open_study().dismiss_outcomes(outcome_ids or "all", by=by, reason=reason))


@click.command("merge-patients")
@click.argument("merged_id", metavar="OLD")
@click.argument("surviving_id", metavar="NEW")
@_BY
@_REASON
@add_json_option
def merge_patients(merged_id: str, surviving_id: str, by: str, reason: str) -> None:
    """Record that the patient id OLD is the patient NEW. It cannot be undone."""
    print_api_result(open_study().merge_patients(merged_id, surviving_id, by=by, reason=reason))


@click.command("cancel-case")
@_CASE_IDS
@_BY
@_REASON
@add_json_option
def cancel_case(case_ids: tuple[str, ...], by: str, reason: str) -> None:
    """Stop deciding and listing cases whose orders were cancelled."""
    print_api_result(open_study().cancel_case(case_ids, by=by, reason=reason))


@click.command("reinstate-case")
@_CASE_IDS
@_BY
@_REASON
@add_json_option
def reinstate_case(case_ids: tuple[str, ...], by: str, reason: str) -> None:
    """Undo a cancellation. The case is in review until it is sent again."""
    print_api_result(open_study().reinstate_case(case_ids, by=by, reason=reason))


def register_commands(root: click.Group) -> None:
    """Add this module's commands to `root` or to its groups."""
    for command in (merge_patients, cancel_case, reinstate_case):
        root.add_command(command)
