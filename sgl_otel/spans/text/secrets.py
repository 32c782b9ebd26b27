"""Strikes credentials from text before it is recorded.

Three kinds become `[withheld]`: values that were sent as credentials, credentials in URLs, and the
values of fields whose names say that they are secret. JSON stays valid JSON. Text that has nothing
to strike is returned as the same object, after a few substring searches.
"""

import json
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from sgl_otel._core.guard import ignoring
from sgl_otel._core.names.clients import WITHHELD
from sgl_otel.spans.text import credentials, secret_names
from sgl_otel.spans.text.credentials import remember as remember
from sgl_otel.spans.text.credentials import remember_environment as remember_environment
from sgl_otel.spans.text.secret_names import Secrecy, is_opaque, is_secret

_ASSIGNED = (
    r"""(\\*["']|)(?:\]|\*\*)? {0,8}(?::|=>?)(?![:=])"""
    r"(?:\*\*| str =| [|>]-?(?:\n|\\n))? *"  # Markdown's bold, a type hint, or YAML's block.
)
_NAME_ENDINGS = {
    word: re.compile(word + rest + _ASSIGNED)
    for word, rest in {
        "pass": r"(?:word|wd|phrase)s?",
        "secret": "s?",
        "key": "s?",
        # Logprobs have thousands of short `"token"` fields, none of them worth a second look.
        "token": r"""(?:(?<!"token)|(?!": ?"[^"]{0,11}"))""",
        "auth": "(?:orization)?",
        "credential": "s?",
        "cookie": "s?",
        "jwt": "",
    }.items()
}
"""Searched for in lower-cased text. A pattern that starts with a literal is ten times faster."""
_OTHER_FORMS = {
    "pwd=": re.compile(r"""; ?pwd=([^\s;"'\\]+)"""),
    " --": re.compile(r""" --(?:[a-z]+-)*(?:password|api-key|token|secret) ([^\s"'\\]+)"""),
    "curl ": re.compile(r"""curl [^\n]{0,200}?(?:-u|--user) [\w.@-]+:([^\s"'\\]+)"""),
    "</": re.compile(r"<(?:password|api_?key|secret)>([^\s<>]+)</"),
}
"""A connection string, a command line and XML. They too are searched for in lower-cased text."""
_OTHER_SIGNS = {
    "@": re.compile(r"://(?:[^\s/@]*|[\w.-]+:(?!\d+/)[^\s@]{1,200})@"),
    "?": re.compile(r"\?[\w.-]+="),
    "bearer ": re.compile(r"bearer \S{12}"),
    "signature=": re.compile(r"signature="),
    "headers": re.compile(r'headers\\*": ?\{'),
    '"value': re.compile(r'(?:password|secret|key|token|authorization)\\*",[\s\\]*"value'),
    "\\": re.compile(r"\\(?:/|u00[2-7])"),  # Escapes of plain ASCII, which could hide the rest.
}
_SIGNS = (*_NAME_ENDINGS.items(), *_OTHER_FORMS.items(), *_OTHER_SIGNS.items())

_NAME = re.compile(r"(?:(?:api|access|secret) key|[\w.-]*)\Z")
_QUOTED = re.compile(
    r"""b?(\\*)(["'])(?P<value>.{0,8192}?(?<!\\)(?:\1\\\1\\)*)(?:(?P<closed>\1\2)|$)""",
    re.MULTILINE,
)
_BARE = re.compile(r"(?:(?P<scheme>(?i:basic|bearer|token)) )?(?P<value>[\w.~+/%!@#$^*-]+=*)", re.A)
_LITERAL = re.compile(r"[^\s),;+\]}.]")
_NOT_A_VARIABLE = re.compile(r"(?=.*[A-Za-z])(?=.*\d|.*\w-\w.*\w-\w)(?![a-z_]+\.[a-z_]).{6}")
_COOKIES = re.compile(r"""[\w.-]+=[^\s"'\\;]+(?:; ?[\w.-]+=[^\s"'\\;]*)*""")
_USERINFO = re.compile(r"""://(?:(?P<user>[^\s/:"'\\?#]{0,256}):)?([^\s/"\\?#]{1,2000})@""")
_PASSWORD_WITH_SLASH = re.compile(r"""://[\w.-]+:(?!\d+/)([^\s"\\@?#/]*/[^\s"\\@?#]{1,200})@""")
_PARAMETER = re.compile(r"""[?&#](?:amp;)?([\w.-]{1,64})=([^\s&#"'\\<>)\]]+)""")
_BEARER = re.compile(r"(?:Bearer |bearer |Signature=)([\w.~+/=-]{12,})", re.ASCII)
_REFUSED_HEADER = re.compile(r"""([Hh]eader value:? b?)(["']).*?(?<!\\)\2""")
_DOCUMENT = re.compile(r'\s*["\[{]')


def strike(text: str) -> str:
    """For any text: prose, JSON, JSON inside JSON's strings, or Python's `repr`."""
    text = credentials.strike(text)
    # One character for each of the text's, which `lower` alone does not promise.
    folded = (text if text.isascii() else text.encode("ascii", "replace").decode()).lower()
    for word, pattern in _SIGNS:
        if word in folded and pattern.search(folded):
            return _strike_suspect(text, folded)
    return text


def strike_json(data: bytes) -> bytes:
    """`strike` for UTF-8, such as a request's body or one message of it."""
    text = data.decode(errors="replace")
    return data if (struck := strike(text)) is text else struck.encode(errors="backslashreplace")


def strike_error(text: str) -> str:
    """For an error's message or stack, where even a key that is an ordinary word is an echo."""
    text = credentials.strike(text, ordinary_too=True)
    if "eader value" in text:  # A key that was read from a file, with its line end.
        text = _REFUSED_HEADER.sub(rf"\1\2{WITHHELD}\2", text)
    return strike(text)


