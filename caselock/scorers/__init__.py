"""Scorers turn a case's inputs into a score. A new one is a module here and a line in `SCORERS`."""

from collections.abc import Mapping
from pkgutil import resolve_name
from typing import Any

from caselock.errors import CaselockError
from caselock.schemas.slides import DEFAULT_TILE_PX
from caselock.scorers.protocol import Scorer

# By name, so that a command loads only the libraries of the scorers that its study has.
SCORERS = {
    "imported": "caselock.scorers.imported:ImportedScorer",
    "tabular": "caselock.scorers.tabular:TabularScorer",
    "slides": "caselock.scorers.slides:SlideScorer",
    "biomarker": "caselock.scorers.biomarker:BiomarkerScorer",
    "response": "caselock.scorers.response:ResponseScorer",
    "therapy": "caselock.scorers.therapy:TherapyScorer",
}


def make_scorer(settings: Mapping[str, Any], endpoint: str) -> Scorer:
    """Return the scorer that the `[scorer]` table `settings` of `endpoint` describes.

    Raises:
        CaselockError: Its kind or another of its keys is invalid.
    """
    kind = settings.get("kind", "imported")
    if not isinstance(kind, str) or kind not in SCORERS:
        raise CaselockError(
            f'caselock.toml: endpoints.{endpoint}.scorer.kind: "{kind}" is not one of {", ".join(SCORERS)}'
        )
    scorer: type[Scorer] = resolve_name(SCORERS[kind])
    return scorer.from_user(settings, "caselock.toml", "endpoints", endpoint, "scorer")


def normalise_stored_settings(
    stored: Mapping[str, Any], current: Mapping[str, Any], endpoint: str
) -> dict[str, Any]:
    """Return the `stored` scorer settings of `endpoint` in the form in which they compare with `current`.

    Settings that were added since have their defaults. caselock 0.1 stored an unset `tile_px` as 256.
    """
    settings = make_scorer(stored, endpoint).model_dump(mode="json")
    if settings.get("tiling", {}).get("tile_px") == DEFAULT_TILE_PX and "tile_px" not in current.get(
        "tiling", {}
    ):
        del settings["tiling"]["tile_px"]
    return settings
