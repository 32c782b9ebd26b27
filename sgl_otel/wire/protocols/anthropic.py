"""Anthropic's Messages API, which Bedrock and Vertex AI serve too."""

from collections.abc import Iterator
from typing import Any

from sgl_otel._core.names import clients
from sgl_otel.wire import deltas
from sgl_otel.wire.documents import Fields, as_text, at, parse_json, without
from sgl_otel.wire.messages import read_parts
from sgl_otel.wire.protocol import Assembler, Protocol, Request, RequestBody, has_any
from sgl_otel.wire.reply import Reply, Usage, count, error_in, failed_choice, make_choice, total

_TEXT_DELTAS = {
    "text_delta": "text",
    "thinking_delta": "thinking",
    "input_json_delta": "partial_json",
}
_CALL_TYPES = ("tool_use", "server_tool_use", "mcp_tool_use")
_IN_LAST_DELTA = ("stop_reason", "stop_sequence", "stop_details")


class _Messages(Protocol):
    name = clients.ANTHROPIC_MESSAGES
    route = "/v1/messages"
    provider = "anthropic"
    names_events = True

    def accepts(self, path: str, body: RequestBody) -> bool:
        if not path.endswith("messages"):  # A cloud's route, which other models share.
            return "messages" in body and "anthropic_version" in body and "count-tokens" not in path
        return "messages" in body and has_any(body, "model", "max_tokens")

    def read(self, body: Any, request: Request) -> Reply:
        parts = read_parts(body.get("content")) + read_parts(body.get("incomplete_content"))
        reason = body.get("stop_reason")
        choices = (make_choice(0, parts, reason),) if parts or reason else ()
        error = error_in(body) or failed_choice(choices)
        return Reply(body.get("id"), body.get("model"), choices, _usage(body.get("usage")), error)

    def events(self, body: Any, request: Request, is_whole: bool) -> Iterator[Fields]:
        if "content" in body:
            ending = {key: body[key] for key in _IN_LAST_DELTA if key in body}
            started = {
                **without(body, "error", "incomplete_content"),
                **dict.fromkeys(ending),
                "content": [],
            }
            yield {"type": "message_start", "message": started}
            for index, block in enumerate(body["content"]):
                yield from _block_events(index, block)
            for item in body.get("incomplete_content") or ():
                *begun, stop = _block_events(len(body["content"]), _unfinished_block(item))
                yield from (*begun, {**stop, "incomplete": True})
            if ending.get("stop_reason"):
                yield {"type": "message_delta", "delta": ending, "usage": body.get("usage") or {}}
        if body.get("error"):
            yield {"type": "error", "error": body["error"]}
        elif is_whole:
            yield {"type": "message_stop"}


def _usage(usage: Any) -> Usage:
    """`input_tokens` leaves out the cache's tokens, and every count leaves out a compaction's."""
    steps = at(usage, "iterations")
    compactions = [each for each in steps or () if at(each, "type") == "compaction"]

    def counted(key: str) -> int | None:
        return total(*(count(each, key) for each in (usage, *compactions)))

    read, written = counted("cache_read_input_tokens"), counted("cache_creation_input_tokens")
    sent = counted("input_tokens")
    thinking = count(at(usage, "output_tokens_details"), "thinking_tokens")
    sent = None if sent is None else total(sent, read, written)
    return Usage(sent, counted("output_tokens"), read, thinking, written)


class _Blocks(Assembler):
    def __init__(self) -> None:
        self._message: Fields = {}
        self._blocks: list[Fields] = []
        self._by_index: dict[object, Fields] = {}

    def add(self, event: Fields) -> None:
        kind, message = event.pop("type", None), self._message
        if kind == "content_block_delta":
            self._add_delta(event.get("index"), event["delta"])
        elif kind == "content_block_start":
            block = self._start(event.get("index"), dict(event["content_block"]))
            if block.get("type") == "fallback":  # Another model has taken over.
                message["model"] = at(block, "to", "model") or message.get("model")
        elif kind == "content_block_stop":
            if event.get("incomplete"):
                self._leave_out(self._by_index.pop(event.get("index")))
        elif kind == "message_start":
            message.update(event["message"])
            self._blocks += message.get("content") or ()
        elif kind == "message_delta":
            deltas.update(message, {**event["delta"], **without(event, "delta", "usage")})
            message["usage"] = usage = message.get("usage") or {}
            deltas.update(usage, event.get("usage") or {})
        elif kind == "message_stop":
            self.is_done = True
            message.update(event)  # Bedrock adds its own counts here.
        elif kind == "error" or event.get("error"):
            message["error"] = event.get("error") or event

    def body(self) -> Fields:
        if not self._blocks:
            return self._message
        return {**self._message, "content": [_whole(block) for block in self._blocks]}

    def _start(self, index: object, block: Fields) -> Fields:
        self._by_index[index] = block
        self._blocks.append(block)
        if self._message.get("incomplete_content"):
            self._message["incomplete_content"] = []
        return block

    def _add_delta(self, index: object, delta: Fields) -> None:
        kind = delta.get("type")
        block = self._by_index.get(index) or self._start(index, {"type": "text"})
        if kind in _TEXT_DELTAS:
            deltas.append(block, _TEXT_DELTAS[kind], delta[_TEXT_DELTAS[kind]] + "")
        elif kind == "citations_delta":
            block["citations"] = [*(block.get("citations") or ()), delta["citation"]]
        elif kind in ("signature_delta", "compaction_delta"):
            block.update(without(delta, "type"))
        else:
            deltas.extend(block, without(delta, "type"))

    def _leave_out(self, block: Fields) -> None:
        """The response stopped inside this block."""
        self._blocks = [each for each in self._blocks if each is not block]
        item = {**without(deltas.joined(block), "signature"), "type": f"incomplete_{block['type']}"}
        if block["type"] in _CALL_TYPES:
            item = {"partial_json": "", **without(item, "id", "input"), "tool_use_id": block["id"]}
        self._message["incomplete_content"] = [item]


def _whole(growing: Fields) -> Any:
    """Arguments that are not JSON stay in `partial_json`."""
    block = deltas.joined(growing)
    text = block.pop("partial_json", "") if isinstance(block, dict) else ""
    if text and (arguments := parse_json(text)) is not None:
        block["input"] = arguments
    elif text:
        block["partial_json"] = text
    return block


def _unfinished_block(item: Fields) -> Fields:
    block = {"id" if key == "tool_use_id" else key: value for key, value in item.items()}
    return {**block, "type": item["type"].removeprefix("incomplete_")}


def _block_events(index: int, block: Fields) -> Iterator[Fields]:
    kind, start, pieces = block.get("type"), block, []
    if kind in _CALL_TYPES:
        start = {**without(block, "partial_json"), "input": {}}
        arguments = block.get("partial_json", as_text(block.get("input") or {}))
        pieces = [{"type": "input_json_delta", "partial_json": arguments}]
    elif kind in ("text", "thinking"):
        start = {**block, kind: ""}
        pieces = [{"type": f"{kind}_delta", kind: word} for word in deltas.words(block[kind])]
        if block.get("signature"):
            start["signature"] = ""
            pieces.append({"type": "signature_delta", "signature": block["signature"]})
    yield {"type": "content_block_start", "index": index, "content_block": start}
    yield from ({"type": "content_block_delta", "index": index, "delta": each} for each in pieces)
    yield {"type": "content_block_stop", "index": index}


MESSAGES = _Messages(_Blocks)
