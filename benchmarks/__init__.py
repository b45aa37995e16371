"""Timings beside a baseline, in one run: `python -m benchmarks NAME [--json]`."""
