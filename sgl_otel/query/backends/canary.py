"""Sends a large test span and reads it back, since a backend can acknowledge and then drop it."""

import time
from dataclasses import dataclass
from urllib.parse import urlsplit

from sgl_otel._core.endpoint import Endpoint
from sgl_otel.query.records import Generation
from sgl_otel.query.source import Source
from sgl_otel.spans.generations import generation
from sgl_otel.spans.regions import region

REGION = "sgl-otel doctor"
PROMPT = "".join(f"{number:06d} the canary sings: é, 鳥, 🐤\n" for number in range(22_000))
"""Just under the 1 MiB inline limit, with characters of every UTF-8 length."""
SIZE = len(PROMPT.encode())

_POLL_SECONDS = 0.25
_QUERY_PORTS = {4317: (16686, 3200), 4318: (16686, 3200), 14317: (3200,), 14318: (3200,)}


@dataclass(frozen=True)
class Verdict:
    ok: bool
    detail: str


def record() -> str:
    """Returns the trace's id."""
    with region(REGION) as span, generation("canary", prompt=PROMPT) as call:
        call.completion("still singing")
    return span.trace_id


def read_back(source: Source, trace_id: str, timeout: float) -> Verdict:
    deadline = time.monotonic() + timeout
    while (found := _generation(source, trace_id)) is None:
        if time.monotonic() >= deadline:
            return Verdict(
                False,
                f"{source.label} does not have the span after {timeout:g} s: it was dropped, or "
                "went to another backend. See the backend's log and its size limits.",
            )
        time.sleep(_POLL_SECONDS)
    if found.prompt == PROMPT:
        return Verdict(True, f"a prompt of {SIZE:,} bytes came back whole from {source.label}")
    kept = len(str(found.prompt or "").encode())
    advice = " ".join(source.notes) or "Raise its limits on the size of values and on events."
    return Verdict(False, f"{source.label} kept {kept:,} of a prompt's {SIZE:,} bytes. {advice}")


def likely_sources(endpoint: Endpoint) -> list[str]:
    """Where the backend behind a standard OTLP port usually answers queries."""
    url = urlsplit(str(endpoint))
    host = url.netloc.rpartition(":")[0]
    return [f"{url.scheme}://{host}:{port}" for port in _QUERY_PORTS.get(url.port or 0, ())]


def _generation(source: Source, trace_id: str) -> Generation | None:
    trace = source.trace(trace_id)
    spans = trace.spans.values() if trace else ()
    return next((span for span in spans if isinstance(span, Generation)), None)
