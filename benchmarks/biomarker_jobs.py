"""The subprocess jobs of the biomarker benchmarks. Each prints one JSON document."""

import json
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from benchmarks.biomarker_reference import (
    Dilate,
    compute_reference,
    dilate_by_kernel,
    dilate_by_opencv_distance,
)

_TILE, _CORE_PX = 512, 4096


def simulate_tissue(side: int, mpp: float, seed: int = 0) -> NDArray[np.uint8]:
    """Return a mask of `side` pixels with tumour nests a few hundred micrometres across, specks and holes."""
    random = np.random.default_rng(seed)

    def sample_field(*sizes_um: float) -> NDArray[np.float32]:
        total = np.zeros((side, side), np.float32)
        for size in sizes_um:
            noise = random.standard_normal((round(side * mpp / size) + 2,) * 2, np.float32) * size**0.7
            total += cv2.resize(noise, (side, side), interpolation=cv2.INTER_CUBIC)
        return np.asarray((total - total[::16, ::16].mean()) / total[::16, ::16].std())

    codes = np.full((side, side), 2, np.uint8)
    for code, threshold, sizes in (
        (3, 1.2, (300, 15)),
        (4, 1.8, (200,)),
        (1, 0.3, (400, 80, 15)),
        (0, 1.7, (300,)),
    ):
        codes[sample_field(*sizes) > threshold] = code
    return codes


def write_png_mask(path: str, side: str, mpp: str) -> None:
    """Write a PNG mask of `side` pixels to `path`, and a CSV file of mitoses next to it."""
    cv2.imwrite(path, simulate_tissue(int(side), float(mpp)))
    points = np.unique(np.random.default_rng(0).integers(0, int(side), (500, 2)), axis=0)
    np.savetxt(Path(path).with_suffix(".csv"), points, "%d", ",", header="x,y", comments="")


def write_large_mask(path: str, side: str) -> dict[str, int]:
    """Write a tiled TIFF whose 2 mm cores cover a quarter of it, and return its tumour area in pixels."""
    import imagecodecs
    import tifffile

    pattern, size, repeat = simulate_tissue(_CORE_PX, 0.5), int(side), _CORE_PX // _TILE
    tiles = pattern.reshape(repeat, _TILE, repeat, _TILE).swapaxes(1, 2)
    stored = [[imagecodecs.zlib_encode(tile.tobytes()) for tile in row] for row in tiles]
    glass, count = imagecodecs.zlib_encode(bytes(_TILE**2)), -(-size // _TILE)
    in_core = np.arange(count) // repeat % 4 == 1
    data: Any = (
        stored[y % repeat][x % repeat] if in_core[x] else glass for y in range(count) for x in range(count)
    )
    tifffile.imwrite(path, data, shape=(size, size), dtype="uint8", tile=(_TILE, _TILE), compression="zlib")
    in_rows = (pattern == 1).sum(1)[np.arange(size) % _CORE_PX].sum()
    return {"tumour_px": int(in_rows * in_core.sum() // repeat)}


def decode_tiles(path: str) -> None:
    """Decode every tile of the TIFF at `path`, and discard it."""
    import tifffile

    with tifffile.TiffFile(path) as file:
        for _ in file.pages.first.segments(maxworkers=2, buffersize=1 << 18):
            pass


def _read_marks(path: str) -> NDArray[Any]:
    return np.loadtxt(Path(path).with_suffix(".csv"), delimiter=",", skiprows=1)


def measure_with_caselock(path: str, mpp: str) -> dict[str, Any]:
    """Return caselock's biomarkers for the mask at `path`, and the seconds taken."""
    from caselock.slides.biomarkers import measure, read_mask

    start = time.perf_counter()
    result = measure(read_mask(path, float(mpp)), _read_marks(path)).biomarkers
    return result.model_dump() | {"seconds": time.perf_counter() - start}


def measure_with_reference(dilate: Dilate, path: str, mpp: str) -> dict[str, Any]:
    """Return the reference biomarkers for the mask at `path` using `dilate`, and the seconds taken."""
    start = time.perf_counter()
    result = compute_reference(
        np.asarray(cv2.imread(path, cv2.IMREAD_UNCHANGED)), float(mpp), _read_marks(path), dilate
    )
    return result | {"seconds": time.perf_counter() - start}


def create_study(directory: str, cases: str, side: str = "6000") -> None:
    """Create a study in `directory` that is locked on two masks and has `cases` more in its inbox."""
    from caselock.tasks.ingest_cases import ingest_cases
    from caselock.tasks.ingestion.outcomes import ingest_outcomes
    from caselock.tasks.locking.lock import lock_endpoint
    from caselock.tasks.study import Study, read_template

    settings = read_template("biomarkers").replace("# mpp = 0.5", "mpp = 0.5")
    study = Study.create(directory, settings.replace("[intake]", "[intake]\nsettle_seconds = 0"))
    codes, rows = simulate_tissue(int(side), 0.5), ["case_id,patient_id,accessioned_at,slides"]
    for number in range(int(cases) + 2):
        cv2.imwrite(f"{directory}/slides/{number:03}.png", np.roll(codes, 307 * number, 0))
        rows.append(f"{number:03},{number:03},2026-01-01,{number:03}.png")
    root = Path(directory)
    (root / "early.csv").write_text("\n".join([rows[0], *rows[-2:]]))
    labels = [f"{row[:3]},pcr,{label},2026-02-01" for label, row in enumerate(rows[-2:])]
    (root / "labels.csv").write_text("\n".join(["case_id,endpoint,label,reported_at", *labels]))
    ingest_cases(study, root / "early.csv", cohort="calibration")
    ingest_outcomes(study, root / "labels.csv")
    lock_endpoint(study, "pcr", "benchmark")
    (root / "inbox" / "cases.csv").write_text("\n".join(rows[:-2]))


def measure_study_masks(directory: str) -> list[float]:
    """Return the reference cTILs of the prospective masks of the study in `directory`."""
    masks = (
        cv2.imread(str(file), cv2.IMREAD_UNCHANGED) for file in sorted(Path(directory).glob("slides/*"))[:-2]
    )
    return [
        round(compute_reference(np.asarray(mask), 0.5, None, dilate_by_opencv_distance)["ctils"] or 0, 10)
        for mask in masks
    ]


def read_scores(directory: str) -> list[float]:
    """Return the scores of the study in `directory`, ordered by case."""
    from caselock.tasks.governance.export import list_decisions
    from caselock.tasks.study import Study

    return [round(score, 10) for score in list_decisions(Study.open(directory)).sort("case_id")["score"]]


JOBS: dict[str, Callable[..., object]] = {
    "kernels": partial(measure_with_reference, dilate_by_kernel),
    "distances": partial(measure_with_reference, dilate_by_opencv_distance),
    **{
        job.__name__.replace("_", "-"): job
        for job in (
            write_png_mask,
            write_large_mask,
            decode_tiles,
            measure_with_caselock,
            create_study,
            measure_study_masks,
            read_scores,
        )
    },
}

if __name__ == "__main__":
    print(json.dumps(JOBS[sys.argv[1]](*sys.argv[2:])))
