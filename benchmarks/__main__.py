import json
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

import click

# Each job and its module. Those that run in this process come last: a child's peak memory starts at its
# parent's.
BENCHMARKS = {
    "startup": "startup",
    "web": "web",
    "tiles": "tiles",
    "reading_sessions": "reading_sessions",
    "hl7": "hl7",
    "interfaces": "interfaces",
    "dicom": "dicom",
    "shadow": "shadow",
    "ingest": "pipeline",
    "append": "pipeline",
    "flow": "pipeline",
    "service": "service",
    "reports": "reports",
    "long_study": "long_study",
    "year_audit": "long_study",
    "slides": "slides",
    "slide_study": "slide_study",
    "cluster": "cluster",
    "cluster_scheduling": "cluster",
    "adapt": "adapt",
    "pathways": "pathways",
    "response": "response",
    "biomarkers": "biomarkers",
    "biomarkers_large": "biomarkers",
    "biomarkers_flow": "biomarkers",
    "therapy_study": "therapy",
    "therapy": "therapy",
    "therapy_sizes": "therapy",
    "discovery": "discovery",
    "embedding": "embedding",
    "readers": "readers",
    "evidence": "evidence",
    "survival": "survival",
    "thresholds": "thresholds",
    "xlsx": "xlsx",
}
LINE = "{name:48} {ours_s:8.3f} s against {baseline_s:8.3f} s  {speedup:6.2f}x  {peak_mb:5.0f} MB"


@click.command()
@click.argument("name", type=click.Choice([*BENCHMARKS, "all"]))
@click.option("--rows", default=1_000_000, show_default=True, help="The size of the large input.")
@click.option("--json", "as_json", is_flag=True)
def main(name: str, rows: int, as_json: bool) -> None:
    """Time a feature and its baseline in one run. A speedup of 0.5 is twice the baseline's time."""
    results = []
    for benchmark_name in BENCHMARKS if name == "all" else [name]:
        job = getattr(import_module(f"benchmarks.{BENCHMARKS[benchmark_name]}"), benchmark_name)
        with TemporaryDirectory() as scratch:
            for row in job(Path(scratch), rows):
                results.append(row | {"name": f"{benchmark_name}: {row['name']}"})
                click.echo(LINE.format(**results[-1]), err=as_json)
    if as_json:
        click.echo(json.dumps(results, indent=2))


main()
