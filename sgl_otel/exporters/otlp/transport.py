"""One attempt at one OTLP request, and what the receiver made of it.

The official exporters build the connection from the `OTEL_EXPORTER_OTLP_*` variables. We send
through their clients and not through `export()`, which hides the reply: it reports success for a
partial rejection and for a web page, and its retries draw on the program's `random`.
"""

import enum
import functools
import os
from contextlib import suppress
from dataclasses import dataclass
from http.client import BadStatusLine
from typing import Any, Protocol

from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)

from sgl_otel._core.endpoint import GRPC_PORT, HTTP_PORT, Endpoint, otlp_variable
from sgl_otel._core.environment import env
from sgl_otel._core.errors import SettingError

_PORTS = f"OTLP is usually on port {HTTP_PORT} for HTTP and {GRPC_PORT} for gRPC"
_CREDENTIALS = "check OTEL_EXPORTER_OTLP_HEADERS"


class ExportStatus(enum.Enum):
    ACCEPTED = enum.auto()
    TOO_LARGE = enum.auto()
    INVALID = enum.auto()
    """The receiver blames the data."""
    FAILED = enum.auto()
    """The receiver broke, whether or not on our data."""
    UNAVAILABLE = enum.auto()
    """Nothing to do with the data: the same request may work later."""


@dataclass(frozen=True)
class ExportResult:
    status: ExportStatus
    reason: str = ""
    rejected: int = 0
    retry_after: float = 0.0


class Transport(Protocol):
    def send(self, request: ExportTraceServiceRequest) -> ExportResult: ...

    def close(self) -> None: ...


def connect(endpoint: Endpoint) -> Transport:
    """Nothing is opened until the first `send`."""
    for suffix in ("CERTIFICATE", "CLIENT_KEY", "CLIENT_CERTIFICATE"):
        setting = otlp_variable(suffix)
        if (path := env(setting)) and not os.path.isfile(path):
            raise SettingError(f"{setting}={path!r} is not a file: name a PEM file")
    # The exporters read these themselves, and would log a quoted header, key and all, as invalid.
    for name in [name for name in os.environ if name.startswith("OTEL_EXPORTER_OTLP_")]:
        if (value := env(name)) and value != os.environ[name]:
            os.environ[name] = value
    try:
        return (_Grpc if endpoint.protocol == "grpc" else _Http)(endpoint)
    except Exception as error:
        raise SettingError(f"an OTEL_EXPORTER_OTLP_* variable cannot be used: {error}") from None


def _accepted(response: ExportTraceServiceResponse) -> ExportResult:
    partial = response.partial_success
    return ExportResult(
        ExportStatus.ACCEPTED, _quote(partial.error_message), partial.rejected_spans
    )


def _quote(text: str) -> str:
    """A receiver's words, made safe for one line of a terminal."""
    return ascii(" ".join(text.split())[:300])[1:-1]


class _Http:
    def __init__(self, endpoint: Endpoint) -> None:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter

        session = _session_trusting(env(otlp_variable("CERTIFICATE")))
        self._exporter: Any = OTLPSpanExporter(endpoint.url, session=session)

    def send(self, request: ExportTraceServiceRequest) -> ExportResult:
        client = self._exporter._client
        result = client._submit(client._compress(request.SerializeToString()), client._timeout)
        if result.error is not None:
            return ExportResult(ExportStatus.UNAVAILABLE, _describe(result.error))
        status, body = result.status_code, result.content()
        headers = {name.lower(): value for name, value in result.headers().items()}
        is_page = "html" in headers.get("content-type", "") or body.lstrip(b" \r\n")[:2] == b"<!"
        if status < 400 and is_page:
            reason = f"it answered with a web page, so it is not an OTLP receiver. {_PORTS}"
            return ExportResult(ExportStatus.UNAVAILABLE, reason)
        if status < 300:
            with suppress(DecodeError):
                return _accepted(ExportTraceServiceResponse.FromString(body))
            return ExportResult(ExportStatus.ACCEPTED)

        text = "" if is_page else _quote(body.decode(errors="replace"))
        reason = f"HTTP {status} {text or _quote(result.reason or '')}"
        if status == 413 or (status == 400 and "too large" in text):
            return ExportResult(ExportStatus.TOO_LARGE, reason)
        if status in (400, 422):
            return ExportResult(ExportStatus.INVALID, reason)
        if status == 500:
            return ExportResult(ExportStatus.FAILED, reason)
        if status in (401, 403):
            reason += f": {_CREDENTIALS}"
        elif status in (404, 405, 415):
            reason += f", so it is not an OTLP receiver. {_PORTS}"
        delay = headers.get("retry-after", "")
        return ExportResult(
            ExportStatus.UNAVAILABLE, reason, retry_after=int(delay) if delay.isdigit() else 0
        )

    def close(self) -> None:
        self._exporter.shutdown()


def _session_trusting(certificate: str | None) -> Any:
    """Left to itself, `requests` lets REQUESTS_CA_BUNDLE win over the exporter's certificate."""
    if certificate is None:
        return None
    import requests

    session: Any = requests.Session()
    session.request = functools.partial(session.request, verify=certificate)
    return session


def _describe(error: BaseException) -> str:
    while (cause := error.__cause__ or error.__context__) is not None:
        error = cause
    if isinstance(error, BadStatusLine | ConnectionResetError):
        return f"it did not answer in HTTP. {_PORTS}"
    return _quote(getattr(error, "strerror", None) or str(error))


class _Grpc:
    def __init__(self, endpoint: Endpoint) -> None:
        from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter

        # gRPC's own backoff reaches two minutes, for which a receiver that is back looks down.
        options: Any = (
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 1000),
        )
        self._exporter: Any = OTLPSpanExporter(
            endpoint.url,
            insecure=endpoint.url.startswith("http:"),
            channel_options=options,
        )

    def send(self, request: ExportTraceServiceRequest) -> ExportResult:
        import grpc

        exporter = self._exporter
        try:
            return _accepted(
                exporter._client.Export(
                    request, metadata=exporter._headers, timeout=exporter._timeout
                )
            )
        except grpc.RpcError as error:
            code, details = error.code().name, error.details() or ""
        reason = f"gRPC {code} {_quote(details)}"
        if code == "RESOURCE_EXHAUSTED" and "large" in details.lower():
            return ExportResult(ExportStatus.TOO_LARGE, reason)
        if code == "INVALID_ARGUMENT":
            return ExportResult(ExportStatus.INVALID, reason)
        if code in ("UNKNOWN", "INTERNAL"):
            return ExportResult(ExportStatus.FAILED, reason)
        if code in ("UNAUTHENTICATED", "PERMISSION_DENIED"):
            reason += f": {_CREDENTIALS}"
        elif code == "UNIMPLEMENTED" or "http1" in details.lower().replace("/", ""):
            reason += f", so it is not a gRPC receiver. {_PORTS}"
        return ExportResult(ExportStatus.UNAVAILABLE, reason)

    def close(self) -> None:
        self._exporter.shutdown()
