"""All recorded text passes through here: media and credentials go, and then `redact` runs."""

import re
from collections.abc import Callable
from typing import Any

import msgspec

from sgl_otel._core.guard import reraise_interruption
from sgl_otel._core.names.clients import WITHHELD
from sgl_otel.journal.records import dumps, loads
from sgl_otel.spans.text import credentials, media, secrets, values
from sgl_otel.spans.text.redaction import Redactor
from sgl_otel.wire import Request
from sgl_otel.wire.documents import Fields
from sgl_otel.wire.redaction import redacted, redacted_request

_IDENTIFIER = re.compile(r"[\w./:-]*", re.ASCII)
_MAX_REMEMBERED = 1 << 15
_encode = msgspec.json.Encoder().encode


class Cleaner:
    """Remembers the texts that it found nothing in, since each call repeats most of the last."""

    def __init__(self, redact: Callable[[str], str] | None, *, is_verbatim: bool = False) -> None:
        self.is_verbatim = is_verbatim
        """Only media goes: a test must see what was sent, to assert that a secret was not."""
        self.redacts = redact is not None
        self.redact: Callable[[str], str] = Redactor(redact) if redact else values.safe_str
        self._harmless: set[int] = set()

    def text(self, text: str) -> str:
        return self.redact(self.without_secrets(text))

    def without_secrets(self, text: str) -> str:
        if self.is_verbatim or (key := hash((credentials.changes, text, str))) in self._harmless:
            return text
        if (struck := secrets.strike(text)) == text:
            self._remember(key)
        return struck

    def label(self, text: Any) -> Any:
        """An id, a model's name, a finish reason or an error code that a server has chosen.

        Like a span's name it is not redacted, unless it is more than an identifier.
        """
        if type(text) is str:
            text = secrets.strike_name(text)
        if not self.redacts or text is None or _IDENTIFIER.fullmatch(values.safe_str(text)):
            return text
        return self.redact(values.safe_str(text))

    def encode(self, value: Any) -> bytes:
        """JSON for a message, a body or one field of it, before `redacted`."""
        try:
            data = _encode(value)
        except (TypeError, ValueError, OverflowError, RecursionError) as error:
            reraise_interruption(error)
            data = dumps(values.plain(value))
        if (key := hash((credentials.changes, data))) in self._harmless:
            return data
        cleaned = dumps(media.without_media(loads(data))) if media.may_hold_media(data) else data
        if not self.is_verbatim and (struck := secrets.strike_json(cleaned)) != cleaned:
            return _valid(struck)
        if cleaned == data:
            self._remember(key)
        return cleaned

    def redacted(self, data: bytes) -> bytes:
        return dumps(redacted(loads(data), self.redact)) if self.redacts else data

    def redacted_request(self, request: Request) -> Fields:
        fields = redacted_request(request, self.redact)
        if isinstance(model := request.body.get("model"), str):
            fields["model"] = self.label(model)
        return fields

    def _remember(self, key: int) -> None:
        if len(self._harmless) >= _MAX_REMEMBERED:
            self._harmless.clear()
        self._harmless.add(key)


VERBATIM = Cleaner(None, is_verbatim=True)


def _valid(struck: bytes) -> bytes:
    """A key that was struck may have stood as a number, or across JSON's own marks."""
    try:
        return dumps(loads(struck))
    except (ValueError, RecursionError) as error:
        reraise_interruption(error)
        return dumps({WITHHELD: WITHHELD})
