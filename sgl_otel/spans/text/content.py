"""The one path that users' text takes onto a span. It is kept whole, up to 64 MiB."""

from collections.abc import Mapping
from typing import Any

from sgl_otel._core.guard import lose
from sgl_otel._core.names import clients, genai
from sgl_otel.journal.records import Attributes, Completion, Content, Event, Json
from sgl_otel.spans.text import values
from sgl_otel.spans.text.cleaning import Cleaner

MAX_CONTENT_BYTES = 64 << 20

_SURELY_FITS = MAX_CONTENT_BYTES // 4


class Body:
    """A span's attributes, events and text."""

    def __init__(self, cleaner: Cleaner) -> None:
        self.cleaner = cleaner
        self.redact, self.redacts, self.label = cleaner.redact, cleaner.redacts, cleaner.label
        self.attributes: Attributes = {}
        self.events: list[Event] = []
        self.contents: dict[tuple[str, str], Content] = {}
        self.prompt: str | Json | None = None
        self.choices: list[Completion] = []
        self.cut: tuple[str, ...] = ()

    def set(self, attributes: Mapping[str, Any]) -> None:
        """Values that we made, or that are clean already."""
        kept = self.attributes
        for key, value in attributes.items():
            if value is None:
                continue
            kind = type(value)
            if (
                (kind is str and len(value) <= _SURELY_FITS)
                or (kind is int and -(2**63) <= value < 2**63)
                or kind in (float, bool)
            ):
                kept[key] = value
            else:
                kept[key] = self._bounded(key, value if kind is Json else values.to_value(value))

    def clean_user_attributes(self, attributes: Mapping[str, object] | None) -> Attributes:
        """Values from the user's program, under keys of its own choosing."""
        cleaned = {}
        for key, value in (attributes or {}).items():
            if value is not None:
                key = values.clean_name(key)
                cleaned[key] = self._bounded(key, values.to_value(value, self.redact, name=key))
        return cleaned

    def set_text(self, key: str, value: object) -> None:
        """A value from the user's program, under a key of ours."""
        if type(value) is str:
            self.attributes[key] = self._bounded(key, self.cleaner.text(value))
        elif value is not None:
            self.attributes[key] = self._bounded(key, values.to_value(value, self.redact, name=""))

    def add_event(self, name: str, attributes: Mapping[str, object] | None, now: int) -> None:
        self.events.append((values.clean_name(name), now, self.clean_user_attributes(attributes)))

    def add_content(self, event: str, key: str, text: str, now: int) -> None:
        """Clean text of any size. It replaces earlier text of the same event and key."""
        self.contents[event, key] = Content(event, key, now, self._bounded(key, text))

    def set_prompt(self, prompt: str | list[Any]) -> None:
        """Text, or messages in JSON's types."""
        cleaner = self.cleaner
        if isinstance(prompt, str):
            text = cleaner.redact(before := cleaner.without_secrets(prompt))
            self.prompt, is_redacted = self._bounded(genai.PROMPT, text), text != before
        else:
            encoded = list(map(cleaner.encode, prompt))
            members = list(map(cleaner.redacted, encoded)) if self.redacts else encoded
            self.prompt = self._bounded(genai.PROMPT, Json(members, "array"))
            is_redacted = members != encoded
        if is_redacted:
            self.attributes[clients.REQUEST_REDACTED] = True

    def set_json(self, key: str, value: Any) -> None:
        """A value in JSON's types, such as a reply's body, as an attribute."""
        data = self.cleaner.redacted(self.cleaner.encode(value))
        self.attributes[key] = self._bounded(key, Json([data]))

    def add_choice(self, index: int, text: str, reason: str | None, message: object) -> None:
        cleaner, text = self.cleaner, self._bounded(genai.COMPLETION, self.cleaner.text(text))
        if message is not None:
            message = Json([cleaner.redacted(cleaner.encode(values.plain(message)))])
        self.choices.append(Completion(index, text, reason, message))

    def _bounded(self, key: str, value: Any) -> Any:
        size = sum(map(len, value.members)) if type(value) is Json else 0
        if size <= MAX_CONTENT_BYTES and (type(value) is not str or len(value) <= _SURELY_FITS):
            return value
        data = str(value).encode(errors="backslashreplace")
        if len(data) <= MAX_CONTENT_BYTES:
            return value
        lose("text cut", f"a text of {len(data):,} bytes was cut to the limit of 64 MiB")
        self.cut += (key,)
        return data[:MAX_CONTENT_BYTES].decode(errors="ignore")
