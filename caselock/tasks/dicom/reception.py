"""Writing one DICOM instance to disk as it arrives, within the limits, and storing it durably."""

import hashlib
import os
import shutil
import tempfile
import unicodedata
from collections.abc import Buffer
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from filelock import lock_descriptor
from pydicom import Dataset
from pydicom.filereader import read_file_meta_info, read_partial
from pydicom.tag import BaseTag, Tag
from pydicom.uid import DeflatedExplicitVRLittleEndian, VLWholeSlideMicroscopyImageStorage

from caselock.errors import CaselockError
from caselock.schemas.dicom import DicomSettings, ImageRole, InstanceHeader
from caselock.slides.formats.dicom_series import is_auxiliary_image
from caselock.storage.dicom_index import SPOOL_DIRECTORY, open_index
from caselock.tasks.study import Study

_HEADER_KEYWORDS = (
    *("ImageType", "SOPClassUID", "SOPInstanceUID", "AccessionNumber", "PatientID", "SeriesInstanceUID"),
    *("NumberOfSeriesRelatedInstances", "ContainerIdentifier"),
)
_LAST_HEADER_TAG = Tag("ContainerIdentifier")
_FIRST_CHECK_BYTES = 1 << 18
_CHECK_INTERVAL_BYTES = 1 << 26
_HASH_BLOCK_BYTES = 1 << 22
_MAX_ID_LENGTH = 256


class InvalidInstanceError(CaselockError):
    """The data are not a whole-slide image that can be indexed. The message quotes nothing from them."""


class StorageLimitError(CaselockError):
    """The instance is over the size limit, or the disk has no room for it."""


def get_settings(study: Study) -> DicomSettings:
    """Return the [dicom] table of `study`. Raise `CaselockError` if it has none."""
    if study.settings.dicom is None:
        raise CaselockError(
            "DICOM is not configured.\nAdd [dicom.receiver] or [dicom.archive] to caselock.toml."
        )
    return study.settings.dicom


def get_store_directory(study: Study) -> Path:
    """Return the directory in which `study` stores received slides."""
    return study.context.files / Path(get_settings(study).directory).expanduser()


class _BackgroundDigest:
    """A SHA-256 that hashes one block in a thread, while the next one arrives."""

    def __init__(self) -> None:
        self._digest, self._block = hashlib.sha256(), bytearray()
        self._pool = ThreadPoolExecutor(1)
        self._hashing: Future[None] | None = None

    def update(self, data: Buffer) -> None:
        self._block += data
        if len(self._block) >= _HASH_BLOCK_BYTES:
            self._wait_for_hashing()
            self._hashing, self._block = self._pool.submit(self._digest.update, self._block), bytearray()

    def finish(self) -> str:
        """Return the hexadecimal digest of all the data."""
        self._wait_for_hashing()
        self._digest.update(self._block)
        return self._digest.hexdigest()

    def close(self) -> None:
        self._pool.shutdown(wait=False)

    def _wait_for_hashing(self) -> None:
        if self._hashing:
            self._hashing.result()


