"""From a retrospective breast-cancer cohort to locked decisions and evidence a hospital can act on.

`Study` has a method for each workspace command, and each `analyze_*` function runs one analysis on a file or
a DataFrame. Both return a `Result`. Every name is imported on first use.
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from caselock.api.biomarkers import analyze_biomarkers
    from caselock.api.characteristics import analyze_characteristics
    from caselock.api.comparison import analyze_compare
    from caselock.api.discovery import discover_features
    from caselock.api.evidence import analyze
    from caselock.api.policy import analyze_policy
    from caselock.api.readers import analyze_agreement, analyze_readers
    from caselock.api.regression import analyze_association, analyze_survival
    from caselock.api.response import evaluate_response
    from caselock.api.result import Result
    from caselock.api.saved_models import SavedModel, load_model
    from caselock.api.study import Study
    from caselock.api.therapy import compare_therapy, evaluate_therapy
    from caselock.api.thresholds import analyze_second_review, analyze_thresholds
    from caselock.api.validation import (
        analyze_concordance,
        analyze_prioritization,
        analyze_subgroups,
        analyze_validation,
    )
    from caselock.errors import CaselockError, FileError, IntegrityError, LockTimeoutError

    __version__: str

__all__ = [
    "CaselockError",
    "FileError",
    "IntegrityError",
    "LockTimeoutError",
    "Result",
    "SavedModel",
    "Study",
    "analyze",
    "analyze_agreement",
    "analyze_association",
    "analyze_biomarkers",
    "analyze_characteristics",
    "analyze_compare",
    "analyze_concordance",
    "analyze_policy",
    "analyze_prioritization",
    "analyze_readers",
    "analyze_second_review",
    "analyze_subgroups",
    "analyze_survival",
    "analyze_thresholds",
    "analyze_validation",
    "compare_therapy",
    "discover_features",
    "evaluate_response",
    "evaluate_therapy",
    "load_model",
]

# Searched in order. Only the last imports a third-party library.
_API_MODULES = (
    "result",
    "thresholds",
    "evidence",
    "validation",
    "regression",
    "characteristics",
    "comparison",
    "biomarkers",
    "policy",
    "readers",
    "response",
    "therapy",
    "saved_models",
    "discovery",
    "study",
)


def _load_attribute(name: str) -> object:
    if name == "__version__":
        from importlib.metadata import version

        return version(__name__)
    if name not in __all__:
        raise AttributeError(
            f"module {__name__!r} has no attribute {name!r}", name=name, obj=sys.modules[__name__]
        )
    if name.endswith("Error"):
        return getattr(import_module("caselock.errors"), name)
    if sys.version_info < (3, 14):
        raise AttributeError(
            f"caselock.{name} needs Python 3.14. Only caselock.slides runs on older versions."
        )
    modules = (import_module(f"caselock.api.{module_name}") for module_name in _API_MODULES)
    return next(getattr(module, name) for module in modules if hasattr(module, name))


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


if not TYPE_CHECKING:  # so that a type checker reports a misspelt name
    __getattr__ = _load_attribute
