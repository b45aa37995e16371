"""The C-STORE receiver.

By default pynetdicom keeps a whole instance in memory or in the system's temporary directory, and trusts
the stated length of a PDU. `_Connection` therefore gives each association a bounded reader and a spool.
"""

import io
import logging
import socket
from collections.abc import Buffer, Callable, Iterator
from contextlib import contextmanager
from typing import Any

from pydicom import Dataset
from pydicom.uid import (
    DeflatedExplicitVRLittleEndian,
    ExplicitVRBigEndian,
    VLWholeSlideMicroscopyImageStorage,
)
from pynetdicom import AE, _config, build_context, evt
from pynetdicom.association import Association
from pynetdicom.dimse_messages import DIMSEMessage
from pynetdicom.dimse_primitives import C_STORE
from pynetdicom.dsutils import create_file_meta, encode_file_meta

from caselock.errors import CaselockError
from caselock.runtime.step_logging import describe_error, log_event
from caselock.schemas.dicom import ReceiverSettings
from caselock.tasks.dicom.reception import InstanceSpool, InvalidInstanceError
from caselock.tasks.study import Study

MAX_PDU_BYTES = 1 << 20
_VERIFICATION = "1.2.840.10008.1.1"
_MAX_COMMAND_BYTES = 1 << 16
# A refused instance is read this far, so that its sender gets a status and not just a closed connection.
_MAX_DISCARDED_BYTES = 1 << 24
_SUCCESS, _OUT_OF_RESOURCES, _CANNOT_UNDERSTAND = 0x0000, 0xA700, 0xC000
_MAX_ERROR_COMMENT_LENGTH = 64
# A sender can convert these without loss. Any other is stored, and goes to review if it cannot be decoded.
_REFUSED_SYNTAXES = (DeflatedExplicitVRLittleEndian, ExplicitVRBigEndian)

type ReportResult = Callable[[str | None], None]
"""Takes the cause of a refusal, which quotes nothing from the sender, or None for a stored instance."""


@contextmanager
def run_receiver(
    settings: ReceiverSettings, get_study: Callable[[], Study], report_result: ReportResult
) -> Iterator[None]:
    """Accept whole-slide images and C-ECHO requests until the block ends.

    Args:
        settings: The address, the AE titles and the limits of connections.
        get_study: Returns the study with its current settings.
        report_result: Called for each instance, and for each refused association.

    Raises:
        OSError: The port cannot be opened.
    """
    # pynetdicom logs identifiers and the content of data sets.
    _config.LOG_HANDLER_LEVEL = "none"
    logging.getLogger("pynetdicom").propagate = False
    entity = AE(settings.ae_title)
    entity.require_called_aet, entity.require_calling_aet = True, list(settings.allowed_callers)
    entity.maximum_pdu_size, entity.maximum_associations = MAX_PDU_BYTES, settings.max_associations
    entity.acse_timeout = entity.dimse_timeout = entity.network_timeout = settings.idle_timeout_seconds
    entity.add_supported_context(_VERIFICATION)

    def open_connection(event: evt.Event) -> None:
        is_allowed = settings.allows_address(event.assoc.requestor.address)
        _Connection(event.assoc, get_study, report_result, settings.idle_timeout_seconds, is_allowed)
        if not is_allowed:
            report_result("a sender's address is not in allowed_addresses")

    def report_rejection(_: evt.Event) -> None:
        report_result(
            "a sender's AE titles do not match ae_title and allowed_callers, or it was one too many"
        )

    handlers: list[Any] = [
        (evt.EVT_CONN_OPEN, open_connection),
        (evt.EVT_REQUESTED, _follow_sender_syntax_order),
        (evt.EVT_REJECTED, report_rejection),
    ]
    entity.start_server((settings.host, settings.port), block=False, evt_handlers=handlers)
    try:
        yield
    finally:
        entity.shutdown()


def _follow_sender_syntax_order(event: evt.Event) -> None:
    """Prefer what the sender prefers, so that it has no reason to recompress a slide."""
    proposed: Iterator[str] = (
        syntax
        for context in event.assoc.requestor.requested_contexts
        if context.abstract_syntax == VLWholeSlideMicroscopyImageStorage
        for syntax in context.transfer_syntax
    )
    contexts = [build_context(_VERIFICATION)]
    if syntaxes := [str(syntax) for syntax in dict.fromkeys(proposed) if syntax not in _REFUSED_SYNTAXES]:
        contexts.append(build_context(VLWholeSlideMicroscopyImageStorage, syntaxes))
    event.assoc.acceptor.supported_contexts = contexts


