"""OTLP over gRPC."""

import re
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import grpc
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2_grpc import TraceServiceStub

from sgl_otel._core.endpoint import Endpoint
from sgl_otel.exporters.otlp.transport import (
    CREDENTIALS_HINT,
    PORTS_HINT,
    USER_AGENT,
    ExportResult,
    ExportStatus,
    TransportOptions,
    accepted,
    quote,
)

_NAME, _VALUE = re.compile("[0-9a-z_.-]+"), re.compile("[ -~]*")
_COMPRESSION = {"gzip": grpc.Compression.Gzip, "deflate": grpc.Compression.Deflate}
_RETRYABLE = (
    "ABORTED",
    "CANCELLED",
    "DATA_LOSS",
    "DEADLINE_EXCEEDED",
    "OUT_OF_RANGE",
    "UNAVAILABLE",
)
_CHANNEL_OPTIONS = (
    ("grpc.primary_user_agent", USER_AGENT),
    # gRPC's own backoff reaches two minutes, during which a receiver that is back looks down.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
)


class GrpcTransport:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._options = TransportOptions.from_environment("GRPC")
        self._channel: grpc.Channel | None = None

    def send(self, request: ExportTraceServiceRequest) -> ExportResult:
        headers, timeout = self._endpoint.headers, self._options.timeout
        if not all(_NAME.fullmatch(name) and _VALUE.fullmatch(value) for name, value in headers):
            return ExportResult(ExportStatus.UNAVAILABLE, f"invalid header: {CREDENTIALS_HINT}")
        self._channel = self._channel or self._connect()
        stub: Any = TraceServiceStub(self._channel)  # type: ignore[no-untyped-call]
        try:
            return accepted(stub.Export(request, metadata=headers, timeout=timeout))
        except grpc.RpcError as error:
            return _refused(error)

    def close(self) -> None:
        if self._channel is not None:
            self._channel.close()

    def _connect(self) -> grpc.Channel:
        url, options = urlsplit(self._endpoint.url), self._options
        compression = _COMPRESSION.get(options.compression)
        if url.scheme == "http":
            return grpc.insecure_channel(url.netloc, _CHANNEL_OPTIONS, compression)
        files = (options.certificate, options.client_key, options.client_certificate)
        credentials = options.credentials or grpc.ssl_channel_credentials(
            *(Path(path).read_bytes() if path else None for path in files)
        )
        return grpc.secure_channel(url.netloc, credentials, _CHANNEL_OPTIONS, compression)


def _refused(error: Any) -> ExportResult:
    code, details = error.code().name, error.details() or ""
    reason = f"gRPC {code} {quote(details)}"
    if code in (*_RETRYABLE, "RESOURCE_EXHAUSTED") and (delay := _retry_delay(error)):
        return ExportResult(ExportStatus.UNAVAILABLE, reason, retry_after=delay)
    if code == "RESOURCE_EXHAUSTED" and "large" in details.lower():
        return ExportResult(ExportStatus.TOO_LARGE, reason)
    if code == "INVALID_ARGUMENT":
        return ExportResult(ExportStatus.INVALID, reason)
    if code in ("UNKNOWN", "INTERNAL"):
        return ExportResult(ExportStatus.FAILED, reason)
    if code in ("UNAUTHENTICATED", "PERMISSION_DENIED"):
        reason += f": {CREDENTIALS_HINT}"
    elif code == "UNIMPLEMENTED" or "http1" in details.lower().replace("/", ""):
        reason += f", so it is not a gRPC receiver. {PORTS_HINT}"
    status = ExportStatus.UNAVAILABLE if code in _RETRYABLE else ExportStatus.REFUSED
    return ExportResult(status, reason)


def _retry_delay(error: Any) -> float:
    """The seconds in a `RetryInfo`: among the status's details, or in a trailer of its own."""
    trailers = dict(error.trailing_metadata() or ())
    info = RetryInfo.FromString(trailers.get("google.rpc.retryinfo-bin", b""))
    for detail in Status.FromString(trailers.get("grpc-status-details-bin", b"")).details:
        detail.Unpack(info)
    return float(info.retry_delay.ToNanoseconds() / 1e9)
