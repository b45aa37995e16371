"""Reading matrices in their many formats, and their ssGSEA scores."""

import gzip
from contextlib import suppress
from datetime import datetime

import gseapy
import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from caselock.errors import CaselockError
from caselock.intake.gene_maps import read_gene_map
from caselock.intake.gene_sets import read_edges, read_gene_sets, read_symbols
from caselock.tabular.omics.genes import Expression, resolve_symbol
from caselock.tabular.omics.pathways import compute_ssgsea
from caselock.tasks.omics.expression import MatrixReader
from caselock.tasks.omics.pathways import score_pathways

GENES = ["SEPT2", "MARCH5", *(f"G{number}" for number in range(78))]
SETS = {"first": GENES[:20], "spread": GENES[::4], "small": GENES[:3]}


@pytest.fixture
def matrix():
    values = np.random.default_rng(0).lognormal(3, 2, (len(GENES), 5)).round(6)
    return pd.DataFrame(values, pd.Index(GENES, name="gene"), [f"00{number}" for number in range(5)])


@pytest.fixture
def score(tmp_path):
    (tmp_path / "sets.gmt").write_text(
        "".join(f"{name}\t\t{chr(9).join(genes)}\t\r\n" for name, genes in SETS.items())
    )

    def score_content(content, name="matrix.csv", **options):
        path = tmp_path / name
        content(path) if callable(content) else path.write_text(content)
        return score_pathways(path, tmp_path / "sets.gmt", **options).scores

    return score_content


def score_with_gseapy(matrix):
    results = gseapy.ssgsea(matrix, {name: SETS[name] for name in ("first", "spread")}, outdir=None).res2d
    return results.pivot(index="Name", columns="Term", values="ES").to_numpy(float)


def test_scores_match_gseapy(score, matrix):
    assert score(matrix.to_csv()).drop("sample").to_numpy() == pytest.approx(score_with_gseapy(matrix))


def test_reference_scores_match_the_paper_and_do_not_depend_on_the_batch(score, matrix, tmp_path):
    matrix.to_csv(reference := tmp_path / "reference.csv")
    logs = np.log2(matrix + 0.01)
    together = score(matrix.to_csv(), reference=reference)
    assert together.drop("sample").to_numpy() == pytest.approx(
        score_with_gseapy(logs.sub(logs.mean(axis=1), axis=0).div(logs.std(axis=1), axis=0))
    )
    assert score(matrix[["003"]].to_csv(), reference=reference).equals(together[3])
    with pytest.raises(CaselockError, match="on a log scale, and the reference is on a linear"):
        score(logs.to_csv(), reference=reference)


@given(st.integers(0, 1_000))
def test_scores_with_ties_and_missing_values_do_not_depend_on_gene_order(seed):
    random = np.random.default_rng(seed)
    values, order = random.integers(4, size=(1, len(GENES))).astype(float), random.permutation(len(GENES))
    values[0, order[-3:]] = np.nan
    with_missing = compute_ssgsea(Expression(["a"], GENES, values), SETS)
    without_missing = compute_ssgsea(
        Expression(["a"], [GENES[index] for index in order[:-3]], values[:, order[:-3]]), SETS
    )
    assert with_missing.values == pytest.approx(without_missing.values)


def write_workbook(matrix, path):
    book = openpyxl.Workbook()
    dates = {"SEPT2": datetime(2026, 9, 2), "MARCH5": datetime(2026, 3, 5)}  # noqa: DTZ001
    for row in (
        ["Study 4"],
        [],
        [None, *matrix.columns],
        *([dates.get(g, g), *v] for g, v in matrix.iterrows()),
    ):
        book.active.append(row)
    book.save(path)


def format_with_ensembl_ids(matrix, **described):
    ids = pd.Index([f"ENSG{number:011}.2" for number in range(len(matrix))], name="gene_id")
    return matrix.assign(**described)[[*described, *matrix]].set_axis(ids).to_csv(sep="\t")


