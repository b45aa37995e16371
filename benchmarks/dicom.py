"""The DICOM receiver against dcmtk's `storescp`. dcmtk's `storescu` sends to both."""

import random
import shutil
import socket
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from pydicom import Dataset
from pydicom.dataset import FileMetaDataset
from pydicom.uid import ExplicitVRLittleEndian, VLWholeSlideMicroscopyImageStorage, generate_uid

from benchmarks.timing import Row, compare_runs, find_free_port, require_agreement, run_process
from caselock.demos.slide_data import SETTINGS
from caselock.interfaces.dicom.receiver import run_receiver
from caselock.tasks.dicom.reception import get_settings
from caselock.tasks.study import Study

_HOST = "127.0.0.1"
_RECEIVER_SETTINGS = "\n[dicom.receiver]\nallowed_callers = ['SCANNER']\n"
# pynetdicom installs scripts of the same names in the virtual environment.
_DCMTK_PATH = "/usr/bin:/usr/local/bin:/opt/homebrew/bin"
_REPEATS = 3


def dicom(scratch: Path, rows: int) -> Iterator[Row]:
    """Time the reception of one instance of `rows` / 10,000 and `rows` / 1,000 MB, and of many small ones.

    Unlike caselock, `storescp` neither hashes nor indexes a file, and does not flush it to the disk.
    """
    study, results = Study.create(scratch / "study", SETTINGS + _RECEIVER_SETTINGS), list[str | None]()
    receiver = get_settings(study).receiver
    assert receiver is not None
    settings = receiver.model_copy(update={"port": find_free_port()})
    with run_receiver(settings, lambda: study, results.append), _start_storescp(scratch) as peer_port:
        for count, size_mb in ((1, rows / 10_000), (1, rows / 1_000), (100, 1)):
            files = [_write_instance(scratch / f"{index}.dcm", size_mb) for index in range(count)]
            command = (
                _find_program("storescu"),
                "--required",
                "-aet",
                "SCANNER",
                "-aec",
                settings.ae_title,
                _HOST,
            )
            results.clear()
            yield compare_runs(
                f"{count} x {size_mb:,g} MB",
                partial(run_process, *command, settings.port, *files),
                partial(run_process, *command, peer_port, *files),
                _REPEATS,
            )
            require_agreement(results, [None] * count * _REPEATS)


def _write_instance(path: Path, size_mb: float) -> Path:
    """Its pixels are random bytes, which a receiver does not decode."""
    data = Dataset()
    data.SOPClassUID, data.AccessionNumber = VLWholeSlideMicroscopyImageStorage, path.stem
    data.SOPInstanceUID, data.SeriesInstanceUID = generate_uid(), generate_uid()
    data.add_new("PixelData", "OB", random.randbytes(1000) * round(size_mb * 1000))
    data.file_meta = FileMetaDataset()
    data.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    data.save_as(path, enforce_file_format=True)
    return path


@contextmanager
def _start_storescp(scratch: Path) -> Iterator[int]:
    """`storescp` cannot bind one address, so this process listens, and hands it each connection."""
    (directory := scratch / "storescp").mkdir()
    command = [_find_program("storescp"), "--inetd", "--bit-preserving", "--max-pdu", "131072"]
    with socket.create_server((_HOST, 0)) as server:

        def serve_connections() -> None:
            with suppress(OSError):
                while True:
                    with server.accept()[0] as connection:
                        subprocess.run(command, stdin=connection.fileno(), cwd=directory, check=True)

        threading.Thread(target=serve_connections, daemon=True).start()
        yield server.getsockname()[1]


def _find_program(name: str) -> str:
    if not (program := shutil.which(name, path=_DCMTK_PATH)):
        raise RuntimeError(f"This benchmark needs {name}, from dcmtk.")
    return program
