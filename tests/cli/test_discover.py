"""`caselock omics discover` on users' files."""

import json
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from benchmarks.discovery_cohort import simulate_cohort
from caselock.intake.gene_sets import read_edges
from caselock.tabular.omics.genes import Expression
from caselock.tasks.omics.discovery_inputs import normalise_feature_name
from tests.samples import write_table

COHORT = simulate_cohort(120, 200, 6, 20, effect=2)
IDS = COHORT.counts.samples


def write_genes_in_rows(path, matrix):
    return write_table(path, gene=matrix.genes, **dict(zip(matrix.samples, matrix.values, strict=True)))


def write_samples_in_rows(path, matrix):
    return write_table(path, id=matrix.samples, **dict(zip(matrix.genes, matrix.values.T, strict=True)))


@pytest.fixture
def run_discover(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_table(tmp_path / "patients.csv", sample=IDS, pCR=np.where(COHORT.responded, "pCR", "RD"))
    write_genes_in_rows(tmp_path / "rna.csv", COHORT.layers["rna"])
    return lambda arguments, **options: cli("omics", "discover", *arguments.split(), **options)


def test_every_layer_finds_the_planted_effect_only_in_its_subtype(run_discover, tmp_path):
    outcome = np.r_[COHORT.responded[:70], np.arange(50) % 2].astype(int).astype(str)
    outcome[0] = ""
    subtype = ["<b>$TN"] * 70 + ["other"] * 46 + ["rare"] * 3 + [""]
    write_table(
        tmp_path / "patients.csv", sample=IDS, pCR=outcome, Subtype=subtype, data_note=["Simulated"] * 120
    )
    (tmp_path / "sets.gmt").write_text(
        "".join("\t".join([n, "", *g]) + "\n" for n, g in COHORT.gene_sets.items())
    )
    for index, (layer, matrix) in enumerate(COHORT.layers.items()):
        (write_genes_in_rows, write_samples_in_rows)[index % 2](tmp_path / f"{layer}.csv", matrix)
    matrices = " ".join(f"--matrix {layer}={layer}.csv" for layer in COHORT.layers)
    result = run_discover(f"patients.csv {matrices} --gene-sets sets.gmt -o out --figures figures --json")

    assert (result["analysed_rows"], sorted(result["dropped"].values())) == (115, [1, 1, 3])
    planted, null = result["subtypes"]
    discoveries = {e["layer"]: [row for row in e["strongest"] if row["discovery"]] for e in planted["layers"]}
    assert {f"G{index}" for index in range(20)} <= {
        row["feature"] for row in discoveries["rna"] if row["effect"] > 0
    }
    assert (
        sum(row["feature"].endswith("@A") and row["effect"] < 0 for row in discoveries["methylation"]) >= 19
    )
    assert [row["feature"] for row in discoveries["mutation"]] == ["G0"]
    for rows in (planted["gsea"], planted["merged_pathways"]):
        assert [row["pathway"] for row in rows if row["q_value"] <= 0.05] == ["SET0"]
    assert sum(summary["discoveries"] for summary in null["layers"]) <= 1

    html = (tmp_path / "out/discovery.html").read_text()
    assert not any(text in html for text in ("<b>$", "<B>$", "P17", "nan"))
    assert json.loads((tmp_path / "out/discovery.json").read_text()).items() <= result.items()
    assert len(result["figures"]) == html.count("<figure>") == 17
    assert "Simulated" in "".join(ElementTree.parse(result["figures"][-1]).getroot().itertext())
    table = pl.read_csv(tmp_path / "out/model_table.csv")
    assert {"rna_SET0", "mut_G0"} < {row["column"] for row in result["features"]} < {*table.columns}

    run_discover("patients.csv --matrix mutation=mutation.csv -o out")
    assert not (tmp_path / "out/gsea.csv").exists()


def test_evaluate_needs_an_external_cohort_for_discovered_features(run_discover, cli, tmp_path):
    run_discover("patients.csv --matrix rna=rna.csv --top 3")
    command = ["omics", "evaluate", "discovery/model_table.csv", "--outcome", "pCR", "--repeats", 1]
    assert "were chosen on its outcomes" in cli(*command, exit_code=1)

    other = simulate_cohort(60, 200, 6, 20, effect=2, seed=1)
    columns = {f"rna_G{index}": other.layers["rna"].values[:, index] for index in range(20)}
    write_table(tmp_path / "other.csv", pCR=other.responded * 1, **columns)
    result = cli(*command, "--beside", "none", "--external", "other.csv", "--json")
    assert result["external_auc"] > 0.9
    assert "optimistic" in result["data_note"]


def test_a_table_a_matrix_and_a_linear_matrix_give_the_same_tests(run_discover, tmp_path):
    rna = COHORT.layers["rna"]
    columns = dict(zip(rna.genes[:30], rna.values.T, strict=False))
    write_table(tmp_path / "plain.csv", pCR=COHORT.responded * 1, **columns)
    write_table(
        tmp_path / "marked.csv",
        pCR=COHORT.responded * 1,
        age=range(120),
        **{f"{g}_rna": v for g, v in columns.items()},
    )
    write_table(
        tmp_path / "linear.csv", id=IDS, pCR=COHORT.responded * 1, **{g: 2**v for g, v in columns.items()}
    )
    summaries = [
        run_discover(f"{arguments} --json")["subtypes"][0]["layers"][0]
        for arguments in ("plain.csv", "marked.csv", "linear.csv --matrix rna=linear.csv")
    ]
    assert [summary["tested"] for summary in summaries] == [30] * 3
    assert summaries[0]["strongest"] == summaries[1]["strongest"]
    for key in ("effect", "p_value"):
        assert summaries[2]["strongest"][0][key] == pytest.approx(summaries[0]["strongest"][0][key], rel=1e-3)
    assert not (tmp_path / "discovery").exists()


def test_counts_use_deseq2_or_name_the_missing_extra(run_discover, tmp_path, monkeypatch):
    pytest.importorskip("pydeseq2")
    write_genes_in_rows(tmp_path / "counts.csv", COHORT.counts)
    with (tmp_path / "counts.csv").open("a") as file:
        file.write("__no_feature" + "".join(f",{10**6 + index}" for index in range(120)))
    [layer] = run_discover("patients.csv --matrix rna=counts.csv --json")["subtypes"][0]["layers"]
    assert (layer["test"], layer["tested"] + layer["untested"]) == ("DESeq2", 200)
    assert layer["by_deseq2"] >= layer["discoveries"] >= 19
    run_discover("patients.csv --matrix rna=counts.csv")
    tests = pl.read_csv(tmp_path / "discovery/tests.csv")
    assert (tests["p_value"] >= tests["p_value_rank_sum"]).all()

    monkeypatch.setattr("caselock.runtime.extras.find_spec", lambda _: None)
    assert '".[omics]"' in run_discover("patients.csv --matrix rna=counts.csv", exit_code=1)
    assert "G7" in json.dumps(run_discover("patients.csv --matrix rna=counts.csv --rna-test rank-sum --json"))


@pytest.mark.parametrize("gap", [0, np.nan])
def test_estimated_counts_are_corrected_for_depth(run_discover, tmp_path, gap):
    """As from RSEM, with the responders sequenced three times as deeply and no other difference."""
    counts = simulate_cohort(120, 200, 6, 20, seed=1).counts
    values = counts.values * np.where(COHORT.responded, 3, 1)[:, None]
    values[:, ::3] *= 1.01
    values[0, 0] += gap
    write_genes_in_rows(tmp_path / "counts.csv", replace(counts, values=values))
    [layer] = run_discover("patients.csv --matrix rna=counts.csv --rna-test rank-sum --json")["subtypes"][0][
        "layers"
    ]
    assert layer["discoveries"] == 0


def test_receptors_define_the_subtype_and_r_style_ids_match(run_discover, tmp_path):
    ids, er = [f"0{index}-A" for index in range(120)], np.arange(120) % 10 < np.where(COHORT.responded, 2, 8)
    write_table(
        tmp_path / "patients.csv", id=ids, pCR=COHORT.responded * 1, ER_status=er * 1, HER2=np.arange(120) % 4
    )
    values = np.random.default_rng(0).normal(size=(120, 5)) + 4 * er[:, None]
    write_genes_in_rows(
        tmp_path / "rna.csv", Expression([f"X0{index}.A" for index in range(120)], [*"ABCDE"], values)
    )
    result = run_discover("patients.csv --matrix rna=rna.csv --json")
    assert [subtype["name"] for subtype in result["subtypes"]] == ["ER+", "ER-"]  # HER2 is a score here
    assert (result["analysed_rows"], result["features"]) == (120, [])
    assert len(run_discover("patients.csv --matrix rna=rna.csv --pooled --json")["features"]) == 5


def test_the_fdr_is_controlled_within_the_network(run_discover, tmp_path):
    (tmp_path / "seeds.txt").write_text("g1\nG50\n")
    (tmp_path / "edges.sif").write_text("G1 pp G2\nG60 pp G50\nG2 pp G3\n")
    run_discover("patients.csv --matrix rna=rna.csv --seeds seeds.txt --edges edges.sif")
    tests = pl.read_csv(tmp_path / "discovery/tests.csv")
    inside = tests.filter("in_network")
    assert (set(inside["gene"]), set(tests.filter("discovery")["gene"])) == (
        {"G1", "G2", "G50", "G60"},
        {"G1", "G2"},
    )
    assert inside["q_value_network"].to_numpy() == pytest.approx(
        stats.false_discovery_control(inside["p_value"])
    )


def test_a_maf_counts_sequenced_patients_and_non_silent_mutations(run_discover, tmp_path):
    first, second = (np.array(IDS)[side][:8] for side in (COHORT.responded, ~COHORT.responded))
    rows = [f"TP53\tMissense_Mutation\t{sample}" for sample in [*first[:6], first[0]]]
    rows += [f"TP53\tSilent\t{sample}" for sample in [*first, *second]]
    header = "#version 2.4\nHugo_Symbol\tVariant_Classification\tTumor_Sample_Barcode\n"
    (tmp_path / "calls.maf").write_text(header + "\n".join(rows))
    result = run_discover("patients.csv --matrix mutation=calls.maf --json")
    [row] = result["subtypes"][0]["layers"][0]["strongest"]
    assert (result["analysed_rows"], row["effect"]) == (16, 0.75)
    assert row["p_value"] == pytest.approx(stats.fisher_exact([[6, 2], [0, 8]]).pvalue)


def test_probes_are_mapped_to_their_genes(run_discover, tmp_path):
    betas = COHORT.layers["methylation"].values
    write_table(tmp_path / "betas.csv", id=IDS, cg1=betas[:, 200], cg2=betas[:, 0], cg3=betas[:, 1])
    write_table(tmp_path / "probes.csv", probe=["cg1", "cg2"], gene=["G0", "G0;G0"])
    result = run_discover(
        "patients.csv --matrix rna=rna.csv --matrix methylation=betas.csv --regions probes.csv --json"
    )
    assert [row["feature"] for row in result["subtypes"][0]["layers"][1]["strongest"]] == ["G0@CG2"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("patients.csv", "has no features"),
        ("patients.csv --matrix methylation=rna.csv", "not beta values"),
        ("patients.csv --matrix rna=rna.csv --rna-test deseq2", "needs counts"),
        ("patients.csv --matrix rna=rna.csv --seeds patients.csv", "No gene of the network"),
        ("patients.csv --matrix rna=rna.csv --seeds rna.csv --edges patients.csv", "two gene symbols"),
        ("patients.csv --matrix rna=rna.csv --subtype sample", "Nothing can be tested"),
        ("patients.csv --matrix rna=rna.csv --fdr 5", "fdr"),
        ("patients.csv --matrix rna=rna.csv -o .", "would replace"),
        ("patients.csv --layer protein=sample", "no column"),
    ],
)
def test_invalid_input_gives_a_clear_error(run_discover, tmp_path, words, message):
    (tmp_path / "features.csv").write_text("the user's own")
    assert message in run_discover(words, exit_code=1)