FORMATS = {
    "transposed.csv": lambda m: m.T.to_csv(),
    "german.csv": lambda m: "Title\n\n" + m.to_csv(sep=";", decimal=",", lineterminator="\r\n") + ";;;;;\n",
    "r.tsv": lambda m: m.to_csv(sep="\t", index_label=False, quoting=2),
    "described.csv": lambda m: m.assign(description="kinase, type 2", Length=1_500).to_csv(),
    "dates.csv": lambda m: m.rename(index={"SEPT2": "2-Sep", "MARCH5": "Mar-05"}).to_csv(),
    "renamed.csv": lambda m: m.rename(index={"SEPT2": "SEPTIN2"}).rename(index=str.lower).to_csv(),
    "joined.csv": lambda m: m.rename(index=lambda gene: f"ENSG001.4|{gene}").to_csv(),
    "repeats.csv": lambda m: pd.concat([m[:9] / 2, m, m[:1].rename(index={"SEPT2": "1-Mar"})]).to_csv(),
    "marked.csv": lambda m: m.T.add_suffix("_rna").assign(pCR=1).to_csv(),
    "spaces.txt": lambda m: m.to_csv(sep=" ", index_label=False, quoting=2),
    "trailing.csv": lambda m: m.to_csv().replace("\n", ",\n").replace(",\n", "\n", 1),
    "numbered.csv": lambda m: m.reset_index().to_csv(),
    "numbered_samples.csv": lambda m: m.T.rename_axis("Sample ID").reset_index().to_csv(),
    "genes_last.csv": lambda m: m.assign(symbol=m.index).to_csv(index=False),
    "day_numbers.csv": lambda m: m.rename(index={"SEPT2": "44441", "MARCH5": "05. Mrz"}).to_csv(),
    "totals.csv": lambda m: m.assign(Total=1e6).to_csv() + "__no_feature" + ",1e9" * 6 + "\nSource: ours\n",
    "groups.csv": lambda m: m.to_csv().replace("\n", "\ngroup,pCR,RD,RD,NA,pCR\n", 1),
    "batches.csv": lambda m: "batch,a,b,c,d,e\n" + m.to_csv(),
    "star.tsv": lambda m: (
        "# gene-model: v36\n" + format_with_ensembl_ids(m, gene_name=m.index, gene_type="coding")
    ),
    "gtex.gct": lambda m: "#1.2\n80\t6\n" + format_with_ensembl_ids(m, Description=m.index),
    "gistic.txt": lambda m: m.assign(**{"Locus ID": range(80), "Cytoband": "1p36"}).to_csv(sep="\t"),
    "cptac.gct": lambda m: (
        "#1.3\n80\t5\t1\t1\n"
        + m.assign(score=7.5)[["score", *m]]
        .to_csv(sep="\t")
        .replace("\n", "\nage\tna" + "\t61" * 5 + "\n", 1)
    ),
    "series_matrix.txt": lambda m: (
        '!Series_title\t"A, B"\n\n!Sample_age'
        + '\t"61"' * 5
        + "\n!series_matrix_table_begin\n"
        + m.to_csv(sep="\t", quoting=2)
        + "!series_matrix_table_end\n"
    ),
    "sizes.gct": lambda m: "#1.2\n80\t5\n" + m.to_csv(sep="\t"),
    "zipped.csv.gz": lambda m: lambda path: path.write_bytes(gzip.compress(m.to_csv().encode())),
    "pandas.parquet": lambda m: m.to_parquet,
    "book.xlsx": lambda m: lambda path: write_workbook(m, path),
}


@pytest.mark.parametrize("name", FORMATS)
def test_every_matrix_format_gives_the_same_scores(score, matrix, name):
    assert score(FORMATS[name](matrix), name).equals(score(matrix.to_csv()))


@pytest.mark.parametrize("header", ["gene,003", ",003", '"003"'])
def test_one_sample_keeps_its_name(score, matrix, header):
    assert score(f"{header}\n" + matrix["003"].to_csv(header=False)).equals(score(matrix.to_csv())[3])


def test_numbered_samples_are_not_taken_for_entrez_ids(tmp_path, matrix):
    matrix.set_axis(range(1, 81)).rename_axis("gene").set_axis(range(1, 6), axis=1).to_csv(tmp_path / "m.csv")
    for hints in ({"genes": {*map(str, range(20))}}, {"ids": {*map(str, range(20))}}):
        assert MatrixReader().read_expression(tmp_path / "m.csv", **hints).samples == [*"12345"]


def test_probes_are_mapped_to_genes(score, matrix, tmp_path):
    probes = {gene: f"{1000 + number}_s_at" for number, gene in enumerate(GENES)}
    (tmp_path / "map.csv").write_text("".join(f"{gene},{probe}\n" for gene, probe in probes.items()))
    scores = score(matrix.rename(index=probes).to_csv(), gene_map=tmp_path / "map.csv")
    assert scores.equals(score(matrix.to_csv()))


