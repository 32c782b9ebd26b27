"""What one run is compared by: its settings, the lines of its prompts, its sizes and outcomes."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from sgl_otel._core import names
from sgl_otel._core.names import genai, tools
from sgl_otel.query import messages
from sgl_otel.query.calls import Call, stream_calls
from sgl_otel.query.messages import FlatPart, parsed, prompt_parts, tool_parts
from sgl_otel.query.messages.json_lines import json_lines
from sgl_otel.query.outline import REGION
from sgl_otel.query.records import Span
from sgl_otel.query.regions import StoredRegion

MODEL, PARAMETER, TOOL, LINE, ATTRIBUTE = "model", "parameter", "tool", "line", "attribute"
SIZE, OUTCOME = "size", "outcome"
OFFERED = "tool on offer"
SECONDS, INPUT_TOKENS, CHARACTERS = "seconds a run", "input tokens a call", "characters a prompt"
ANY_NUMBER = "⟨n⟩"

_OURS = (names.PREFIX, "gen_ai.", "error.", "server.", "url.", "http.")
_LONGEST_VALUE = 200
_SENTENCE_END = re.compile(r"(?<=[.!?:;])\s+|(?<=[。！？])")
_DAYS = "Mon|Tues|Wednes|Thurs|Fri|Satur|Sun"
_NUMBER = re.compile(rf"\b(?:[^\W\d]*\d\w*(?:[.:/-]\w+)*|(?:{_DAYS})day)", re.ASCII)


class RunTrait(NamedTuple):
    kind: str
    where: str
    """A parameter's name, say, or the role of a line's message."""
    value: str


@dataclass
class RunProfile:
    traits: set[RunTrait] = field(default_factory=set)
    sizes: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    attributes: dict[str, str] = field(default_factory=dict)
    """Those of its regions, its calls and its resource, which tell whom a difference affects."""
    lacks_prompts: bool = False


def profile_of(region: StoredRegion, grouped_by: str) -> RunProfile:
    run, walk = RunProfile(), []
    for node in region.nodes(None):
        walk.append((node.depth, span := region.read(node, brief=True)))
        run.traits.update(RunTrait(OUTCOME, "outcome", problem) for problem in node.problems)
        if node.kind == REGION:
            for key in (node.attributes or {}).keys() - {grouped_by} - run.attributes.keys():
                if key == names.REGION_NAME or not key.startswith(_OURS):
                    run.attributes[key] = str(region.value(node, key))[:_LONGEST_VALUE]
        if names.KIND in span.attributes or tools.NAME in span.attributes:
            _add_span(run, span, grouped_by)
    seen: set[FlatPart] = set()
    calls = list(stream_calls(walk))
    for call in calls:
        _add_call(run, call, seen)
    run.sizes["calls a run"].append(len(calls))
    if region.head.status != "ok":
        run.traits.add(RunTrait(OUTCOME, "status", region.head.status))
    if region.head.status != "unfinished":
        run.sizes[SECONDS].append((region.head.end_ns - region.head.start_ns) / 1e9)
    return run


def without_numbers(text: str) -> str:
    """Nor dates, times and ids."""
    return _NUMBER.sub(ANY_NUMBER, text)


def _add_span(run: RunProfile, span: Span, grouped_by: str) -> None:
    attributes = span.attributes
    if (tool := attributes.get(tools.NAME)) is not None:
        run.traits.add(RunTrait(OUTCOME, "tool that ran", str(tool)))
        arguments = _flattened(parsed(attributes.get(tools.ARGUMENTS)), "")
        run.traits.update(
            RunTrait(PARAMETER, f"{tool}({name})", value) for name, value in arguments
        )
        if count := _items(parsed(attributes.get(tools.RESULT))):
            run.sizes[f"items that {tool} returns"].append(count)
    else:
        own = {k: v for k, v in attributes.items() if k != grouped_by and not k.startswith(_OURS)}
        run.traits.update(RunTrait(ATTRIBUTE, *each) for each in _flattened(own, ""))
        run.attributes = {key: str(v)[:_LONGEST_VALUE] for key, v in own.items()} | run.attributes


def _add_call(run: RunProfile, call: Call, seen: set[FlatPart]) -> None:
    span = call.span
    for model in filter(None, map(call.label, (genai.REQUEST_MODEL, genai.RESPONSE_MODEL))):
        run.traits.add(RunTrait(MODEL, "model", model))
    parameters = call.body_parameters() or call.attribute_parameters()
    parameters.pop("model", None)
    run.traits.update(RunTrait(PARAMETER, *each) for each in _flattened(parameters, ""))
    run.lacks_prompts |= span.prompt is None
    parts = [*tool_parts(span), *prompt_parts(span)]
    for part in parts:
        if part.role != messages.ASSISTANT and part not in seen:
            seen.add(part)
            run.traits.update(_of_part(part.label, part.name, part.text))
    if (tokens := call.number(genai.USAGE_INPUT_TOKENS)) is not None:
        run.sizes[INPUT_TOKENS].append(tokens)
    if parts:
        run.sizes[CHARACTERS].append(sum(len(part.text) for part in parts))
    if (tokens := call.number(genai.USAGE_OUTPUT_TOKENS)) is not None:
        run.sizes["output tokens a call"].append(tokens)


@lru_cache(maxsize=256)
def _of_part(label: str, tool: str | None, text: str) -> frozenset[RunTrait]:
    """Its lines and sentences, also without their numbers, since a line may vary in part."""
    if label == messages.TOOL:
        fields = _flattened(parsed(text), "")
        listed = {RunTrait(TOOL, f"tool {tool}: {name}", value) for name, value in fields}
        return frozenset({RunTrait(TOOL, OFFERED, str(tool)), *listed})
    texts = [value for _, value in json_lines(text) or [("", text)]]
    lines = {line.strip() for each in texts for line in each.splitlines()}
    pieces = lines | {piece for line in lines for piece in _SENTENCE_END.split(line)}
    pieces |= set(map(without_numbers, pieces))
    return frozenset(RunTrait(LINE, label, piece) for piece in pieces if piece)


def _flattened(value: Any, name: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _flattened(item, f"{name}.{key}" if name else key)
    elif value is not None:
        yield name, value if isinstance(value, str) else json.dumps(value, default=str)


def _items(result: Any) -> int:
    """The length of a result that is a list, or of the longest list in one that is an object."""
    lists = result.values() if isinstance(result, dict) else [result]
    return max((len(each) for each in lists if isinstance(each, list)), default=0)