@given(st.sampled_from([",", "\t", ";", " "]), st.permutations(range(3)), st.sampled_from(["", '"']))
def test_edges_are_found_among_other_columns(tmp_path_factory, separator, order, quote):
    rows = [("from", "to", "score"), ("tp53", "MDM2", "900"), ("ESR1", "2-Sep", "701")]
    path = tmp_path_factory.mktemp("edges") / "edges.txt"
    path.write_text(
        "\r\n".join(separator.join(quote + row[index] + quote for index in order) for row in rows)
    )
    edges = {frozenset(edge) for edge in read_edges(path, {"TP53", "ESR1", "MDM2"}, {})}
    assert {frozenset({"TP53", "MDM2"}), frozenset({"ESR1", "SEPTIN2"})} < edges


@pytest.mark.parametrize(
    ("header", "name"),
    [
        ("meth_Sept9@chr17_1", "SEPTIN9@CHR17_1"),
        ("MKI67_rna", "MKI67"),
        ("MUT_rna", "MUT"),
        ("rna_MUT", "MUT"),
        ("cnv_6q27", "6Q27"),
        ("PROX1", "PROX1"),
    ],
)
def test_the_layer_affix_is_stripped_from_a_header(header, name):
    assert normalise_feature_name(header, {}, {}) == name