def test_ensembl_ids_need_a_map(score, matrix, tmp_path):
    ids = {gene: f"ENSG{number:011}" for number, gene in enumerate(GENES)}
    (tmp_path / "map.tsv").write_text("".join(f"{ensembl}\t{gene}\n" for gene, ensembl in ids.items()))
    versioned = matrix.rename(index=lambda gene: f"{ids[gene]}.12").to_csv()
    assert score(versioned, gene_map=tmp_path / "map.tsv").equals(score(matrix.to_csv()))
    with pytest.raises(CaselockError, match="--gene-map"):
        score(versioned)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: text.replace("G3,", "G3,x"), 'row 7: "x'),
        (lambda text: text.partition("\n")[2], "row 1: it holds values"),
        (lambda text: text.replace("\n", ",\n").replace("004,", "004").replace("gene", "000x"), "a header"),
        (lambda text: text[:-25], "row 81: it has 4 cells"),
        (lambda text: text.replace(",001,", ",000,"), '"000" is not one'),
    ],
)
def test_a_damaged_matrix_is_refused(score, matrix, edit, message):
    with pytest.raises(CaselockError, match=message):
        score(edit(matrix.to_csv()))


@pytest.mark.parametrize(
    "name", ["DECR1", "MARCKS", "SEPSECS", "HLA-A", "C1ORF112", "NKX2-1", "7157", "MARK-2"]
)
def test_other_symbols_are_unchanged(name):
    assert resolve_symbol(name) == name


@pytest.mark.parametrize(
    ("names", "gene"),
    [
        (["2-Sep", "Sep-02", "02. Sep", "9/2/2021", "02.09.2021", "2021-09-02", "44441"], "SEPTIN2"),
        (["1-Mar", "3/9/2021", "2002-09-01T00:00:00"], None),
        (["HLA.A", "HLA-A|3105", "ENSG00000206503.13|HLA-A", "HLA-A (ENSG00000206503)"], "HLA-A"),
    ],
)
def test_symbols_that_other_tools_corrupted_are_resolved(names, gene):
    assert {resolve_symbol(name) for name in names} == {gene}


CELLS = ["", "TP53", "gene", "symbol", "0", "1", "1.5", "1,5", "NA", "#1.3", '"', '"a,b"', "2-Sep", "é", " "]
TABLES = st.builds(
    lambda rows, mark: "\n".join(map(mark.join, rows)),
    st.lists(st.lists(st.sampled_from(CELLS), min_size=1, max_size=4), max_size=6),
    st.sampled_from(",;\t "),
)


@given(TABLES | st.text('a1.,;|!\t\n\r"- ', max_size=40))
def test_any_text_is_read_or_refused_clearly(tmp_path_factory, text):
    (path := tmp_path_factory.getbasetemp() / "fuzz.txt").write_text(text)
    with suppress(CaselockError):
        expression = MatrixReader().read_expression(path, genes={"TP53"}, ids={"1"})
        assert expression.values.shape == (len(expression.samples), len(expression.genes))
    for read in (read_gene_sets, read_gene_map, read_symbols, lambda path: read_edges(path, {"TP53"}, {})):
        with suppress(CaselockError):
            assert all(read(path))


def test_real_matrices_in_both_orientations(cli, shared_data):
    tabular = shared_data / "tabular"
    sets = ("--gene-sets", tabular / "hallmark" / "h.all.v7.0.symbols.gmt", "--json")
    rows = cli("omics", "pathways", tabular / "gse25055_tnbc" / "expression_log2.csv.gz", *sets)
    columns = cli("omics", "pathways", tabular / "mopcr_gdph" / "transneo_her2e_14x19475_rna.csv.gz", *sets)
    assert (len(rows["scores"]), len(columns["scores"]), len(columns["set_sizes"])) == (73, 14, 50)
    for result in (rows, columns):  # two programmes of proliferation
        e2f, g2m = (
            [scores[f"HALLMARK_{name}"] for scores in result["scores"].values()]
            for name in ("E2F_TARGETS", "G2M_CHECKPOINT")
        )
        assert np.corrcoef(e2f, g2m)[0, 1] > 0.85
