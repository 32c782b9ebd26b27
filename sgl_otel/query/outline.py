"""A trace without its text: what filters, counts and listings need of each span.

The journal's index stores outlines. For any other source they are made as its traces are read.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec
from msgspec.structs import astuple, replace

from sgl_otel._core import names
from sgl_otel._core.names import clients, diagnose, genai, grammar
from sgl_otel.query.calls import FAILED_TOOL, Call, is_server_span, step_problems, stream_calls
from sgl_otel.query.records import Generation, Span, Status, is_annotation, is_region

OTHER, REGION, CALL, SERVED, COMPILE, ANNOTATION = range(6)
"""Kinds of node. SERVED is a server's span for a call, other than the call's own."""
NOT_INHERITED = (names.KIND, names.UNFINISHED, names.ERROR_TYPE)
PRICE_PERIOD_NS = 15 * 60 * 10**9
"""Prices change on a date or with the time of day, and never within this."""

_BASE_RATE_TOKENS = 32_000
"""No model's rates for long prompts start below this."""
_FROM_SERVER = (diagnose.CAUSE_STAGE, diagnose.CAUSE_KIND)


class CallUsage(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """What a call is counted and priced by, or the sum for several. None is unknown."""

    model: str | None
    response_model: str | None
    provider: str | None
    host: str | None
    input_tokens: int | None
    output_tokens: int | None
    cached_tokens: int | None
    cache_write_tokens: int | None
    first_chunks: tuple[float, ...]
    calls: int = 1


class SpanNode(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """One span. They come depth first."""

    depth: int
    kind: int
    start_ns: int
    duration_ns: int
    status: Status
    place: int = 0
    """Where its source finds the span."""
    usage: CallUsage | None = None
    problems: tuple[str, ...] = ()
    added: dict[str, Any] | None = None
    """The attributes that other spans give it, such as annotations."""
    attributes: dict[str, Any] | None = None
    """A region's include all that it inherits. Others' have what differs from their region's."""


def outline(walk: Iterable[tuple[int, Span]]) -> Iterator[tuple[Span, SpanNode]]:
    """A whole trace's nodes. Only the spans within one call are held at a time."""
    has_tool_failed = False
    for span, node in _nodes(walk):
        if node.kind == CALL and has_tool_failed:  # The result that it sends is that failure.
            node.problems = tuple(each for each in node.problems if each != FAILED_TOOL)
        has_tool_failed = node.kind != CALL and (has_tool_failed or FAILED_TOOL in node.problems)
        yield span, node


def _nodes(walk: Iterable[tuple[int, Span]]) -> Iterator[tuple[Span, SpanNode]]:
    regions: list[tuple[int, dict[str, Any], Span]] = []
    in_call: list[tuple[Span, SpanNode]] = []
    compiling: int | None = None
    for depth, span in walk:
        if in_call and depth <= in_call[0][1].depth:
            yield from _with_calls(in_call)
            in_call = []
        while regions and regions[-1][0] >= depth:
            regions.pop()
        inherited = regions[-1][1] if regions else {}
        node = SpanNode(
            depth, OTHER, span.start_ns, max(span.end_ns - span.start_ns, 0), span.status
        )
        node.problems = step_problems(span)
        if compiling is None or depth <= compiling:
            compiling = depth if span.name == grammar.COMPILE_SPAN else None
            node.kind = OTHER if compiling is None else COMPILE
        if is_region(span):
            node.kind, node.attributes = REGION, span.resource | inherited | span.attributes
            own = {k: v for k, v in span.attributes.items() if k not in NOT_INHERITED}
            regions.append((depth, inherited | own, span))
        elif is_annotation(span):
            node.kind = ANNOTATION
        elif regions and span.resource == regions[-1][2].resource:
            node.attributes = dict(span.attributes)
        else:
            resource = {k: v for k, v in span.resource.items() if k not in inherited}
            node.attributes = resource | span.attributes
        if in_call or isinstance(span, Generation) or is_server_span(span):
            in_call.append((span, node))
        else:
            yield span, node
    yield from _with_calls(in_call)


def _with_calls(pairs: list[tuple[Span, SpanNode]]) -> list[tuple[Span, SpanNode]]:
    nodes = {span.span_id: node for span, node in pairs}
    for span, node in pairs:
        node.kind = SERVED if is_server_span(span) else node.kind
    for call in stream_calls((node.depth, span) for span, node in pairs):
        node = nodes[call.span.span_id]
        node.kind, node.usage, node.problems = CALL, _usage(call), tuple(call.problems)
        found = {key: value for key in _FROM_SERVER if (value := call.label(key))}
        node.attributes = found | (node.attributes or {})
    return pairs


def _usage(call: Call) -> CallUsage:
    def count(key: str) -> int | None:
        return None if (number := call.number(key)) is None else int(number)

    output_tokens = count(genai.USAGE_OUTPUT_TOKENS)
    waited = call.number(genai.RESPONSE_TIME_TO_FIRST_CHUNK)
    is_embedding = call.span.attributes.get(genai.OPERATION_NAME) == genai.EMBEDDINGS
    return CallUsage(
        call.label(genai.REQUEST_MODEL),
        call.label(genai.RESPONSE_MODEL),
        call.label(genai.PROVIDER_NAME),
        call.label(genai.SERVER_ADDRESS),
        count(genai.USAGE_INPUT_TOKENS),
        0 if output_tokens is None and is_embedding else output_tokens,
        count(genai.USAGE_CACHED_TOKENS),
        count(clients.USAGE_CACHE_CREATION_TOKENS),
        () if waited is None else (waited,),
    )


def condensed(nodes: Sequence[SpanNode]) -> list[SpanNode]:
    """A region's own node, then the fewest that give the same totals: alike calls become one."""
    head, *below = nodes
    alike: dict[object, SpanNode] = {}
    for at, node in enumerate(below):
        usage = node.usage
        if usage and not node.problems and _is_at_base_rates(usage):
            key: object = (*_kind(usage), node.start_ns // PRICE_PERIOD_NS)
        elif usage or node.problems or node.kind == COMPILE:
            key = at
        else:
            continue
        if usage and key in alike and (earlier := alike[key].usage):
            alike[key].usage = _sum(earlier, usage)
        else:
            alike[key] = replace(node, place=0, attributes=None, added=None)
    return [replace(head, attributes=None, added=None), *alike.values()]


def _is_at_base_rates(usage: CallUsage) -> bool:
    in_cache = (usage.cached_tokens or 0) + (usage.cache_write_tokens or 0)
    return in_cache <= (usage.input_tokens or 0) <= _BASE_RATE_TOKENS


def _kind(usage: CallUsage) -> tuple[object, ...]:
    """Its names, and which of its counts are unknown."""
    return tuple(0 if isinstance(each, int | tuple) else each for each in astuple(usage))


def _sum(a: CallUsage, b: CallUsage) -> CallUsage:
    pairs = zip(astuple(a), astuple(b), strict=True)
    return CallUsage(*(x + y if isinstance(x, int | tuple) else x for x, y in pairs))
