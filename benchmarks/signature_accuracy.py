"""The accuracy of signature exposures on simulated cohorts: `python -m benchmarks.signature_accuracy FILE`.

SigProfilerAssignment, which is no dependency, is compared too if it is installed.
"""

import io
import time
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from importlib import import_module
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import numpy as np
import pandas as pd
from scipy.optimize import nnls

from benchmarks.signature_cohort import compute_misattributed_fraction, simulate_counts
from caselock.intake.substitutions import CHANNELS, read_channel_table
from caselock.schemas.settings import Conventions
from caselock.stats.arrays import Floats
from caselock.tabular.omics.discovery import fit_exposures

_BREAST_SIGNATURES = ("SBS1", "SBS5", "SBS2", "SBS3", "SBS13", "SBS18")


def fit_with_sigprofiler(counts: Floats, catalogue: Floats, names: list[str]) -> Floats:
    """Return the exposures that SigProfilerAssignment's `cosmic_fit` gives for `counts`, in one process."""
    analyzer = import_module("SigProfilerAssignment.Analyzer")
    with TemporaryDirectory() as directory, redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        paths = f"{directory}/counts.tsv", f"{directory}/catalogue.tsv"
        samples = [f"S{index}" for index in range(len(counts))]
        for path, values, columns in zip(paths, (counts, catalogue), (samples, names), strict=True):
            table = pd.DataFrame(values.T, pd.Index(CHANNELS, name="MutationType"), columns)
            table.sort_index().to_csv(path, sep="\t")
        options = {"make_plots": False, "export_probabilities": False, "cpu": 1}
        analyzer.cosmic_fit(paths[0], f"{directory}/fit", signature_database=paths[1], **options)
        [activities] = Path(directory).rglob("*_Activities.txt")
        exposures = pd.read_csv(activities, sep="\t", index_col=0).reindex(samples).reindex(columns=names)
    return np.asarray(exposures.fillna(0), np.float64)


@click.command()
@click.argument("catalogue_file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--samples", default=40, show_default=True, help="The number of samples in each cohort.")
@click.option("--mutations", multiple=True, type=int, default=(100, 3000), help="Substitutions a sample.")
@click.option(
    "--error", multiple=True, type=float, default=(0, 0.2), help="The catalogue's log-normal error."
)
def main(catalogue_file: Path, samples: int, mutations: tuple[int, ...], error: tuple[float, ...]) -> None:
    """Print the fraction of substitutions that each method misattributes. CATALOGUE_FILE is COSMIC's."""
    names, catalogue = read_channel_table(catalogue_file, Conventions())
    active = [names.index(name) for name in _BREAST_SIGNATURES]
    methods: dict[str, Callable[[Floats], Floats]] = {
        "caselock": lambda counts: fit_exposures(counts, catalogue),
        "least squares": lambda counts: np.array([nnls(catalogue.T, row)[0] for row in counts]),
    }
    if find_spec("SigProfilerAssignment"):
        import_module("SigProfilerAssignment.Analyzer")  # so that its import is not timed
        methods["SigProfilerAssignment"] = lambda counts: fit_with_sigprofiler(counts, catalogue, names)
    for seed, (mutation_count, catalogue_error) in enumerate(product(mutations, error), 100):
        counts, fractions = simulate_counts(catalogue, active, samples, mutation_count, seed, catalogue_error)
        for name, fit in methods.items():
            start = time.perf_counter()
            misattributed = compute_misattributed_fraction(fit(counts), fractions)
            click.echo(
                f"{mutation_count:6,} substitutions, catalogue error {catalogue_error:3.0%}: {name:22}"
                f"{misattributed:6.1%} misattributed, {time.perf_counter() - start:6.2f} s"
            )


if __name__ == "__main__":
    main()
