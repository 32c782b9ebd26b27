"""Lists what differs in the requests and replies of two runs."""

import json
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

from sgl_otel._core.names import clients, genai
from sgl_otel.query.calls import Call
from sgl_otel.query.diff.pairing import pair_calls
from sgl_otel.query.messages import TEXT, FlatPart, prompt_parts, reply_parts, tool_parts
from sgl_otel.query.messages.align import Piece, align_parts, align_words

PARAMETER, TOOLS, MESSAGE, RENDERED = "parameter", "tools", "message", "rendered"
COMPLETION, OUTCOME, CALL = "completion", "outcome", "call"

_REQUEST_IDS = ("rid", "request_id")
_PREVIOUS_RESPONSE = "previous_response_id"


@dataclass(frozen=True)
class Difference:
    kind: str
    where: str
    a: str | None
    b: str | None
    """None where a run does not have it."""
    first_seen: int | None = None
    """The earlier pair with the same difference, which a conversation repeats in its history."""

    @property
    def changes(self) -> list[Piece]:
        """The words that differ."""
        return [each for each in align_words(self.a or "", self.b or "") if each.old != each.new]


@dataclass(frozen=True)
class CallPair:
    number: int
    a: Call | None
    b: Call | None
    differences: list[Difference]
    equal_messages: int


@dataclass(frozen=True)
class RunDiff:
    pairs: list[CallPair]
    notes: list[str]
    """What could not be compared."""

    @property
    def first(self) -> CallPair | None:
        return next((pair for pair in self.pairs if pair.differences), None)


def diff_runs(a: Sequence[Call], b: Sequence[Call]) -> RunDiff:
    """Both runs' calls are oldest first."""
    seen: dict[Hashable, int] = {}
    pairs = []
    response_ids = {str(call.span.attributes.get(genai.RESPONSE_ID)) for call in (*a, *b)}
    for number, (left, right) in enumerate(pair_calls(a, b), 1):
        found, equal = _compare(left, right, response_ids)
        found = [replace(each, first_seen=_first_seen(each, number, seen)) for each in found]
        pairs.append(CallPair(number, left, right, found, equal))
    return RunDiff(pairs, list(dict.fromkeys(_notes([*a, *b]))))


def _first_seen(found: Difference, number: int, seen: dict[Hashable, int]) -> int | None:
    # A reply comes back as a message, and a message moves up as history is dropped.
    texts = (None if found.kind in (MESSAGE, COMPLETION) else found.where, found.a, found.b)
    if texts not in seen:
        # The same edit can recur in a message that also holds, say, the time of each call.
        edits = (found.where, *found.changes) if found.kind in (MESSAGE, RENDERED) else texts
        seen[texts] = seen.setdefault(edits, number)
    is_reply = found.kind in (COMPLETION, OUTCOME, CALL)
    return None if is_reply or seen[texts] == number else seen[texts]


def _compare(
    a: Call | None, b: Call | None, response_ids: set[str]
) -> tuple[list[Difference], int]:
    if a is None or b is None:
        return [Difference(CALL, "call", a.span.name if a else None, b.span.name if b else None)], 0
    request = [*_parameters(a, b, response_ids), *_tools(tool_parts(a.span), tool_parts(b.span))]
    equal = 0
    for old, new in align_parts(prompt_parts(a.span), prompt_parts(b.span)):
        if old == new:
            equal += 1
        elif part := new or old:
            where = part.label if part.message is None else f"{part.label} (message {part.message})"
            request.append(Difference(MESSAGE, where, _text(old), _text(new)))
    is_same_prompt = all(each.kind == PARAMETER for each in request)
    if is_same_prompt and a.rendered and b.rendered and a.rendered != b.rendered:
        request.append(Difference(RENDERED, "rendered prompt", a.rendered, b.rendered))
    return [*request, *_replies(a, b), *_fields(OUTCOME, _outcome(a), _outcome(b))], equal


