"""The oncoprint, signatures, map and box plots of `omics discover`, from users' files."""

import gzip
import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from benchmarks.signature_cohort import simulate_catalogue, simulate_counts
from caselock import CaselockError, discover_features
from caselock.intake import fasta
from caselock.intake.substitutions import CHANNELS, read_channel_table
from caselock.schemas.settings import Conventions
from caselock.tabular.omics.discovery import fit_exposures
from caselock.tasks.omics.substitution_counts import count_substitutions

IDS = [f"P{index:02}" for index in range(24)]
PATIENTS = pd.DataFrame({"id": IDS, "pCR": np.arange(24) < 12}).astype({"pCR": int})
CATALOGUE = pd.DataFrame(simulate_catalogue(6).T, CHANNELS, [*"ABCDEF"]).rename_axis("Type")
COUNTS = pd.DataFrame(
    np.vstack([simulate_counts(CATALOGUE.T.to_numpy(), [0, other], 12, 80)[0] for other in (1, 2)]).T,
    CATALOGUE.index,
    IDS,
)
MAF_HEADER = (
    "Hugo_Symbol,Tumor_Sample_Barcode,Variant_Classification,Chromosome,Start_Position,Reference_Allele,"
    "Tumor_Seq_Allele1,Tumor_Seq_Allele2,Mutation_Status,CONTEXT"
)


def write_maf(path, rows, header=MAF_HEADER):
    path.write_text("\n".join([header, *rows]).replace(",", "\t"))
    return path


@pytest.fixture(autouse=True)
def _write_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    PATIENTS.to_csv("patients.csv", index=False)
    CATALOGUE.to_csv("catalogue.tsv", sep="\t")
    COUNTS.to_csv("counts.csv")


def test_a_maf_and_its_table_of_counts_give_the_same_exposures(cli, tmp_path):
    calls = [
        (sample, *re.findall("[ACGT]", channel))
        for (channel, sample), count in COUNTS.stack().items()
        for _ in range(int(count))
    ]
    rows = [
        f"{'TP53' if position % 50 == 0 else 'TTN'},{sample},{'Silent' if position % 50 else 'Splice_Site'},"
        f"1,{position},{reference},{reference},{variant},Somatic,TT{before}{reference}{after}TT"
        for position, (sample, before, reference, variant, after) in enumerate(calls)
    ]
    write_maf(tmp_path / "calls.maf", rows)
    arguments = "patients.csv --matrix mutation=calls.maf --signatures catalogue.tsv -o out --json"
    result = cli("omics", "discover", *arguments.split())
    exposures = pd.read_csv("out/exposures.csv", index_col="patient_id")
    expected = fit_exposures(COUNTS.T, CATALOGUE.T)
    assert exposures[[*"ABC"]].to_numpy() == pytest.approx(expected[:, :3])
    test = next(row for row in result["exposures"]["tests"] if row["signature"] == "A")
    assert test["p_value"] == pytest.approx(
        stats.mannwhitneyu(*np.split(expected[:, 0] / expected.sum(1), 2)).pvalue
    )
    html = (tmp_path / "out/discovery.html").read_text()
    assert "B in all patients (up), C in all patients (down)" in html
    assert not any(sample in html or sample in str(result) for sample in IDS)

    from_table = discover_features(PATIENTS, signatures="catalogue.tsv", mutation_counts="counts.csv")
    assert from_table.to_dict()["exposures"] == result["exposures"]
    assert from_table.figure_names == ["signatures"]
    exposures.drop(columns="subtype").T.to_csv("fitted.csv")
    imported = discover_features(PATIENTS, exposures="fitted.csv").exposures
    assert [row.q_value for row in imported.tests][1:] == pytest.approx(
        [row["q_value"] for row in result["exposures"]["tests"]][1:]
    )


@pytest.mark.parametrize(
    "convert",
    [
        lambda table: table.iloc[::-1],
        lambda table: table.T.rename(columns=lambda channel: re.sub(r"\W", ".", channel)),
        lambda table: table.rename(lambda name: f"{name[0]}{name[2]}{name[6]}>{name[0]}{name[4]}{name[6]}"),
        lambda table: table.set_index(
            [table.index.str[2:5], table.index.str[:3:2] + table.index.str[6]]
        ).rename_axis(["Type", "SubType"]),
    ],
    ids=["reversed", "transposed by R", "trinucleotides", "two columns"],
)
def test_every_layout_of_channels_gives_the_same_values(convert, tmp_path):
    convert(CATALOGUE).to_csv(path := tmp_path / "layout.csv")
    names, values = read_channel_table(path, Conventions())
    assert (names, values) == ([*"ABCDEF"], pytest.approx(CATALOGUE.T.to_numpy()))


