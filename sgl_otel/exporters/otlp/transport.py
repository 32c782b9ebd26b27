"""One attempt at one OTLP request, and what the receiver made of it.

The official exporters cannot serve. Their `export()` takes SDK spans, reports success for a partial
rejection and for a web page, and retries with the program's `random`. So `http` and `grpc` send
OpenTelemetry's protobuf messages themselves, under the same `OTEL_EXPORTER_OTLP_*` variables.
"""

import enum
import os
import re
from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import Any, Protocol

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)

from sgl_otel._core.endpoint import GRPC_PORT, HTTP_PORT, otlp_variable
from sgl_otel._core.environment import env, env_number
from sgl_otel._core.errors import SettingError
from sgl_otel._core.guard import warn_once
from sgl_otel._core.version import __version__

PORTS_HINT = f"OTLP is usually on port {HTTP_PORT} for HTTP and {GRPC_PORT} for gRPC"
CREDENTIALS_HINT = "check OTEL_EXPORTER_OTLP_HEADERS"
USER_AGENT = f"sgl-otel/{__version__}"

_DEFAULT_TIMEOUT_SECONDS = 10.0


class ExportStatus(enum.Enum):
    ACCEPTED = enum.auto()
    TOO_LARGE = enum.auto()
    INVALID = enum.auto()
    """The receiver blames the data."""
    FAILED = enum.auto()
    """The receiver broke, whether or not on our data."""
    REFUSED = enum.auto()
    """Any other answer that OTLP does not call retryable: a wrong key, or a firewall's rule."""
    UNAVAILABLE = enum.auto()
    """Nothing to do with the data: the same request may work later."""


@dataclass(frozen=True)
class ExportResult:
    status: ExportStatus
    reason: str = ""
    rejected: int = 0
    retry_after: float = 0.0


class Transport(Protocol):
    """Nothing is opened until the first `send`."""

    def send(self, request: ExportTraceServiceRequest) -> ExportResult: ...

    def close(self) -> None: ...


@dataclass(frozen=True)
class TransportOptions:
    timeout: float | None
    compression: str
    certificate: str | None
    client_key: str | None
    client_certificate: str | None
    credentials: Any
    """A `requests.Session` or `grpc.ChannelCredentials` from a plugin, such as Google Cloud's."""

    @classmethod
    def from_environment(cls, protocol: str) -> "TransportOptions":
        return cls(
            timeout=_timeout(),
            compression=_compression(),
            certificate=_pem_file("CERTIFICATE"),
            client_key=_pem_file("CLIENT_KEY"),
            client_certificate=_pem_file("CLIENT_CERTIFICATE"),
            credentials=_plugin_credentials(protocol),
        )


def accepted(response: ExportTraceServiceResponse) -> ExportResult:
    partial = response.partial_success
    if partial.error_message and partial.rejected_spans <= 0:
        said = quote(partial.error_message)
        warn_once(_warning_key(said), f"the OTLP receiver took the spans, and warns: {said}")
    return ExportResult(ExportStatus.ACCEPTED, quote(partial.error_message), partial.rejected_spans)


def _warning_key(said: str) -> str:
    """Receivers put counts and ids in their warnings, which must not make each one new."""
    return "receiver: " + re.sub(r"\w*\d\w*", "", said)[:40]


def quote(text: str) -> str:
    """A receiver's words, made safe for one line of a terminal."""
    return ascii(" ".join(text.split())[:300])[1:-1]


def _timeout() -> float | None:
    setting = otlp_variable("TIMEOUT")
    if (env(setting) or "").lower() in ("0", "inf"):
        return None
    try:
        return env_number(setting, _DEFAULT_TIMEOUT_SECONDS)
    except SettingError as error:
        warn_once(setting, f"{error}. It is ignored")
        return _DEFAULT_TIMEOUT_SECONDS


def _compression() -> str:
    setting = otlp_variable("COMPRESSION")
    value = (env(setting) or "none").lower()
    if value in ("none", "gzip", "deflate"):
        return value
    warn_once(setting, f"{setting}={value!r} is ignored: use gzip, deflate or none")
    return "none"


def _pem_file(suffix: str) -> str | None:
    setting = otlp_variable(suffix)
    if (path := env(setting)) and not os.path.isfile(path):
        raise SettingError(f"{setting}={path!r} is not a file: name a PEM file")
    return path and os.path.abspath(path)


def _plugin_credentials(protocol: str) -> Any:
    for signal in ("_TRACES", ""):
        setting = f"OTEL_PYTHON_EXPORTER_OTLP_{protocol}{signal}_CREDENTIAL_PROVIDER"
        if name := env(setting):
            for plugin in entry_points(group="opentelemetry_otlp_credential_provider", name=name):
                return plugin.load()()
            raise SettingError(f"{setting}={name!r} names no installed credential provider")
    return None
