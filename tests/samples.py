"""A constructed cohort, and a writer of CSV tables."""

import numpy as np


def build_tied_cohort():
    """Build a cohort without random numbers, so that R's results for it hold with any NumPy version."""
    n = np.arange(90)
    score, stage = (n * 37 % 23) / 4, np.array(["a", "b", "a", "c"])[n * 7 % 11 % 4]
    time = 1 + (n * 53 % 17) // (1 + score // 2)
    return {"time": time, "event": n % 7 % 3 > 0, "score": score, "stage": stage, "fold": n % 2}


def write_table(path, **columns):
    """Write `columns` to the CSV file `path`, and return the path."""
    rows = [list(columns), *zip(*columns.values(), strict=True)]
    path.write_text("".join(",".join(map(str, row)) + "\n" for row in rows), encoding="utf-8")
    return path
