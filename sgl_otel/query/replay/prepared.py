"""Rebuilds a recorded call's request, with the user's changes."""

from __future__ import annotations

import copy
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sgl_otel import wire
from sgl_otel._core import names
from sgl_otel._core.errors import Error, SettingError
from sgl_otel._core.names import clients, genai
from sgl_otel.query.calls import Call
from sgl_otel.query.messages import parsed, tool_parts
from sgl_otel.query.replay.effects import acting_fields
from sgl_otel.query.replay.server import standard_request
from sgl_otel.query.request import sent_request

_OPENAI_NAMES = {"stop_sequences": "stop", "choice.count": "n"}
_NOT_TEXT = ("role", "type", "id", "call_id", "tool_call_id", "tool_use_id", "signature")


@dataclass(frozen=True)
class Replay:
    call: Call
    request: wire.Request
    missing: list[str]
    """One sentence for each way in which the record is not what was first sent."""
    acting: list[str]
    """The recorded fields that make a server run code or call out."""
    replaced: int = 0
    """How many texts had something replaced."""

    @property
    def was_redacted(self) -> bool:
        """Its program has a `redact` callback, which no command can run on a new answer."""
        span = self.call.span
        return bool(
            span.resource.get(names.REDACT) or span.attributes.get(clients.REQUEST_REDACTED)
        )

    def objections(self, *, is_own: bool) -> list[str]:
        """Why it takes --force. A trace that `is_own` is from a data folder on this machine."""
        if is_own or not self.acting:
            return self.missing
        fields = ", ".join(self.acting)
        return [*self.missing, f"These fields can make the server run code or call out: {fields}."]

    def require_sendable(self, *, is_own: bool) -> None:
        if objections := self.objections(is_own=is_own):
            raise Error(
                f"nothing was sent. Of call {self.call.span.span_id}: {' '.join(objections)} Check "
                "it with `replay --dry-run`, and send it with --force."
            )


def prepare(
    call: Call,
    changes: Mapping[str, Any] = {},
    replacements: Sequence[Sequence[str]] = (),
    model: str | None = None,
) -> Replay:
    """`changes` maps dotted field names to new values. None removes a field."""
    if (sent := sent_request(call.span)) is not None:
        protocol, path, body = wire.PROTOCOLS[sent.protocol], sent.path, sent.sendable()
        missing = sent.missing
    else:
        name, body = _rebuilt(call)
        protocol, path = wire.PROTOCOLS[name], ""
        missing = ["Its body was not recorded, so it was rebuilt from the prompt and attributes."]
        missing += [call.span.incomplete] if call.span.incomplete else []
    body.pop("external_trace_header", None)  # It would put the server's spans in the old trace.
    request = standard_request(wire.Request(protocol, body, path), model)
    body = copy.deepcopy(dict(request.body)) if changes else dict(request.body)
    for name, value in changes.items():
        _change(body, name, value)
    # What the user has set or removed needs no warning.
    theirs = tuple(f"{name}{end}" for name in changes for end in ".=")
    acting = [each for each in acting_fields(request) if not each.startswith(theirs)]
    replacer = _Replacer(replacements)
    for field in {*protocol.prompt_fields, *protocol.system_fields, *protocol.tool_fields} & {
        *body
    }:
        body[field] = replacer.applied(body[field]) if replacements else body[field]
    return Replay(call, request._replace(body=body), missing, acting, replacer.count)


class _Replacer:
    def __init__(self, replacements: Sequence[Sequence[str]]) -> None:
        self._replacements, self.count = replacements, 0

    def applied(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {k: v if k in _NOT_TEXT else self.applied(v) for k, v in value.items()}
        if isinstance(value, list):
            return list(map(self.applied, value))
        if not isinstance(text := value, str):
            return value
        is_json = text.lstrip()[:1] in ("{", "[") and wire.parse_json(text) is not None
        for old, new in self._replacements:
            # In a tool's JSON result, a piece of a string is found however it was escaped.
            spellings = [(_escaped(old, only), _escaped(new, only)) for only in (False, True)]
            pairs = [*spellings * is_json, (old, new)]
            text = text.replace(*next((pair for pair in pairs if pair[0] in text), pairs[-1]))
        self.count += text != value
        return text


def _escaped(text: str, only_ascii: bool) -> str:
    return json.dumps(text, ensure_ascii=only_ascii)[1:-1]


def _rebuilt(call: Call) -> tuple[str, dict[str, Any]]:
    """An OpenAI request for a call that used no HTTP, or that an earlier release recorded."""
    span = call.span
    if span.prompt is None:
        raise Error(f"the prompt of {span.name!r} was not recorded, so it cannot be sent again")
    body = {
        _OPENAI_NAMES.get(key, key): value for key, value in call.attribute_parameters().items()
    }
    if genai.REQUEST_TOP_K in span.attributes:
        body["top_k"] = int(body["top_k"])
    if (schema := body.pop("json_schema", None)) is not None:
        wanted = {"name": "output", "schema": schema}
        body["response_format"] = {"type": "json_schema", "json_schema": wanted}
    if not isinstance(span.prompt, list):
        return clients.OPENAI_COMPLETIONS, {**body, "prompt": span.prompt}
    if tools := [parsed(tool.text) for tool in tool_parts(span)]:
        body["tools"] = [{"type": tool.pop("type", "function"), "function": tool} for tool in tools]
    return clients.OPENAI_CHAT, {**body, "messages": span.prompt}


def _change(body: dict[str, Any], name: str, value: Any) -> None:
    *path, last = name.split(".")
    owner: Any = body
    try:
        for key in path:
            owner = owner[int(key)] if isinstance(owner, list) else owner.setdefault(key, {})
        place = int(last) if isinstance(owner, list) else last
        owner[place] = value
        if value is None:
            del owner[place]
    except (AttributeError, IndexError, TypeError, ValueError):
        raise SettingError(
            f"the request has no place {name!r}: see --dry-run for its body"
        ) from None
