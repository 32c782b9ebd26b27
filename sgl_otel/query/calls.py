"""Model calls: each generation, joined with what the server recorded of the same request."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from sgl_otel import wire
from sgl_otel._core import names
from sgl_otel._core.names import clients, diagnose, genai, grammar, server, tools
from sgl_otel.query.messages import parsed
from sgl_otel.query.records import Generation, Span
from sgl_otel.query.request import sent_request
from sgl_otel.query.tool_problems import FAILED_RESULT
from sgl_otel.wire.documents import as_list

FAILED, INVALID, CUT = "failed call", "invalid output", "cut output"
FILTERED, FAILED_TOOL = "filtered output", "failed tool"
UNKNOWN_TOOL, BROKEN_ARGUMENTS = "unknown tool", "broken tool call"
CAUSE = "cause: "
"""Followed by the stage at which the server's own checks found a fault."""
STEP_KINDS = ("openinference.span.kind", "traceloop.span.kind")
"""Where OpenInference and OpenLLMetry say that a span is a tool's."""

_LARGEST_COUNT = 2**53
"""A larger one is a server's mistake, and a sum of them would not fit in the index."""
_TOOL_KINDS = (names.KIND, genai.OPERATION_NAME, *STEP_KINDS)
_TOOL_WORDS = (tools.KIND_TOOL, tools.EXECUTE_TOOL, "retrieval", "retriever")
_NOT_PARAMETERS = (
    *(clients.REQUEST_COUNT, clients.REQUEST_BODY, clients.REQUEST_PROMPT_FIELD),
    *(clients.REQUEST_PROTOCOL, clients.REQUEST_REDACTED),
)


@dataclass(frozen=True)
class Call:
    span: Generation
    served: list[Span] = field(default_factory=list)
    """The server's spans for it: the request, and the prompt after the chat template."""

    @property
    def rendered(self) -> str | None:
        """The prompt as the model got it, if the server recorded that."""
        found = [each for each in self.served if isinstance(each, Generation)]
        prompt = found[-1].prompt if found else None
        return prompt if isinstance(prompt, str) else None

    def number(self, key: str) -> float | None:
        """A count or a time: the client's own, or else the server's."""
        for each in (self.span, *reversed(self.served)):
            value = each.attributes.get(key)
            if isinstance(value, int | float) and 0 <= value < _LARGEST_COUNT:
                return value
        return None

    def label(self, key: str) -> str | None:
        """A name, such as the model's: the client's own, or else the server's."""
        for each in (self.span, *reversed(self.served)):
            if isinstance(value := each.attributes.get(key), str):
                return value
        return None

    @property
    def problems(self) -> list[str]:
        attributes = self.span.attributes
        reasons = _words(attributes.get(genai.RESPONSE_FINISH_REASONS))
        of_tools = _words(attributes.get(clients.TOOL_CALL_PROBLEMS))
        found = {
            FAILED: self.span.status != "ok",
            INVALID: attributes.get(grammar.OUTPUT_VALID) is False,
            CUT: not wire.CUT_REASONS.isdisjoint(reasons),
            FILTERED: clients.REFUSED in attributes
            or not wire.FILTERED_REASONS.isdisjoint(reasons),
            FAILED_TOOL: FAILED_RESULT in of_tools,
            UNKNOWN_TOOL: clients.UNKNOWN_TOOL in of_tools,
            BROKEN_ARGUMENTS: clients.BROKEN_ARGUMENTS in of_tools,
        }
        if stage := self.label(diagnose.CAUSE_STAGE):
            is_only_cut = found[CUT] and self.label(diagnose.CAUSE_KIND) == "token limit"
            found[CAUSE + stage] = not is_only_cut
        return [problem for problem, applies in found.items() if applies]

    def body_parameters(self) -> dict[str, Any] | None:
        """The request's fields, apart from its prompt and tools, if its body was recorded."""
        request = sent_request(self.span)
        if request is None:
            return None
        left_out = (*request.protocol.system_fields, *request.protocol.tool_fields)
        left_out += (request.prompt_field or "", "external_trace_header")
        return {key: value for key, value in request.body.items() if key not in left_out}

    def attribute_parameters(self) -> dict[str, Any]:
        """The parameters that its attributes give, for a call with no recorded body."""
        return {
            key.split(".", 2)[2]: parsed(value) if key == clients.REQUEST_SCHEMA else value
            for key, value in self.span.attributes.items()
            if key.startswith(("gen_ai.request.", clients.REQUEST_PREFIX))
            and key not in _NOT_PARAMETERS
        }


def stream_calls(walk: Iterable[tuple[int, Span | None]]) -> Iterator[Call]:
    """The calls among spans that come depth first. It holds only those that enclose the last span.

    A request that reached the server from an untraced client is a call of its own. None stands for
    any other span.
    """
    enclosing: list[tuple[int, Span, list[Span]]] = []
    for depth, span in walk:
        while enclosing and enclosing[-1][0] >= depth:
            yield from _calls(*enclosing.pop()[1:])
        if span is None:
            continue
        if is_server_span(span) and enclosing:
            enclosing[-1][2].append(span)
        elif is_server_span(span) or isinstance(span, Generation):
            enclosing.append((depth, span, []))
    for _, span, served in reversed(enclosing):
        yield from _calls(span, served)


def list_calls(walk: Iterable[tuple[int, Span]]) -> list[Call]:
    """Oldest first, which is how commands number them."""
    return sorted(stream_calls(walk), key=lambda call: call.span.start_ns)


def step_problems(span: Span) -> tuple[str, ...]:
    """Of a span that is no call: a tool or a retrieval that failed, whoever recorded it."""
    if span.status != "error":
        return ()
    kinds = (str(span.attributes.get(key)).lower() for key in _TOOL_KINDS)
    is_tool = tools.NAME in span.attributes or any(each in _TOOL_WORDS for each in kinds)
    return (FAILED_TOOL,) if is_tool else ()


def _words(value: Any) -> list[str]:
    return [str(each).lower() for each in as_list(value)]


def _calls(span: Span, served: list[Span]) -> list[Call]:
    if isinstance(span, Generation):
        return [Call(span, served)]
    rendered = [Call(each, [span]) for each in served if isinstance(each, Generation)]
    return rendered or [Call(Generation(**vars(span), prompt=None, completions=[]))]


def is_server_span(span: Span) -> bool:
    if span.attributes.get(names.KIND) == names.KIND_GENERATION:
        return server.PROMPT_INDEX in span.attributes
    if span.name in (server.REQUEST_SPAN, server.VLLM_REQUEST_SPAN) and span.status == "error":
        return True  # If its route refused it, it never got an id from the engine.
    return span.name.endswith(".request") and server.REQUEST_IDS in span.attributes
