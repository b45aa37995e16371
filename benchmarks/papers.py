"""Reproduce the four papers' results that public data allow: `python -m benchmarks.papers DATA_DIRECTORY`.

Every value comes from the public API, and nothing is tuned. docs/papers.md explains the differences.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click
import numpy as np
import pandas as pd

import caselock
from benchmarks.biomarker_accuracy import read_impress_table

_TNBC, _HER2, _LUMINAL_HER2 = "ER-HER2-", "ER-HER2+", "ER+HER2+"
_GDPH = "tabular/mopcr_gdph"
_TRANSNEO = "tabular/fdr_transneo_artemis"


@dataclass(frozen=True)
class Reproduction:
    """One `quantity` of a paper's `figure`, as `published` and as caselock computes it."""

    figure: str
    quantity: str
    published: str
    ours: str


@dataclass(frozen=True)
class Context:
    """The `data` directory, the `output` directory for reports, and the `repeats` of cross-validation."""

    data: Path
    output: Path
    repeats: int


def _format_estimate(value: Mapping[str, Any]) -> str:
    return f"{value['estimate']:.2f} ({value['lower']:.2f} to {value['upper']:.2f})"


def _read_gdph(context: Context) -> pd.DataFrame:
    table = pd.read_csv(context.data / _GDPH / "gdph_149_all_markers.tsv", sep="\t").copy()
    return table.assign(
        responded=(table["pCR"] == "pCR").astype(int),
        large=table["T"].isin(["T3", "T4"]).astype(int),
        nodal=(table["N"] != "N0").astype(int),
        grade_3=table["Histologic_Grade"].map({"I": 0, "II": 0, "III": 1}),
    )


def _describe_variable(table: pd.DataFrame, variable: str, by: str) -> Any:
    return caselock.analyze_characteristics(table[[variable, by]], variable=variable, by=by).variables[0]


def _format_pcr_rates(characteristic: Any) -> str:
    groups = characteristic.summaries[1:]
    return ", ".join(
        f"{row.fraction:.1%}" for group in groups for row in group.levels if row.level.lower() == "pcr"
    )


def _fit_odds_ratios(table: pd.DataFrame, *variables: str) -> dict[str, Any]:
    rows = table[["responded", *variables]].rename(columns={"responded": "truth"})
    terms = caselock.analyze_association(rows, adjust=variables).logistic.terms
    return {term.variable: term.odds_ratio for term in terms}


def reproduce_mopcr_clinical(context: Context) -> Iterator[Reproduction]:
    """Yield MOPCR's clinical results, from the GDPH table and TransNEO."""
    gdph = _read_gdph(context)
    by_subtype = _describe_variable(gdph, "pCR", "subtype")
    yield Reproduction(
        "1D", "pCR in ER+HER2+, ER-HER2+, ER-HER2-", "47.3%, 76%, 44%", _format_pcr_rates(by_subtype)
    )
    yield Reproduction("1D", "p across subtypes", "0.0035", f"{by_subtype.p_value:.2g}")
    by_size = _describe_variable(gdph, "pCR", "large")
    yield Reproduction("1E", "pCR in T1-T2, T3-T4", "61%, 17%", _format_pcr_rates(by_size))
    nodal = _fit_odds_ratios(gdph, "nodal")["nodal"]
    yield Reproduction("1E", "Odds ratio of nodal disease", "0.39 (0.18 to 0.80)", _format_estimate(nodal))
    ki67 = _describe_variable(gdph[gdph["subtype"] == _TNBC], "Ki.67", "pCR")
    yield Reproduction("1F", "p of Ki67 in ER-HER2-", "0.0079", f"{ki67.p_value:.2g}")

    source = pd.read_csv(context.data / _TRANSNEO / "multi_TransNEO.csv")
    signs = {1: "+", -1: "-"}
    transneo = pd.DataFrame(
        {
            "subtype": "ER" + source["ER.status"].map(signs) + "HER2" + source["HER2.status"].map(signs),
            "responded": source["resp.pCR"],
            "large": source["Size.at.diagnosis"] > 50,
            "nodal": source["LN.at.diagnosis"] > 0,
            "grade_3": source["Grade.pre.chemotherapy"] == 3,
            "Age": source["Age.at.diagnosis"],
        }
    ).astype(dict.fromkeys(("large", "nodal", "grade_3"), int))
    both = pd.concat([gdph[transneo.columns].assign(gdph=1), transneo.assign(gdph=0)], ignore_index=True)
    both = both[both["subtype"] != "ER+HER2-"]
    for subtype, published in ((_HER2, "0.094"), (_LUMINAL_HER2, "0.040")):
        p_value = _describe_variable(both[both["subtype"] == subtype], "responded", "gdph").p_value
        yield Reproduction("S2B", f"p of pCR against TransNEO, {subtype}", published, f"{p_value:.2g}")
    yield Reproduction(
        "S2C", "p of age by response", "0.108", f"{_describe_variable(gdph, 'Age', 'pCR').p_value:.3g}"
    )
    cohort = _fit_odds_ratios(both, "gdph", "large", "nodal", "grade_3", "Age", "subtype")["gdph"]
    yield Reproduction(
        "S2D", "Adjusted odds ratio of the cohort", "3.94 (1.95 to 8.24)", _format_estimate(cohort)
    )


