"""The model card's section of TRIPOD+AI items."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from caselock.reports.page import Cell, Part, Table
from caselock.schemas.evidence.model_card import CardItem

METHOD = (
    "The items are numbered as in TRIPOD+AI (Collins and others, BMJ 2024;385:e078378), and described in "
    "caselock's own words. A filled item is not a claim of compliance with that guideline, and caselock "
    "does not check the authors' text."
)


def summarise_items(items: Sequence[CardItem]) -> str:
    """Return a sentence that counts the `items` that are filled in and those that await a person."""
    open_items = [item for item in items if item.status == "open"]
    from_ledger, by_author = (sum(item.status == status for item in items) for status in ("ledger", "author"))
    partial_count = sum(item.ledger_text is not None for item in open_items)
    remainder = f", of which the ledger has a part of {partial_count}" if partial_count else ""
    return (
        f"Of {len(items)} TRIPOD+AI items and sub-items, the ledger fills in {from_ledger}, and the authors "
        f"have written {by_author}. A person must still write {len(open_items)}{remainder}."
    )


def build_item_sections(items: Sequence[CardItem], endpoint: str) -> dict[str, Sequence[Part]]:
    """Return a table of `items` for each part of the checklist, with instructions for `endpoint`'s text."""
    sections: dict[str, list[Part]] = {
        f"TRIPOD+AI: {title.lower()}": [
            Table(
                ["Item", "From the ledger", "From the authors"], list(_format_rows(section_items)), labels=3
            )
        ]
        for title, section_items in groupby(items, lambda item: item.section)
    }
    next(iter(sections.values())).insert(
        0,
        f"To fill in an item, write its key and text under [model_card.{endpoint}] in caselock.toml, as in "
        'funding = "...", and make the card again.',
    )
    return dict(sections)


def _format_rows(items: Iterator[CardItem]) -> Iterator[list[Cell]]:
    for item in items:
        author_cell: Cell = item.author_text or ""
        if item.status == "open":
            author_cell = (
                f"\u2610 A person must {'complete' if item.ledger_text else 'write'} this.",
                item.key,
            )
        title = item.key.replace("_", " ").capitalize()
        yield [(f"{item.number}. {title}", item.description), item.ledger_text or "", author_cell]