def _parameters(a: Call, b: Call, response_ids: set[str]) -> Iterator[Difference]:
    old, new = a.body_parameters(), b.body_parameters()
    if old is None or new is None:
        old, new = a.attribute_parameters(), b.attribute_parameters()
    else:
        # Gemini and Bedrock have the model in the URL, and not in the body.
        old, new = (
            {"model": call.label(genai.REQUEST_MODEL)} | body | _cache_marks(call.span.request)
            for call, body in ((a, old), (b, new))
        )
    # Ids are new in every run: a request's own, and that of the run's own earlier response.
    continues = all(str(each.get(_PREVIOUS_RESPONSE, "")) in response_ids for each in (old, new))
    for name in (*_REQUEST_IDS, _PREVIOUS_RESPONSE) if continues else _REQUEST_IDS:
        old[name] = new[name] = None
    # An alias such as "latest" can stand for another model from one day to the next.
    served = [call.span.attributes.get(genai.RESPONSE_MODEL) for call in (a, b)]
    if all(served) and old.get("model") == new.get("model"):
        old["model that answered"], new["model that answered"] = served
    yield from sorted(_fields(PARAMETER, old, new), key=lambda each: each.where != "model")


def _cache_marks(value: Any, path: str = "") -> dict[str, Any]:
    """The cache's breakpoints in the system prompt and the messages, by dotted name."""
    marks = {}
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if path and key in ("cache_control", "cachePoint"):
                marks[f"{path}{key}"] = item
            elif isinstance(key, int) or key in ("system", "messages", "content"):
                marks |= _cache_marks(item, f"{path}{key}.")
    return marks


def _fields(kind: str, a: Mapping[str, Any], b: Mapping[str, Any]) -> Iterator[Difference]:
    for key in {**a, **b}:
        old, new = a.get(key), b.get(key)
        if isinstance(old, dict) and isinstance(new, dict):
            inner = list(_fields(kind, old, new))
            yield from (replace(each, where=f"{key}.{each.where}") for each in inner)
            # A schema's properties are generated in the order in which they are listed.
            if key == "properties" and old.keys() == new.keys() and list(old) != list(new):
                yield Difference(kind, f"{key} (order)", ", ".join(old), ", ".join(new))
        elif old != new:
            yield Difference(kind, key, _json(old), _json(new))


def _tools(a: list[FlatPart], b: list[FlatPart]) -> Iterator[Difference]:
    old, new = ({tool.name: tool.text for tool in tools} for tools in (a, b))
    for name in {**old, **new}:
        if old.get(name) != new.get(name):
            yield Difference(TOOLS, f"tool {name}", old.get(name), new.get(name))
    orders = [[str(name) for name in each if name in old and name in new] for each in (old, new)]
    if orders[0] != orders[1]:
        yield Difference(TOOLS, "order of tools", ", ".join(orders[0]), ", ".join(orders[1]))


def _replies(a: Call, b: Call) -> Iterator[Difference]:
    choices = list(zip_longest(reply_parts(a.span), reply_parts(b.span)))
    for index, (left, right) in enumerate(choices, 1):
        for old, new in align_parts(left or [], right or []):
            if old != new and (part := new or old):
                where = "completion" if part.kind == TEXT else part.kind
                where += f" (choice {index})" * (len(choices) > 1)
                yield Difference(COMPLETION, where, _text(old), _text(new))


def _outcome(call: Call) -> dict[str, Any]:
    span = call.span
    return {
        "status": span.status,
        "error": span.error,
        "finish reason": span.attributes.get(genai.RESPONSE_FINISH_REASONS),
    }


def _text(part: FlatPart | None) -> str | None:
    return None if part is None else part.text


def _json(value: Any) -> str | None:
    return None if value is None else json.dumps(value, ensure_ascii=False, default=str)


def _notes(calls: Sequence[Call]) -> Iterator[str]:
    for span in (call.span for call in calls):
        if span.prompt is None:
            yield "Some prompts were not recorded, so only parameters and outcomes are compared."
        if span.attributes.get(clients.REQUEST_REDACTED):
            yield "Some text was redacted, and a difference within it cannot be seen."
        if span.incomplete:
            yield span.incomplete
