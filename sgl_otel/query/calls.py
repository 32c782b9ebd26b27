"""Model calls: each generation, joined with what the server recorded of the same request."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sgl_otel._core import names
from sgl_otel._core.names import clients, genai, grammar, server
from sgl_otel.query.messages import parsed
from sgl_otel.query.records import Generation, Region, Span
from sgl_otel.query.request import sent_request
from sgl_otel.query.traces import Trace

FAILED, INVALID, CUT = "failed call", "invalid output", "cut output"

_OUT_OF_TOKENS = ("length", "max_tokens")
_NOT_PARAMETERS = (
    *(clients.REQUEST_COUNT, clients.REQUEST_BODY, clients.REQUEST_PROMPT_FIELD),
    *(clients.REQUEST_PROTOCOL, clients.REQUEST_REDACTED),
)
_NOT_PARAMETER_FIELDS = ("tools", "functions", "instructions", "system", "external_trace_header")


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
        values = (each.attributes.get(key) for each in (self.span, *reversed(self.served)))
        return next(
            (each for each in values if isinstance(each, int | float) and 0 <= each < 2**63),
            None,
        )

    @property
    def problems(self) -> list[str]:
        attributes = self.span.attributes
        reasons = attributes.get(genai.RESPONSE_FINISH_REASONS)
        found = {
            FAILED: self.span.status != "ok",
            INVALID: attributes.get(grammar.OUTPUT_VALID) is False,
            CUT: isinstance(reasons, list) and any(each in _OUT_OF_TOKENS for each in reasons),
        }
        return [problem for problem, applies in found.items() if applies]

    def body_parameters(self) -> dict[str, Any] | None:
        """The request's fields, apart from its prompt and tools, if its body was recorded."""
        request = sent_request(self.span)
        if request is None:
            return None
        left_out = (request.prompt_field, *_NOT_PARAMETER_FIELDS)
        return {key: value for key, value in request.body.items() if key not in left_out}

    def attribute_parameters(self) -> dict[str, Any]:
        """The parameters that its attributes give, for a call with no recorded body."""
        return {
            key.split(".", 2)[2]: parsed(value) if key == clients.REQUEST_SCHEMA else value
            for key, value in self.span.attributes.items()
            if key.startswith(("gen_ai.request.", clients.REQUEST_PREFIX))
            and key not in _NOT_PARAMETERS
        }


def stream_calls(walk: Iterable[tuple[int, Span]]) -> Iterator[Call]:
    """The calls among spans that come depth first. It holds only those that enclose the last span.

    A request that reached the server from an untraced client is a call of its own.
    """
    enclosing: list[tuple[int, Span, list[Span]]] = []
    for depth, span in walk:
        while enclosing and enclosing[-1][0] >= depth:
            yield from _calls(*enclosing.pop()[1:])
        if _is_server_span(span) and enclosing:
            enclosing[-1][2].append(span)
        elif _is_server_span(span) or isinstance(span, Generation):
            enclosing.append((depth, span, []))
    for _, span, served in reversed(enclosing):
        yield from _calls(span, served)


def list_calls(walk: Iterable[tuple[int, Span]]) -> list[Call]:
    """Oldest first, which is how commands number them."""
    return sorted(stream_calls(walk), key=lambda call: call.span.start_ns)


def region_calls(region: Region) -> list[Call]:
    """Oldest first. Its spans are whole already, so no data folder is read."""
    return list_calls(Trace(region.spans, Path()).walk(None)) if region.spans else []


def _calls(span: Span, served: list[Span]) -> list[Call]:
    if isinstance(span, Generation):
        return [Call(span, served)]
    rendered = [Call(each, [span]) for each in served if isinstance(each, Generation)]
    return rendered or [Call(Generation(**vars(span), prompt=None, completions=[]))]


def _is_server_span(span: Span) -> bool:
    if span.attributes.get(names.KIND) == names.KIND_GENERATION:
        return server.PROMPT_INDEX in span.attributes
    return span.name.endswith(".request") and server.REQUEST_IDS in span.attributes
