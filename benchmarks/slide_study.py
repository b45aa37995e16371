"""From a slide study's waiting cases to decisions and heatmaps, through the command and the flow."""

import csv
import hashlib
import json
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.timing import (
    CASELOCK,
    Row,
    Run,
    build_row,
    exclude_startup_time,
    require_agreement,
    run_module,
    run_process,
)

_SETTINGS = """\
intake = { undated = true, settle_seconds = 0 }

[endpoints.malignancy]
targets = { npv = 1.0, method = "empirical" }
scorer = { kind = "slides", encoder.name = "timm/resnet18.a1_in1k" }
"""
_DEVELOPMENT_CASES = 28


def slide_study(scratch: Path, rows: int) -> Iterator[Row]:
    """Compare with a script of CLAM's loop and the same model, which keeps no record and draws no heatmap."""
    yield from time_slide_cases(scratch / "slides", max(rows // 250_000, 1))
    yield from time_feature_file_cases(scratch / "features", rows)


def time_slide_cases(slides: Path, count: int) -> Iterator[Row]:
    """Time the command and the flow on `count` slides, in a new workspace in `slides`."""
    run_module("slide_study", "prepare_workspace", slides, "tif", count)
    loop, command = run_module("slide_study", "score_by_loop", slides), _run_in_copy(slides, "score")
    yield build_row(f"{count} x 225 tiles, command", [command], [loop])
    _require_close(slides.with_name("copy"), loop, 0.05)  # the loop is in float32, and x86 CPUs use int8
    flow = _run_in_copy(slides, "run")
    require_agreement(flow.json["scoring"], command.json)
    yield build_row(f"{count} x 225 tiles, flow", [flow], [loop])


def time_feature_file_cases(features: Path, rows: int) -> Iterator[Row]:
    """Time the command on `rows` / 10,000 and `rows` / 1,000 feature files, in a workspace in `features`."""
    for count in (max(rows // 10_000, 1), max(rows // 1_000, 1)):
        shutil.rmtree(features, ignore_errors=True)
        run_module("slide_study", "prepare_workspace", features, "h5", count)
        loop, command = run_module("slide_study", "score_by_loop", features), _run_in_copy(features, "score")
        _require_close(features.with_name("copy"), loop, 1e-5)
        yield build_row(f"{count:,} feature files, command", [command], [loop])
    bound = exclude_startup_time(run_module("slide_study", "time_lower_bound", features))
    yield build_row(f"{count:,} feature files, SHA-256 and products alone", [bound], [loop])


def _run_in_copy(workspace: Path, command: str) -> Run:
    copy = workspace.with_name("copy")
    shutil.rmtree(copy, ignore_errors=True)
    return run_process(CASELOCK, "-w", shutil.copytree(workspace, copy), command, "--json")


def _require_close(workspace: Path, loop: Run, tolerance: float) -> None:
    require_agreement(len(list(workspace.glob("heatmaps/*/slide-1.png"))), len(loop.json))
    run_process(CASELOCK, "-w", workspace, "export", "decisions", workspace / "decisions.csv")
    with (workspace / "decisions.csv").open() as file:
        ours = {decision["case_id"]: float(decision["score"]) for decision in csv.DictReader(file)}
    require_agreement(
        {case: abs(score - loop.json[case]) < tolerance for case, score in ours.items()},
        dict.fromkeys(loop.json, True),
    )


def prepare_workspace(directory: str, kind: str, count: str) -> None:
    """Create a locked workspace in `directory`, with `count` undecided cases of file type `kind`."""
    import numpy as np

    from benchmarks.slide_files import BLOCK_PX, write_large_slide
    from caselock.slides.formats.features import Features, write_features
    from caselock.slides.generated import generate_slide
    from caselock.tasks.ingest_cases import ingest_cases
    from caselock.tasks.ingestion.outcomes import ingest_outcomes
    from caselock.tasks.locking.lock import lock_endpoint
    from caselock.tasks.locking.train import train_model
    from caselock.tasks.study import Study

    study, random = Study.create(directory, _SETTINGS), np.random.default_rng(0)
    for number in range(_DEVELOPMENT_CASES + int(count)):
        path = study.context.files / f"{number}.{kind}"
        if kind == "h5":
            values = random.standard_normal((500, 768), np.float32)
            values[:50, :50] += 3 * (number % 2)
            write_features(path, Features(values, 256 * np.argwhere(np.ones((20, 25))), 256))
        elif number < _DEVELOPMENT_CASES:
            generate_slide(path, number, 0.4 * (number % 2), size_px=1024)
        else:
            write_large_slide(path, 0.5, 6 * BLOCK_PX + number, (1, 1))

    def write_case_table(numbers: range) -> Path:
        lines = [f"{number},{number},{number}.{kind},{number % 2}" for number in numbers]
        (file := study.workspace.root / f"{numbers.start}.csv").write_text(
            "\n".join(["case_id,patient_id,slides,label", *lines])
        )
        return file

    ingest_cases(study, write_case_table(range(20)), "training")
    ingest_cases(study, write_case_table(range(20, _DEVELOPMENT_CASES)), "calibration")
    ingest_outcomes(study, write_case_table(range(_DEVELOPMENT_CASES)))
    train_model(study, "malignancy")
    lock_endpoint(study, "malignancy", "benchmark")
    ingest_cases(study, write_case_table(range(_DEVELOPMENT_CASES, _DEVELOPMENT_CASES + int(count))))


def score_by_loop(directory: str) -> None:
    """Score the undecided cases in the workspace `directory` with the loop, and print JSON."""
    import h5py
    import torch

    from caselock.slides.mil.model import MilModel
    from caselock.slides.mil.network import AttentionMil

    [model_file] = Path(directory, "models").iterdir()
    model = MilModel.from_bytes(model_file.read_bytes())
    network = AttentionMil(model.width, 2).eval()
    network.load_state_dict({name: torch.tensor(weight) for name, weight in model.networks[0].items()})
    paths = [path for path in Path(directory, "slides").iterdir() if int(path.stem) >= _DEVELOPMENT_CASES]
    from_files = (torch.from_numpy(h5py.File(path)["features"][:]) for path in paths)
    with torch.inference_mode():
        bags = from_files if paths[0].suffix == ".h5" else _embed_slides(paths)
        scores = [network(bag)[0].softmax(0)[1].item() for bag in bags]
    print(json.dumps({path.stem: score for path, score in zip(paths, scores, strict=True)}))


def time_lower_bound(directory: str) -> None:
    """Time only the hashing and the two matrix products of each undecided feature file, on every core.

    No start-up, parsing, record or heatmap is included, so no scorer that hashes its files can be faster.
    """
    import numpy as np

    from caselock.runtime.allocator import retain_freed_memory
    from caselock.runtime.blas_threads import use_one_blas_thread
    from caselock.runtime.threads import map_in_threads
    from caselock.slides.formats.features import read_features
    from caselock.slides.mil.model import MilModel

    [model_file] = Path(directory, "models").iterdir()
    [weights] = MilModel.from_bytes(model_file.read_bytes()).networks
    paths = [path for path in Path(directory, "slides").iterdir() if int(path.stem) >= _DEVELOPMENT_CASES]
    bag, content = read_features(paths[0]).values, paths[0].read_bytes()

    def process_file(_: Path) -> None:
        hashlib.sha256(content).digest()
        np.matmul(bag @ weights["project.0.weight"].T, weights["attend.0.weight"].T)

    retain_freed_memory()
    start = time.perf_counter()
    with use_one_blas_thread():
        list(map_in_threads(process_file, paths))
    print(json.dumps({"seconds": time.perf_counter() - start}))


def _embed_slides(paths: list[Path]) -> Iterator[Any]:
    import torch

    from benchmarks.slide_loop import embed_by_loop
    from caselock.schemas.slides import EncoderSettings, Tiling
    from caselock.slides.inference.model_files import find_model
    from caselock.slides.inference.networks import load_network, read_encoder_config
    from caselock.slides.preprocessing.tiles import find_tiles
    from caselock.slides.reading import open_slide

    files = find_model(EncoderSettings(name="timm/resnet18.a1_in1k"))
    encoder = load_network(files, read_encoder_config(files, None))
    for path in paths:
        with open_slide(path) as slide:
            yield embed_by_loop(path, find_tiles(slide, Tiling()), encoder, torch.device("cpu"))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
