"""Google's `generateContent`, in the Gemini API and in Vertex AI."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from sgl_otel._core.names import clients, genai
from sgl_otel.wire import deltas
from sgl_otel.wire.documents import (
    Fields,
    as_list,
    as_text,
    at,
    first,
    parse_json,
    snake_case,
    without,
)
from sgl_otel.wire.messages import read_parts
from sgl_otel.wire.protocol import Assembler, Protocol, Request, RequestBody
from sgl_otel.wire.reply import (
    CONTENT_FILTER,
    Reply,
    Usage,
    count,
    error_in,
    failed_choice,
    make_choice,
    total,
    with_call_reason,
)

_OPENAI_NAMES = {
    "candidate_count": "n",
    "response_logprobs": "logprobs",
    "logprobs": "top_logprobs",
}
_GROWING = ("citationMetadata", "logprobsResult")
_COUNT_KEYWORDS = tuple(
    limit + what for limit in ("min", "max") for what in ("Items", "Length", "Properties")
)


class _GenerateContent(Protocol):
    name = clients.GEMINI_GENERATE_CONTENT
    route = "/v1beta/models/{model}:generateContent"
    operation = genai.GENERATE_CONTENT
    provider = "gcp.gemini"
    prompt_fields = message_fields = ("contents",)
    system_fields = ("systemInstruction", "system_instruction")
    tool_fields = ("tools",)

    def accepts(self, path: str, body: RequestBody) -> bool:
        return "contents" in body

    def parameters(self, body: RequestBody) -> RequestBody:
        config = at(body, "generationConfig")
        names = {name: snake_case(name) for name in config} if isinstance(config, dict) else {}
        return {**body, **{_OPENAI_NAMES.get(new, new): config[old] for old, new in names.items()}}

    def schema(self, body: RequestBody) -> object:
        config = at(body, "generationConfig")
        if at(config, "responseMimeType") != "application/json":
            return None
        schema = at(config, "responseJsonSchema")
        return _json_schema(at(config, "responseSchema") or {}) if schema is None else schema

    def tools(self, body: RequestBody) -> list[Any]:
        found: list[Any] = []
        for tool in as_list(body.get("tools")):
            for kind, inner in tool.items() if isinstance(tool, Mapping) else ():
                if snake_case(kind) == "function_declarations":
                    found += map(_definition, as_list(inner))
                else:
                    found.append({"type": kind, **(inner if isinstance(inner, Mapping) else {})})
        return found

    def read(self, body: Any, request: Request) -> Reply:
        if isinstance(body, list):  # Without `alt=sse`, an error is in an array too.
            [body] = body
        choices, error = [], error_in(body)
        for position, found in enumerate(body.get("candidates") or ()):
            parts, reason = read_parts(at(found, "content", "parts")), found.get("finishReason")
            choices.append(
                with_call_reason(make_choice(found.get("index", position), parts, reason))
            )
            error = error or failed_choice(choices[-1:], found.get("finishMessage"))
        if not choices and at(body, "promptFeedback", "blockReason"):
            choices.append(make_choice(0, (), CONTENT_FILTER))
        counts = body.get("usageMetadata")
        thoughts = count(counts, "thoughtsTokenCount")
        usage = Usage(
            input=total(
                count(counts, "promptTokenCount"), count(counts, "toolUsePromptTokenCount")
            ),
            output=total(count(counts, "candidatesTokenCount"), thoughts),
            cached=count(counts, "cachedContentTokenCount"),
            reasoning=thoughts,
        )
        return Reply(body.get("responseId"), body.get("modelVersion"), tuple(choices), usage, error)

    def events(self, body: Any, request: Request, is_whole: bool) -> Iterator[Fields]:
        head = {key: body[key] for key in ("responseId", "modelVersion") if key in body}
        last = []
        for position, candidate in enumerate(body.get("candidates") or ()):
            content, index = candidate.get("content") or {}, candidate.get("index", position)
            pieces = [piece for part in content.get("parts") or () for piece in _pieces(part)]
            for piece in pieces[:-1]:
                growing = {"index": index, "content": {**content, "parts": [piece]}}
                yield {**head, "candidates": [growing]}
            last.append(
                {**candidate, "content": {**content, "parts": pieces[-1:]}} if pieces else candidate
            )
        if rest := without(body, "error"):
            yield {**rest, "candidates": last} if last else rest
        if body.get("error"):
            yield {"error": body["error"]}


class _Candidates(Assembler):
    def __init__(self) -> None:
        self._head: Fields = {}
        self._candidates: defaultdict[int, Fields] = defaultdict(dict)

    def add(self, event: Fields) -> None:
        for position, found in enumerate(event.pop("candidates", None) or ()):
            candidate = self._candidates[int(found.get("index", position))]
            if content := found.pop("content", None):
                whole = candidate.setdefault("content", {})
                for part in content.pop("parts", None) or ():
                    _add_part(whole.setdefault("parts", []), part)
                deltas.update(whole, content)
            deltas.extend(candidate, {key: found.pop(key) for key in _GROWING if key in found})
            deltas.update(candidate, found)
        deltas.update(self._head, event)

    def body(self) -> Fields:
        candidates = [deltas.joined(self._candidates[index]) for index in sorted(self._candidates)]
        return {"candidates": candidates, **self._head} if candidates else self._head


def _add_part(parts: list[Fields], part: Fields) -> None:
    """A signature closes the text that it signs."""
    last = parts[-1] if parts else {}
    is_same_kind = "text" in part and "text" in last and last.get("thought") == part.get("thought")
    if is_same_kind and "thoughtSignature" not in last:
        deltas.extend(last, part)
    elif part != {"text": ""}:
        parts.append(part)


def _pieces(part: Fields) -> list[Fields]:
    words = deltas.words(part.get("text") or "")
    if not words:
        return [part]
    unsigned = without(part, "thoughtSignature")
    return [*({**unsigned, "text": word} for word in words[:-1]), {**part, "text": words[-1]}]


def _definition(function: Any) -> object:
    if not isinstance(function, Mapping):
        return function
    keys = ("parametersJsonSchema", "parameters_json_schema")
    fields = {"type": "function", **without(function, *keys)}
    parameters = first(function, *keys) or _json_schema(function.get("parameters"))
    return {**fields, "parameters": parameters} if parameters else fields


def _json_schema(schema: Any) -> Any:
    """From Google's dialect of OpenAPI, with its capital types and its `nullable`."""
    if not isinstance(schema, Mapping):
        return schema
    spellings = {
        snake_case(key): key for key in ("anyOf", "additionalProperties", *_COUNT_KEYWORDS)
    }
    converted: Fields = {spellings.get(key) or key: value for key, value in schema.items()}
    converted = without(converted, "nullable", "propertyOrdering", "property_ordering")
    for key, value in converted.items():
        if key == "type" and isinstance(value, str):
            converted[key] = value.lower()
        elif key in _COUNT_KEYWORDS and isinstance(value, str) and value.isdecimal():
            converted[key] = int(value)  # Protobuf writes a 64-bit number as a string.
        elif key == "properties" and isinstance(value, Mapping):
            converted[key] = {name: _json_schema(each) for name, each in value.items()}
        elif key in ("items", "additionalProperties"):
            converted[key] = _json_schema(value)
        elif key == "anyOf":
            converted[key] = [_json_schema(each) for each in as_list(value)]
    if converted.get("type") in ("integer", "number") and "enum" in converted:
        converted["enum"] = [parse_json(as_text(each)) for each in as_list(converted["enum"])]
    return {"anyOf": [converted, {"type": "null"}]} if schema.get("nullable") else converted


GENERATE_CONTENT = _GenerateContent(_Candidates)