class _DataSetSink(io.BytesIO):
    """Takes the place of a message's in-memory data set, and writes it to an `InstanceSpool`."""

    def __init__(self, open_spool: Callable[[], InstanceSpool]) -> None:
        super().__init__()
        self._open_spool = open_spool
        self.spool: InstanceSpool | None = None
        self.error: Exception | None = None
        self.discarded_count = 0

    def write(self, data: Buffer, /) -> int:
        byte_count = memoryview(data).nbytes
        if self.error:
            self.discarded_count += byte_count
            return byte_count
        try:
            self.spool = self.spool or self._open_spool()
            self.spool.write(data)
        except Exception as error:  # it becomes the status of the response
            self.error = error
            self.close_spool()
        return byte_count

    def close_spool(self) -> None:
        spool, self.spool = self.spool, None
        if spool:
            spool.close()


class _Connection:
    """The limits and the handlers of one association, which it installs on `association`."""

    def __init__(
        self,
        association: Association,
        get_study: Callable[[], Study],
        report_result: ReportResult,
        timeout_s: float,
        is_allowed: bool,
    ) -> None:
        self._association, self._get_study, self._report_result = association, get_study, report_result
        self._is_allowed = is_allowed
        self._sinks: list[_DataSetSink] = []
        # pynetdicom offers no hooks at these two points.
        transport: Any = association.dul.socket
        dimse: Any = association.dimse
        self._socket: socket.socket = transport.socket
        self._decode_primitive = dimse.receive_primitive
        transport.recv, dimse.receive_primitive = self._receive_bytes, self._receive_primitive
        self._socket.settimeout(timeout_s)
        association.bind(evt.EVT_C_STORE, self._store_instance)
        association.bind(evt.EVT_CONN_CLOSE, self._close_sinks)

    def _receive_bytes(self, byte_count: int) -> bytearray:
        """An `OSError` makes pynetdicom close the connection."""
        if not self._is_allowed or byte_count > MAX_PDU_BYTES:
            raise ConnectionAbortedError
        buffer, offset = bytearray(byte_count), 0
        while offset < byte_count and (count := self._socket.recv_into(memoryview(buffer)[offset:])):
            offset += count
        del buffer[offset:]
        return buffer

    def _receive_primitive(self, primitive: object) -> None:
        dimse = self._association.dimse
        if (message := dimse.message) is None:
            message = dimse.message = DIMSEMessage()
            message.data_set = _DataSetSink(lambda: self._open_spool(message))
            self._sinks = [*(sink for sink in self._sinks if sink.spool), message.data_set]
        try:
            self._decode_primitive(primitive)
        except Exception:  # a malformed command, which would end pynetdicom's thread with a traceback
            self._drop_connection("a sender's command is malformed")
        sink = self._sinks[-1]
        if sink.error and sink.discarded_count > _MAX_DISCARDED_BYTES:
            self._drop_connection(_describe_refusal(sink.error))
        # A sender must await each response, because asynchronous operations are not negotiated.
        elif message.encoded_command_set.tell() > _MAX_COMMAND_BYTES or len(self._sinks) > 2:
            self._drop_connection("a sender's command is malformed")

    def _open_spool(self, message: DIMSEMessage) -> InstanceSpool:
        contexts = {context.context_id: context for context in self._association.accepted_contexts}
        file_meta = create_file_meta(
            sop_class_uid=message.command_set.AffectedSOPClassUID,
            sop_instance_uid=message.command_set.AffectedSOPInstanceUID,
            transfer_syntax=contexts[message.context_id].transfer_syntax[0],
        )
        prefix = bytes(128) + b"DICM" + encode_file_meta(file_meta)
        spool = InstanceSpool(self._get_study())
        spool.write(prefix)
        return spool

    def _store_instance(self, event: evt.Event) -> Dataset:
        assert isinstance(event.request, C_STORE)
        sink, status = event.request.DataSet, Dataset()
        assert isinstance(sink, _DataSetSink)
        spool, sink.spool = sink.spool, None  # so that a closing connection does not delete it meanwhile
        try:
            if spool is None:
                raise sink.error or InvalidInstanceError("a request has no data set")
            spool.commit()
        except Exception as error:
            cause = _describe_refusal(error)
            status.Status = (
                _CANNOT_UNDERSTAND if isinstance(error, InvalidInstanceError) else _OUT_OF_RESOURCES
            )
            status.ErrorComment = cause[:_MAX_ERROR_COMMENT_LENGTH]
            log_event("DICOM instance refused", logging.WARNING, cause=cause)
            self._report_result(cause)
        else:
            status.Status = _SUCCESS
            self._report_result(None)
        finally:
            if spool:
                spool.close()
        return status

    def _drop_connection(self, cause: str) -> None:
        if self._is_allowed:
            self._is_allowed = False
            self._report_result(cause)

    def _close_sinks(self, _: evt.Event) -> None:
        for sink in self._sinks:
            sink.close_spool()


def _describe_refusal(error: Exception) -> str:
    if isinstance(error, CaselockError):
        return str(error).splitlines()[0].rstrip(".")
    return f"an instance could not be stored ({describe_error(error)})"
