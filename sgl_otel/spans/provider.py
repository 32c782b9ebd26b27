"""Working inside the application's own SDK provider."""

import copy
import weakref
from typing import Any

from opentelemetry import trace
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.id_generator import IdGenerator, RandomIdGenerator

from sgl_otel._core import names
from sgl_otel._core.guard import containing
from sgl_otel._core.sizes import clip
from sgl_otel._core.version import __version__
from sgl_otel.journal.records import Attributes, Link, Origin, SpanRecord
from sgl_otel.spans import runtime
from sgl_otel.spans.span import ids
from sgl_otel.spans.text import secrets, values
from sgl_otel.spans.text.content import Body

_HEADER_PREFIXES = ("http.request.header.", "http.response.header.", "rpc.request.metadata.")

# A processor cannot be removed from a provider, so each gets one for all later configurations.
_processors: weakref.WeakKeyDictionary[TracerProvider, "_JournalProcessor"]
_processors = weakref.WeakKeyDictionary()


class _PrivateIds(IdGenerator):
    def generate_span_id(self) -> int:
        return ids.getrandbits(64) or 1

    def generate_trace_id(self) -> int:
        return ids.getrandbits(128) or 1


def join(provider: TracerProvider) -> trace.Tracer:
    """Add the journal to a provider. Returns the tracer that makes our spans' SDK twins."""
    tracer: Any = copy.copy(provider.get_tracer(names.SCOPE, __version__))
    if type(provider.id_generator) is RandomIdGenerator:
        tracer.id_generator = _PrivateIds()
    if provider not in _processors:
        _processors[provider] = _JournalProcessor()
        provider.add_span_processor(_processors[provider])
    _processors[provider].tracer = tracer
    return tracer  # type: ignore[no-any-return]


def clean_resource(attributes: Any) -> Attributes:
    cleaned = {
        values.clean_name(key): values.to_value(value, name=key)
        for key, value in attributes.items()
    }
    return {key: clip(v) if isinstance(v, str) else v for key, v in cleaned.items()}


class _JournalProcessor(SpanProcessor):
    """Journals the application's other spans, so that a trace is whole on disk too."""

    def __init__(self) -> None:
        self.tracer: trace.Tracer | None = None
        self._origins: dict[tuple[str, str], Origin] = {}

    def on_end(self, span: ReadableSpan) -> None:
        owner, scope = runtime.current, span.instrumentation_scope
        if owner is None or owner.tracer is not self.tracer or not scope:
            return
        if scope.name != names.SCOPE:
            with containing("the journal's span processor"):
                self._write(owner, span, (scope.name, scope.version or ""))

    def _write(self, owner: runtime.Runtime, span: ReadableSpan, scope: tuple[str, str]) -> None:
        def kept(attributes: Any) -> dict[str, Any]:
            # Another library's strings may be prompts, and we cannot tell which.
            return {
                key: value
                for key, value in (attributes or {}).items()
                if not key.startswith(_HEADER_PREFIXES)
                and (owner.settings.capture_content or isinstance(value, int | float))
            }

        identity: Any = span.context
        start, message = span.start_time or 0, span.status.description or ""
        body = Body(owner.cleaner)
        for event in span.events:
            body.add_event(event.name, kept(event.attributes), event.timestamp)
        if scope not in self._origins:
            self._origins[scope] = Origin(clean_resource(span.resource.attributes), *scope)
        links: list[Link] = [
            (f"{link.context.trace_id:032x}", f"{link.context.span_id:016x}", {})
            for link in span.links
        ]
        keeps_message = message and owner.settings.capture_content
        record = SpanRecord(
            f"{identity.trace_id:032x}",
            f"{identity.span_id:016x}",
            f"{span.parent.span_id:016x}" if span.parent else "",
            values.clean_name(span.name),
            span.kind.value + 1,
            start,
            span.end_time or start,
            body.clean_user_attributes(kept(span.attributes)),
            body.events,
            links,
            span.status.status_code.value,
            clip(body.redact(secrets.strike_error(message))) if keeps_message else "",
            self._origins[scope],
            cut=body.cut,
        )
        owner.outbox.append(record)
