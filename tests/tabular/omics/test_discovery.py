"""The statistics of `omics discover`, against SciPy, gseapy, pydeseq2 and ActivePathways."""

from itertools import combinations

import activepathways
import gseapy
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from benchmarks.discovery_cohort import simulate_cohort
from caselock.errors import CaselockError
from caselock.stats.evidence.ranks import compute_midranks
from caselock.tabular.omics import discovery
from caselock.tabular.omics.discovery import DiscoveryPlan, discover
from caselock.tabular.omics.discovery.gsea import compute_outcome_p_values
from caselock.tabular.omics.discovery.merged_pathways import compute_ranked_hypergeometric
from caselock.tabular.omics.discovery.permutations import (
    compute_positions,
    permute_outcomes,
    select_testable_sets,
)
from caselock.tabular.omics.discovery.regions import choose_regions
from caselock.tabular.omics.discovery.univariate import PermutationRankSum
from caselock.tabular.omics.genes import Expression


@pytest.mark.parametrize(
    ("responders", "others", "digits"), [(20, 35, 1), (20, 35, 9), (5, 30, 9), (9, 3, 9)]
)
def test_rank_sum_tests_match_scipy(responders, others, digits):
    rng = np.random.default_rng(0)
    responded = np.arange(responders + others) < responders
    values = (rng.normal(size=(responded.size, 40)) + responded[:, None] * np.linspace(-1, 1, 40)).round(
        digits
    )
    values[rng.random(values.shape) < 0.05] = np.nan
    z, p_values = discovery.rank_sum_tests(values, responded)
    expected = [
        stats.mannwhitneyu(column[responded], column[~responded], nan_policy="omit") for column in values.T
    ]
    assert p_values == pytest.approx([result.pvalue for result in expected])
    assert PermutationRankSum(values).compute_z(responded[None])[0] == pytest.approx(z, abs=1e-5)


@given(st.lists(st.integers(-1, 3), min_size=1, max_size=4), st.integers(3, 4), st.integers(12, 18))
def test_a_small_p_value_with_ties_is_at_least_the_exact_one(outside, responders, tied):
    values = np.r_[sorted(outside)[::-1], np.zeros(tied)]
    ranks = stats.rankdata(values) - (values.size + 1) / 2
    [p_value] = discovery.rank_sum_tests(values[:, None], np.arange(ranks.size) < responders)[1]
    exact = np.mean(np.abs(np.sum([*combinations(ranks, responders)], 1)) >= abs(ranks[:responders].sum()))
    normal = stats.mannwhitneyu(values[:responders], values[responders:]).pvalue if any(outside) else 1
    assert p_value == pytest.approx(normal if normal >= 0.01 else max(exact, normal))


def test_a_transcript_that_three_patients_have_is_no_discovery():
    responded, values = np.arange(70) < 10, np.r_[1.0, 2, 3, np.zeros(67)]
    assert stats.mannwhitneyu(values[responded], values[~responded]).pvalue < 2e-5
    assert discovery.rank_sum_tests(values[:, None], responded)[1] == pytest.approx(
        10 * 9 * 8 / (70 * 69 * 68)
    )


def test_fisher_tests_leave_out_patients_who_were_not_sequenced():
    mutated = np.array([[1, 1, 1, 1, 0, 0, 0, 0, np.nan], [0, 1, 0, 1, 1, 0, 1, np.nan, 0]]).T
    assert discovery.fisher_tests(mutated, np.arange(9) < 4) == pytest.approx([2 / 70, 1])


def test_deseq2_matches_pydeseq2_with_outliers_and_empty_groups():
    pytest.importorskip("pydeseq2")
    from pydeseq2.dds import DeseqDataSet
    from pydeseq2.ds import DeseqStats

    cohort = simulate_cohort(20, 120, 4, 10, effect=3)
    counts, responded = cohort.counts.values, cohort.responded
    counts += np.random.default_rng(0).geometric(0.05, counts.shape)  # low counts are the more dispersed
    counts[3, 20:24] = 200 * counts[:, 20:24].max(0)
    counts[responded, 30] = 0
    groups = pd.DataFrame({"pcr": np.where(responded, "yes", "no")}, cohort.counts.samples)
    table = pd.DataFrame(counts, cohort.counts.samples).rename(columns=str)
    data = DeseqDataSet(counts=table, metadata=groups, design="~pcr", n_cpus=1, quiet=True)
    data.deseq2()
    (peer := DeseqStats(data, ["pcr", "yes", "no"], n_cpus=1, quiet=True)).summary()
    assert data.var["replaced"].any()

    actual = discover({"rna": cohort.counts}, responded).tables["tests"].to_pandas().set_index("feature")
    actual, expected = actual.loc[cohort.counts.genes], peer.results_df
    for actual_column, expected_column in (
        ("effect", "log2FoldChange"),
        ("statistic", "stat"),
        ("q_value_deseq2", "padj"),
    ):
        assert actual[actual_column].to_numpy() == pytest.approx(
            expected[expected_column].to_numpy(), abs=5e-3, nan_ok=True
        )
    df = 18 + 2 / data.uns["prior_disp_var"]
    assert actual["p_value"].to_numpy() == pytest.approx(2 * stats.t.sf(expected["stat"].abs(), df), abs=5e-3)


