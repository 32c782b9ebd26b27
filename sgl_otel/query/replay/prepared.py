"""Rebuilds a recorded call's request, with the user's changes."""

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
    replaced: set[str]
    """Those of the texts to replace that its prompt had."""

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
        protocol, path, body = sent.protocol, sent.path, sent.sendable()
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
    replaced: set[str] = set()
    text_fields = {*protocol.prompt_fields, *protocol.system_fields, *protocol.tool_fields}
    for field in body.keys() & text_fields:
        for old, new in replacements:
            if (changed := _replaced(body[field], old, new)) != body[field]:
                body[field] = changed
                replaced.add(old)
    return Replay(call, request._replace(body=body), missing, acting, replaced)


def _replaced(value: Any, old: str, new: str) -> Any:
    if isinstance(value, dict):
        return {k: v if k in _NOT_TEXT else _replaced(v, old, new) for k, v in value.items()}
    if isinstance(value, list):
        return [_replaced(each, old, new) for each in value]
    if not isinstance(value, str):
        return value
    if value.lstrip()[:1] in ("{", "[") and wire.parse_json(value) is not None:
        # In a tool's JSON result, a piece of a string is found however it was escaped.
        for only_ascii in (False, True):
            if _escaped(old, only_ascii) in value:
                return value.replace(_escaped(old, only_ascii), _escaped(new, only_ascii))
    return value.replace(old, new)


def _escaped(text: str, only_ascii: bool) -> str:
    return json.dumps(text, ensure_ascii=only_ascii)[1:-1]


def _rebuilt(call: Call) -> tuple[str, dict[str, Any]]:
    """An OpenAI request for a call that used no HTTP, or that an earlier release recorded."""
    span = call.span
    if span.prompt is None:
        raise Error(f"the prompt of {span.name!r} was not recorded, so it cannot be sent again")
    body = {_OPENAI_NAMES.get(k, k): value for k, value in call.attribute_parameters().items()}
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
