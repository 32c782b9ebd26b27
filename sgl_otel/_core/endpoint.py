"""The OTLP receiver's address, from whatever form it was typed in."""

import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal
from urllib import parse
from urllib.parse import urlsplit

from opentelemetry.util.re import parse_env_headers

from sgl_otel._core.environment import env, env_flag, unquote
from sgl_otel._core.errors import SettingError
from sgl_otel._core.guard import warn_once

Protocol = Literal["grpc", "http/protobuf"]

GRPC_PORT, HTTP_PORT, JAEGER_UI_PORT = 4317, 4318, 16686
TRACES_PATH = "/v1/traces"
NAMED_TENANT = "named:"

_TENANT_HEADER = re.compile(r"tenant|org-?id")
_SECRET_HEADER = re.compile(r"auth|key|token|secret|password")


@dataclass(frozen=True)
class Endpoint:
    url: str
    protocol: Protocol
    headers: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    client_certificate: str | None = None

    @cached_property
    def tenant(self) -> str:
        """A digest of whatever tells the receiver whose spans these are. Empty if nothing does.

        Where a header names the tenant, such as X-Scope-OrgID, keys are left out, so that they can
        be rotated. Otherwise a new key cannot be told from another tenant's.
        """
        parts = urlsplit(self.url)
        is_named = any(_TENANT_HEADER.search(name) for name, _ in self.headers)
        if is_named:
            public = [
                (name, value)
                for name, value in self.headers
                if _TENANT_HEADER.search(name) or not _SECRET_HEADER.search(name)
            ]
            identity = [sorted(public), parts.username, parts.query]
        else:
            user = parts.netloc.rpartition("@")[0]
            identity = [sorted(self.headers), user, parts.query, self.client_certificate]
        if not any(identity):
            return ""
        # A slow hash, since the digest is stored and a password may be weak.
        digest = hashlib.pbkdf2_hmac("sha256", ascii(identity).encode(), b"sgl-otel", 10_000, 8)
        return (NAMED_TENANT if is_named else "") + digest.hex()

    def __str__(self) -> str:
        """The address without a password or query, fit for messages and the journal."""
        parts = urlsplit(self.url)
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def configured_auth(url: str, headers: Iterable[str]) -> Any:
    """The `auth` for requests, which would otherwise let ~/.netrc replace a configured key."""
    if any(name.lower() == "authorization" for name in headers):
        return lambda request: request
    parts = urlsplit(url)
    if parts.username or parts.password:
        return parse.unquote(parts.username or ""), parse.unquote(parts.password or "")
    return None


def otlp_variable(suffix: str) -> str:
    """The name of the variable in force: the one for traces wins over the general one."""
    specific = f"OTEL_EXPORTER_OTLP_TRACES_{suffix}"
    return specific if env(specific) else f"OTEL_EXPORTER_OTLP_{suffix}"


def find_endpoint(given: str | None = None) -> Endpoint | None:
    """The argument, else the environment's endpoint. An empty argument means none."""
    if given is not None:
        return _parse("endpoint", unquote(given)) if unquote(given) else None
    setting = otlp_variable("ENDPOINT")
    text = env(setting)
    return _parse(setting, text) if _exports_otlp() and text else None


def _exports_otlp() -> bool:
    chosen = [name.strip() for name in (env("OTEL_TRACES_EXPORTER") or "otlp").lower().split(",")]
    is_otlp = any(name.startswith("otlp") for name in chosen)
    if others := [name for name in chosen if name not in ("none", "") and name[:4] != "otlp"]:
        outcome = "spans go out over OTLP only" if is_otlp else "spans stay in the journal"
        message = f"OTEL_TRACES_EXPORTER={','.join(others)} is not supported, so {outcome}"
        warn_once("OTEL_TRACES_EXPORTER", message)
    return is_otlp


def _parse(setting: str, text: str) -> Endpoint:
    has_scheme = "://" in text
    try:
        parts = urlsplit(text if has_scheme else f"//{text}")
        port = parts.port
        valid = parts.hostname and parts.scheme in ("", "http", "https", "grpc")
    except ValueError:
        valid = False
    if not valid or any(character.isspace() for character in text):
        shown = text.rpartition("@")[2]
        raise SettingError(
            f"{setting}={shown!r} is not an address: use one like http://localhost:{HTTP_PORT}"
        )
    if port == JAEGER_UI_PORT:
        raise SettingError(
            f"{setting} names port {port}, which is Jaeger's UI: "
            f"send spans to port {HTTP_PORT} (HTTP) or {GRPC_PORT} (gRPC)"
        )

    protocol = "grpc" if parts.scheme == "grpc" else _protocol(port)
    scheme = parts.scheme if parts.scheme in ("http", "https") else _scheme(port)
    host = parts.netloc
    if port is None and not parts.scheme.startswith("http"):
        host += f":{GRPC_PORT if protocol == 'grpc' else HTTP_PORT}"
    path = "" if protocol == "grpc" else _path(setting, parts.path)
    query = f"?{parts.query}" if path and parts.query else ""
    return Endpoint(
        f"{scheme}://{host}{path}{query}",
        protocol,
        tuple(parse_env_headers(env(otlp_variable("HEADERS")) or "", liberal=True).items()),
        env(otlp_variable("CLIENT_CERTIFICATE")),
    )


def _path(setting: str, given: str) -> str:
    path = given.rstrip("/")
    if path.endswith(TRACES_PATH):
        return path
    return given if path and "_TRACES_" in setting else path + TRACES_PATH


def _scheme(port: int | None) -> str:
    secure = port == 443 or env(otlp_variable("CERTIFICATE")) is not None
    return "http" if env_flag(otlp_variable("INSECURE"), not secure) else "https"


def _protocol(port: int | None) -> Protocol:
    setting = otlp_variable("PROTOCOL")
    value = (env(setting) or ("grpc" if port == GRPC_PORT else "http")).lower()
    if value == "grpc":
        return "grpc"
    if value == "http/json":
        warn_once(setting, f"{setting}=http/json is not supported, so spans go as http/protobuf")
    elif value not in ("http", "http/protobuf"):
        raise SettingError(f"{setting}={value!r} is not a protocol: use grpc or http/protobuf")
    return "http/protobuf"
