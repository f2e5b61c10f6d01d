"""DICOM connections in both directions, with limits and TLS."""

import logging
import socket
import ssl
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from pydicom import uid
from pynetdicom import AE, AllStoragePresentationContexts, Association, evt
from pynetdicom.pdu_primitives import A_RELEASE
from pynetdicom.presentation import PresentationContext

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.service.config import Endpoint, Peer, Sender, Tls

log = logging.getLogger(__name__)

SUCCESS, OUT_OF_RESOURCES, NOT_UNDERSTOOD, NOT_AUTHORISED = 0x0000, 0xA700, 0xC000, 0x0124
TIMEOUT_S = 60
PDU_BYTES = 2**20  # also the room for all that is not an object
VERIFICATION = "1.2.840.10008.1.1"
PLAIN_SYNTAXES: list[str | uid.UID] = [uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian]
LOSSLESS_SYNTAXES = [
    uid.ExplicitVRBigEndian, uid.RLELossless, uid.JPEGLosslessSV1, uid.JPEGLossless, uid.JPEGLSLossless,
    uid.JPEG2000Lossless, uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL,
]  # fmt: skip


class Unreachable(InputError):
    """A peer is down or busy, and may be back later."""


class _Context(ssl.SSLContext):
    def wrap_socket(self, sock: socket.socket, *args: Any, **options: Any) -> ssl.SSLSocket:
        # A server shakes hands in the connection's own thread, where a silent client holds up nobody else.
        options["do_handshake_on_connect"] = not options.get("server_side")
        return super().wrap_socket(sock, *args, **options)


def tls_context(tls: Tls | None, *, incoming: bool) -> ssl.SSLContext | None:
    """TLS 1.2 or later, in which both sides show a certificate; None if this direction is not encrypted."""
    if tls is None or not (tls.incoming if incoming else tls.outgoing):
        return None
    context = _Context(ssl.PROTOCOL_TLS_SERVER if incoming else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version, context.verify_mode = ssl.TLSVersion.TLSv1_2, ssl.CERT_REQUIRED
    try:
        context.load_cert_chain(tls.certificate, tls.key, password="")
        context.load_verify_locations(tls.authority)
    except OSError as error:
        raise InputError(
            f"{tls.certificate}, {tls.key} and {tls.authority} cannot be used for TLS: {error}. "
            "Give a certificate, its key with no password, and the authority's certificate, all as PEM files."
        ) from error
    return context


def _entity(own: Endpoint) -> AE:
    entity = AE(own.ae_title)
    entity.acse_timeout = entity.connection_timeout = TIMEOUT_S / 4
    entity.network_timeout = entity.dimse_timeout = TIMEOUT_S
    entity.maximum_pdu_size = PDU_BYTES
    return entity


def _tune(event: evt.Event) -> None:
    connection = event.assoc.dul.socket.socket  # type: ignore[union-attr]
    if connection:
        connection.settimeout(TIMEOUT_S)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


class _Meter:
    """Reads a connection, and cuts it before more than `allowance` bytes are held in memory."""

    def __init__(self, association: Association) -> None:
        wrapper: Any = association.dul.socket
        self.connection, self.allowance = wrapper.socket, PDU_BYTES
        wrapper.recv = self

    def __call__(self, count: int) -> bytearray:
        self.allowance -= count
        if self.allowance < 0:
            log.warning("Cut a connection that sent more than max_object_mb at once.")
            raise OSError("too large")
        data = bytearray()
        while len(data) < count and (piece := self.connection.recv(min(count - len(data), PDU_BYTES))):
            data += piece
            if hasattr(socket, "TCP_QUICKACK"):  # or many senders stall for 40 ms on every slice
                self.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
        return data


@contextmanager
def listening(
    own: Endpoint,
    host: str,
    store: Callable[[Association, bytes], int],
    *,
    senders: Sequence[Sender] | None,
    released: Callable[[Association], None] = lambda association: None,
) -> Iterator[None]:
    """Answer C-ECHO and C-STORE while the block runs.

    Args:
        store: Takes an object as the bytes of a DICOM file, and returns the status to answer with.
        senders: Who may connect. With None anybody may, and `store` must know what it waits for.
        released: Called when a sender says that it has finished, before it gets an answer.
    """
    entity = _entity(own)
    entity.require_called_aet, entity.maximum_associations = True, own.max_associations
    entity.add_supported_context(VERIFICATION)
    for context in AllStoragePresentationContexts:
        entity.add_supported_context(str(context.abstract_syntax), [*PLAIN_SYNTAXES, *LOSSLESS_SYNTAXES])

    def on_open(event: evt.Event) -> None:
        _tune(event)
        _Meter(event.assoc)

    def allow_one_object(event: evt.Event) -> None:
        event.assoc.dul.socket.recv.allowance = own.max_object_mb * 2**20 + PDU_BYTES  # type: ignore[union-attr]

    def on_request(event: evt.Event) -> None:
        title, address = event.assoc.requestor.primitive.calling_ae_title, event.assoc.requestor.address  # type: ignore[union-attr]
        if senders is not None and not any(s.title == title and s.address in (None, address) for s in senders):
            log.warning("Refused %r at %s, which is not an allowed sender.", title, address)
            event.assoc.acse.send_reject(0x01, 0x01, 0x03)
            event.assoc.kill()

    def on_store(event: evt.Event) -> int:
        try:
            return store(event.assoc, event.encoded_dataset())
        finally:
            allow_one_object(event)

    def on_message(event: Any) -> None:
        if isinstance(event.primitive, A_RELEASE):
            released(event.assoc)

    # pynetdicom swallows errors in `on_request`, so it checks the titles too.
    entity.require_calling_aet = [sender.title for sender in senders or ()]
    handlers: list[Any] = [
        (evt.EVT_CONN_OPEN, on_open),
        (evt.EVT_REQUESTED, on_request),
        (evt.EVT_ACCEPTED, allow_one_object),
        (evt.EVT_C_STORE, on_store),
        (evt.EVT_ACSE_RECV, on_message),
    ]
    encryption = tls_context(own.tls, incoming=True)
    try:
        entity.start_server((host, own.port), block=False, ssl_context=encryption, evt_handlers=handlers)
    except OSError as error:
        raise InputError(f"Cannot listen on {host}:{own.port}: {error}. Choose another --port or --host.") from error
    try:
        yield
    finally:
        entity.shutdown()


@contextmanager
def connected(
    own: Endpoint, peer: Peer, contexts: list[PresentationContext], *, wait_s: float = TIMEOUT_S
) -> Iterator[Association]:
    """An association with `peer`, which has accepted at least one context and gets `wait_s` for each answer."""
    entity, encryption = _entity(own), tls_context(own.tls, incoming=False)
    entity.network_timeout = entity.dimse_timeout = wait_s
    try:
        association = entity.associate(
            peer.host,
            peer.port,
            contexts,
            peer.title,
            tls_args=(encryption, peer.host) if encryption else None,
            evt_handlers=[(evt.EVT_CONN_OPEN, _tune)],
        )
    except OSError as error:
        raise Unreachable(f"{peer} cannot be reached: {error}. Check its address.") from error
    if not association.is_established:
        if association.is_rejected or association.rejected_contexts:
            raise Unreachable(f"{peer} refused. Check its AE title, and that it offers this service to {own.ae_title}.")
        raise Unreachable(f"{peer} does not answer. Check that it runs, its address, and the TLS settings.")
    try:
        yield association
    except BaseException:
        association.abort()
        raise
    association.release()
