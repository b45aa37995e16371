"""The tables of each kind of result, as pandas DataFrames. They are selections from its JSON document."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd
    import polars as pl

type Row = dict[str, Any]
type TableBuilder = Callable[[Any], Iterable[Row]]

_OPTIONAL_ESTIMATE_KEYS = {"se", "df", "p_value", "note"}


def convert_to_pandas(rows: pl.DataFrame, data_note: str | None) -> pd.DataFrame:
    """Return `rows` as a pandas DataFrame, with any `data_note` in a last column, as in a CSV export."""
    return _add_data_note(rows.to_pandas(), data_note)


def build_frame(kind: str, name: str, document: Mapping[str, Any], data_note: str | None) -> pd.DataFrame:
    """Return the table `name` of the JSON `document` of a result of `kind`, with any `data_note`."""
    import pandas as pd

    frame = pd.DataFrame(map(_flatten_row, get_table_builders(kind)[name](document)))
    for column in frame.columns:
        if column == "at" or column.endswith("_at"):
            frame[column] = pd.to_datetime(frame[column], utc=True, format="ISO8601")
    return _add_data_note(frame, data_note)


def get_table_builders(kind: str) -> Mapping[str, TableBuilder]:
    """Return each table's builder for `kind`, the main one first. The default is one row of scalar values."""
    return _TABLES.get(kind, {"summary": lambda document: [document]})


def _add_data_note(frame: pd.DataFrame, data_note: str | None) -> pd.DataFrame:
    return frame.assign(data_note=data_note) if data_note else frame


def _flatten_row(record: Mapping[str, Any], prefix: str = "") -> Row:
    """Name nested values PARENT_CHILD, and an estimate after its parent. Lists are omitted."""
    row: Row = {}
    for key, value in record.items():
        name = prefix[:-1] if prefix and key == "estimate" else prefix + key
        if isinstance(value, Mapping):
            row |= _flatten_row(value, f"{name}_")
        elif not isinstance(value, list) and not (value is None and key in _OPTIONAL_ESTIMATE_KEYS):
            row[name] = value
    return row


def _select_rows(*path: str) -> TableBuilder:
    """Return a builder for the list at `path`.

    A step is a key, which may be followed by ":COLUMN=KEY,..." to copy its records' keys to their
    descendants.
    """

    def iterate_rows(node: Any, steps: tuple[str, ...] = path) -> Iterator[Row]:
        if not steps:
            yield node
            return
        key, _, labels = steps[0].partition(":")
        children = node.get(key) or []
        pairs = [label.partition("=") for label in labels.split(",") if label]
        for child in children if isinstance(children, list) else [children]:
            label_values = {column: child[source or column] for column, _, source in pairs}
            yield from (label_values | row for row in iterate_rows(child, steps[1:]))

    return iterate_rows


def _list_zones(selection: Any) -> Iterator[Row]:
    if not selection:
        return
    shortfalls = {shortfall.zone: shortfall.reason for shortfall in selection.shortfalls}
    for zone in ("rule_out", "rule_in"):
        if selection[zone] or zone in shortfalls:
            counts = selection[zone] or {"threshold": float("nan"), "shortfall": shortfalls[zone]}
            yield {"zone": zone, "method": selection.targets.method, **counts}


def _list_locked_zones(lock: Any) -> Iterator[Row]:
    yield from _list_zones(lock.thresholds)
    for zone in ("risk", "testing"):
        if lock[zone]:
            yield {"zone": zone, **lock[zone]}
    if lock.second_review:
        yield from ({"zone": "second_review", **row} for row in _list_second_review(lock.second_review))


def _list_second_review(selection: Any) -> list[Row]:
    return [selection.second_review or {"threshold": float("nan"), "shortfall": selection.shortfall.reason}]


def _list_cohort_performance(validation: Any) -> list[Row]:
    keys = ("name", "internal", "cases", "patients", "positives", "auc", "average_precision")
    return [
        {key: cohort[key] for key in keys}
        | (cohort.at_thresholds or {})
        | {"calibration": cohort.calibration}
        for cohort in validation.cohorts or [validation]
    ]


