"""Waits for the spans of several processes to arrive."""

import time

import sgl_otel
from sgl_otel._core.logprobs import from_text, unpack
from sgl_otel.diagnose import storage


def named(region, name):
    return [span for span in region.spans if span.name == name]


def only(region, name):
    (span,) = named(region, name)
    return span


def find(
    name, source, *, until=lambda _: True, steps=0, compiles=0, requests=1, logprobs=0, **where
):
    """The one region of this name, once it has ended and holds what is asked for."""
    counts = {"graph.step": steps, "grammar.compile": compiles, ".request": requests}
    counts["sample.logprobs"] = logprobs
    deadline = time.monotonic() + 120
    while True:
        sgl_otel.flush()
        found = sgl_otel.search(name, source=source, **where)
        names = [span.name for region in found[:1] for span in region.spans]
        if found and all(sum(n.endswith(end) for n in names) >= counts[end] for end in counts):
            (region,) = found
            if until(region):
                return region
        assert time.monotonic() < deadline, [[span.name for span in r.spans] for r in found]
        time.sleep(0.1)


def records_of(region):
    """One for each prompt of the region's one request."""
    (request,) = [span for span in region.spans if span.name.endswith(".request")]
    return storage.read(request).records


def logprobs_span(region, choice):
    spans = named(region, "sample.logprobs")
    (span,) = [s for s in spans if list(s.attributes["sgl.server.request.ids"]) == [choice.id]]
    return span


def logprobs_of(region, choice):
    (event,) = logprobs_span(region, choice).events
    return unpack(from_text(event.attributes["sgl.server.logprobs"]))


def ancestors(region, span):
    """Names from the span's parent up to the region."""
    spans = {each.span_id: each for each in [region, *region.spans]}
    names = []
    while span := spans.get(span.parent_id):
        names.append(span.name)
    return names
