"""The recording span: OpenTelemetry's interface over a dict that goes straight to the journal.

The SDK's span costs more than the rest of a traced call, evicts events past 128, and takes its
ids from the program's `random`.
"""

import os
import traceback
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from random import Random
from time import time_ns

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import SpanContext, SpanKind, Status, StatusCode, TraceFlags

from sgl_otel._core import names
from sgl_otel._core.guard import contain, contained, containing, is_interruption, warn_once
from sgl_otel._core.otel_private import SUPPRESS_KEY, has_tracer_provider, set_start_time
from sgl_otel._core.sizes import clip
from sgl_otel.journal import otlp_form
from sgl_otel.journal.records import STATUS_ERROR, Attributes, Link, SpanRecord, decoded
from sgl_otel.spans import contexts, runtime
from sgl_otel.spans.base import OFF, OWN_SPAN_KEY, REGION_KEY, LiveSpan, span_in
from sgl_otel.spans.runtime import Runtime
from sgl_otel.spans.text import secrets, values
from sgl_otel.spans.text.cleaning import VERBATIM
from sgl_otel.spans.text.content import Body

__all__ = ["OFF", "LiveSpan", "RecordingSpan", "start_span"]

_SAMPLED, _UNSAMPLED = TraceFlags(TraceFlags.SAMPLED), TraceFlags(TraceFlags.DEFAULT)
_MAX_STATUS_BYTES = 2_000
_SDK_MAX_EVENTS = 128
_UNFINISHED = "unfinished: its process ended while it was open"
ids = Random()
"""Our own stream, so ids neither repeat after `random.seed` nor shift the program's numbers."""
os.register_at_fork(after_in_child=ids.seed)


class RecordingSpan(LiveSpan):
    def __init__(
        self,
        owner: Runtime,
        name: str,
        identity: SpanContext,
        parent: Context,
        parent_id: str,
        kind: SpanKind,
        start_ns: int,
    ) -> None:
        super().__init__(identity, parent)
        self.recording = True
        self.wants_content = owner.settings.capture_content
        self.body = Body(VERBATIM if owner.settings.is_verbatim else owner.cleaner)
        self.name = name
        self.start_ns = start_ns
        self.status = 0
        self.message = ""
        self.has_children = False
        self.twin: trace.Span | None = None
        """The same span in the application's provider."""
        self.own_region: LiveSpan | None = None
        """A region made for this span alone, which ends with it."""
        self._owner = owner
        self._parent_id = parent_id
        self._kind = kind._value_ + 1  # OTLP counts from 1.
        self._links: list[Link] = []
        self._running = [True]

    def set(self, attributes: Mapping[str, object]) -> None:
        try:
            self.body.set(attributes)
        except Exception as error:
            contain("an attribute", error)

    @contained
    def set_attributes(self, attributes: Mapping[str, object]) -> None:
        self.body.attributes.update(self.body.clean_user_attributes(attributes))

    @contained
    def set_text(self, key: str, text: object) -> None:
        if self.wants_content:
            self.body.set_text(key, text)

    @contained
    def add_content(self, event_name: str, key: str, text: str) -> None:
        if self.wants_content:
            self.body.add_content(event_name, key, self.body.cleaner.text(text), time_ns())

    @contained
    def add_event(
        self,
        name: str,
        attributes: Mapping[str, object] | None = None,
        timestamp: int | None = None,
    ) -> None:
        self.body.add_event(name, attributes, int(timestamp or time_ns()))

    def add_link(
        self, context: SpanContext, attributes: Mapping[str, object] | None = None
    ) -> None:
        with containing("add_link"):
            if context.is_valid:
                fields = self.body.clean_user_attributes(attributes)
                self._links.append((f"{context.trace_id:032x}", f"{context.span_id:016x}", fields))
                if self.twin is not None:
                    fields = {k: clip(v) if type(v) is str else v for k, v in fields.items()}
                    self.twin.add_link(context, fields)

    def update_name(self, name: str) -> None:
        self.name = values.clean_name(name)

    def set_status(self, status: Status | StatusCode, description: str | None = None) -> None:
        with containing("set_status"):
            if isinstance(status, Status):
                description, status = status.description, status.status_code
            self.status, self.message = status.value, ""
            if description and self.wants_content:
                description = self.body.redact(secrets.strike_error(description))
                self.message = clip(description, _MAX_STATUS_BYTES)

    def record_exception(
        self,
        exception: BaseException,
        attributes: Mapping[str, object] | None = None,
        timestamp: int | None = None,
        escaped: bool = False,
    ) -> None:
        with containing("record_exception"):
            fields: dict[str, object] = {names.EXCEPTION_TYPE: _type_name(exception)}
            if self.wants_content:  # A message often quotes the prompt, and so can source lines.
                stack = "".join(traceback.format_exception(exception))
                fields[names.EXCEPTION_MESSAGE] = secrets.strike_error(values.safe_str(exception))
                fields[names.EXCEPTION_STACKTRACE] = secrets.strike_error(stack)
            self.add_event(names.EXCEPTION_EVENT, {**fields, **(attributes or {})}, timestamp)

    @contained
    def fail(self, error: BaseException | str, error_type: str | None = None) -> None:
        error_type = self.body.label(error_type)
        if isinstance(error, BaseException):
            self.record_exception(error)
            error_type = error_type or _type_name(error)
            error = f"{type(error).__name__}: {values.safe_str(error)}".removesuffix(": ")
        self.set({names.ERROR_TYPE: error_type or "_OTHER"})
        self.set_status(StatusCode.ERROR, error)
        self.message = self.message or values.clean_name(error_type or "")

    def checkpoint(self) -> None:
        if not self._running:
            return
        try:
            attributes = {**self.body.attributes, names.UNFINISHED: True}
            record = self._record(self.start_ns, attributes, STATUS_ERROR, _UNFINISHED)
            self._owner.outbox.journal.opened(record)
        except BaseException as error:
            if is_interruption(error) and self._block is None:  # No block will end this span.
                self.fail(error)
                self.end()
            contain("the start of a span", error)

    def end(self, end_time: int | None = None) -> None:
        end = int(end_time or time_ns())
        try:
            del self._running[0]  # Atomic, so of two threads only one ends the span.
        except IndexError:
            return
        self.recording = False
        written: list[int] = []
        segment = ""
        try:
            segment = self._write(end, written)
        except BaseException as error:
            if is_interruption(error):
                self._write(end, written)
            contain("the end of a span", error)
        finally:
            self.has_ended = True
            if self._followers or getattr(self.outer.get(OWN_SPAN_KEY), "has_ended", False):
                super().end()
            if self.twin is not None:
                contexts.call_isolated(self._end_twin, self.twin, end, segment)
            if self.own_region is not None:
                if self.status == STATUS_ERROR:
                    self.own_region.fail("", str(self.body.attributes.get(names.ERROR_TYPE, "")))
                self.own_region.end(end)

    def _write(self, end: int, written: list[int]) -> str:
        record = self._record(end, self.body.attributes, self.status, self.message)
        return self._owner.outbox.append(record, written)

    @contained
    def _end_twin(self, twin: trace.Span, end: int, segment: str) -> None:
        record = decoded(self._record(end, self.body.attributes, self.status, self.message))
        sent = otlp_form.split(record, segment and Path(segment).absolute().as_uri())
        set_start_time(twin, self.start_ns)  # A queued region starts later than it was made.
        twin.update_name(self.name)
        twin.set_attributes(sent.attributes)
        events = list(sent.events)
        if len(events) > _SDK_MAX_EVENTS:  # The SDK evicts the oldest, which would be the prompt.
            events.sort(key=lambda event: names.CONTENT_FORMAT in event[2])
        for name, time, attributes in events:
            twin.add_event(name, attributes, time)
        if self.status:
            message = self.message if self.status == STATUS_ERROR else None
            twin.set_status(StatusCode(self.status), message)
        twin.end(end)
        if any(getattr(twin, f"dropped_{part}", 0) for part in ("attributes", "events", "links")):
            warn_once(
                "span limits",
                f"the provider's span limits cut parts of {self.name!r}, which the journal has "
                "whole: raise its SpanLimits, or the OTEL_SPAN_*_COUNT_LIMIT variables",
            )

    def _record(self, end: int, attributes: Attributes, status: int, message: str) -> SpanRecord:
        body = self.body
        return SpanRecord(
            self.trace_id,
            self.span_id,
            self._parent_id,
            self.name,
            self._kind,
            self.start_ns,
            end,
            attributes,
            tuple(body.events),
            tuple(self._links),
            status,
            message,
            self._owner.origin,
            body.prompt,
            tuple(body.choices),
            tuple(body.contents.values()),
            body.cut,
        )