def reproduce_mopcr_omics(context: Context) -> Iterator[Reproduction]:
    """Yield MOPCR's results on mutations, signatures, methylation and expression."""
    gdph, exposures = _read_gdph(context), context.output / "gdph-exposures.csv"
    gdph.set_index("SampleID").filter(regex="^SBS").to_csv(exposures)
    training = pd.read_csv(next(context.data.glob(f"{_GDPH}/train/*{_LUMINAL_HER2}*")), sep="\t")
    gdph = gdph.join(training.set_index("SampleID").filter(like="meth_MAP4K1"), on="SampleID")
    result = caselock.discover_features(
        gdph.drop(columns=["responded", "large", "nodal", "grade_3"]),
        layer={
            "mutation": list(gdph.loc[:, "PIK3CA":"MED13"].columns),
            "copy_number": "cnv_*",
            "methylation": ["ccre_*", "meth_MAP4K1*"],
            "rna": "rna_*",
        },
        exposures=exposures,
        plot=["CCR6", "MAP4K1"],
        output=context.output / "mopcr-discovery",
    )
    counts = {gene.gene: gene.mutated_responders + gene.mutated_others for gene in result.oncoprint.genes}
    ours = ", ".join(str(counts[gene]) for gene in ("TP53", "PIK3CA", "KMT2D", "KMT2C", "GATA3"))
    yield Reproduction("2A", "TP53, PIK3CA, KMT2D, KMT2C, GATA3 mutated", "71, 32, 8, 7, 6", ours)
    tests = result.to_frame("tests")
    discovery_count = tests.loc[tests["layer"] == "mutation", "discovery"].sum()
    yield Reproduction("2A", "Mutations that differ with response", "0", str(discovery_count))
    sbs3 = next(row for row in result.exposures.signatures if row.signature == "SBS3")
    yield Reproduction("S3D", "p of SBS3 by subtype", "1.1e-05", f"{sbs3.p_value_subtypes:.2g}")
    p_values = tests.set_index(["subtype", "layer", "gene"])["p_value"]
    for figure, quantity, key, published in (
        ("2E", "6q27 (CCR6) copy number", (_TNBC, "copy_number", "CCR6"), "significant"),
        ("3A", "distal enhancers' methylation", (_LUMINAL_HER2, "methylation", "CCRE_ENHD"), "0.076"),
        ("3A", "CTCF sites' methylation", (_LUMINAL_HER2, "methylation", "CCRE_CTCF"), "0.060"),
        ("S5D", "CDKN2A expression", (_TNBC, "rna", "CDKN2A"), "0.0499"),
        ("S8B", "MAP4K1 methylation", (_LUMINAL_HER2, "methylation", "MAP4K1"), "0.017"),
        ("S8D", "MAP4K1 expression", (_LUMINAL_HER2, "rna", "MAP4K1"), "0.805"),
    ):
        yield Reproduction(figure, f"p of {quantity}, {key[0]}", published, f"{p_values[key]:.2g}")


