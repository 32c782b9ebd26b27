"""Rebuilds the body of a recorded HTTP request, and says how it differs from what was sent."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from sgl_otel import wire
from sgl_otel._core.names import clients, genai
from sgl_otel.query.messages import RecordedCall

_MEDIA_DIGEST = re.compile(r"data:[^;,]*;size=\d+;sha256=[0-9a-f]{64},")


@dataclass(frozen=True)
class SentRequest:
    body: dict[str, Any]
    protocol: wire.Protocol
    path: str
    """As it was sent, without the query."""
    prompt_field: str | None
    withheld: list[str]
    """The dotted names of the fields whose values were not recorded."""
    is_redacted: bool
    is_cut: bool

    @property
    def has_media(self) -> bool:
        return any(_MEDIA_DIGEST.fullmatch(text) for _, text in _strings(self.body))

    @property
    def missing(self) -> list[str]:
        """One sentence for each way in which `body` is not what was sent."""
        texts = (text for name, text in _strings(self.body) if name not in self.withheld)
        is_struck, withheld = any(clients.WITHHELD in t for t in texts), ", ".join(self.withheld)
        reasons = {
            "The redact callback changed its text.": self.is_redacted,
            f"Credentials in its text were replaced by {clients.WITHHELD}.": is_struck,
            "Its text was cut, or its content file is gone.": self.is_cut,
            "Its images, audio or files were recorded as a size and hash.": self.has_media,
            f"Only the names of these fields were recorded: {withheld}.": withheld,
        }
        return [reason for reason, applies in reasons.items() if applies]

    def sendable(self) -> dict[str, Any]:
        """The body without the withheld fields."""
        return {
            name: value if name == self.prompt_field else _without_withheld(value)
            for name, value in self.body.items()
            if value != clients.WITHHELD or name == self.prompt_field
        }


def sent_request(generation: RecordedCall) -> SentRequest | None:
    """None if no body was recorded: the call used no HTTP, or content capture was off."""
    attributes = generation.attributes
    protocol = wire.PROTOCOLS.get(str(attributes.get(clients.REQUEST_PROTOCOL)))
    if protocol is None or clients.REQUEST_BODY not in attributes:
        return None
    body = wire.parse_json(str(attributes[clients.REQUEST_BODY]))
    is_cut = not isinstance(body, dict) or genai.PROMPT in (generation.incomplete or "")
    body = body if isinstance(body, dict) else {}
    withheld = [name for name, text in _strings(body) if text == clients.WITHHELD]
    is_redacted = attributes.get(clients.REQUEST_REDACTED) is True
    if (field := str(attributes.get(clients.REQUEST_PROMPT_FIELD, "")) or None) is not None:
        body[field] = _prompt_as_sent(generation, protocol, field)
        is_cut = is_cut or (body[field] is None and not is_redacted)
    path = str(attributes.get(clients.URL_PATH, protocol.route))
    return SentRequest(body, protocol, path, field, withheld, is_redacted, is_cut)


def _prompt_as_sent(generation: RecordedCall, protocol: wire.Protocol, field: str) -> object:
    prompt = generation.prompt
    if generation.attributes.get(clients.PROMPT_FORMAT) == clients.PROMPT_TOKEN_IDS:
        return wire.parse_json(str(prompt))
    if isinstance(prompt, list) and field not in protocol.message_fields:  # A batch of texts.
        return [each.get("content") if isinstance(each, dict) else each for each in prompt]
    return prompt


def _strings(value: object, name: str = "") -> Iterator[tuple[str, str]]:
    """Every string in a JSON value, with its dotted name."""
    if isinstance(value, str):
        yield name, value
    elif isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _strings(item, f"{name}.{key}" if name else str(key))


def _without_withheld(value: Any) -> Any:
    if isinstance(value, dict):
        return {k: _without_withheld(item) for k, item in value.items() if item != clients.WITHHELD}
    return list(map(_without_withheld, value)) if isinstance(value, list) else value