def start_span(
    name: str,
    attributes: Mapping[str, object] | None = None,
    *,
    parent: Context | None = None,
    kind: SpanKind = SpanKind.INTERNAL,
    start_ns: int | None = None,
    durable: bool = False,
) -> LiveSpan:
    """Start a span without making it current. A durable one survives its process as unfinished."""
    owner = runtime.current
    if owner is None:
        return OFF
    if parent is None:
        parent = contexts.get_current()
    if parent.get(SUPPRESS_KEY):
        return OFF
    if owner.adopt_provider is not None and has_tracer_provider():
        owner.adopt_provider()
        owner = runtime.current or owner
    try:
        span = _start(owner, values.clean_name(name), parent, kind, start_ns or time_ns())
    except Exception as error:
        contain("the start of a span", error)
        return OFF
    if span.recording:
        span.set({names.REGION_NAME: parent.get(REGION_KEY), **(attributes or {})})
        if durable:
            span.checkpoint()
    return span


def _start(owner: Runtime, name: str, parent: Context, kind: SpanKind, start_ns: int) -> LiveSpan:
    parent_span = span_in(parent)
    above = parent_span.get_span_context()
    is_root = not above.is_valid
    if isinstance(parent_span, RecordingSpan):
        parent_span.has_children = True
    twin = None
    if owner.tracer is not None:
        start_twin = partial(owner.tracer.start_span, start_time=start_ns)
        twin = contexts.call_isolated(start_twin, name, parent, kind)
        identity, sampled = twin.get_span_context(), twin.is_recording()
    else:
        trace_id = (ids.getrandbits(128) or 1) if is_root else above.trace_id
        if owner.sampler is None:
            sampled = is_root or above.trace_flags.sampled
        else:
            verdict = owner.sampler.should_sample(parent, trace_id, name, kind)
            sampled = verdict.decision.name == "RECORD_AND_SAMPLE"
        flags = _SAMPLED if sampled else _UNSAMPLED
        identity = SpanContext(trace_id, ids.getrandbits(64) or 1, False, flags, above.trace_state)
    if not sampled:
        return LiveSpan(identity, parent)
    parent_id = "" if is_root else f"{above.span_id:016x}"
    span = RecordingSpan(owner, name, identity, parent, parent_id, kind, start_ns)
    span.twin = twin
    return span


def _type_name(error: BaseException) -> str:
    kind = type(error)
    return f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