def test_the_mopcr_table_reproduces_the_copy_number_finding(cli, shared_data):
    result = cli("omics", "discover", shared_data / "tabular/mopcr_gdph/gdph_149_all_markers.tsv", "--json")
    assert [(e["responders"], e["others"]) for e in result["subtypes"]] == [(26, 29), (32, 10), (23, 29)]
    assert [(e["subtype"], e["feature"]) for e in result["features"] if e["layer"] == "copy_number"] == [
        ("ER-HER2-", "CCR6")  # on 6q27
    ]


def test_gse25055_p_values_match_scipy(cli, shared_data, tmp_path):
    directory = shared_data / "tabular/gse25055_tnbc"
    sets = shared_data / "tabular/hallmark/h.all.v7.0.symbols.gmt"
    matrix = directory / "expression_log2.csv.gz"
    cli(
        "omics",
        "discover",
        directory / "clinical.csv",
        "--matrix",
        f"rna={matrix}",
        "--gene-sets",
        sets,
        "--permutations",
        100,
        "-o",
        tmp_path,
    )
    patients, genes = pl.read_csv(directory / "clinical.csv"), pl.read_csv(matrix)
    groups = (genes[patients.filter(pCR=label)["sample"].to_list()].to_numpy() for label in (1, 0))
    expected = np.sort(stats.mannwhitneyu(*groups, axis=1).pvalue)
    assert pl.read_csv(tmp_path / "tests.csv")["p_value"].to_numpy() == pytest.approx(expected)
    assert pl.read_csv(tmp_path / "gsea.csv").filter(pathway="HALLMARK_E2F_TARGETS")["nes"].item() > 2
