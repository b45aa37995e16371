"""The report page of `omics discover`."""

from collections.abc import Iterator, Sequence
from functools import partial

from caselock.reports.evidence.discovery_overview import (
    SIGNATURE_METHOD,
    build_sections,
    draw_figure,
    format_layer,
    summarise_exposures,
)
from caselock.reports.formats import format_count, format_fixed, format_p_value, format_target
from caselock.reports.page import Cell, Page, Panels, Part, Picture, Table
from caselock.schemas.discovery import Discovery, Enrichment, LayerDifferences, SubtypeDiscovery

_MAX_ROWS, _MAX_NAMES = 10, 5


def build_page(result: Discovery) -> Page:
    """Return the page for `result`: the discoveries, a section for each subtype, and the method."""
    fdr, subtypes = result.plan.fdr, result.subtypes
    features = sum(layer.discoveries for analysis in subtypes for layer in analysis.layers)
    exposures = result.exposures
    features += sum(row.q_value <= fdr for row in exposures.tests) if exposures else 0
    tested = [(analysis.name, row.pathway, row.q_value) for analysis in subtypes for row in analysis.gsea]
    tested += [
        (analysis.name, row.pathway, row.q_value) for analysis in subtypes for row in analysis.merged_pathways
    ]
    discovered = {(subtype, pathway) for subtype, pathway, q_value in tested if q_value <= fdr}
    pathways = f" and {format_count(len(discovered), 'pathway')}" if tested else ""
    within = "" if result.network_genes is None else " in the network"
    at_fdr = f"at a false discovery rate of {format_target(fdr)}"
    return Page(
        title="Discovery",
        headline=(
            f"Response goes with {format_count(features, 'feature')}{within}{pathways}, {at_fdr}."
            if features or discovered
            else f"Nothing{within} is shown to differ with response, {at_fdr}."
        ),
        sentences=[
            *(text for analysis in subtypes for text in _summarise_subtype(analysis, fdr)),
            *(summarise_exposures(exposures, fdr) if exposures else ()),
            *result.notes,
        ],
        sections={
            **{
                f"In {analysis.name}": list(_build_subtype_section(number, analysis, fdr))
                for number, analysis in enumerate(subtypes, 1)
            },
            **build_sections(result),
            "For the response model": list(_build_feature_section(result)) if subtypes else [],
        },
        method=[
            "Responders are compared with the others within each subtype, and a positive effect is higher in "
            "responders. q is Benjamini and Hochberg's adjusted p-value, within one layer of one subtype, "
            "and within the network if there is one. A feature that is not found may still differ.",
            *(_describe_layer_tests(result.permutations) if subtypes else ()),
            *[SIGNATURE_METHOD] * bool(exposures and exposures.catalogue_size),
        ],
    )


def _describe_layer_tests(permutation_count: int) -> list[str]:
    return [
        "Counts are fitted by DESeq2, whose own p-values give too many false discoveries. So its "
        "statistic is referred to the t distribution, and with ten patients in each group the p-value "
        "is no lower than the rank-sum test's.",
        "Mutations get Fisher's exact test, and all else the rank-sum test. A gene's methylation is that "
        "of the region most anticorrelated with its expression, among patients with the same subtype "
        "and response.",
        "Merging follows ActivePathways: a gene gains where methylation opposes its RNA and protein, and "
        "loses where they conflict. Pathways are then sought at the top of that ranking.",
        f"A pathway's p-value comes from {permutation_count:,} permutations of the outcome. The "
        "MOPCR study's pre-ranked and hypergeometric tests are shown beside it. They take genes as "
        "independent, and so find pathways even when the outcome is random.",
    ]


def _format_p_value(value: float | None) -> str:
    """Format `value`, in scientific notation below 0.001, since among thousands of tests its size matters."""
    return f"{value:.1e}" if value is not None and value < 0.001 else format_p_value(value)


def _summarise_subtype(subtype: SubtypeDiscovery, fdr: float) -> Iterator[str]:
    discoveries: dict[str, list[str]] = {}
    for layer in subtype.layers:
        name = format_layer(layer.layer)
        discoveries[format_count(layer.tested, f"{name} feature")] = [
            row.feature for row in layer.strongest if row.discovery
        ]
        if sets := [row for row in subtype.gsea if row.layer == layer.layer]:
            discoveries[format_count(len(sets), f"{name} pathway")] = [
                f"{row.pathway} ({'up' if row.es > 0 else 'down'})" for row in sets if row.q_value <= fdr
            ]
    if subtype.merged_genes:
        discoveries["the genes merged across layers"] = [
            row.gene for row in subtype.merged_genes if row.q_value <= fdr
        ]
    if merged := subtype.merged_pathways:
        discoveries[f"{len(merged):,} merged pathways"] = [
            row.pathway for row in merged if row.q_value <= fdr
        ]

    groups = f"{format_count(subtype.responders, 'responder')} against {subtype.others:,} others"
    empty_families = ", ".join(family for family, names in discoveries.items() if not names)
    yield f"In {subtype.name}, {groups}." + f" None of {empty_families}." * bool(empty_families)
    for family, names in discoveries.items():
        if names:
            more = " and others" * (len(names) > _MAX_NAMES)
            yield f"{len(names):,} of {family}: {', '.join(names[:_MAX_NAMES])}{more}."
    published_tests: dict[str, Sequence[int]] = {
        "DESeq2's own p-values": [layer.by_deseq2 for layer in subtype.layers if layer.by_deseq2 is not None],
        "pre-ranked GSEA": [row.q_value_preranked <= fdr for row in subtype.gsea],
        "ActivePathways": [row.holm_hypergeometric <= fdr for row in subtype.merged_pathways],
    }
    if counts := "; ".join(f"{sum(flags):,} by {test}" for test, flags in published_tests.items() if flags):
        yield f"The MOPCR study's tests, which do not hold the FDR, find {counts}."


