"""GET requests to a backend's query API, with every failure turned into one line of advice."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

import msgspec
import requests
from opentelemetry.util.re import parse_env_headers

from sgl_otel._core.endpoint import configured_auth
from sgl_otel._core.environment import env
from sgl_otel._core.errors import SettingError
from sgl_otel.query.source import SourceError

HEADERS_VARIABLE = "SGL_OTEL_SOURCE_HEADERS"
QUERY_PORTS = "Jaeger's query port is 16686 and Tempo's is 3200"
_CONNECT_SECONDS = 5
_REPLY_SECONDS = 60


class QueryApi:
    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url)
            valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
        except ValueError:
            valid = False
        if not valid:
            raise SourceError("source must be a folder or a URL such as http://localhost:16686")
        # An address copied from Jaeger's page ends in /search or /trace/ID.
        path = parts.path.partition("/trace/")[0].rstrip("/").removesuffix("/search")
        self._base = f"{parts.scheme}://{parts.netloc}{path}"
        self.url = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{path}"  # no password
        self._session = requests.Session()
        self._session.headers.update({"Accept": "application/json", **_headers()})
        self._session.auth = configured_auth(self._base, self._session.headers)

    def close(self) -> None:
        self._session.close()

    def get(self, path: str, parameters: Mapping[str, str | int] = {}) -> requests.Response:
        try:
            # A redirect would carry the user's headers to a host they did not name.
            reply = self._session.get(
                self._base + path,
                params=parameters,
                timeout=(_CONNECT_SECONDS, _REPLY_SECONDS),
                allow_redirects=False,
            )
        except requests.exceptions.SSLError as error:
            raise SourceError(
                f"TLS to {self.url} failed ({_cause(error)}): use http:// if it has no TLS, or "
                "name its certificate authority's file in REQUESTS_CA_BUNDLE"
            ) from None
        except requests.ReadTimeout:
            raise SourceError(
                f"{self.url} gave no answer in {_REPLY_SECONDS} s: try a shorter time range"
            ) from None
        except requests.RequestException as error:
            raise SourceError(
                f"cannot reach {self.url} ({_cause(error)}): start it with `docker compose up -d`, "
                f"or check the address ({QUERY_PORTS})"
            ) from None
        if reply.status_code in (401, 403, 407):
            raise SourceError(
                f"{self.url} wants credentials (HTTP {reply.status_code}): put them in "
                f"{HEADERS_VARIABLE} as name=value pairs"
            )
        return reply

    def json(self, path: str, parameters: Mapping[str, str | int] = {}) -> dict[str, Any]:
        """The reply's object, which is empty for a 404: both backends say "no match" that way."""
        return self.read(self.get(path, parameters))

    def read(self, reply: requests.Response) -> dict[str, Any]:
        if reply.status_code == 404:
            return {}
        body = json_object(reply)
        if body is None:
            excerpt = " ".join(reply.text[:200].split())
            raise SourceError(
                f"{self.url} answered HTTP {reply.status_code} {excerpt!r}: see its log"
            )
        return body


def json_object(reply: requests.Response) -> dict[str, Any] | None:
    try:
        body = msgspec.json.decode(reply.content) if reply.status_code in (200, 206) else None
    except (ValueError, RecursionError):
        return None
    return body if isinstance(body, dict) else None


def _headers() -> Mapping[str, str]:
    text = env(HEADERS_VARIABLE) or ""
    if not all("=" in pair for pair in text.split(",") if pair.strip()):
        raise SettingError(f"{HEADERS_VARIABLE} must be name=value pairs with commas between them")
    return parse_env_headers(text, liberal=True)


def _cause(error: BaseException) -> str:
    while (inner := error.__cause__ or error.__context__) is not None:
        error = inner
    return getattr(error, "strerror", None) or type(error).__name__