class InstanceSpool:
    """The temporary file of one instance, which the caller writes, commits if it is whole, and closes.

    The instance is announced as soon as its header has arrived. If the transfer then fails, its series stays
    incomplete, and the case is not ruled out on its other slides.
    """

    def __init__(self, study: Study) -> None:
        self._workspace, self._settings = study.workspace, get_settings(study)
        self._store_directory = get_store_directory(study)
        for directory in (self._store_directory, self._store_directory / SPOOL_DIRECTORY):
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, name = tempfile.mkstemp(dir=self._store_directory / SPOOL_DIRECTORY)
        lock_descriptor(descriptor)  # distinguishes it from the file of a killed process
        self._file, self._path = os.fdopen(descriptor, "wb"), Path(name)
        self._digest, self._is_announced = _BackgroundDigest(), False
        self._byte_count, self._next_check = 0, _FIRST_CHECK_BYTES

    def write(self, data: Buffer) -> None:
        """Append `data`, which continues a DICOM file with its preamble.

        Raises:
            StorageLimitError: The file exceeds `max_instance_mb`, or less than `min_free_mb` is free.
        """
        self._byte_count += self._file.write(data)
        self._digest.update(data)
        if self._byte_count > self._settings.max_instance_mb * 1e6:
            raise StorageLimitError(
                f"an instance is over max_instance_mb = {self._settings.max_instance_mb:g}"
            )
        if self._byte_count >= self._next_check:
            self._next_check += min(self._byte_count, _CHECK_INTERVAL_BYTES)
            self._announce()
            self._check_free_space()

    def commit(self) -> InstanceHeader:
        """Store the instance, and return its header once a power failure could no longer lose it.

        Raises:
            InvalidInstanceError: It is not a whole-slide image with a series UID and an instance UID.
            StorageLimitError: Less than `min_free_mb` is free.
        """
        self._file.flush()
        header = read_header(self._path)
        self._check_free_space()
        os.fsync(self._file.fileno())
        with open_index(self._workspace) as index:
            index.store_instance(header, self._path, self._digest.finish(), self._store_directory)
        self._is_announced = True
        return header

    def close(self) -> None:
        """Delete the temporary file. An instance that was not committed remains announced."""
        with suppress(Exception):  # such as a full disk, which is reported by whatever it interrupted
            self._announce()
        with suppress(OSError):
            self._file.close()
        self._path.unlink(missing_ok=True)
        self._digest.close()

    def _announce(self) -> None:
        if self._is_announced:
            return
        self._file.flush()
        with suppress(InvalidInstanceError), open_index(self._workspace) as index:
            header = read_header(self._path)
            if index.get_stored_digest(header) is None:
                index.announce_instance(header, self._store_directory)
            self._is_announced = True

    def _check_free_space(self) -> None:
        if shutil.disk_usage(self._store_directory).free < self._settings.min_free_mb * 1e6:
            raise StorageLimitError(f"the disk has less than min_free_mb = {self._settings.min_free_mb:g}")


def read_header(path: Path) -> InstanceHeader:
    """Return the identity of the DICOM file `path`, of which only the start needs to exist.

    Raises:
        InvalidInstanceError: It is unreadable, is no whole-slide image, or lacks a UID.
    """
    later_tags = []

    def is_past_header(tag: BaseTag, *_: object) -> bool:
        if tag > _LAST_HEADER_TAG:
            later_tags.append(tag)
        return bool(tag > _LAST_HEADER_TAG)

    try:
        # pydicom would inflate the whole file in memory.
        if read_file_meta_info(path).get("TransferSyntaxUID") == DeflatedExplicitVRLittleEndian:
            raise InvalidInstanceError("an instance has the deflated transfer syntax")
        with path.open("rb") as file:
            dataset = read_partial(file, is_past_header, specific_tags=list(map(Tag, _HEADER_KEYWORDS)))
        if not later_tags:  # the last value that was read may be truncated
            raise InvalidInstanceError("an instance ends inside its header")
        return build_header(dataset)
    except InvalidInstanceError:
        raise
    except Exception:  # pydicom fails in many ways, and its messages quote values
        raise InvalidInstanceError("an instance is not readable as DICOM") from None


def build_header(dataset: Dataset) -> InstanceHeader:
    """Return the identity of the instance that `dataset` describes.

    Raises:
        InvalidInstanceError: It is no whole-slide image, or lacks a UID.
    """
    if dataset.get("SOPClassUID") != VLWholeSlideMicroscopyImageStorage:
        raise InvalidInstanceError("an instance is not a whole-slide image")
    if not (dataset.get("SeriesInstanceUID") and dataset.get("SOPInstanceUID")):
        raise InvalidInstanceError("an instance lacks its series UID or its instance UID")
    role: ImageRole = "reduction" if "RESAMPLED" in (dataset.get("ImageType") or ()) else "scan"
    return InstanceHeader(
        series_key=_compute_key(dataset.SeriesInstanceUID),
        instance_key=_compute_key(dataset.SOPInstanceUID),
        accession=normalize_value(dataset.get("AccessionNumber")),
        patient_id=normalize_value(dataset.get("PatientID")),
        container=normalize_value(dataset.get("ContainerIdentifier")),
        role="auxiliary" if is_auxiliary_image(dataset) else role,
        series_size=min(int(dataset.get("NumberOfSeriesRelatedInstances") or 0), 1 << 31),
    )


def normalize_value(value: object) -> str:
    """Return the DICOM `value` in the form in which the ledger compares ids, or "" if it is absent."""
    return unicodedata.normalize("NFKC", str(value or "")[:_MAX_ID_LENGTH]).strip(" \0").upper()


def _compute_key(uid: object) -> str:
    """A UID comes from the network, so it never becomes a file name itself."""
    return hashlib.sha256(str(uid).encode(errors="replace")).hexdigest()[:16]
