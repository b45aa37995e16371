"""The contents of a model card."""

from typing import Literal

from pydantic import AwareDatetime

from caselock.schemas.evidence.characteristics import Characteristics
from caselock.schemas.evidence.survival import Survival
from caselock.schemas.evidence.validation import Validation
from caselock.schemas.frozen import Frozen
from caselock.schemas.lock import Lock
from caselock.schemas.safety import Verdict


class CohortDescription(Frozen):
    """The size, period and numbers of sites and scanners of one cohort."""

    name: str
    cases: int
    patients: int
    positives: int
    first_accession: AwareDatetime | None
    last_accession: AwareDatetime | None
    sites: int
    scanners: int


class CardItem(Frozen):
    """One item or sub-item of TRIPOD+AI, with what the ledger and the authors say about it."""

    number: str
    key: str
    """The key of `author_text` under [model_card.ENDPOINT] in caselock.toml."""
    section: str
    description: str
    ledger_text: str | None
    author_text: str | None
    status: Literal["ledger", "author", "open"]
    """Who has filled it in. An open item needs a person, even if it has a `ledger_text`."""


class ModelCard(Frozen):
    """A lock, the cohorts that it was evaluated on, its performance and monitoring's verdict."""

    lock_id: str
    lock: Lock
    replaced_at: AwareDatetime | None
    verdict: Verdict
    missed_positives: int
    """Among all that the lock ever ruled out, as the monitoring report counts them."""
    cohorts: tuple[CohortDescription, ...]
    validation: Validation | None
    survival: Survival | None
    question: str
    """What a label of the endpoint means."""
    decision_summary: tuple[str, ...]
    """What the lock does with a case, in sentences."""
    lock_summary: tuple[tuple[str, str], ...]
    has_censoring: bool
    """Whether a cohort's `positives` are events."""
    time_zone: str = "UTC"
    characteristics: Characteristics | None = None
    earlier_locks: int = 0
    """The number of locks of the endpoint that were made before this one."""
    checklist: tuple[CardItem, ...] = ()