def strike_name(name: str) -> str:
    """For a span's name, a model's or an id. Few can hold a URL's credentials or a field."""
    return strike(name) if "=" in name or "@" in name else credentials.strike(name)


def strike_field(name: str, value: Any) -> Any:
    """For a value in JSON's types that is recorded under a name, such as an attribute."""
    return _strike_value(value, secret_names.of_field(name))


def _strike_suspect(text: str, folded: str) -> str:
    if _DOCUMENT.match(text):
        with ignoring(ValueError, RecursionError):
            document = json.loads(text)
            if (struck := _strike_value(document, "never")) == document:
                return text
            separators = (", ", ": ") if '": ' in text else (",", ":")
            struck_text = json.dumps(struck, ensure_ascii=text.isascii(), separators=separators)
            return credentials.strike(struck_text)
    return _strike_prose(text, folded)


def _strike_value(value: Any, secrecy: Secrecy) -> Any:
    if isinstance(value, str):
        if secrecy != "never" and (is_secret(secrecy, value) or _has_cookie_or_scheme(value)):
            return _withhold(value)
        return strike(value) if len(value) >= credentials.MIN_LENGTH else value
    # Below a secret name may be a schema, whose words and descriptions are no credentials.
    if isinstance(value, list):
        below: Secrecy = "never" if secrecy == "never" else "if_opaque"
        return [_strike_value(item, below if type(item) is str else secrecy) for item in value]
    if isinstance(value, dict):
        return {
            strike_name(name): _strike_entry(value, name, secrecy == "always") for name in value
        }
    return WITHHELD if secrecy == "always" and type(value) is int and value >= 1000 else value


def _strike_entry(fields: dict[str, Any], name: str, is_below_secret: bool) -> Any:
    value, secrecy = fields[name], secret_names.of_field(name)
    if name.endswith("headers") and isinstance(value, dict):
        is_remote_tool = "server_url" in fields or fields.get("type") == "mcp"
        return {
            header: _strike_value(
                item,
                "always"
                if is_remote_tool or secret_names.is_credential_header(header)
                else "never",
            )
            for header, item in value.items()
        }
    if name == "value":  # As in {"name": "API_KEY", "value": "…"}.
        label = fields.get("name") or fields.get("key")
        secrecy = "always" if is_below_secret else secret_names.of_field(str(label))
    elif is_below_secret and secrecy == "never" and name not in ("name", "domain", "title"):
        secrecy = "if_opaque"
    return _strike_value(value, secrecy)


def _has_cookie_or_scheme(value: str) -> bool:
    found = _BARE.fullmatch(value)
    return bool((found and found["scheme"] and len(value) > 16) or _COOKIES.fullmatch(value))


def _withhold(value: str) -> str:
    """An error or a result may quote the same value without its name."""
    if is_opaque(key := value.rpartition(" ")[2]) and any(map(str.isdigit, key)):
        remember(key)
    return WITHHELD


def _strike_prose(text: str, folded: str) -> str:
    pieces, done = [], 0
    for start, end in sorted([*_named_values(text, folded), *_unnamed_values(text, folded)]):
        if start >= done:
            pieces += [text[done:start], WITHHELD]
        done = max(done, end)
    return "".join([*pieces, text[done:]]) if pieces else text


def _unnamed_values(text: str, folded: str) -> Iterator[tuple[int, int]]:
    for found in (each for form in _OTHER_FORMS.values() for each in form.finditer(folded)):
        if _NOT_A_VARIABLE.match(found[1][:200]) and found[1][0] not in "$<{[-":
            yield found.span(1)
    yield from (found.span(1) for found in _PASSWORD_WITH_SLASH.finditer(text))
    for found in _USERINFO.finditer(text):
        if is_secret("if_opaque" if found["user"] is None else "always", found[2]):
            yield found.span(2)
    for found in _PARAMETER.finditer(text) if "=" in text else ():
        if found[2][0] != "[" and is_secret(secret_names.of_parameter(found[1]), unquote(found[2])):
            yield found.span(2)
    for found in _BEARER.finditer(text) if "earer " in text or "Signature=" in text else ():
        if _NOT_A_VARIABLE.match(found[1][:200]):
            yield found.span(1)


def _named_values(text: str, folded: str) -> Iterator[tuple[int, int]]:
    for pattern in _NAME_ENDINGS.values():
        done = 0
        for found in pattern.finditer(folded):
            if found.start() < done:
                continue
            before = _NAME.search(folded, max(found.start() - 24, 0), found.start(1))
            secrecy = secret_names.of_field(before[0] if before else "")
            if secrecy != "never" and (span := _value_at(text, found, secrecy)):
                done = span[1]
                yield span


def _value_at(text: str, name: re.Match[str], secrecy: Secrecy) -> tuple[int, int] | None:
    """Source code assigns variables and calls to such names, and prose goes on with words."""
    if quoted := _QUOTED.match(text, name.end()):
        value = quoted["value"]
        # In `input("Password: ")`, the quote ends a string.
        is_literal = bool(name[1] or (quoted["closed"] and _LITERAL.match(value)))
        if is_literal and (is_secret(secrecy, value) or _has_cookie_or_scheme(value)):
            return quoted.span("value")
    elif name[0].startswith("cookie") and (cookies := _COOKIES.match(text, name.end())):
        return cookies.span()
    elif (bare := _BARE.match(text, name.end())) and not text.startswith(("(", "["), bare.end()):
        value = bare["value"][:200]
        is_literal = bool(_NOT_A_VARIABLE.match(value) or (bare["scheme"] and len(value) >= 16))
        if is_literal and (bare["scheme"] or is_secret(secrecy, value)):
            return bare.span("value")
    return None
