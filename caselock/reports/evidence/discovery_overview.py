"""The sections of the discovery report that span the subtypes."""

from collections.abc import Iterator, Sequence
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

from caselock.reports.formats import format_count, format_p_value, format_percent, shorten_label
from caselock.reports.page import Panels, Part, Picture, Table
from caselock.schemas.discovery import Discovery
from caselock.schemas.discovery_figures import Embedding, Exposures, Oncoprint

if TYPE_CHECKING:
    from caselock.reports.figures.discovery_overview import PathwayDot

_MAX_PATHWAYS, _MAX_ROWS, _MAX_NAMES = 25, 12, 5
_FEW_MUTATIONS = 200
SIGNATURE_METHOD = (
    "Signatures are fitted by maximum likelihood, without the outcome. The cohort's are chosen first by "
    "likelihood-ratio tests, and each patient then retains those that improve the fit. Their fractions get "
    "the rank-sum test against response, and the Kruskal-Wallis test across subtypes."
)


def format_layer(layer: str) -> str:
    """Return the name of `layer` for a sentence."""
    return "RNA" if layer == "rna" else layer.replace("_", " ")


def draw_figure(module: str, function: str, data: object) -> Any:
    """Call `function` of the figures' `module` on `data`. Matplotlib is imported only to write a page."""
    return getattr(import_module(f"caselock.reports.figures.{module}"), function)(data)


def build_sections(result: Discovery) -> dict[str, Sequence[Part]]:
    """Return the sections on pathways, single features, mutations, signatures and the map of patients."""
    distributions = [
        Picture(
            f"feature-{number}",
            f"{data.feature}, {format_layer(data.layer)}, on the scale that was tested. p is not adjusted.",
            partial(draw_figure, "discovery_overview", "draw_distribution", data),
        )
        for number, data in enumerate(result.distributions, 1)
    ]
    return {
        "Pathways in every subtype": list(_build_pathway_section(result)),
        "Single features": [Panels(distributions)] if distributions else [],
        "Mutations": [_build_oncoprint_picture(result.oncoprint)] if result.oncoprint else [],
        "Mutational signatures": list(_build_signature_section(result.exposures)) if result.exposures else [],
        "Map of the patients": [_build_embedding_picture(result.embedding, result.plan.seed)]
        if result.embedding
        else [],
    }


def summarise_exposures(exposures: Exposures, fdr: float) -> Iterator[str]:
    """Yield sentences on the main signatures of `exposures`, and on those that differ with response."""
    ranked = sorted(exposures.signatures, key=lambda row: -row.mean_fraction)[:_MAX_NAMES]
    fractions = ", ".join(f"{row.signature} {format_percent(row.mean_fraction)}" for row in ranked)
    yield f"Mutational signatures in {format_count(exposures.patients, 'patient')}, on average: {fractions}."
    discoveries = [
        f"{row.signature} in {row.subtype} ({'up' if row.mean_responders > row.mean_others else 'down'})"
        for row in exposures.tests
        if row.q_value <= fdr
    ]
    if exposures.tests:
        yield f"Signatures that differ with response: {', '.join(discoveries) or 'none'}."


def _build_pathway_section(result: Discovery) -> Iterator[Part]:
    dots: list[PathwayDot] = []
    for subtype in result.subtypes:
        name, fdr = shorten_label(subtype.name, 12), result.plan.fdr
        dots += [
            (
                row.pathway,
                f"{name}\n{format_layer(row.layer).replace('phosphoprotein', 'phospho')}",
                row.p_value,
                row.es,
                row.q_value <= fdr,
            )
            for row in subtype.gsea
        ]
        dots += [
            (row.pathway, f"{name}\nmerged", row.p_value, 0, row.q_value <= fdr)
            for row in subtype.merged_pathways
        ]
    dots.sort(key=lambda dot: (not dot[4], dot[2]))
    if pathways := set(list(dict.fromkeys(dot[0] for dot in dots))[:_MAX_PATHWAYS]):
        caption = (
            "The pathways with the lowest p-values. A black ring marks a discovery. A pathway that is merged "
            "across layers has no direction, and is grey."
        )
        drawn = [dot for dot in dots if dot[0] in pathways]
        yield Picture(
            "pathways", caption, partial(draw_figure, "discovery_overview", "draw_pathway_dots", drawn)
        )


def _describe_sampling(drawn_count: int, patient_count: int) -> str:
    return f" An even sample of {drawn_count:,} is drawn." * (drawn_count < patient_count)


def _build_oncoprint_picture(data: Oncoprint) -> Picture:
    caption = (
        f"The most often mutated genes in {format_count(data.patients, 'sequenced patient')}, with a column "
        f"for each.{_describe_sampling(len(data.responded), data.patients)} The percentages pool the "
        "subtypes, and the tests do not."
    )
    return Picture("oncoprint", caption, partial(draw_figure, "patient_tracks", "draw_oncoprint", data))


def _build_embedding_picture(data: Embedding, seed: int) -> Picture:
    caption = (
        f"t-SNE of {data.features:,} {format_layer(data.layer)} features in {data.patients:,} patients, "
        f"with perplexity {data.perplexity:.3g} and seed {seed}. Neighbours have similar profiles. Distances "
        "between clusters have no meaning, and noise alone can make clusters."
        + _describe_sampling(len(data.points), data.patients)
    )
    return Picture("embedding", caption, partial(draw_figure, "discovery_overview", "draw_embedding", data))


def _describe_fit(data: Exposures) -> Iterator[str]:
    if data.catalogue_size is None:
        yield "These exposures were fitted by another tool."
        return
    yield (
        f"The cohort has {len(data.signatures):,} of the catalogue's {data.catalogue_size:,} signatures. The "
        f"median patient has {data.median_mutations:,.0f} substitutions, and a cosine similarity of "
        f"{data.median_cosine:.2f} between the fitted and observed counts."
    )
    if data.poor_fits:
        yield f"That similarity is under 0.8 for {format_count(data.poor_fits, 'patient')}."
    if data.median_mutations < _FEW_MUTATIONS:
        yield "With so few, one patient's fractions are imprecise, and similar signatures are confused."
    if data.unfitted_patients:
        yield f"Too few substitutions to fit: {format_count(data.unfitted_patients, 'patient')}."


def _build_signature_section(data: Exposures) -> Iterator[Part]:
    yield " ".join(_describe_fit(data))
    caption = (
        "Each patient's substitutions by signature, with patients clustered by their fractions."
        + _describe_sampling(len(data.responded), data.patients)
    )
    yield Picture("signatures", caption, partial(draw_figure, "patient_tracks", "draw_exposures", data))
    has_subtypes = any(row.p_value_subtypes is not None for row in data.signatures)
    yield Table(
        ["Signature", "Patients", "Mean fraction", *["p across subtypes", "q"] * has_subtypes],
        [
            [
                row.signature,
                format_count(row.patients),
                format_percent(row.mean_fraction),
                *map(format_p_value, (row.p_value_subtypes, row.q_value_subtypes) * has_subtypes),
            ]
            for row in sorted(data.signatures, key=lambda row: -row.mean_fraction)[:_MAX_ROWS]
        ],
    )
    if data.tests:
        yield Table(
            ["Strongest differences", "Subtype", "In responders", "In the others", "p", "q"],
            [
                [
                    row.signature,
                    row.subtype,
                    *map(format_percent, (row.mean_responders, row.mean_others)),
                    *map(format_p_value, (row.p_value, row.q_value)),
                ]
                for row in sorted(data.tests, key=lambda row: (row.q_value, row.p_value))[:_MAX_NAMES]
            ],
            labels=2,
        )
