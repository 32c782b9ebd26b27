"""OpenAI's Responses API, whose output items are read as one message."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from sgl_otel._core.names import clients
from sgl_otel.wire import deltas
from sgl_otel.wire.documents import Fields, at
from sgl_otel.wire.messages import ASSISTANT, TOOL_RESULT, read_message
from sgl_otel.wire.protocol import Assembler, Protocol, Request, RequestBody, has_any
from sgl_otel.wire.protocols.chat import read_usage
from sgl_otel.wire.reply import STOP, Failure, Reply, error_in, make_choice, with_call_reason

_ENDED = ("completed", "incomplete", "failed", "cancelled")


class _Text(NamedTuple):
    """Where the text of a kind of event belongs: in an item, or in one of its parts."""

    item_type: str
    key: str
    parts: str | None = None
    part_type: str | None = None


_TEXTS = {
    "response.output_text": _Text("message", "text", "content", "output_text"),
    "response.refusal": _Text("message", "refusal", "content", "refusal"),
    "response.reasoning_text": _Text("reasoning", "text", "content", "reasoning_text"),
    "response.reasoning_summary_text": _Text("reasoning", "text", "summary", "summary_text"),
    "response.function_call_arguments": _Text("function_call", "arguments"),
    "response.custom_tool_call_input": _Text("custom_tool_call", "input"),
    "response.mcp_call_arguments": _Text("mcp_call", "arguments"),
    "response.code_interpreter_call_code": _Text("code_interpreter_call", "code"),
}
_DELTAS = {f"{name}.delta": text for name, text in _TEXTS.items()}
_WHOLE_TEXTS = {f"{name}.done": text for name, text in _TEXTS.items()}
_PART_EVENTS = {"content": "response.content_part", "summary": "response.reasoning_summary_part"}


class _Responses(Protocol):
    name = clients.OPENAI_RESPONSES
    route = "/v1/responses"
    prompt_fields = message_fields = ("input",)
    names_events = True

    def accepts(self, path: str, body: RequestBody) -> bool:
        return has_any(body, "input", "prompt", "previous_response_id", "conversation") and (
            "model" in body or path.endswith("/v1/responses")
        )

    def read(self, body: Any, request: Request) -> Reply:
        status, error, reason = body.get("status"), error_in(body), None
        if status == "completed":
            reason = STOP
        elif status in ("incomplete", "cancelled"):
            reason = at(body, "incomplete_details", "reason") or status
        elif status == "failed" and not error:
            error = Failure("The response failed, and the server gave no reason.", "_OTHER")
        items = body.get("output") or ()
        parts = [part for item in items for part in read_message(item, ASSISTANT).parts]
        # A call that comes with its result was run by the server, as a hosted shell's is.
        if answered := {part.call_id for part in parts if part.kind == TOOL_RESULT} - {None}:
            parts = [
                msgspec.structs.replace(part, by_server=True) if part.call_id in answered else part
                for part in parts
            ]
        choices = (with_call_reason(make_choice(0, parts, reason)),) if parts or reason else ()
        usage = read_usage(body.get("usage"))
        return Reply(body.get("id"), body.get("model"), choices, usage, error, status)

    def events(self, body: Any, request: Request, is_whole: bool) -> Iterator[Fields]:
        started: Fields = {
            **body,
            "status": "in_progress",
            "output": [],
            "usage": None,
            "error": None,
        }
        events = [{"type": "response.created", "response": started}]
        events.append({"type": "response.in_progress", "response": started})
        for index, item in enumerate(body.get("output") or ()):
            events += _item_events(index, item)
        if (status := body.get("status")) in _ENDED:
            events.append({"type": f"response.{status}", "response": body})
        elif isinstance(error := body.get("error"), dict):
            events.append(
                error if error.get("type") == "error" else {"type": "error", "error": error}
            )
        return ({**event, "sequence_number": number} for number, event in enumerate(events))


class _Items(Assembler):
    """The last event has the whole response. The rest serves when it is missing, or is empty."""

    def __init__(self) -> None:
        self._response: Fields = {}
        self._items: dict[int, Fields] = {}
        self._done: set[int] = set()
        self._texts: defaultdict[tuple[int, _Text, int], list[str]] = defaultdict(list)

    def add(self, event: Fields) -> None:
        kind, index = event.get("type"), event.get("output_index") or 0
        if kind in _DELTAS:
            self._texts[index, _DELTAS[kind], _part_index(event)].append(event["delta"] + "")
        elif kind in _WHOLE_TEXTS:
            text = _WHOLE_TEXTS[kind]
            if whole := event.get(text.key):
                self._texts[index, text, _part_index(event)] = [whole + ""]
        elif kind in ("response.output_item.added", "response.output_item.done"):
            if event.get("item"):
                self._items[int(index)] = dict(event["item"])
                if kind.endswith("done"):
                    self._done.add(index)
        elif event.get("response"):
            deltas.update(self._response, event["response"])
        elif error_in(event):
            self._response["error"] = event.get("error") or event

    def body(self) -> Fields:
        response = self._response
        if response.get("output") and response.get("status") in _ENDED:
            return response
        items = deltas.joined(self._items)
        for (index, text, position), pieces in self._texts.items():
            if index not in self._done:
                place = items.setdefault(index, {"type": text.item_type})
                if text.parts is not None:
                    parts = place[text.parts] = list(place.get(text.parts) or ())
                    if position >= len(parts):
                        parts.append({"type": text.part_type})
                    place = parts[min(position, len(parts) - 1)]
                place[text.key] = "".join(pieces)
        return {**response, "output": [items[i] for i in sorted(items)]} if items else response


def _part_index(event: Fields) -> int:
    return int(event.get("content_index") or event.get("summary_index") or 0)


def _item_events(index: int, item: Fields) -> Iterator[Fields]:
    texts = {name: text for name, text in _TEXTS.items() if text.item_type == item.get("type")}
    emptied = {text.parts or text.key: [] if text.parts else "" for text in texts.values()}
    opening = {**item, **{key: value for key, value in emptied.items() if item.get(key)}}
    yield {"type": "response.output_item.added", "output_index": index, "item": opening}
    place = {"output_index": index, "item_id": item.get("id")}
    for name, text in texts.items():
        if text.parts is None:
            yield from _text_events(name, text.key, item, place)
            continue
        for position, part in enumerate(item.get(text.parts) or ()):
            if part.get("type") == text.part_type:
                inner, event = {**place, f"{text.parts}_index": position}, _PART_EVENTS[text.parts]
                yield {"type": f"{event}.added", **inner, "part": {**part, text.key: ""}}
                yield from _text_events(name, text.key, part, inner)
                yield {"type": f"{event}.done", **inner, "part": part}
    yield {"type": "response.output_item.done", "output_index": index, "item": item}


def _text_events(name: str, key: str, holder: Fields, place: Fields) -> Iterator[Fields]:
    if isinstance(text := holder.get(key), str):
        place = {**place, "logprobs": []} if name == "response.output_text" else place
        yield from ({"type": f"{name}.delta", **place, "delta": w} for w in deltas.words(text))
        named = {"name": holder["name"]} if "name" in holder else {}
        yield {"type": f"{name}.done", **place, **named, key: text}


RESPONSES = _Responses(_Items)
