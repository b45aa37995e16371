"""The biomarkers report: PROACTING's evaluation against response."""

from collections.abc import Iterator, Sequence
from typing import Any

from numpy.typing import NDArray

from caselock.errors import CaselockError
from caselock.reports.evidence.biomarkers import build_page
from caselock.schemas.biomarkers import BIOMARKERS
from caselock.schemas.evidence.biomarkers import BiomarkerEvaluation
from caselock.stats.evidence.biomarkers import VISUAL_TILS, evaluate_biomarkers
from caselock.tasks.evidence.kinds import Kind
from caselock.tasks.evidence.rows import COHORT, CommonOptions, Data, Field, Rows, build_variable_fields

_CENTRE_COLUMNS = ("centre", "center", "site")


class Options(CommonOptions):
    """The options of `analyze biomarkers` and `report biomarkers`."""

    visual: tuple[str, ...] = ()
    adjust: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()


def run_biomarkers(data: Data, options: Options) -> tuple[BiomarkerEvaluation, Rows]:
    """Analyse the first row of each held-out patient, and return the result with the rows used.

    Raises:
        CaselockError: `data` has no biomarker column.
    """
    visual = options.visual or (VISUAL_TILS,)
    fields = [
        Field("truth", "label"),
        *(Field(name, "number", gaps=True, optional=True) for name in BIOMARKERS),
        *(Field(name, "number", gaps=True, optional=not options.visual) for name in visual),
        *build_variable_fields(options.adjust, options.categorical),
        Field("subtype", "category", optional=True),
        *(Field(name, "category", gaps=True, optional=True) for name in _CENTRE_COLUMNS),
    ]
    if "tumour_mm2" not in options.adjust:
        fields.append(Field("tumour_mm2", "number", gaps=True, optional=True))
    rows = data.read(fields).held_out(options.cohort).keep_first_per_patient()
    if not any(name in rows for name in BIOMARKERS):
        raise CaselockError(
            f"There is no value of {', '.join(BIOMARKERS)}.\nName a column, as in --column ctils=TILs."
        )

    def iterate_groupings(names: Sequence[str]) -> Iterator[NDArray[Any]]:
        return (
            rows.merge_small_groups(name, data.min_group_size).to_numpy() for name in names if name in rows
        )

    result = evaluate_biomarkers(
        {name: rows[name] for name in BIOMARKERS if name in rows},
        rows["truth"],
        subtypes=next(iterate_groupings(["subtype"]), None),
        cohorts=next(iterate_groupings([COHORT]), None),
        centres=next(iterate_groupings(_CENTRE_COLUMNS), None),
        tumour_mm2=rows.get("tumour_mm2"),
        visual=[rows[name] for name in visual if name in rows],
        adjust={name: rows[name] for name in options.adjust},
    )
    return result, rows


KIND = Kind(Options, run_biomarkers, build_page)
