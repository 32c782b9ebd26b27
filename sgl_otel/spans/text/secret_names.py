"""Which names of fields, headers and URL parameters say that their value is a credential."""

import re
from functools import lru_cache
from typing import Literal

Secrecy = Literal["always", "if_opaque", "never"]
"""`if_opaque` is for names with a second meaning, such as `token`, where the value decides."""

_ALWAYS = re.compile(
    r"(?:pass(?:word|wd|phrase)|secret"
    r"|(?:api|access|secret|private|subscription|account|auth|master|signing|encryption)key)s?$"
    r"|(?:access|refresh|auth|authorization|api|bearer|session|security)token$"
    r"|^(?:x|proxy|http)?authorization$"
)
_IF_OPAQUE = re.compile(r"(?:token|auth|authorization|credentials?|cookies?|jwt)$")
_ORDINARY = re.compile(
    r"(?:page|next|prev|previous|continuation|pagination|sync|resume|idempotency|cancel|stop"
    r"|bos|eos|pad|unk|sep|mask|start|end|first|last|image|special)token$"
)
_IN_URL = re.compile(r"^(?:key|code|pass|pwd|sig)$|signature$|accesskeyid$")
_IN_HEADER = re.compile(
    r"(?:auth|authorization|authentication|(?<!port)key|token|secret|password|credentials?|cookie"
    r"|jwt|sig|signature)(?![a-z]|[-_](?:user|name|type|method|count|limit))"
)
_ORDINARY_HEADER = re.compile(r"idempotency|cache|routing|websocket|ratelimit")
_SEPARATORS = re.compile(r"[^a-z0-9]")

_OPAQUE = re.compile(r"(?=.*[A-Za-z])(?=.*(?:\d|\w[-_.+/]\w))[\w.~+/=%-]{12,}", re.ASCII)
_PLACEHOLDER = re.compile(
    r"\s*|(?:bearer|basic) (?:\{[^\"]*\}|<[^<>]*>)?"
    r"|str(?:ing)?|null|none|true|false|required|optional|[*.…]+|<[^<>]*>|\$?\{[^\"]*\}"
    r"|\[(?:withheld|redacted)\]|\D* (?:password|api key)\b\D*|(?:password|api key) \w+ .*",
    re.IGNORECASE,
)
_MAX_LENGTH = 16_384


@lru_cache(maxsize=4096)
def of_field(name: str) -> Secrecy:
    """`api_key` and `dbPassword` are secret. `max_tokens`, `key` and `password_hint` are not."""
    word = _normalized(name)
    if _ALWAYS.search(word):
        return "always"
    return "if_opaque" if _IF_OPAQUE.search(word) and not _ORDINARY.search(word) else "never"


def of_parameter(name: str) -> Secrecy:
    """In a URL's query, `key` and `sig` are credentials too."""
    secrecy = of_field(name)
    return "if_opaque" if secrecy == "never" and _IN_URL.search(_normalized(name)) else secrecy


@lru_cache(maxsize=1024)
def is_credential_header(name: str | bytes) -> bool:
    word = (name.decode("latin-1") if isinstance(name, bytes) else name).lower()
    return bool(_IN_HEADER.search(word)) and not _ORDINARY_HEADER.search(word)


def is_secret(secrecy: Secrecy, value: str) -> bool:
    if secrecy == "always":
        return len(value) > 200 or not _PLACEHOLDER.fullmatch(value)
    return secrecy == "if_opaque" and is_opaque(value)


def is_opaque(value: str) -> bool:
    """Whether it looks like a key, and not like a word, a number or one of a model's tokens."""
    return len(value) <= _MAX_LENGTH and _OPAQUE.fullmatch(value.strip()) is not None


def _normalized(name: str) -> str:
    return _SEPARATORS.sub("", name.lower())
