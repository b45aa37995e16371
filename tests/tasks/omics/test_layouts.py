"""One cohort in the layouts of cBioPortal, GDC, featureCounts, HTSeq and R gives one result."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from caselock.errors import FileError
from caselock.intake.gene_maps import read_gene_map
from caselock.intake.gene_sets import read_gene_sets
from caselock.tabular.omics.column_names import infer_layer, strip_layer_affix
from caselock.tasks.ingestion.source import Source
from caselock.tasks.omics.discovery_inputs import read_file_inputs
from caselock.tasks.omics.expression import MatrixReader
from caselock.tasks.omics.feature_table import Layout, read_training_table
from caselock.tasks.omics.mutations import read_maf
from caselock.tasks.omics.sample_names import match_samples

GENES = ["GC", "STAT1", "UNK", *(f"ZNF{number}" for number in range(100, 109))]
ENSEMBL = [f"ENSG{number:011}" for number in range(len(GENES))]
IDS = [f"TCGA-A1-A0S{letter}" for letter in "ABCDE"]
HTSEQ_TALLIES = ["__no_feature", "__ambiguous", "__too_low_aQual", "__not_aligned", "__alignment_not_unique"]
STAR_TALLIES = ["N_unmapped", "N_multimapping", "N_noFeature", "N_ambiguous"]
POSITIONS = np.arange(len(GENES)) * 1_234_567 + 20_000_000


def simulate_counts(seed):
    values = np.random.default_rng(seed).integers(0, 3_000, (len(GENES), len(IDS)))
    return pd.DataFrame(values, pd.Index(GENES, name="gene"), IDS)


def add_annotations(counts, **columns):
    return counts.assign(**columns)[[*columns, *counts]]


def add_tallies(counts, names):
    return pd.concat([counts, pd.DataFrame(900_000, names, counts.columns)]).rename_axis("gene")


def format_feature_counts(counts):
    table = add_annotations(counts, Chr="1;1", Start="10;90", End="50;200", Strand="+;+", Length=152)
    table = table.rename(columns={name: f"/data/run.1/{name}_Aligned.sortedByCoord.out.bam" for name in IDS})
    return '# Program:featureCounts v2.0.6; Command:"featureCounts" "-a"\n' + table.rename_axis(
        "Geneid"
    ).to_csv(sep="\t")


LAYOUTS = {
    "featureCounts": format_feature_counts,
    "cBioPortal": lambda counts: (
        add_annotations(counts.add_suffix("-01"), Entrez_Gene_Id=range(12))
        .rename_axis("Hugo_Symbol")
        .to_csv(sep="\t")
    ),
    "cBioPortal proteins": lambda counts: (
        counts.rename(index=lambda gene: f"{gene}|{gene}")
        .rename_axis("Composite.Element.REF")
        .to_csv(sep="\t")
    ),
    "GDC": lambda counts: (
        add_annotations(counts.add_suffix("-01A-11R-A144-07"), gene_name=GENES, gene_type="protein_coding")
        .set_axis(pd.Index([f"{name}.15" for name in ENSEMBL], name="gene_id"))
        .to_csv(sep="\t")
    ),
    "biomaRt": lambda counts: add_annotations(
        counts,
        chromosome_name=19,
        start_position=POSITIONS,
        transcript_length=900,
        percentage_gene_gc_content=41.5,
    ).to_csv(),
    "unknown position header": lambda counts: add_annotations(counts, Anfang=POSITIONS).to_csv(),
    "DESeq2": lambda counts: add_annotations(counts, baseMean=7.5, log2FoldChange=-1.5, padj=0.5).to_csv(),
    "HTSeq": lambda counts: add_tallies(counts, HTSEQ_TALLIES).to_csv(sep="\t"),
    "HTSeq through R": lambda counts: add_tallies(counts, [f"X{name}" for name in HTSEQ_TALLIES]).T.to_csv(),
    "STAR": lambda counts: add_tallies(counts, STAR_TALLIES).add_suffix("ReadsPerGene.out.tab").to_csv(),
    "R": lambda counts: counts.rename(columns=lambda name: f"X.data.{name.replace('-', '.')}.bam").to_csv(),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@settings(max_examples=3, derandomize=True)
@given(st.integers(0, 1_000))
def test_every_layout_gives_the_same_matrix(tmp_path_factory, layout, seed):
    counts, path = simulate_counts(seed), tmp_path_factory.getbasetemp() / "layout.txt"
    path.write_text(LAYOUTS[layout](counts))
    for matrix in (
        MatrixReader().read_for_patients(path, "rna", IDS),
        MatrixReader().read_expression(path, genes=GENES),
    ):
        assert matrix.genes == GENES
        assert matrix.values.tolist() == counts.T.to_numpy().tolist()


def test_notes_name_what_a_matrix_leaves_out(tmp_path):
    counts = add_annotations(add_tallies(simulate_counts(0), ["X__no_feature"]), width=5).assign(Total=1)
    (path := tmp_path / "counts.csv").write_text(counts.to_csv() + "ZNF200\n")
    (reader := MatrixReader()).read_expression(path, genes=GENES)
    assert reader.notes == [
        "Columns or rows of counts.csv that hold no sample or gene: Total, width, line 15.",
        "Names in counts.csv left out, as no gene or as a date that could be two: X__no_feature.",
    ]


def test_a_gdc_file_is_one_sample(tmp_path):
    (path := tmp_path / "P1.rna_seq.augmented_star_gene_counts.tsv").write_text(
        "# gene-model: GENCODE v36\n"
        "gene_id\tgene_name\tgene_type\tunstranded\tstranded_first\ttpm_unstranded\tfpkm_uq_unstranded\n"
        + "".join(f"{name}\t\t\t9\t9\t\t\n" for name in STAR_TALLIES)
        + "".join(
            f"{ENSEMBL[n]}.1\t{gene}\tprotein_coding\t7\t3\t{n}.5\t0.1\n" for n, gene in enumerate(GENES)
        )
    )
    matrix = (reader := MatrixReader()).read_expression(path, genes=GENES)
    assert (matrix.samples, matrix.genes, matrix.values[0, :2].tolist()) == (["P1"], GENES, [0.5, 1.5])
    assert "read from tpm_unstranded" in reader.notes[0]


def test_counts_without_a_header_are_refused(tmp_path):
    add_tallies(simulate_counts(0), HTSEQ_TALLIES).to_csv(path := tmp_path / "htseq.csv", header=False)
    with pytest.raises(FileError, match="row 1: it holds values"):
        MatrixReader().read_expression(path, genes=GENES)


@pytest.mark.parametrize(
    ("samples", "ids", "expected"),
    [
        ("X01.A.bam X02.A.sorted.bam", "01-A 02-A", "01-A 02-A"),
        ("X1.bam X11.bam", "1 11", "1 11"),
        ("P1_S1_L001 P10.CEL.gz", "P1 P10", "P1 P10"),
        ("lib_P1_T lib_P2_T", "P1 P2", "P1 P2"),
        ("out/1/Aligned.out.bam out/2/Aligned.out.bam", "1 2", "1 2"),
        ("P1 P1.bam", "P1", "P1 -"),
        ("P1_L001 P1_L002 P2_L001", "P1 P2", "- - P2"),
        ("P1 P2_normal P3_normal", "P1 P2 P3", "P1 - -"),
        ("batch_1 batch_2", "1 2", "- -"),
        ("P10 P20", "P1 P2", "- -"),
        ("TCGA-A1-A0SA-11A TCGA.A1.A0SB.01A", "TCGA-A1-A0SA TCGA-A1-A0SB", "- TCGA-A1-A0SB"),
    ],
)
def test_a_sample_matches_only_its_patient(samples, ids, expected):
    matches = match_samples(samples.split(), ids.split()).ids
    assert [matches.get(sample.upper(), "-") for sample in samples.split()] == expected.split()


MAP_COLUMNS = {
    "gene_id": ENSEMBL,
    "gene_name": GENES,
    "gene_type": ["protein_coding", "lncRNA", "TEC"] * 4,
    "chromosome": [f"chr{number + 1}" for number in range(12)],
    "start": POSITIONS,
    "description": [f"zinc finger protein {number}" for number in range(12)],
}


@settings(max_examples=30, derandomize=True)
@given(st.permutations(list(MAP_COLUMNS)), st.sets(st.sampled_from(list(MAP_COLUMNS)[2:])), st.booleans())
def test_a_gene_map_is_read_in_any_column_order(tmp_path_factory, order, omitted, has_header):
    table = pd.DataFrame(MAP_COLUMNS)[[name for name in order if name not in omitted]]
    table.to_csv(path := tmp_path_factory.getbasetemp() / "map.tsv", sep="\t", index=False, header=has_header)
    notes = []
    assert read_gene_map(path, notes) == dict(zip(ENSEMBL, GENES, strict=True))
    assert len(notes) == (table.shape[1] > 2)


def test_a_gene_map_without_symbols_is_refused(tmp_path):
    pd.DataFrame(MAP_COLUMNS)[["gene_id", "gene_type"]].to_csv(path := tmp_path / "map.csv", index=False)
    with pytest.raises(FileError, match="it has: gene_id, gene_type"):
        read_gene_map(path)


@pytest.mark.parametrize(
    ("cells", "note_count"),
    [
        ("na\tESR1\tHLA-A", 0),
        ("\tESR1,1.0\tHLA-A, -2e-3", 1),
        ("na\tESR1:0.5\tHLA-A;1", 1),
        ("na\tESR1,HLA-A", 0),
        ("ESR1\tHLA-A", 1),
    ],
)
def test_every_gmt_spelling_gives_the_same_set(tmp_path, cells, note_count):
    (path := tmp_path / "sets.gmt").write_text(f"SET_A\t{cells}\n")
    notes = []
    assert (read_gene_sets(path, notes=notes), len(notes)) == ({"SET_A": ["ESR1", "HLA-A"]}, note_count)


def test_withdrawn_calls_are_no_mutations(tmp_path):
    calls = [
        "Somatic,Valid,PASS",
        "Germline,,.",
        "Wildtype,,PASS",
        "None,,",
        "Somatic,Redacted,",
        "Somatic,,wga;oxog",
    ]
    (path := tmp_path / "calls.maf").write_text(
        "#sequenced_samples: P0 P6\n"
        + (
            "Hugo_Symbol,Tumor_Sample_Barcode,Variant_Classification,Mutation_Status,Validation_Status,FILTER\n"
            + "".join(f"TP53,P{number},Missense_Mutation,{call}\n" for number, call in enumerate(calls))
        ).replace(",", "\t")
    )
    matrix = read_maf(path, notes := [])
    assert matrix.values[:, 0].tolist() == [1, 1, 0, 0, 0, 0, 0]
    assert (
        "Mutation_Status none, wildtype (2); Validation_Status redacted (1); FILTER wga;oxog (1)" in notes[0]
    )


@pytest.mark.parametrize(
    ("header", "layer", "name"),
    [
        ("tnbc_rna_C9orf72", "rna", "C9orf72"),
        ("er_neg_meth_KIT@chr4_1_2", "methylation", "KIT@chr4_1_2"),
        ("MKI67_rna_tpm", "rna", "MKI67"),
        *((name, "clinical", name) for name in ("ER_protein_status", "TOTAL_MUT_COUNT", "post_rna_MKI67")),
    ],
)
def test_a_layer_is_found_within_a_header(header, layer, name):
    assert (infer_layer(header), strip_layer_affix(header)) == (layer, name)


def test_discovery_tests_or_names_every_column(tmp_path):
    headers = ["rna_KIT", "tnbc_rna_AR", "tumour_rna_EGFR", "stroma_rna_EGFR", "rna_X__no_feature", "PGR"]
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(8, 6)), columns=headers)
    table.assign(pCR=[0, 1] * 4, erneg_rna_AR=table["tnbc_rna_AR"]).to_csv(tmp_path / "t.csv", index=False)
    inputs = read_file_inputs(Source(tmp_path / "t.csv"), Layout(outcome="pCR"), {})
    assert inputs.layers["rna"].genes == ["AR", "KIT", "stroma_rna_EGFR", "tumour_rna_EGFR"]
    assert all(text in " ".join(inputs.notes) for text in ("1 (PGR)", "rna_X__no_feature", "value: AR."))


def test_signs_are_levels_and_missing_tokens_are_not(tmp_path):
    pd.DataFrame(
        {
            "ER": ["+", "-", "\u2212", "[Not Available]", "+", "-"],
            "histology": ["ductal", "-", "lobular", "[Unknown]", "'--", "not reported"],
            "therapy": ["None", "None", "None", "None", "Taxane", "None"],
            "PR": ["Positive"] * 4 + ["Positve", "Negative"],
            "pCR": ["1", "0", "1", "0", "1", "[Not Available]"],
        }
    ).to_csv(tmp_path / "patients.csv", index=False)
    training = read_training_table(Source(tmp_path / "patients.csv"), Layout(outcome="pCR"))
    table = training.patients.table
    assert table["ER"].to_list() == ["+", "-", "-", None, "+"]
    assert table["histology"].to_list() == ["ductal", None, "lobular", None, None]
    assert table["therapy"].to_list() == ["none"] * 4 + ["taxane"]
    assert training.list_near_spellings()[0].startswith('"Positve" in PR')