def test_substitutions_are_read_from_a_genome_on_the_pyrimidine_strand(tmp_path):
    (genome := tmp_path / "genome.fa.gz").write_bytes(gzip.compress(b">chr1 first\nAAcg\nTTA\n>chrX\nCAT\n"))
    rows = [
        "TP53,P1,Silent,1,4,G,G,A,Somatic",  # CGT>CAT, which is A[C>T]G on the other strand
        "WRAP53,P1,Intron,1,4,G,G,A,Somatic",
        "Unknown,P1,IGR,23,2,A,C,A,",
        "TP53,P2,Silent,1,3,C,C,T,Germline",
        "TP53,P2,Frame_Shift_Del,1,5,T,T,-,Somatic",
    ]
    path = write_maf(tmp_path / "calls.maf", rows, MAF_HEADER.removesuffix(",CONTEXT"))
    counts = count_substitutions(path, genome, notes := [])
    assert [(CHANNELS[index], counts.values[0, index]) for index in np.flatnonzero(counts.values[0])] == [
        ("A[C>T]G", 1),
        ("A[T>G]G", 1),
    ]
    assert not counts.values[1].any()
    assert "not a single-base substitution (1); germline (1); a repeat of another row (1)" in notes[0]
    with pytest.raises(CaselockError, match="--genome"):
        count_substitutions(path, None, [])
    genome.write_bytes(gzip.compress(b">1\nAAAAAAA\n>X\nCAT\n"))
    with pytest.raises(CaselockError, match="1 of 2 substitutions"):
        count_substitutions(path, genome, [])


@settings(max_examples=20)
@given(st.lists(st.text("ACGT", max_size=30), min_size=1, max_size=3), st.integers(1, 9), st.integers(1, 20))
def test_bases_do_not_depend_on_lines_or_blocks(tmp_path_factory, sequences, line_length, block_bytes):
    path = tmp_path_factory.mktemp("genome") / "genome.fa"
    lines = [
        line
        for index, text in enumerate(sequences)
        for line in (f">{index}", *re.findall(f".{{1,{line_length}}}", text))
    ]
    path.write_text("\r\n".join(lines))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fasta, "_BLOCK_BYTES", block_bytes)
        bases = fasta.read_bases(path, {str(index): np.arange(32) for index in range(len(sequences))})
    assert [codes.tobytes().decode() for codes in bases.values()] == [f"N{text:N<31}" for text in sequences]


def test_the_oncoprint_has_each_patients_class_and_the_frequencies_by_response(tmp_path):
    rows = [f"TP53,{sample},Missense_Mutation" for sample in IDS[:4]]
    rows += ["TP53,P00,stop_gained", "GATA3,P12,Frame_Shift_Ins", "GATA3,P01,In_Frame_Del"]
    rows += [f"TTN,{sample},Silent" for sample in IDS[:5] + IDS[12:15]]
    maf = write_maf(tmp_path / "calls.maf", rows, "Hugo_Symbol,Tumor_Sample_Barcode,Variant_Classification")
    oncoprint = discover_features(PATIENTS, matrix={"mutation": maf}).oncoprint
    assert [list(gene.values()) for gene in oncoprint.genes] == [["TP53", 4, 5, 0, 3], ["GATA3", 1, 5, 1, 3]]
    assert [[code and oncoprint.classes[code - 1] for code in row] for row in oncoprint["values"]] == [
        ["Missense", "Missense", "Missense", "Several classes", 0, 0, 0, 0],
        ["In-frame", 0, 0, 0, 0, "Frameshift", 0, 0],
    ]


def test_the_map_ignores_the_order_of_rows_and_the_box_plot_has_the_tested_values():
    genes = pd.DataFrame(np.random.default_rng(0).normal(size=(24, 12))).add_prefix("rna_G")
    table = PATIENTS.join(genes).assign(rna_RARE=np.arange(24) % 2)
    first, second = (discover_features(rows, plot="g3") for rows in (table, table.iloc[::-1]))
    assert first.embedding.features == 12
    assert first.to_frame("embedding").equals(second.to_frame("embedding"))
    [group] = first.distributions[0].groups
    assert group.responders == pytest.approx(sorted(genes["rna_G3"][:12]))
    assert group.p_value == pytest.approx(stats.mannwhitneyu(group.responders, group.others).pvalue)
    with pytest.raises(CaselockError, match="G99 is not a tested feature"):
        discover_features(table.iloc[:, :5], plot="G99")


@pytest.mark.parametrize(
    ("arguments", "exit_code", "message"),
    [
        ("--signatures catalogue.tsv", 2, "no substitutions to fit"),
        ("--mutation-counts counts.csv", 2, "needs a catalogue"),
        ("--signatures catalogue.tsv --mutation-counts counts.csv --signature Z", 2, "Choose one of: A, B"),
        ("--signatures counts.csv --mutation-counts catalogue.tsv", 1, "no sample is one of the patients"),
        ("--signatures reordered.csv --mutation-counts counts.csv", 1, "Put the channels first"),
        ("--signatures patients.csv --mutation-counts counts.csv", 1, "lacks 96 of the 96"),
        ("--signatures catalogue.tsv --mutation-counts fractions.csv", 1, "No patient has 20 substitutions"),
        ("--signatures catalogue.tsv --mutation-counts negative.csv", 1, "empty or negative"),
    ],
)
def test_invalid_signature_input_gives_a_clear_error(cli, arguments, exit_code, message):
    (COUNTS / 80).to_csv("fractions.csv")
    CATALOGUE.round(4).reset_index().iloc[:, ::-1].to_csv("reordered.csv", index=False)
    (COUNTS - 1).to_csv("negative.csv")
    assert message in cli("omics", "discover", "patients.csv", *arguments.split(), exit_code=exit_code)
