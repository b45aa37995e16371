"""Saving a model to one file, and loading it with every check."""

from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from caselock.errors import CaselockError, FileError, OptionError
from caselock.runtime.step_logging import log_step
from caselock.schemas.attribution import list_attributions
from caselock.schemas.saved_model import ModelDescription, ModelManifest, ModelOrigin
from caselock.scorers.protocol import Context, Scorer, Training
from caselock.storage.model_container import (
    FORMAT_VERSION,
    SUFFIX,
    Container,
    is_container,
    read_container,
    write_container,
)
from caselock.tasks.saved_models.adapter import ModelAdapter, create_adapter

_RECORDED_LIBRARIES = ("caselock", "numpy", "scipy", "scikit-learn", "lightgbm")


@dataclass(frozen=True)
class LoadedModel:
    """A verified model file at `path`."""

    path: Path
    description: ModelDescription
    adapter: ModelAdapter[Any]


def check_model_path(path: Path) -> None:
    """Raise `OptionError` if `path` does not end in `SUFFIX`, or is an existing file of another format."""
    if path.suffix.lower() != SUFFIX:
        raise OptionError(f"A model file's name ends in {SUFFIX}.\nName it {path.stem or 'model'}{SUFFIX}.")
    if path.exists() and not (path.is_file() and is_container(path)):
        raise OptionError(f"{path} exists, and is not a model file.\nChoose another name.")


@log_step("save model")
def save_model(path: Path, scorer: Scorer, training: Training, origin: ModelOrigin) -> ModelDescription:
    """Write a trained model to `path`, and return its description as read back from that file.

    Args:
        path: The file to write, which only its owner may read.
        scorer: The settings of a kind in `ADAPTERS`.
        training: The model store's file, and its held-out performance.
        origin: What it was trained on.

    Raises:
        CaselockError: `path` is not acceptable, or the model is too large.
    """
    check_model_path(path)
    adapter = create_adapter(scorer.model_dump(mode="json"), training.model_file).replace_weights(None)
    settings = adapter.scorer.model_dump(mode="json")
    manifest = ModelManifest(
        **dict(origin),
        # TabPFN's licence requires this prefix in the name of a model that is made with it.
        name=f"{'TabPFN ' * (settings['learner'] == 'tabpfn')}{settings['kind']} model",
        kind=settings["kind"],
        scorer=settings,
        description=training.description,
        measured_by=training.measured_by,
        cv_auc=training.cv_auc,
        c_index=training.c_index,
        gain=training.gain,
        saved_at=datetime.now(UTC),
        software={name: version(name) for name in _RECORDED_LIBRARIES},
    )
    write_container(path, Container(manifest.model_dump_json().encode(), adapter.model_file))
    return load_model(path).description


@log_step("load model")
def load_model(path: Path, weights: Path | None = None) -> LoadedModel:
    """Read and verify the model file `path`. No learner is fitted or imported yet.

    Args:
        path: The file.
        weights: TabPFN's weights, instead of the hub's or those beside the file. The model pins their digest.

    Raises:
        FileError: It is not a model file that this version can use.
        IntegrityError: It is truncated or changed.
    """
    container = read_container(path)
    try:
        manifest = ModelManifest.model_validate_json(container.manifest)
        adapter = create_adapter({**manifest.scorer, "kind": manifest.kind}, container.model_file)
        description = ModelDescription(
            **dict(manifest),
            format_version=FORMAT_VERSION,
            sha256=container.sha256,
            inputs=adapter.list_inputs(build_context(path)),
            contains_patient_data=adapter.contains_patient_data(),
            training_rows=adapter.count_training_rows(),
            attributions=list_attributions([manifest.scorer.get("learner")]),
        )
    except ValidationError, CaselockError, TypeError:  # their messages may quote a training patient's values
        raise FileError(
            f"{path.name} is intact, but does not hold a model that caselock {version('caselock')} can use.\n"
            "Upgrade caselock if a later version wrote it. Otherwise, save the model again."
        ) from None
    return LoadedModel(path, description, adapter.replace_weights(weights and weights.absolute()))


def build_context(
    path: Path, device: str = "auto", cache: Path | None = None, profiles: Path | None = None
) -> Context:
    """Return the context of the model file `path`, whose directory stands in for a workspace's root.

    `device`, `cache` and `profiles` are as in `Context`. Only scoring uses them.
    """
    directory = path.absolute().parent
    return Context(directory, directory, cache or directory, 0, device, None, None, False, profiles)