def _list_concordance_statistics(result: Any) -> Iterator[Row]:
    statistics = {name: result[name] for name in ("agreement", "kappa", "weighted_kappa")}
    if comparison := result.model:
        statistics["model_auc"] = comparison.auc
        for rater in ("pathologist", "model"):
            statistics |= {f"{rater}_{name}": value for name, value in (comparison[rater] or {}).items()}
        statistics |= {name: comparison[name] for name in ("balanced_accuracy_difference", "rescued")}
    return ({"statistic": name, **value} for name, value in statistics.items() if value)


def _list_concordance_counts(result: Any) -> Iterator[Row]:
    for biopsy, counts in zip(result.categories, result.table, strict=True):
        for surgery, case_count in zip(result.categories, counts, strict=True):
            yield {"biopsy": biopsy, "surgery": surgery, "cases": case_count}


def _list_associations(result: Any) -> Iterator[Row]:
    for term in result.logistic.terms if result.logistic else ():
        labels = {key: term[key] for key in ("variable", "level", "reference", "per")}
        yield {"statistic": "odds_ratio", **labels, **term.odds_ratio}
    for correlation in result.correlations:
        yield {"statistic": "spearman", "variable": correlation.variable, **correlation.spearman}


def _list_compared_models(result: Any) -> Iterator[Row]:
    # A comparison by C-index has its pooled results at the top level.
    pooled = result.pooled if "pooled" in result else result
    for cohort in [*result.cohorts, *filter(None, [pooled])]:
        yield from ({"cohort": cohort.name, "cases": cohort.cases, **model} for model in cohort.models)


def _list_hazard_ratios(result: Any) -> Iterator[Row]:
    for labels, models in _iterate_hazards(result):
        for name in ("univariable", "multivariable"):
            rows = _select_rows(f"{name}:cases,events", "terms")(models)
            yield from ({**labels, "model": name, **row} for row in rows)


def _iterate_hazards(result: Any) -> Iterator[tuple[Row, Any]]:
    yield {"hazard": "cause_specific"} if result.competing_risks else {}, result
    for name in ("fine_gray", "competing_cause_specific") if result.competing_risks else ():
        yield {"hazard": name}, result.competing_risks[name]


def _list_hazard_interactions(result: Any) -> Iterator[Row]:
    for labels, models in _iterate_hazards(result):
        rows = _select_rows("multivariable", "interactions:modifier", "ratios")(models)
        yield from (labels | row for row in rows)


def _list_characteristics(result: Any) -> Iterator[Row]:
    for variable in result.variables:
        for summary in variable.summaries:
            yield from (
                {"variable": variable.variable, **summary, **level, **variable}
                for level in summary.levels or [{}]
            )


def _list_survival_curves(result: Any) -> Iterator[Row]:
    for group in _select_rows("kaplan_meier:by", "groups")(result):
        curve = {key: values for key, values in group["curve"].items() if values}
        for point in zip(*curve.values(), strict=True):
            yield {"by": group["by"], "group": group["name"], **dict(zip(curve, point, strict=True))}


def _list_biomarker_aucs(result: Any) -> Iterator[Row]:
    for group in _select_rows("subtypes:subtype", "groups")(result):
        for name, discrimination in group["biomarkers"].items():
            yield {"subtype": group["subtype"], "group": group["label"], "biomarker": name, **discrimination}


def _list_biomarker_curves(result: Any) -> Iterator[Row]:
    for row in _list_biomarker_aucs(result):
        labels, curves = {key: row[key] for key in ("subtype", "group", "biomarker")}, row["curves"] or {}
        for point in zip(*curves.values(), strict=True):
            yield labels | dict(zip(curves, point, strict=True))


def _iterate_reader_comparisons(study: Any) -> Iterator[tuple[Row, Any]]:
    for task, findings in [(None, study.overall), *study.tasks.items()]:
        yield from (({"task": task, "metric": name}, value) for name, value in findings.metrics.items())


def _list_reader_differences(study: Any) -> Iterator[Row]:
    for labels, comparison in _iterate_reader_comparisons(study):
        for difference in comparison.differences:
            yield labels | {"condition": difference.condition, "reference": difference.reference} | difference


def _list_reader_means(study: Any) -> Iterator[Row]:
    for labels, comparison in _iterate_reader_comparisons(study):
        yield from (labels | {"condition": condition} | mean for condition, mean in comparison.means.items())


