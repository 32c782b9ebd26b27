"""The values that this process has sent as credentials, so that an echo of one can be struck."""

import base64
import json
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qsl, quote, quote_plus, unquote

from sgl_otel._core.guard import ignoring
from sgl_otel._core.names.clients import WITHHELD
from sgl_otel.spans.text import secret_names

MAX_REMEMBERED = 64
"""Every text is searched for each. A call's own are remembered again when it fails."""
MIN_LENGTH = 8

_WORD_OR_NUMBER = re.compile(r"[A-Za-z _-]{0,15}|[\d.-]+")
_UNESCAPED_RUN = re.compile(r"[\w.-]+", re.ASCII)
_USERINFO = re.compile(r"://([^/?#]*)@")
_AWS_KEY_ID = re.compile(r"Credential=(\w+)")


@dataclass(frozen=True)
class _Credential:
    spellings: tuple[str, ...]
    core: str
    """The longest part that every spelling has."""
    is_ordinary: bool
    """A word or a number, such as the `anything` that a local server is given for a key."""


_remembered: dict[str, _Credential] = {}
"""Oldest first. It has no lock: each access is one atomic operation."""
changes = 0
"""Counts new ones. A text that held no credential may hold the next."""


def remember(value: object) -> None:
    """Strike this value from whatever is recorded from now on."""
    global changes
    if not isinstance(value, str) or len(value := value.strip()) < MIN_LENGTH:
        return
    known = _remembered.get(value)
    if len(_remembered) > MAX_REMEMBERED // 2:
        _remembered.pop(value, None)  # To put it last.
    _remembered[value] = known or _credential(value)
    if known is None:
        changes += 1
    if len(_remembered) > MAX_REMEMBERED:
        for oldest in list(_remembered)[:-MAX_REMEMBERED]:
            _remembered.pop(oldest, None)


def remember_environment() -> None:
    """A key such as OPENAI_API_KEY can be in a text before any request has sent it."""
    for name, value in list(os.environ.items()):
        if secret_names.of_field(name) == "always" and secret_names.is_opaque(value):
            remember(value)


def remember_request(url: str, headers: Iterable[tuple[Any, Any]]) -> None:
    """Remember the credentials in a request's URL and headers, which may be text or bytes."""
    for name, value in headers:
        if secret_names.is_credential_header(name):
            _remember_header(header_text(value))
    if "@" in url and (userinfo := _USERINFO.search(url)):
        user, _, password = userinfo[1].partition(":")
        remember(unquote(password or user))
    if "?" in url:
        for name, value in parse_qsl(url.partition("?")[2]):
            if secret_names.of_parameter(name) != "never":
                remember(value)


def header_text(value: object) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)


def strike(text: str, *, ordinary_too: bool = False) -> str:
    for credential in list(_remembered.values()):
        if credential.core in text and (ordinary_too or not credential.is_ordinary):
            for spelling in credential.spellings:
                text = text.replace(spelling, WITHHELD)
    return text


def _remember_header(value: str) -> None:
    scheme, _, rest = value.strip().partition(" ")
    if key_id := scheme.startswith("AWS4") and _AWS_KEY_ID.search(rest):
        remember(key_id[1])  # The signature is new each time, and is struck by its name.
    elif scheme.endswith(";") or (not rest and "=" in scheme.rstrip("=")):  # Cookies.
        remember(value)
        for cookie in value.split(";"):
            if secret_names.is_opaque(content := cookie.partition("=")[2]):
                remember(content)
    else:
        remember(rest or scheme)
        if scheme.lower() == "basic":
            with ignoring(ValueError):
                user, _, password = base64.b64decode(rest).decode().partition(":")
                remember(password or user)


def _credential(value: str) -> _Credential:
    data, in_json = value.encode(errors="replace"), json.dumps(value)[1:-1]
    spellings = {value, quote(data), quote(data, safe=""), quote_plus(data), repr(data)[2:-1]}
    spellings |= {in_json, in_json.replace("/", "\\/")}
    return _Credential(
        tuple(sorted(spellings, key=len, reverse=True)),
        max(_UNESCAPED_RUN.findall(value), key=len, default=""),
        bool(_WORD_OR_NUMBER.fullmatch(value)),
    )
