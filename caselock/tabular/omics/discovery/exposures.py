"""A cohort's exposures to mutational signatures, compared by response and by subtype."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl
from scipy.cluster.hierarchy import leaves_list, linkage
from scipy.stats import kruskal

from caselock.errors import CaselockError
from caselock.schemas.discovery_figures import Exposures, ExposureTest, SignatureSummary
from caselock.stats.arrays import Flags, Floats
from caselock.tabular.omics.discovery.differential import MIN_GROUP_SIZE
from caselock.tabular.omics.discovery.overview import PatientLabels, sample_evenly
from caselock.tabular.omics.discovery.signatures import MIN_MUTATIONS, fit_exposures
from caselock.tabular.omics.discovery.univariate import compute_q_values, rank_sum_tests
from caselock.tabular.omics.genes import Expression

POOR_FIT_COSINE = 0.8


@dataclass(frozen=True)
class SignatureData:
    """Patients by channels in `matrix`, to fit `catalogue` to. Without one, `matrix` holds exposures."""

    matrix: Expression
    catalogue: Expression | None = None


def analyse_exposures(data: SignatureData, patients: PatientLabels) -> tuple[Exposures, pl.DataFrame]:
    """Fit the exposures of `patients` if necessary, and test each signature's fraction.

    The fit does not use the outcome, so it leaves the tests valid.

    Returns:
        The summary, and a table with a row for each patient who has exposures.

    Raises:
        CaselockError: No patient has enough mutations.
    """
    values, names = data.matrix.values[patients.indices], data.matrix.genes
    is_present, cosines = ~np.isnan(values).all(1), None
    exposures = values
    if catalogue := data.catalogue:
        exposures, names = fit_exposures(values, catalogue.values), catalogue.samples
    is_used = exposures.sum(1) > 0
    if not is_used.any():
        raise CaselockError(
            f"No patient has {MIN_MUTATIONS} substitutions.\nGive counts, from an exome or a genome."
            if catalogue
            else "Every patient's exposures are 0 or absent.\nCheck --exposures."
        )
    patients, exposures, values = patients.select_rows(is_used), exposures[is_used], values[is_used]
    if catalogue:
        fitted = exposures @ (catalogue.values / catalogue.values.sum(1, keepdims=True))
        cosines = np.vecdot(fitted, values) / np.linalg.norm(fitted, axis=1) / np.linalg.norm(values, axis=1)
    totals = exposures.sum(1)
    is_active = exposures.any(0)
    names, exposures = np.array(names)[is_active].tolist(), exposures[:, is_active]
    fractions = exposures / totals[:, None]
    drawn = _order_patients(fractions)
    summary = Exposures(
        catalogue_size=len(catalogue.samples) if catalogue else None,
        patients=is_used.sum(),
        unfitted_patients=(is_present & ~is_used).sum(),
        median_mutations=np.median(totals),
        median_cosine=None if cosines is None else np.median(cosines),
        poor_fits=0 if cosines is None else (cosines < POOR_FIT_COSINE).sum(),
        signatures=list(_summarise_signatures(names, fractions, patients)),
        tests=list(_test_response(names, fractions, patients)),
        responded=patients.responded[drawn].tolist(),
        subtypes=patients.subtypes[drawn].tolist(),
        values=exposures[drawn].round(4).tolist(),
    )
    columns = {"mutations": totals} | ({} if cosines is None else {"cosine_similarity": cosines})
    return summary, patients.build_table(columns | dict(zip(names, exposures.T, strict=True)))


def _order_patients(fractions: Floats) -> list[int]:
    """Return the patients to draw, clustered by `fractions`. Sorting first hides their order in the file."""
    indices = sample_evenly(np.lexsort(fractions.T))
    order = leaves_list(linkage(fractions[indices], "ward")) if indices.size > 1 else [0]
    return [int(indices[position]) for position in order]


def _summarise_signatures(
    names: list[str], fractions: Floats, patients: PatientLabels
) -> Iterator[SignatureSummary]:
    groups = [fractions[rows] for _, rows in patients.iterate_subtypes() if rows.sum() >= MIN_GROUP_SIZE]
    p_values = np.full(len(names), np.nan)
    if len(groups) > 1 and (varies := np.ptp(np.concatenate(groups), axis=0) > 0).any():
        p_values[varies] = kruskal(*(group[:, varies] for group in groups)).pvalue
    tests = np.ma.masked_invalid([p_values, compute_q_values(p_values)]).T.tolist()
    for name, column, (p_value, q_value) in zip(names, fractions.T, tests, strict=True):
        yield SignatureSummary(
            signature=name,
            patients=(column > 0).sum(),
            mean_fraction=column.mean(),
            p_value_subtypes=p_value,
            q_value_subtypes=q_value,
        )


def _test_response(names: list[str], fractions: Floats, patients: PatientLabels) -> Iterator[ExposureTest]:
    for subtype, rows in patients.iterate_subtypes():
        values, responded = fractions[rows], patients.responded[rows]
        is_testable: Flags = ((values > 0).sum(0) >= MIN_GROUP_SIZE) & (np.ptp(values, axis=0) > 0)
        if min(responded.sum(), (~responded).sum()) < MIN_GROUP_SIZE or not is_testable.any():
            continue
        p_values = rank_sum_tests(values[:, is_testable], responded)[1]
        for index, p_value, q_value in zip(
            np.flatnonzero(is_testable), p_values, compute_q_values(p_values), strict=True
        ):
            yield ExposureTest(
                subtype=subtype,
                signature=names[index],
                mean_responders=values[responded, index].mean(),
                mean_others=values[~responded, index].mean(),
                p_value=p_value,
                q_value=q_value,
            )