def _list_reader_pairs(study: Any) -> Iterator[Row]:
    for pair in _select_rows("groups:task,condition", "pairs")(study):
        yield dict(zip(("reader", "other_reader"), pair["readers"], strict=True)) | pair


def _list_therapy_policies(evaluation: Any) -> Iterator[Row]:
    for cohort in ("cross_validated", "external"):
        yield from ({"cohort": cohort, **row} for row in _select_rows(cohort, "policies")(evaluation))


_MONITORING_TABLES = {
    name: _select_rows("endpoints:endpoint", "periods:lock_id", name)
    for name in ("performance", "zones", "safety", "missed")
} | {
    "timeline": _select_rows("endpoints:endpoint", "timeline", "series:stratum", "points"),
    "drift": _select_rows("endpoints:endpoint", "drift"),
    "alarms": _select_rows("alarms"),
}

_TABLES: dict[str, dict[str, TableBuilder]] = {
    "thresholds": {"zones": _list_zones, "other_method": lambda selection: _list_zones(selection.comparison)},
    "second-review": {"second_review": _list_second_review, "other_method": _select_rows("comparison")},
    "validation": {
        "cohorts": _list_cohort_performance,
        "sites": _select_rows("sites"),
        "classes": _select_rows("classes"),
        "calibration": _select_rows("calibration", "bins"),
    },
    "subgroups": {"subgroups": _select_rows("subgroups"), "deferred": _select_rows("deferred")},
    "concordance": {"statistics": _list_concordance_statistics, "counts": _list_concordance_counts},
    "prioritization": {
        "rates": _select_rows("rankings:ranking=name", "rates"),
        "rankings": _select_rows("rankings"),
        "external": _select_rows("external:cohort", "model", "rates"),
    },
    "characteristics": {"characteristics": _list_characteristics, "variables": _select_rows("variables")},
    "association": {
        "associations": _list_associations,
        "trend": _select_rows("trend"),
        "univariable": _select_rows("univariable:cases,positives", "terms"),
        "interactions": _select_rows("logistic", "interactions:modifier", "ratios"),
    },
    "compare": {
        "cohorts": _list_compared_models,
        "models": _select_rows("models"),
        "task_gains": _select_rows("task_gains"),
    },
    "survival": {
        "hazard_ratios": _list_hazard_ratios,
        "groups": _select_rows("kaplan_meier:by", "groups"),
        "landmarks": _select_rows("kaplan_meier:by", "groups:group=name", "landmarks"),
        "curves": _list_survival_curves,
        "cohorts": _select_rows("cohorts"),
        "incidence": _select_rows(
            "competing_risks", "cumulative_incidence:by", "groups:group=name", "landmarks"
        ),
        "interactions": _list_hazard_interactions,
    },
    "policy": {name: _select_rows(name) for name in ("policies", "plans", "balance", "comparisons")},
    "biomarkers": {"aucs": _list_biomarker_aucs, "curves": _list_biomarker_curves},
    "model-card": {name: _select_rows(name) for name in ("cohorts", "checklist")},
    "readers": {"differences": _list_reader_differences, "means": _list_reader_means},
    "agreement": {"groups": _select_rows("groups"), "pairs": _list_reader_pairs},
    "response": {name: _select_rows(name) for name in ("performance", "subtypes", "external")},
    "therapy": {
        "policies": _list_therapy_policies,
        "comparisons": _select_rows("cross_validated", "comparisons"),
    },
    "discovery": {},
    "predictions": {},
    "model": {"inputs": _select_rows("inputs")},
    "therapy-comparison": {"cells": _select_rows("cells")},
    "lock": {"zones": _list_locked_zones},
    "score": {"endpoints": _select_rows("endpoints")},
    "run": {"endpoints": _select_rows("scoring", "endpoints"), "alarms": _select_rows("alarms")},
    "status": {"endpoints": _select_rows("endpoints"), "alarms": _select_rows("alarms")},
    "history": {"history": _select_rows("history")},
    "monitoring": _MONITORING_TABLES,
    "audit": _MONITORING_TABLES | {name: _select_rows(name) for name in ("changes", "recomputation")},
    "changes": {"steps": _select_rows("endpoints:endpoint", "locks:lock_id", "steps")},
    "board": {"plans": _select_rows("advice", "plans")},
}
