"""A case's attention by slide, kept in memory from scoring until its heatmaps are drawn.

Drawing then reads no file and runs no network again. A case that is not kept is computed again.
"""

import threading
from collections import OrderedDict
from dataclasses import dataclass

from caselock.scorers.slides.loading import CaseSlides
from caselock.slides.formats.features import Features
from caselock.slides.mil.heatmaps import TileMap, build_tile_maps
from caselock.slides.mil.model import Prediction

MAX_STORED_TILES = 2_000_000  # 64 MB
_ENTRY_OVERHEAD_TILES = 50


@dataclass(frozen=True)
class SlideAttention:
    """One slide's `tiles`, None if its features have no positions, and the `data_note` of its features."""

    tiles: TileMap | None
    data_note: str | None


_lock = threading.Lock()
_attention_by_key: OrderedDict[str, list[SlideAttention]] = OrderedDict()
_stored_tile_count = 0


def split_attention(case_slides: CaseSlides[Features], prediction: Prediction) -> list[SlideAttention]:
    """Return the attention of each slide that `case_slides` lists, from the `prediction` of their bag."""
    maps = build_tile_maps(case_slides.distinct, prediction.log_attention)
    digests = [record["sha256"] for record in case_slides.records]
    maps_by_digest = dict(zip(sorted(set(digests)), maps, strict=True))
    return [
        SlideAttention(maps_by_digest[digest], features.data_note)
        for digest, features in zip(digests, case_slides.slides, strict=True)
    ]


def store_attention(key: str, slides: list[SlideAttention]) -> None:
    """Keep `slides` under `key`, and drop the oldest entries beyond `MAX_STORED_TILES`."""
    global _stored_tile_count
    with _lock:
        if key not in _attention_by_key:
            _attention_by_key[key] = slides
            _stored_tile_count += _count_tiles(slides)
        while _stored_tile_count > MAX_STORED_TILES:
            _stored_tile_count -= _count_tiles(_attention_by_key.popitem(last=False)[1])


def pop_attention(key: str) -> list[SlideAttention] | None:
    """Remove and return the entry `key`, or return None."""
    global _stored_tile_count
    with _lock:
        slides = _attention_by_key.pop(key, None)
        _stored_tile_count -= _count_tiles(slides or [])
    return slides


def _count_tiles(slides: list[SlideAttention]) -> int:
    return sum(_ENTRY_OVERHEAD_TILES + (len(slide.tiles.coords) if slide.tiles else 0) for slide in slides)