def _build_subtype_section(number: int, subtype: SubtypeDiscovery, fdr: float) -> Iterator[Part]:
    yield Table(
        ["Layer", "Test", "Responders", "Others", "Tested", "Not testable", "p < 0.05", "Discoveries"],
        [
            [
                format_layer(row.layer),
                row.test,
                *map(
                    format_count,
                    (row.responders, row.others, row.tested, row.untested, row.unadjusted, row.discoveries),
                ),
            ]
            for row in subtype.layers
        ],
        labels=2,
    )
    yield Panels([_build_volcano_picture(number, layer) for layer in subtype.layers if layer.strongest])
    yield _build_feature_table(subtype.layers)
    if subtype.heatmap:
        caption = (
            "The strongest features, with patients and features clustered by Ward's method on Pearson's "
            "distance. They were picked for differing, so the groups separate somewhat even by chance."
        )
        yield Picture(
            f"heatmap-{number}", caption, partial(draw_figure, "discovery", "draw_heatmap", subtype.heatmap)
        )
    if subtype.gsea:
        yield _build_gsea_table(subtype.gsea, fdr)
    if subtype.merged_genes:
        yield Table(
            ["Gene, merged across layers", "Layers", "p", "q", "p without direction"],
            [
                [
                    row.gene,
                    str(row.layers),
                    *map(_format_p_value, (row.p_value, row.q_value, row.p_value_undirected)),
                ]
                for row in subtype.merged_genes[:_MAX_ROWS]
            ],
        )
    if subtype.merged_pathways:
        yield Table(
            ["Pathway, merged across layers", "Also alone in", "Genes", "p", "q", "ActivePathways"],
            [
                [
                    row.pathway,
                    ", ".join(map(format_layer, row.evidence.split())),
                    f"{len(row.genes.split())} of {row.size}",
                    *map(_format_p_value, (row.p_value, row.q_value, row.holm_hypergeometric)),
                ]
                for row in subtype.merged_pathways[:_MAX_ROWS]
            ],
            labels=2,
        )


def _build_volcano_picture(number: int, layer: LayerDifferences) -> Picture:
    colours = "Red is higher in responders, and blue lower." if layer.discoveries else "No discovery."
    rings = " Rings mark the network." * any(row.in_network for row in layer.strongest)
    caption = f"{format_layer(layer.layer)[0].upper()}{format_layer(layer.layer)[1:]}. {colours}{rings}"
    return Picture(
        f"volcano-{number}-{layer.layer}", caption, partial(draw_figure, "discovery", "draw_volcano", layer)
    )


def _build_feature_table(layers: Sequence[LayerDifferences]) -> Table:
    top_rows = [
        (layer, row) for layer in layers for row in layer.strongest[: max(_MAX_ROWS // len(layers), 3)]
    ]
    columns: dict[str, list[Cell]] = {
        "Strongest features": [row.feature for _, row in top_rows],
        "Layer": [format_layer(layer.layer) for layer, _ in top_rows],
        "Effect": [format_fixed(row.effect) for _, row in top_rows],
        "p": [_format_p_value(row.p_value) for _, row in top_rows],
        "q": [_format_p_value(row.q_value) for _, row in top_rows],
    }
    if any(row.in_network is not None for _, row in top_rows):
        columns["q in the network"] = [
            _format_p_value(r.q_value_network) if r.in_network else "outside" for _, r in top_rows
        ]
    return Table(list(columns), list(zip(*columns.values(), strict=True)), labels=2)


def _build_gsea_table(sets: Sequence[Enrichment], fdr: float) -> Table:
    ordered = sorted(sets, key=lambda row: (row.q_value > fdr, row.p_value))[:_MAX_ROWS]
    return Table(
        ["Pathway, by GSEA", "Layer", "Genes", "NES", "p", "q", "Pre-ranked q"],
        [
            [
                row.pathway,
                format_layer(row.layer),
                format_count(row.size),
                format_fixed(row.nes, 2),
                *map(_format_p_value, (row.p_value, row.q_value, row.q_value_preranked)),
            ]
            for row in ordered
        ],
        labels=2,
    )


def _build_feature_section(result: Discovery) -> Iterator[Part]:
    if not result.features:
        advice = "" if result.plan.candidates else " --candidates lists those with p under 0.05."
        yield f"No feature is listed.{advice}"
        return
    kind = "have an unadjusted p under 0.05" if result.plan.candidates else "are the strongest discoveries"
    yield (
        f"These {kind}. They were chosen on these patients' outcomes, so a model made from them can be "
        "judged only on other patients."
    )
    groups: dict[tuple[str, str], list[str]] = {}
    for feature in result.features:
        groups.setdefault((feature.subtype, format_layer(feature.layer)), []).append(feature.feature)
    yield Table(
        ["Subtype", "Layer", "Features"],
        [[*key, ", ".join(names)] for key, names in groups.items()],
        labels=3,
    )
