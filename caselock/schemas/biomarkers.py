"""The definitions, areas and values of PROACTING's biomarkers."""

from collections.abc import Sequence
from typing import Annotated, Literal, Self, get_args

from pydantic import Field, model_validator

from caselock.schemas.columns import Column
from caselock.schemas.frozen import Frozen

Biomarker = Literal["ctils", "ltr", "itr", "mtr"]
BIOMARKERS: tuple[Biomarker, ...] = get_args(Biomarker)
TITLES: dict[str, str] = {"ctils": "cTILs", "ltr": "LTR", "itr": "ITR", "mtr": "MTR"}


class Definitions(Frozen):
    """The distances and areas that define the biomarkers. The defaults are the paper's."""

    min_region_mm2: float = Field(0.1, ge=0, le=100)
    """The minimum area of a tumour region that contributes to the bulk."""
    closing_um: float = Field(100, ge=0, le=1000)
    margin_um: float = Field(50, ge=0, le=1000)
    inflamed_um: float = Field(80, ge=0, le=1000)
    mitosis_tumour_um: float = Field(20, ge=0, le=1000)
    scant_mm2: float = Field(8, ge=0)
    """The paper's biomarkers did better with at least this much tumour."""
    all_tissue: bool = False
    """Also count tissue that touches no tumour."""
    outline_gap_um: float = Field(200, ge=0, le=1000)
    """Outlines within this distance form one core, because manual outlines seldom touch."""


class BiomarkerSettings(Definitions):
    """A study's [biomarkers] table. With a `segmenter` its cases list slides, and otherwise masks."""

    column: str = "slides"
    mpp_column: str = "mpp"
    mitoses_column: str = "mitoses"
    mpp: float | None = Field(None, ge=0.05, le=20)
    """The microns per pixel of a mask for which neither the file nor the case gives a value."""
    force_mpp: bool = False
    """Ignore the resolution that a mask states."""
    mitoses_mpp: float | None = Field(None, ge=0.05, le=20)
    classes: Annotated[str, Field(pattern="(?i)^(default|bcss|tiger|.*=.*)$")] | dict[str, str] | None = None
    """A preset or pairs. A file is not accepted, because it could change after locking."""
    segmenter: str | None = None
    detector: str | None = None
    min_tumour_mm2: float = Field(1, ge=0)
    """A case with less tumour goes to review."""
    allow_no_lymphocytes: bool = False
    """If false, a case with no lymphocytes goes to review, because they were probably not labelled."""

    @model_validator(mode="after")
    def _validate_input_kind(self) -> Self:
        if self.detector and not self.segmenter:
            raise ValueError("a detector needs a segmenter, to find the tumour")
        if self.segmenter and (self.classes or self.mpp or self.force_mpp or self.mitoses_mpp):
            raise ValueError(
                "classes and the mpp settings are for masks; with a segmenter, cases list slides"
            )
        return self

    def substitute_file_columns(self, columns: Sequence[Column]) -> list[Column]:
        """Return `columns` with any biomarkers replaced by the columns that list the files to measure."""
        files = [
            Column(name=self.column, kind="text", required=True),
            Column(name=self.mpp_column, kind="number", optional=True),
        ]
        if not self.segmenter:
            requires_mitoses = any(column.name == "mtr" for column in columns)
            files.append(Column(name=self.mitoses_column, kind="text", optional=not requires_mitoses))
        return [*(column for column in columns if column.name not in BIOMARKERS), *files]


class TissueTotals(Frozen):
    """The areas and counts that are summed over a case's slides. Areas cover only the counted cores."""

    tumour_mm2: float
    stroma_mm2: float
    lymphocytes_mm2: float
    necrosis_mm2: float
    fat_mm2: float
    rest_mm2: float
    bulk_lymphocytes_mm2: float
    bulk_stroma_mm2: float
    inflamed_tumour_mm2: float
    cores: int
    excluded_cores: int
    excluded_mm2: float
    mitoses: int | None
    """The number of counted mitoses, or None if mitoses were not given."""
    excluded_mitoses: int | None
    lymphocytes_labelled: bool = True
    """False if the mask's class map has no code for lymphocytes."""
    stroma_labelled: bool = True
    unused_objects: int = 0
    """The number of unclassified cells, points and lines in the GeoJSON files."""
    caution: str | None = None
    """The reason why a slide needs review, such as ink over its tissue."""
    caution_version: int = 1
    """The `QUALITY_VERSION` that introduced the check behind `caution`."""


class _Ratios(Frozen):
    ctils: float | None
    ltr: float | None
    itr: float | None
    mtr: float | None
    not_evaluable: dict[Biomarker, str]
    """The reason for each biomarker that is None."""
    scant_tumour: bool


class Biomarkers(TissueTotals, _Ratios):
    """The biomarkers and totals of one slide, or of a case's slides pooled by area."""
