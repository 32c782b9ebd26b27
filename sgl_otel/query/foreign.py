"""Model calls that other instrumentors recorded in the GenAI conventions."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from sgl_otel._core import names
from sgl_otel._core.names import clients, genai
from sgl_otel.query.messages import parsed
from sgl_otel.query.records import Generation, Span
from sgl_otel.wire import messages

OLD_PROVIDER_NAME = "gen_ai.system"
_OPERATIONS = (genai.CHAT, genai.TEXT_COMPLETION, genai.EMBEDDINGS, "generate_content")
_OTHER_NAMES = {
    OLD_PROVIDER_NAME: genai.PROVIDER_NAME,
    "gen_ai.usage.prompt_tokens": genai.USAGE_INPUT_TOKENS,
    "gen_ai.usage.completion_tokens": genai.USAGE_OUTPUT_TOKENS,
    "gen_ai.usage.cache_read_input_tokens": genai.USAGE_CACHED_TOKENS,
    "gen_ai.usage.cache_creation_input_tokens": clients.USAGE_CACHE_CREATION_TOKENS,
}
"""From earlier versions of the conventions, and from OpenLLMetry."""
_NUMBERED = re.compile(r"(gen_ai\.(?:prompt|completion))\.(\d{1,9})\.(role|content)")


def is_foreign_call(attributes: Mapping[str, Any]) -> bool:
    if names.KIND in attributes:
        return False
    if genai.OPERATION_NAME in attributes:
        return attributes[genai.OPERATION_NAME] in _OPERATIONS
    return OLD_PROVIDER_NAME in attributes and genai.REQUEST_MODEL in attributes


def as_generation(span: Span) -> Generation:
    attributes = {
        new: span.attributes[old] for old, new in _OTHER_NAMES.items() if old in span.attributes
    }
    attributes |= span.attributes
    # The conventions let the messages be on the span, or on an event of it.
    fields = {key: value for event in span.events for key, value in event.attributes.items()}
    fields |= attributes
    replies = _messages(fields, genai.OUTPUT_MESSAGES, genai.COMPLETION)
    completions = [
        "".join(part.text for part in message.parts if part.kind == messages.TEXT)
        for message in map(messages.read_message, replies)
    ]
    prompt = _messages(fields, genai.INPUT_MESSAGES, genai.PROMPT) or None
    renamed = replace(span, attributes=attributes)
    return Generation(**vars(renamed), prompt=prompt, completions=completions)


def _messages(fields: Mapping[str, Any], key: str, old_key: str) -> list[Any]:
    if isinstance(listed := parsed(fields.get(key) or fields.get(old_key)), list):
        return listed
    numbered: dict[int, dict[str, Any]] = defaultdict(dict)
    for name, value in fields.items():
        if (found := _NUMBERED.fullmatch(name)) and found[1] == old_key:
            numbered[int(found[2])][found[3]] = value
    return [numbered[number] for number in sorted(numbered)]


def duplicates(walk: Iterable[tuple[int, Span]]) -> Iterator[tuple[str, Generation]]:
    """Of a trace, the foreign calls that another span records too: each one's id, and that span.

    Ours wins over any other, and an inner one over one that wraps it. Spans that are not nested
    are one call if they have one response id, or else if one lies within the other's time and they
    have the same model and token counts.
    """
    around: list[tuple[int, Span]] = []
    own: list[Generation] = []
    apart: dict[str, Generation] = {}
    for depth, span in walk:
        while around and around[-1][0] >= depth:
            around.pop()
        is_own = isinstance(span, Generation)
        if not (is_own or is_foreign_call(span.attributes)):
            continue
        call = span if isinstance(span, Generation) else as_generation(span)
        ours_around = [each for _, each in around if isinstance(each, Generation)]
        if ours_around and not is_own:
            yield span.span_id, ours_around[-1]
            continue
        for _, outer in around:
            if apart.pop(outer.span_id, None):
                yield outer.span_id, call
        around.append((depth, span))
        if is_own:
            own.append(call)
        else:
            apart[span.span_id] = call
    yield from _side_by_side(own, apart.values())


def _side_by_side(
    own: list[Generation], foreign: Iterable[Generation]
) -> Iterator[tuple[str, Generation]]:
    alike: dict[str, list[Generation]] = defaultdict(list)
    for call in own:
        for key in _identities(call):
            alike[key].append(call)
    taken: set[str] = set()
    for call in foreign:
        candidates = (each for key in _identities(call) for each in alike[key])
        twins = (each for each in candidates if each.span_id not in taken and _is_same(call, each))
        if twin := next(twins, None):
            taken.add(twin.span_id)
            yield call.span_id, twin


def _identities(call: Generation) -> list[str]:
    counted = genai.REQUEST_MODEL, genai.USAGE_INPUT_TOKENS, genai.USAGE_OUTPUT_TOKENS
    response_id = call.attributes.get(genai.RESPONSE_ID)
    return [str(response_id)] * bool(response_id) + [str([*map(call.attributes.get, counted)])]


def _is_same(a: Generation, b: Generation) -> bool:
    """Some servers give every reply the same id, so the times must overlap too."""
    ids = [each.attributes.get(genai.RESPONSE_ID) for each in (a, b)]
    if all(ids) and ids[0] == ids[1]:
        return a.start_ns <= b.end_ns and b.start_ns <= a.end_ns
    inner, outer = sorted((a, b), key=lambda each: each.duration)
    return not all(ids) and outer.start_ns <= inner.start_ns and inner.end_ns <= outer.end_ns
