"""Record which images and patients a network was trained on, and recognise them later. Needs no torch."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from caselock.errors import CaselockError
from caselock.runtime.threads import map_in_threads
from caselock.schemas.segmentation import Card, Role
from caselock.slides.digests import digest_files, digest_values
from caselock.slides.formats.detection import list_slide_files
from caselock.slides.reading import Slide

# Patient identifiers are short, so a fast hash could be inverted by trying them all.
_SCRYPT_COST = 2**12


@dataclass(frozen=True)
class TrainingImage:
    """An image for training or evaluation. Without a `patient_id`, it counts as a separate patient."""

    slide: Slide
    patient_id: str | None = field(default=None, kw_only=True)

    @cached_property
    def digest(self) -> str:
        """The SHA-256 digest of the image's files."""
        if self.slide.path is None:
            raise CaselockError("The slide has no file to record.\nOpen it with open_slide.")
        return digest_files(list_slide_files(self.slide.path))

    @property
    def patient_key(self) -> str:
        """The normalised `patient_id`, or else the image's digest."""
        return _normalise_patient_id(self.patient_id or self.digest)


def describe_training_data(role: Role, examples: Sequence[TrainingImage]) -> dict[str, Any]:
    """Return the `Card` fields that record the images, patients and data note of `examples`."""
    image_digests = tuple(sorted({example.digest for example in examples}))
    patient_ids = {example.patient_id for example in examples if example.patient_id}
    note = next(filter(None, (example.slide.info.data_note for example in examples)), None)
    return {
        "trained_on": image_digests,
        "patient_digests": tuple(sorted(set(_hash_patient_ids(patient_ids, image_digests).values()))),
        "data_note": note and f'The {role} was trained on images marked "{note}"',
    }


def find_training_patients(card: Card, patient_ids: Iterable[str]) -> set[str]:
    """Return those of `patient_ids` that `card` records as training patients."""
    if not (recorded := set(card.patient_digests)):
        return set()
    digests = _hash_patient_ids(patient_ids, card.trained_on)
    return {patient_id for patient_id, digest in digests.items() if digest in recorded}


def select_held_out[Example: TrainingImage](card: Card, examples: Sequence[Example]) -> list[Example]:
    """Return the `examples` of patients that `card` records neither by identifier nor by any image."""
    patient_ids = find_training_patients(card, filter(None, (example.patient_id for example in examples)))
    training_keys = {
        example.patient_key
        for example in examples
        if example.patient_id in patient_ids or (card.trained_on and example.digest in card.trained_on)
    }
    return [example for example in examples if not training_keys or example.patient_key not in training_keys]


def require_held_out(card: Card, examples: Sequence[TrainingImage]) -> None:
    """Raise `CaselockError` if the network of `card` was trained on the patient of any of `examples`."""
    if leaked_count := len(examples) - len(select_held_out(card, examples)):
        raise CaselockError(
            f"{leaked_count:,} of {len(examples):,} images are of patients that the {card.role} was trained "
            "on, so its scores would be too high.\nPass select_held_out(network.card, examples) instead."
        )


def _normalise_patient_id(patient_id: str) -> str:
    """Ignore letter case, and the leading zeros that a spreadsheet drops from a numeric identifier."""
    patient_id = patient_id.strip().upper()
    return patient_id.lstrip("0") or "0" if patient_id.isdecimal() else patient_id


def _hash_patient_ids(patient_ids: Iterable[str], image_digests: Sequence[str]) -> dict[str, str]:
    """Map each identifier to its scrypt digest, salted with the network's `image_digests`."""
    salt = digest_values(image_digests).encode()
    scrypt = partial(hashlib.scrypt, salt=salt, n=_SCRYPT_COST, r=8, p=1, dklen=16)
    distinct_ids = list(set(patient_ids))
    digests = map_in_threads(
        scrypt, (_normalise_patient_id(patient_id).encode() for patient_id in distinct_ids)
    )
    return {patient_id: digest.hex() for patient_id, digest in zip(distinct_ids, digests, strict=True)}
