"""Applies the user's `redact` callback, so that JSON's escapes hide nothing from it.

Tool arguments, tool results and structured outputs are JSON inside a string, and error messages
quote it again. There `Zoë` may be spelled `Zo\\u00eb`, which no pattern of the user's matches.
"""

import json
import re
from collections.abc import Callable

from sgl_otel._core.guard import lose, reraise_interruption
from sgl_otel._core.inherited import RedactUnavailable
from sgl_otel.spans.text import secrets, values

WITHHELD = "[withheld: redact raised]"
MAX_DEPTH = 32
"""Levels of escapes within escapes. Text that has more is withheld."""

_PLAIN = r'[^"\\\n]*'
_RUN = rf'{_PLAIN}(?:\\(?:["\\/bfnrt]|u[0-9a-fA-F]{{4}}){_PLAIN})*'
_STRING_BODY = re.compile(_RUN)
"""Any text between quotes, so JSON that is cut short or stands in prose needs no parsing."""
_STRING = re.compile(f'"({_RUN})("?)')
_DOCUMENT = re.compile(r'\s*["\[{]')
_ESCAPE = re.compile(r"""(?:\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4}))+|\\'|(?:\\x[0-9a-fA-F]{2})+""")
"""JSON's escapes, and the two more that Python's `repr` has."""

_CODE_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[^_. -]")
_ERROR_WORDS = re.compile(
    "abort|aborted|access|already|api|argument|auth|authentication|bad|billing|blocked|broken|call"
    "|cancelled|capacity|conflict|connection|content|context|deadline|denied|empty|engine|error"
    "|exceed|exceeded|exception|exhausted|exists|expired|failed|failure|file|filter|filtered"
    "|forbidden|format|found|gateway|image|input|insufficient|internal|invalid|json|key|large"
    "|length|limit|long|many|max|memory|missing|model|not|of|other|out|output|overloaded|parameter"
    "|permission|policy|precondition|prompt|quota|range|rate|ready|reply|request|requests|required"
    "|resource|response|runtime|schema|server|service|size|stream|throttling|timeout|token|tokens"
    "|too|tool|type|unauthenticated|unauthorized|unavailable|unexpected|unknown|unsupported|use"
    "|validation|value|violation",
    re.IGNORECASE,
)


def error_code(code: object, redact: Callable[[str], str], wants_content: bool) -> str:
    """A server's error code. Unless it is a status or made of stock words, it may quote a user."""
    text = values.safe_str(code)
    is_status = len(text) <= 3 and text.isdigit()
    if is_status or all(map(_ERROR_WORDS.fullmatch, _CODE_WORD.findall(text))):
        return text
    return redact(secrets.strike_error(text)) if wants_content else "_OTHER"


class Redactor:
    """The user's `redact` callback, wrapped so that a failure withholds the text."""

    def __init__(self, redact: Callable[[str], str]) -> None:
        self._redact = redact

    def __call__(self, text: str) -> str:
        try:
            return self._strike(text, {}, 0)
        except Exception as error:
            reraise_interruption(error)
            # Only our own message is quoted: the callback's could hold the text.
            is_ours = isinstance(error, _Unusable | RedactUnavailable)
            problem = error if is_ours else f"raised {type(error).__name__}"
        lose("text withheld", f"the redact callback {problem}, so the text was withheld")
        return WITHHELD

    def _call(self, text: str) -> str:
        result = self._redact(text)
        if not isinstance(result, str):
            raise _Unusable(f"returned {type(result).__name__}, not str")
        return values.safe_str(result)

    def _strike(self, text: str, done: dict[str, str], depth: int) -> str:
        """The text keeps its spelling wherever decoding reveals nothing more to strike."""
        if "\\" not in text and not _DOCUMENT.match(text):
            return self._call(text)
        if depth > MAX_DEPTH:
            raise _Unusable(f"cannot be shown more than {MAX_DEPTH} levels of escapes")

        def deeper(decoded: str) -> str:
            if decoded not in done:
                done[decoded] = self._strike(decoded, done, depth + 1)
            return done[decoded]

        def revealed(escaped: str) -> str | None:
            """The decoded and redacted text, if the escapes were hiding something."""
            if (decoded := _decode(escaped)) == escaped or (struck := deeper(decoded)) == decoded:
                return None
            return None if struck == _decode(self._call(escaped)) else struck

        def strike_hidden(found: re.Match[str]) -> str:
            struck = revealed(found[0]) if "\\" in found[0] else None
            return found[0] if struck is None else _encode(struck)

        def strike_string(found: re.Match[str]) -> str:
            if found[1] not in strings:  # It has been redacted already.
                return found[0]
            struck = deeper(decoded := _decode(found[1]))
            return found[0] if struck == decoded else f'"{_encode(struck)}{found[2]}'

        # Escaped strings go first, since a pattern could match half of an escaped name.
        result = self._call(_STRING_BODY.sub(strike_hidden, text) if "\\" in text else text)
        if _DOCUMENT.match(text):  # Each string alone too, for a callback that looks words up.
            strings = {body for body, _ in _STRING.findall(text) if body}
            result = _STRING.sub(strike_string, result)
        # Last, for a match that spans strings, such as an escaped key with its value.
        return result if (struck := revealed(result)) is None else struck


class _Unusable(Exception):
    pass


def _decode(text: str) -> str:
    return _ESCAPE.sub(_decode_run, text)


def _decode_run(found: re.Match[str]) -> str:
    run = found[0]
    if run[1] == "x":
        data = bytes.fromhex(run.replace("\\x", ""))
        return data.decode(errors="ignore") or data.decode("latin-1")
    return "'" if run == "\\'" else str(json.loads(f'"{run}"'))


def _encode(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]
