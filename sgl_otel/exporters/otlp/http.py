"""OTLP over HTTP."""

import gzip
import json
import os
import socket
import time
import weakref
import zlib
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from http.client import BadStatusLine
from typing import Any

import requests
from google.protobuf import json_format
from google.protobuf.message import DecodeError
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)

from sgl_otel._core.endpoint import Endpoint, configured_auth
from sgl_otel._core.guard import warn_once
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

_COMPRESS: dict[str, Any] = {"gzip": gzip.compress, "deflate": zlib.compress}
_RETRYABLE = (429, 502, 503, 504)

_transports: "weakref.WeakSet[HttpTransport]" = weakref.WeakSet()


class HttpTransport:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._options = options = TransportOptions.from_environment("HTTP")
        self._session: requests.Session = options.credentials or requests.Session()
        self._headers = {"content-type": "application/x-protobuf", "user-agent": USER_AGENT}
        if options.compression in _COMPRESS:
            self._headers["content-encoding"] = options.compression
        self._headers.update(endpoint.headers)
        self._kept_alive: tuple[Any, socket.socket, os.stat_result] | None = None
        _transports.add(self)

    def send(self, request: ExportTraceServiceRequest) -> ExportResult:
        options = self._options
        self._disown_reused_socket()
        identity: Any = (options.client_certificate, options.client_key)
        try:
            with self._session.post(
                self._endpoint.url,
                data=_COMPRESS.get(options.compression, bytes)(request.SerializeToString()),
                headers=self._headers,
                auth=self._session.auth or configured_auth(self._endpoint.url, self._headers),
                timeout=options.timeout,
                verify=options.certificate,
                cert=identity if options.client_certificate else None,
                allow_redirects=False,
                stream=True,
            ) as response:
                connection = getattr(response.raw, "connection", None)
                if sock := getattr(connection, "sock", None):
                    self._kept_alive = (connection, sock, os.fstat(sock.fileno()))
                return self._read(response)
        except (OSError, ValueError) as error:
            return ExportResult(ExportStatus.UNAVAILABLE, _describe(error))

    def close(self) -> None:
        self._disown_reused_socket()
        self._session.close()

    def _disown_reused_socket(self) -> None:
        """Between requests, the program may have closed our socket and reused its descriptor."""
        if self._kept_alive is not None:
            connection, sock, status = self._kept_alive
            with suppress(OSError):
                if os.path.samestat(os.fstat(sock.fileno()), status):
                    return
            self._kept_alive = None
            if sock.detach() >= 0:
                connection.close()

    def _read(self, response: requests.Response) -> ExportResult:
        status, body = response.status_code, response.content
        kind = response.headers.get("content-type", "")
        is_page = "html" in kind or body.lstrip(b" \r\n")[:2] == b"<!"
        if status < 400 and is_page and body:
            reason = f"it answered with a web page, so it is not an OTLP receiver. {PORTS_HINT}"
            return ExportResult(ExportStatus.REFUSED, reason)
        text = "" if is_page else quote(_message(body))
        reason = f"HTTP {status} {text or quote(response.reason or '')}"
        if status < 300 and not _reports_error(body):
            if (result := _otlp_response(body)) is None:
                doubt = f"{self._endpoint} answered {reason}, which is not an OTLP response"
                warn_once("response", f"{doubt}. The spans are counted as sent")
            return accepted(result or ExportTraceServiceResponse())

        if status == 413 or (status == 400 and "too large" in text):
            return ExportResult(ExportStatus.TOO_LARGE, reason)
        if status in (400, 422):
            return ExportResult(ExportStatus.INVALID, reason)
        delay = _seconds(response.headers.get("retry-after", ""))
        if status in _RETRYABLE:
            return ExportResult(ExportStatus.UNAVAILABLE, reason, retry_after=delay)
        if status == 500 and not delay:
            return ExportResult(ExportStatus.FAILED, reason)
        if status in (401, 403):
            reason += f": {CREDENTIALS_HINT}"
        elif status in (404, 405, 415):
            reason += f", so it is not an OTLP receiver. {PORTS_HINT}"
        return ExportResult(ExportStatus.REFUSED, reason, retry_after=delay)


def _otlp_response(body: bytes) -> ExportTraceServiceResponse | None:
    with suppress(json_format.ParseError, ValueError):
        if body.lstrip(b" \r\n").startswith(b"{"):
            return json_format.Parse(body, ExportTraceServiceResponse())
    with suppress(DecodeError):
        return ExportTraceServiceResponse.FromString(body)
    return None


def _reports_error(body: bytes) -> bool:
    """Gateways answer 200 with an error in the body: as JSON, or as a protobuf Status."""
    with suppress(DecodeError):
        if Status.FromString(body).code:
            return True
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError):
        return False
    if not isinstance(fields, dict):
        return False
    return any(_is_error_field(name.lower(), value) for name, value in fields.items())


def _is_error_field(name: str, value: object) -> bool:
    if name.startswith(("err", "exception")):
        return bool(value)
    if name in ("ok", "success"):
        return value is False
    if name.endswith(("code", "status")) and type(value) is int:
        return value != 0 and not 200 <= value < 300
    return name == "status" and value == "error"


def _message(body: bytes) -> str:
    """OTLP says that an error's body is a Status message. Proxies answer in text."""
    with suppress(DecodeError):
        if message := Status.FromString(body).message:
            return str(message)
    return body.decode(errors="replace")


def _seconds(retry_after: str) -> float:
    if retry_after.isdecimal():
        return float(retry_after)
    date = parsedate_tz(retry_after)
    return max(mktime_tz(date) - time.time(), 0) if date else 0


def _describe(error: BaseException) -> str:
    if isinstance(error, ValueError) and not isinstance(error, requests.exceptions.InvalidURL):
        return f"invalid header: {CREDENTIALS_HINT}"  # Its text would quote the header.
    while (cause := error.__cause__ or error.__context__) is not None:
        error = cause
    if isinstance(error, BadStatusLine | ConnectionResetError):
        return f"it did not answer in HTTP. {PORTS_HINT}"
    return quote(getattr(error, "strerror", None) or str(error))


def _close_in_child() -> None:
    """Or the collector would close them later, when the numbers may be the program's."""
    for transport in list(_transports):
        transport._disown_reused_socket()
        if transport._kept_alive and (descriptor := transport._kept_alive[1].detach()) >= 0:
            os.close(descriptor)


os.register_at_fork(after_in_child=_close_in_child)