def reproduce_mopcr_model(context: Context) -> Iterator[Reproduction]:
    """Yield the AUCs of the ER-HER2- response model, in cross-validation and in the external cohorts."""
    directory = context.data / _GDPH
    result = caselock.evaluate_response(
        next(directory.glob(f"train/*{_TNBC}*")),
        outcome="pCR",
        external=[
            next(directory.glob(f"external/*{name}*{_TNBC}*")) for name in ("Bright", "Hoog", "2021Dis")
        ],
        learner="logistic",
        beside="lightgbm",
        repeats=context.repeats,
        report=context.output / "mopcr-response.html",
    )
    yield Reproduction(
        "6B", "ER-HER2- AUC, selected on the test fold", "0.98", f"{result.published_protocol_auc:.2f}"
    )
    yield Reproduction(
        "6B", "ER-HER2- AUC, nested, logistic regression", "0.98", _format_estimate(result.cv_auc_interval)
    )
    aucs = ", ".join(f"{cohort.auc.estimate:.3f}" for cohort in result.external)
    yield Reproduction("6D", "AUC in BrighTNess, Hoogstraat, TransNEO", "0.589 to 0.768", aucs)


def reproduce_fdr(context: Context) -> Iterator[Reproduction]:
    """Yield FDR's coverage-adjusted uplifts, from its authors' predictions and from the baseline learners."""
    directory = context.data / _TRANSNEO
    for name, quantity, published in (
        ("clin_TransNEO", "TransNEO, clinical", "3.98%"),
        ("multi_TransNEO", "TransNEO, multi-omics", "12.00%"),
        ("clin_ARTemis", "ARTemis, clinical", "-1.92%"),
        ("multi_ARTemis", "ARTemis, multi-omics", "7.40%"),
        ("multi_Trans_ART", "both cohorts", "16.68%"),
        ("OOD_multi_Trans_ART", "TransNEO to ARTemis", "11.39%"),
    ):
        uplift = caselock.analyze_policy(
            directory / f"oracle/{name}_FDR_REC.csv", rules="template"
        ).cau.estimate
        yield Reproduction("Table 3", f"Authors' predictions, {quantity}", published, f"{uplift:.2%}")
    baselines = {"catboost": "10.39%", "random_forest": "0.97%", "linear": "negative", "svr": "negative"}
    cells = caselock.compare_therapy(
        directory / "multi_TransNEO.csv",
        external=directory / "multi_ARTemis.csv",
        feature_set={"multi-omics": "Age.at.diagnosis..Danaher.Treg"},
        learner=list(baselines),
        folds=2,  # only the test on ARTemis is printed, and it uses no folds
        repeats=1,
    ).to_frame()
    uplifts = cells[cells["evaluation"] == "transfer"].set_index("learner")["cau"]
    for learner, published in baselines.items():
        yield Reproduction("Table 3", f"{learner}, TransNEO to ARTemis", published, f"{uplifts[learner]:.2%}")


def reproduce_proacting(context: Context) -> Iterator[Reproduction]:
    """Yield the AUCs of LTR on IMPRESS, from the tissue areas that IMPRESS's authors measured."""
    table = read_impress_table(context.data / "slides/impress")
    result = caselock.analyze_biomarkers(table, report=context.output / "proacting-biomarkers.html")
    for subtype in result.subtypes:
        ltr, published_count = subtype.groups[0].biomarkers.ltr, "64" if subtype.subtype == "TNBC" else "62"
        yield Reproduction(
            "Figure 2", f"IMPRESS patients, {subtype.subtype}", published_count, str(ltr.patients)
        )
        yield Reproduction(
            "Table 4", f"AUC of LTR, {subtype.subtype}", "significant", _format_estimate(ltr.auc)
        )


