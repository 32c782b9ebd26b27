"""Gemini's Interactions API, whose output steps are read as one message."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from sgl_otel._core.names import clients
from sgl_otel.wire import deltas
from sgl_otel.wire.documents import Fields, as_list, as_text, at, parse_json, without
from sgl_otel.wire.messages import USER, read_message
from sgl_otel.wire.protocol import Assembler, Protocol, Request, RequestBody, has_any
from sgl_otel.wire.reply import (
    LENGTH,
    STOP,
    TOOL_CALLS,
    Failure,
    Reply,
    Usage,
    count,
    error_in,
    make_choice,
    total,
    with_call_reason,
)

_RUNNING = (None, "queued", "in_progress")
_FINISH_REASONS = {"completed": STOP, "requires_action": TOOL_CALLS, "incomplete": LENGTH}
_CONTENT_TYPES = ("text", "image", "audio", "video", "document")


class _Interactions(Protocol):
    name = clients.GEMINI_INTERACTIONS
    route = "/v1beta/interactions"
    provider = "gcp.gemini"
    prompt_fields = message_fields = ("input",)
    system_fields = ("system_instruction",)
    has_end_marker = True

    def accepts(self, path: str, body: RequestBody) -> bool:
        return has_any(body, "model", "agent") and has_any(body, "input", "previous_interaction_id")

    def parameters(self, body: RequestBody) -> RequestBody:
        config = body.get("generation_config")
        return {**body, **config} if isinstance(config, dict) else body

    def schema(self, body: RequestBody) -> object:
        for wanted in as_list(body.get("response_format")):
            if at(wanted, "mime_type") == "application/json":
                return wanted.get("schema") or {}
        return None

    def read(self, body: Any, request: Request) -> Reply:
        steps, status = body.get("steps") or (), body.get("status")
        said = [read_message(step) for step in steps]
        parts = [part for message in said if message.role != USER for part in message.parts]
        reason = None if status in _RUNNING else _FINISH_REASONS.get(status, status)
        choices = (with_call_reason(make_choice(0, parts, reason)),) if parts or reason else ()
        error = error_in(body)
        if status == "failed" and not error:
            holders = [*({"error": each} for each in body.get("errors") or ()), *steps]
            unexplained = Failure(
                "The interaction failed, and the server gave no reason.", "_OTHER"
            )
            error = next(filter(None, map(error_in, holders)), unexplained)
        counts = body.get("usage")
        thoughts = count(counts, "total_thought_tokens")
        usage = Usage(
            input=total(
                count(counts, "total_input_tokens"), count(counts, "total_tool_use_tokens")
            ),
            output=total(count(counts, "total_output_tokens"), thoughts),
            cached=count(counts, "total_cached_tokens"),
            reasoning=thoughts,
        )
        return Reply(body.get("id"), body.get("model"), choices, usage, error, status)

    def events(self, body: Any, request: Request, is_whole: bool) -> Iterator[Fields]:
        head = without(body, "steps", "error")
        started = {**without(head, "usage"), "status": "in_progress"}
        yield {"event_type": "interaction.created", "interaction": started}
        for index, step in enumerate(body.get("steps") or ()):
            start, pieces = _pieces(step)
            yield {"event_type": "step.start", "index": index, "step": start}
            yield from ({"event_type": "step.delta", "index": index, "delta": d} for d in pieces)
            yield {"event_type": "step.stop", "index": index}
        if body.get("error"):
            yield {"event_type": "error", "error": body["error"]}
        elif body.get("status") not in _RUNNING:
            yield {"event_type": "interaction.completed", "interaction": head}


class _Steps(Assembler):
    def __init__(self) -> None:
        self._head: Fields = {}
        self._steps: defaultdict[int, Fields] = defaultdict(dict)

    def add(self, event: Fields) -> None:
        if "delta" in event:
            _add_delta(self._steps[int(event["index"])], event["delta"])
        elif "step" in event:
            self._steps[int(event["index"])].update(event["step"])
        elif "interaction" in event:
            deltas.update(self._head, event["interaction"])
        elif event.get("event_type") != "step.stop":
            deltas.update(self._head, without(event, "event_type", "event_id", "interaction_id"))

    def body(self) -> Fields:
        if self._head.get("steps") or not self._steps:
            return self._head
        steps = [deltas.joined(self._steps[index]) for index in sorted(self._steps)]
        for step in steps:
            if isinstance(text := step.get("arguments"), str):
                step["arguments"] = text if (parsed := parse_json(text)) is None else parsed
        return {**self._head, "steps": steps}


def _add_delta(step: Fields, delta: Fields) -> None:
    kind = delta.get("type")
    if kind in _CONTENT_TYPES:
        deltas.extend(step, {"content": [delta]})
    elif kind == "text_annotation_delta":
        deltas.extend(step, {"content": [{**delta, "type": "text"}]})
    elif kind == "thought_summary":
        deltas.extend(step, {"summary": as_list(delta.get("content"))})
    elif kind == "arguments_delta":
        deltas.append(step, "arguments", as_text(delta.get("arguments") or ""))
    else:
        deltas.update(step, without(delta, "type"))


def _pieces(step: Fields) -> tuple[Fields, list[Fields]]:
    """A step as it starts, and the deltas that complete it."""
    kind, pieces = step.get("type"), []
    if kind == "function_call":
        arguments = {"type": "arguments_delta", "arguments": as_text(step.get("arguments") or {})}
        return {**step, "arguments": {}}, [arguments]
    if kind == "thought":
        pieces = [{"type": "thought_summary", "content": c} for c in step.get("summary") or ()]
        if step.get("signature"):
            pieces.append({"type": "thought_signature", "signature": step["signature"]})
        return without(step, "summary", "signature"), pieces
    if kind != "model_output":
        return step, []
    for part in step.get("content") or ():
        words = deltas.words(part.get("text") or "")
        pieces += [{"type": "text", "text": word} for word in words] or [part]
        if words and part.get("annotations"):
            pieces.append({"type": "text_annotation_delta", "annotations": part["annotations"]})
    return without(step, "content"), pieces


INTERACTIONS = _Interactions(_Steps)
