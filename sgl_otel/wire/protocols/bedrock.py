"""Bedrock's Converse API. Amazon's Nova models speak it through `InvokeModel` too."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from sgl_otel._core.names import clients
from sgl_otel.wire import deltas
from sgl_otel.wire.documents import Fields, as_list, as_text, at, parse_json, snake_case, without
from sgl_otel.wire.messages import read_parts
from sgl_otel.wire.protocol import Assembler, Protocol, Request, RequestBody, has_any
from sgl_otel.wire.reply import Reply, Usage, count, error_in, failed_choice, make_choice, total

_IN_STOP = ("stopReason", "additionalModelResponseFields")


class _Converse(Protocol):
    name = clients.BEDROCK_CONVERSE
    route = "/model/{model}/converse"
    provider = "aws.bedrock"
    tool_fields = ("toolConfig",)

    def accepts(self, path: str, body: RequestBody) -> bool:
        if path.endswith(("/converse", "/converse-stream")):
            return True  # A stored prompt needs no field.
        is_nova = "nova" in path or has_any(body, "schemaVersion", "inferenceConfig", "toolConfig")
        return "messages" in body and is_nova

    def parameters(self, body: RequestBody) -> RequestBody:
        flat = dict(body)
        for nested in (body.get("additionalModelRequestFields"), body.get("inferenceConfig")):
            if isinstance(nested, dict):
                flat.update({snake_case(name): value for name, value in nested.items()})
        return {**flat, "tool_choice": at(body, "toolConfig", "toolChoice")}

    def schema(self, body: RequestBody) -> object:
        return at(body, "outputConfig", "textFormat", "structure", "jsonSchema", "schema")

    def tools(self, body: RequestBody) -> list[Any]:
        return [_definition(tool) for tool in as_list(at(body, "toolConfig", "tools"))]

    def read(self, body: Any, request: Request) -> Reply:
        parts, reason = read_parts(at(body, "output", "message", "content")), body.get("stopReason")
        choices = (make_choice(0, parts, reason),) if parts or reason else ()
        counts = body.get("usage")
        read = count(counts, "cacheReadInputTokens", "cacheReadInputTokenCount")
        written = count(counts, "cacheWriteInputTokens", "cacheWriteInputTokenCount")
        sent = total(count(counts, "inputTokens"), read, written)
        usage = Usage(sent, count(counts, "outputTokens"), read, None, written)
        model = at(body, "trace", "promptRouter", "invokedModelId")
        return Reply(None, model, choices, usage, error_in(body) or failed_choice(choices))

    def events(self, body: Any, request: Request, is_whole: bool) -> Iterator[Fields]:
        if message := at(body, "output", "message"):
            yield {"messageStart": without(message, "content")}
            for index, block in enumerate(message.get("content") or ()):
                yield from _block_events(index, block)
        if body.get("stopReason"):
            yield {"messageStop": {key: body[key] for key in _IN_STOP if key in body}}
        if rest := without(body, "output", "error", *_IN_STOP):
            yield {"metadata": rest}
        if body.get("error"):
            yield {"error": body["error"]}


class _ContentBlocks(Assembler):
    def __init__(self) -> None:
        self._head: Fields = {}
        self._message: Fields = {}
        self._blocks: defaultdict[int, Fields] = defaultdict(dict)

    def add(self, event: Fields) -> None:
        for kind, fields in event.items():
            if kind in ("contentBlockDelta", "contentBlockStart"):
                piece = fields.get("delta") or fields.get("start") or {}
                if "citation" in piece:
                    piece["citation"] = [piece["citation"]]
                deltas.extend(self._blocks[int(fields.get("contentBlockIndex") or 0)], piece)
            elif kind == "messageStart":
                self._message.update(fields)
            elif kind in ("messageStop", "metadata"):
                self._head.update(fields)
            elif kind != "contentBlockStop":
                self._head[kind] = fields

    def body(self) -> Fields:
        if not (self._message or self._blocks):
            return self._head
        content = [_whole(deltas.joined(self._blocks[index])) for index in sorted(self._blocks)]
        return {"output": {"message": {**self._message, "content": content}}, **self._head}


def _whole(block: Fields) -> Fields:
    """A streamed block in the shape that it has in a whole reply."""
    if "citation" in block:
        cited = {"content": [{"text": block.get("text", "")}], "citations": block["citation"]}
        return {"citationsContent": cited}
    if isinstance(call := block.get("toolUse"), dict):
        arguments = parse_json(as_text(call.get("input") or "{}"))
        return {"toolUse": {**call, "input": call["input"] if arguments is None else arguments}}
    if (
        isinstance(thought := block.get("reasoningContent"), dict)
        and "redactedContent" not in thought
    ):
        return {"reasoningContent": {"reasoningText": thought}}
    return block


def _block_events(index: int, block: Fields) -> Iterator[Fields]:
    place, pieces = {"contentBlockIndex": index}, [block]
    if call := block.get("toolUse"):
        yield {"contentBlockStart": {**place, "start": {"toolUse": without(call, "input")}}}
        pieces = [{"toolUse": {"input": as_text(call.get("input") or {})}}]
    elif thought := at(block, "reasoningContent", "reasoningText"):
        pieces = [{"reasoningContent": {key: value}} for key, value in thought.items()]
    elif cited := block.get("citationsContent"):
        pieces = [*cited.get("content", ()), *({"citation": c} for c in cited.get("citations", ()))]
    elif block.get("text"):
        pieces = [{"text": word} for word in deltas.words(block["text"])]
    yield from ({"contentBlockDelta": {**place, "delta": piece}} for piece in pieces)
    yield {"contentBlockStop": place}


def _definition(tool: Any) -> object:
    if isinstance(spec := at(tool, "toolSpec"), Mapping):
        parameters = at(spec, "inputSchema", "json")
        return {"type": "function", **without(spec, "inputSchema"), "parameters": parameters}
    kind = next(iter(tool), None) if isinstance(tool, Mapping) else None
    return {"type": kind, "name": kind, **tool} if kind else tool


CONVERSE = _Converse(_ContentBlocks)
