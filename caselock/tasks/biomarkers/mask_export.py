"""Segment slides and export their masks, for other tools or for later measurement."""

import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from caselock.errors import UnusableSlideError
from caselock.slides.biomarkers.tiff_masks import write_mask
from caselock.storage.files import open_private_file, write_private
from caselock.tasks.biomarkers.files import Networks, make_output_stems


@dataclass(frozen=True)
class ExportedMask:
    """The files that were written for one slide, or the reason why it needs review."""

    slide: Path
    mask: Path | None = None
    mitoses: Path | None = None
    review_reason: str | None = None
    data_note: str | None = None


def export_masks(
    files: Sequence[Path], output_directory: Path, networks: Networks, mpp: float | None
) -> Iterator[ExportedMask]:
    """Write each slide's mask and mitoses to `output_directory`, and yield a result for each of `files`.

    `mpp` overrides the slides' resolution, in microns per pixel. An unusable slide does not stop the others.
    """
    for slide, stem in zip(files, make_output_stems(files), strict=True):
        mask_file, mitoses_file = (
            output_directory / f"{stem}.mask.tif",
            output_directory / f"{stem}.mitoses.csv",
        )
        try:
            mask, mitoses = networks.segment_file(slide, mpp, progress=True)
        except UnusableSlideError as reason:
            yield ExportedMask(slide, review_reason=str(reason))
            continue
        write_mask(tiff := io.BytesIO(), mask)
        write_private(mask_file, tiff.getvalue())
        if mitoses is not None:
            with open_private_file(mitoses_file) as file:
                np.savetxt(file, mitoses * mask.mpp, "%.4f", ",", header="x_um,y_um", comments="")
        yield ExportedMask(
            slide, mask_file, None if mitoses is None else mitoses_file, data_note=mask.data_note
        )
