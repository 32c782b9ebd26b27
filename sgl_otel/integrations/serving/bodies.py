"""Reads what a caller sent and what it got, from the bytes of an HTTP request of any API."""

import dataclasses
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from sgl_otel import wire
from sgl_otel._core.names import genai
from sgl_otel.diagnose import chats
from sgl_otel.diagnose.record import ChoiceRecord, ParsedReply, Record, ToolCall
from sgl_otel.integrations.serving import sampling
from sgl_otel.wire import messages

_CHAT_ROUTE = "/v1/chat/completions"
_ANY_API = "/invocations"
_FIELD_NAME = re.compile(r"[\w.-]{1,64}", re.ASCII).fullmatch
_MAX_NAMES = 32


class Http:
    """One request's bytes in both directions."""

    __slots__ = ("body", "is_whole", "path", "reply", "route", "status")

    def __init__(self, route: Any, path: str) -> None:
        self.route, self.path = route, path
        self.body: list[bytes] = []
        self.reply: list[bytes] | None = [] if _may_parse_output(path) else None
        """None if it is not kept."""
        self.status = 0
        self.is_whole = False
        """The reply was sent to its end."""

    def has_flag(self, field: str) -> bool:
        data = b"".join(self.body)
        if field.encode() not in data:
            return False
        return bool(isinstance(body := wire.parse_json(data), dict) and body.get(field))


@lru_cache(maxsize=64)
def _may_parse_output(path: str) -> bool:
    """SGLang's `/generate` has no parser, and its stream repeats all the text in each event."""
    protocol = wire.protocol_at(_CHAT_ROUTE if path == _ANY_API else path)
    return protocol is not None and protocol.operation != genai.EMBEDDINGS and path != "/generate"


class ReceivedRequest:
    """A request's body, as its caller wrote it."""

    def __init__(self, http: Http) -> None:
        body = wire.parse_json(b"".join(http.body))
        self._body: dict[str, Any] = body if isinstance(body, dict) else {}
        self._http = http
        known = _declared_fields(getattr(http.route.body_field, "field_info", None))
        self._ignored = [name for name in self._body if known and name not in known]
        path, form = http.path, self._body.get("response_format", {})
        # llama.cpp takes a schema beside this type, and these engines do not.
        is_any_object = isinstance(form, dict) and form.get("type") == "json_object"
        if is_any_object and path.endswith("completions"):
            self._ignored += [f"response_format.{k}" for k in form if k != "type" and form[k]]
        if path == _ANY_API:
            path = _CHAT_ROUTE if "messages" in self._body else "/v1/completions"
        self._request = wire.request_at(path, self._body)

    def fill_in(self, record: Record) -> None:
        """The engine's idea of what was asked gives way to the caller's own words."""
        body, request, text = self._body, self._request, record.text
        assert text is not None
        record.route, record.ignored = self._http.path, _names(self._ignored)
        heeded = {name: value for name, value in body.items() if name not in self._ignored}
        if request is None or self._http.path == "/generate":
            nested = heeded.get("sampling_params")
            heeded |= nested if isinstance(nested, dict) else {}
            record.requested = sampling.plain_parameters(heeded) | record.requested
            _note_grammar(record, heeded)
            return
        sampling.note_requested(record, request.protocol.parameters(heeded))
        _note_grammar(record, heeded)
        text.requested_schema = request.schema
        for name in sampling.API_OPTIONS:
            if name in record.requested:
                record.parameters.setdefault(name, record.requested[name])
        if record.chat or request.protocol.operation == genai.CHAT:
            self._add_chat(record, request, heeded)

    def _add_chat(self, record: Record, request: wire.Request, heeded: dict[str, Any]) -> None:
        record.chat, text = True, record.text
        assert text is not None
        given = heeded.get("chat_template_kwargs") or {}
        arguments = [name for name, value in given.items() if value is not None]
        reasoning = heeded.get("reasoning")
        if heeded.get("reasoning_effort") or (
            isinstance(reasoning, dict) and reasoning.get("effort")
        ):
            arguments.append("reasoning_effort")
        record.template_arguments = _names(list(dict.fromkeys(arguments)))
        if request.path.endswith("chat/completions"):
            text.messages, text.tools = heeded.get("messages"), heeded.get("tools") or []
            return
        text.tools = chats.tools_of(request)
        # With these, the chat's earlier turns are in the server, and not in the body.
        if not (heeded.get("previous_response_id") or heeded.get("conversation")):
            text.messages = chats.messages_of(request)

    def add_replies(self, choices: Sequence[ChoiceRecord]) -> None:
        http = self._http
        if self._request is None or http.reply is None or not http.is_whole:
            return
        decoder = wire.Decoder(self._request)
        decoder.feed(b"".join(http.reply))
        decoder.finish()
        reply = decoder.reply
        # A server that runs tools itself makes one answer from several calls of its engine.
        if reply.error or reply.is_malformed or len(reply.choices) != len(choices):
            return
        for choice, got in zip(choices, sorted(reply.choices, key=lambda c: c.index), strict=True):
            assert choice.text is not None
            reasoning = chats.joined(got.message.parts, messages.REASONING)
            calls = [ToolCall(call.name or "", call.text) for call in got.tool_calls]
            choice.text.reply = ParsedReply(got.text, reasoning, calls)
            choice.delivered_reason = got.finish_reason


def _note_grammar(record: Record, fields: dict[str, Any]) -> None:
    """So that `why` can tell if the API layer dropped it. A JSON schema is kept with the text."""
    form = fields.get("response_format")
    is_tag = isinstance(form, dict) and form.get("type") == "structural_tag"
    if is_tag or any(map(fields.get, ("regex", "ebnf", "structural_tag", "structured_outputs"))):
        record.requested["grammar"] = True


def _names(keys: Sequence[str]) -> list[str]:
    """These are recorded with prompts off, so a key that may be a sentence is not quoted."""
    return [key if _FIELD_NAME(key) else "?" for key in keys[:_MAX_NAMES]]


@lru_cache(maxsize=64)
def _declared_fields(body_parameter: Any) -> frozenset[str]:
    """Of the pydantic model or dataclass that a route takes. Empty if it parses its body itself."""
    kind = getattr(body_parameter, "annotation", None)
    if dataclasses.is_dataclass(kind):
        return frozenset(field.name for field in dataclasses.fields(kind))
    known = set()
    for name, field in getattr(kind, "model_fields", {}).items():
        aliases = getattr(field.validation_alias, "choices", [field.validation_alias])
        known |= {name, *(alias for alias in aliases if isinstance(alias, str))}
    return frozenset(known)