def test_deseq2_has_power_and_few_false_discoveries_with_three_per_group():
    pytest.importorskip("pydeseq2")
    cohort = simulate_cohort(6, 1000, 1, 40, effect=5, responders=0.5)
    discoveries = (
        discover({"rna": cohort.counts}, cohort.responded).tables["tests"].filter("discovery")["gene"]
    )
    planted = discoveries.is_in(cohort.gene_sets["SET0"])
    assert planted.sum() >= 20
    assert planted.mean() >= 0.9


def test_preranked_gsea_matches_gseapy():
    rng = np.random.default_rng(0)
    genes, statistics = [f"G{index}" for index in range(600)], rng.normal(size=600)
    statistics[:120] += np.repeat([0.8, -0.5, 0.3, 0], 30)
    sets = {f"S{index}": genes[30 * index : 30 * index + 20 + 4 * index] for index in range(6)}
    actual = discovery.preranked_gsea(genes, statistics, sets, permutations=4000)
    peer = gseapy.prerank(pd.Series(statistics, genes), sets, permutation_num=4000, threads=1, seed=0).res2d
    peer = peer.set_index("Term").loc[list(sets)]
    assert actual["es"].to_list() == pytest.approx(peer["ES"].tolist())
    assert actual["nes"].to_list() == pytest.approx(peer["NES"].tolist(), rel=0.03)
    assert actual["p_value_preranked"].to_list() == pytest.approx(peer["NOM p-val"].tolist(), abs=0.04)
    assert actual["leading_edge"].to_list() == [edge.replace(";", " ") for edge in peer["Lead_genes"]]


def test_a_sets_outcome_p_value_counts_the_permutations_that_score_as_high():
    cohort = simulate_cohort(24, 100, 5, 15, effect=0.5)
    rna, labellings = cohort.layers["rna"], permute_outcomes(cohort.responded, 39, seed=0)
    ranked = (discovery.rank_sum_tests(rna.values, labelling)[0] for labelling in labellings)
    scores = np.abs([discovery.preranked_gsea(rna.genes, z, cohort.gene_sets, 15, 1)["es"] for z in ranked])
    actual = compute_outcome_p_values(
        rna.values, select_testable_sets(cohort.gene_sets, rna.genes, 15), labellings
    )
    assert actual == pytest.approx((scores >= scores[0]).mean(0))


@given(st.lists(st.floats(-9, 9, width=32), min_size=1))
def test_positions_match_a_stable_sort(scores):
    assert compute_positions(np.array([scores], np.float32))[0].tolist() == [
        *stats.rankdata(np.negative(scores), "ordinal") - 1
    ]


def test_merged_genes_and_pathways_match_activepathways():
    cohort = simulate_cohort(40, 200, 10, 20, effect=0.8)
    layers = {name: cohort.layers[name] for name in ("methylation", "rna", "protein", "phosphoprotein")}
    tables = discover(
        layers, cohort.responded, gene_sets=cohort.gene_sets, plan=DiscoveryPlan(permutations=100)
    ).tables
    tests = tables["tests"].to_pandas()
    p_values, z = (
        tests.pivot(index="gene", columns="layer", values=v)[[*layers]] for v in ("p_value", "statistic")
    )
    options = {"scores_direction": z.fillna(0).assign(phosphoprotein=0), "constraints_vector": [-1, 1, 1, 0]}
    merged = activepathways.merge_p_values(p_values.fillna(1), "DPM", **options)
    assert tables["merged_genes"].sort("gene")["p_value"].to_numpy() == pytest.approx(np.asarray(merged))

    sets = activepathways.GMT(activepathways.Pathway(n, n, genes) for n, genes in cohort.gene_sets.items())
    peer = activepathways.active_pathways(
        p_values.fillna(1), sets, significant=1, merge_method="DPM", **options
    )
    actual = tables["merged_pathways"].sort("pathway")
    assert actual["holm_hypergeometric"].to_list() == pytest.approx(peer["adjusted_p_val"].tolist())
    assert actual["genes"][0].split() == list(peer["overlap"][0])