def reproduce_brave(context: Context) -> Iterator[Reproduction]:
    """Yield the clinical ranking's PPV for TP53 in TCGA, which needs none of BRAVE's scores."""
    directory = context.data / "tabular/tcga_brca"
    columns = {
        "Diagnosis Age": "age",
        "Neoplasm Disease Stage American Joint Committee on Cancer Code": "stage",
        "Oncotree Code": "histology",
        "ER Status By IHC": "er",
        "PR status by ihc": "pr",
        "IHC-HER2": "her2",
        "Menopause Status": "menopause",
    }
    clinical = pd.read_csv(directory / "brca_tcga_clinical_data.tsv", sep="\t").drop_duplicates("Patient ID")
    table = clinical.set_index("Patient ID")[list(columns)].rename(columns=columns)
    table["stage"] = table["stage"].str.extract(r"Stage (I+V?)")
    table["histology"] = table["histology"].where(table["histology"].isin(["IDC", "ILC"]), "other")
    table = table.fillna(dict.fromkeys(table.columns[1:], "unstated"))
    table["truth"] = pd.read_csv(directory / "tp53_pik3ca_status.csv", index_col="patient")["TP53_mutant"]
    # The analysis requires a score, which the clinical ranking does not use.
    table["score"] = np.random.default_rng(0).random(len(table))
    rates = caselock.analyze_prioritization(
        table, clinical=list(columns.values()), rate=[0.2, 0.3]
    ).to_frame()
    for (_, row), published in zip(
        rates[rates["ranking"] == "clinical"].iterrows(), ("68.1%", "57.7%"), strict=True
    ):
        ours = f"{row['ppv']:.1%} ({row['ppv_lower']:.1%} to {row['ppv_upper']:.1%})"
        yield Reproduction("4g", f"Clinical PPV for TP53, testing {row['rate']:.0%}", published, ours)


PAPERS: dict[str, list[Callable[[Context], Iterator[Reproduction]]]] = {
    "BRAVE": [reproduce_brave],
    "MOPCR": [reproduce_mopcr_clinical, reproduce_mopcr_omics, reproduce_mopcr_model],
    "FDR": [reproduce_fdr],
    "PROACTING": [reproduce_proacting],
}


@click.command()
@click.argument("data", type=click.Path(exists=True, file_okay=False, path_type=Path, resolve_path=True))
@click.option(
    "--paper", multiple=True, type=click.Choice(list(PAPERS), case_sensitive=False), help="Default: all."
)
@click.option("--reports", type=click.Path(file_okay=False, path_type=Path), help="Keep the reports here.")
@click.option("--repeats", default=3, show_default=True, help="The rounds of cross-validation.")
@click.option("--json", "as_json", is_flag=True)
def main(data: Path, paper: tuple[str, ...], reports: Path | None, repeats: int, as_json: bool) -> None:
    """Print each published value beside caselock's. DATA holds the directories tabular and slides."""
    rows = []
    with TemporaryDirectory() as scratch:
        context = Context(data, reports or Path(scratch), repeats)
        context.output.mkdir(parents=True, exist_ok=True)
        click.echo("| Study | Figure | Quantity | Published | caselock |\n|---|---|---|---|---|", err=as_json)
        for name in paper or PAPERS:
            for reproduction in (row for reproduce in PAPERS[name] for row in reproduce(context)):
                rows.append({"paper": name, **asdict(reproduction)})
                click.echo(f"| {' | '.join(rows[-1].values())} |", err=as_json)
    if as_json:
        click.echo(json.dumps(rows, indent=2))


if __name__ == "__main__":
    main()