def test_layers_that_contradict_each_other_cancel():
    agreeing, opposed = discovery.merge_p_values(np.full((2, 2), 0.01), np.array([[-1, 1], [1, 1]]), [-1, 1])
    assert (agreeing, opposed) == pytest.approx((stats.combine_pvalues([0.01, 0.01]).pvalue, 1))


@given(st.permutations(range(12)), st.integers(0, 12), st.sets(st.integers(0, 11), min_size=1, max_size=11))
def test_the_ranked_test_is_the_lowest_hypergeometric_tail(order, listed, members):
    positions = np.where(np.less(order, listed), order, 12).astype(np.int32)
    top = np.arange(listed + 1)
    tails = stats.hypergeom.sf((positions[[*members], None] < top).sum(0) - 1, 12, len(members), top)
    assert compute_ranked_hypergeometric(positions[None], {"s": np.array([*members])})[0] == pytest.approx(
        tails.min()
    )


def test_the_anticorrelated_region_represents_its_gene():
    layers = simulate_cohort(50, 30, 1, 1).layers
    chosen = choose_regions(layers["methylation"], layers["rna"], np.zeros(50, int))
    assert sorted(chosen["column"]) == list(range(30))
    peer = stats.spearmanr(layers["methylation"].values[:, 0], layers["rna"].values[:, 0], alternative="less")
    assert chosen.select("rho", "p_value_rho").row(0) == pytest.approx(tuple(peer))


def test_region_selection_does_not_inflate_the_type_one_error():
    rng, responded = np.random.default_rng(0), np.arange(40) < 20
    rna = Expression(
        [""] * 40, [f"G{n}" for n in range(400)], rng.normal(size=(40, 400)) + 3 * responded[:, None]
    )
    regions = Expression(
        rna.samples, [f"{g}@{n}" for g in rna.genes for n in range(20)], rng.random((40, 8000))
    )
    tests = discover({"rna": rna, "methylation": regions}, responded).tables["tests"]
    assert (tests.filter(layer="methylation")["p_value"] < 0.05).mean() < 0.075


def test_a_protein_that_a_subtype_lacks_does_not_differ_there():
    rng, responded = np.random.default_rng(0), np.arange(40) % 2 == 0
    values = rng.lognormal(10, 1, (40, 500)) * (rng.random((40, 500)) > 0.6 * responded[:, None])
    values[:20, 0] = 0
    protein = Expression([""] * 40, [f"G{index}" for index in range(500)], values)
    tests = discover({"protein": protein}, responded, ["a"] * 20 + ["b"] * 20).tables["tests"]
    assert tests.filter(gene="G0")["subtype"].to_list() == ["b"]


@given(st.lists(st.sampled_from([0, 1, 2.5, -np.inf, np.inf, np.nan]), min_size=12, max_size=12))
def test_midranks_match_scipy(cells):
    values = np.reshape(cells, (3, 4))
    assert (
        compute_midranks(values) == np.nan_to_num(stats.rankdata(values, axis=1, nan_policy="omit"))
    ).all()


def test_a_network_grows_a_step_at_a_time():
    edges = [("A", "B"), ("C", "B"), ("C", "D"), ("E", "F")]
    assert [discovery.grow_network("A", edges, steps) for steps in range(3)] == [{"A"}, {*"AB"}, {*"ABC"}]


def test_the_fdr_is_controlled_for_correlated_genes_unlike_preranked_gsea():
    min_q_values = []
    for seed in range(30):
        cohort = simulate_cohort(30, 150, 5, 30, seed=seed)
        plan = DiscoveryPlan(permutations=200, seed=seed)
        tables = discover(cohort.layers, cohort.responded, gene_sets=cohort.gene_sets, plan=plan).tables
        families = [*tables["tests"].partition_by("layer"), tables["merged_genes"]]
        families += [tables["gsea"].filter(layer="rna"), tables["merged_pathways"]]
        min_q_values.append(
            [*(family["q_value"].min() for family in families), tables["gsea"]["q_value_preranked"].min()]
        )
    *error_rates, preranked = (np.array(min_q_values) <= 0.05).mean(0)
    assert max(error_rates) <= stats.binom.ppf(0.995, 30, 0.05) / 30
    assert np.mean(error_rates) <= 0.05 < 0.6 < preranked


@pytest.mark.parametrize(
    ("samples", "genes", "message"),
    [
        ("ABCDEFGH", ["ESR1", "RCB.score"], "seems to be an outcome"),
        ("ABCDEFGa", ["ESR1", "EFS"], "several rows"),
    ],
)
def test_discover_refuses_outcomes_among_genes_and_repeated_patients(samples, genes, message):
    rna = Expression(list(samples), genes, np.random.default_rng(0).normal(size=(8, 2)))
    with pytest.raises(CaselockError, match=message):
        discover({"rna": rna}, np.arange(8) < 4)
