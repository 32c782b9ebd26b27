"""Regions: the named spans that turn recording on for everything inside them."""

import threading
from collections.abc import Mapping
from time import time_ns
from typing import Any, cast

from opentelemetry.context import Context
from opentelemetry.trace import INVALID_SPAN_CONTEXT

from sgl_otel._core import names
from sgl_otel._core.errors import SettingError
from sgl_otel._core.guard import contain, contained
from sgl_otel._core.otel_private import SPAN_KEY, SUPPRESS_KEY
from sgl_otel.spans import contexts, runtime
from sgl_otel.spans.base import OFF, OWN_SPAN_KEY, REGION_KEY, LiveSpan, span_in
from sgl_otel.spans.span import RecordingSpan, start_span
from sgl_otel.spans.text import values

_LAZY_KEY = contexts.create_key("sgl_otel.lazy_region")
_REGION_KEYS = (SPAN_KEY, OWN_SPAN_KEY, REGION_KEY)


def region(name: str, attributes: Mapping[str, object] | None = None) -> LiveSpan:
    """Trace a `with` block as a span named `name`, and record the model calls inside it.

    The block gets an OpenTelemetry span, on which it can set attributes and add events.
    """
    if runtime.current is None:
        return OFF
    check_region(name, attributes)
    try:
        return start_region(name, attributes)
    except Exception as error:
        contain("the start of a region", error)
        return OFF


def check_region(name: object, attributes: object) -> None:
    if not isinstance(name, str) or not name:
        raise SettingError(f"a region's name must be a string that is not empty, not {name!r}")
    if attributes is not None and not isinstance(attributes, Mapping):
        raise SettingError(f"attributes must be a dict, not {type(attributes).__name__}")


def start_region(
    name: str,
    attributes: Mapping[str, object] | None = None,
    *,
    parent: Context | None = None,
    start_ns: int | None = None,
) -> LiveSpan:
    if parent is None:
        parent = contexts.get_current()
    if _LAZY_KEY in parent:
        parent = _open_lazy_region(parent)
    name = values.clean_name(name)
    span = start_span(name, parent=parent, start_ns=start_ns)
    span.carry(REGION_KEY, name)
    if span.recording:
        if attributes:
            span.set_attributes(attributes)
        span.set({names.REGION_NAME: name, names.KIND: names.KIND_REGION})
        span.checkpoint()
    return span


def region_name(context: Context | None = None) -> str | None:
    name = (contexts.get_current() if context is None else context).get(REGION_KEY)
    return name if isinstance(name, str) else None


def public_region_name(context: Context) -> str | None:
    """The region's name as it may be sent on: without the path of an incoming request."""
    name, lazy = region_name(context), LazyRegion.of(context)
    return lazy.public_name() if name and lazy is not None and name == lazy.opened_as else name


def should_record(context: Context) -> bool:
    """Whether a model call made in this context is recorded."""
    owner = runtime.current
    if owner is None or context.get(SUPPRESS_KEY):
        return False
    return REGION_KEY in context or owner.settings.trace_all


def start_in_region(
    name: str,
    attributes: Mapping[str, object] | None = None,
    *,
    parent: Context | None = None,
    force: bool = False,
    **options: Any,
) -> LiveSpan:
    """Start a span below the current region. Outside one, it needs `trace_all` or `force`."""
    if parent is None:
        parent = contexts.get_current()
    if not (force or should_record(parent)):
        return OFF
    if _LAZY_KEY in parent:
        parent = _open_lazy_region(parent)
    named = region_name(parent)
    # A header can name a region without bringing a span for it.
    if named is not None and span_in(parent).get_span_context().is_valid:
        return start_span(name, attributes, parent=parent, **options)

    own = start_region(named or name, parent=parent, start_ns=options.get("start_ns"))
    if not own.recording:
        return own
    span = start_span(name, attributes, parent=own.context, **options)
    if isinstance(span, RecordingSpan):
        span.own_region = own
    else:
        own.end()
    return span


class LazyRegion(LiveSpan):
    """A block that becomes a region when the first span starts in it, and else leaves no trace."""

    def __init__(self, parent: Context) -> None:
        super().__init__(INVALID_SPAN_CONTEXT, parent)
        self._start_ns = time_ns()
        self._lock = threading.RLock()
        self._region: LiveSpan | None = None
        self.opened_as: str | None = None

    @staticmethod
    def of(context: Context) -> "LazyRegion | None":
        return cast("LazyRegion | None", context.get(_LAZY_KEY))

    def current_name(self) -> str:
        raise NotImplementedError

    def public_name(self) -> str:
        """The name as another process may be told it."""
        raise NotImplementedError

    @property
    def context(self) -> Context:
        return Context({**self.outer, OWN_SPAN_KEY: self, _LAZY_KEY: self})

    def open(self, caller: Context) -> Context:
        """The context in which to start the caller's span."""
        with self._lock:
            if self.has_ended:
                return caller
            if self._region is None:
                parent = Context({key: v for key, v in caller.items() if key != _LAZY_KEY})
                name = self.opened_as = values.clean_name(self.current_name())
                self._region = start_region(name, parent=parent, start_ns=self._start_ns)
        if caller.get(SPAN_KEY) is not self._region.outer.get(SPAN_KEY):
            return caller  # It is inside another library's span, and stays there.
        inside = self._region.context
        return Context({**caller, **{key: inside[key] for key in _REGION_KEYS if key in inside}})

    def fail(self, error: BaseException | str, error_type: str | None = None) -> None:
        if self._region is not None:
            self._region.fail(error, error_type)

    @contained
    def end(self, end_time: int | None = None) -> None:
        with self._lock:
            super().end()
        if self._region is not None:
            self._region.update_name(self.current_name())
            self._region.end(end_time)


def _open_lazy_region(context: Context) -> Context:
    lazy = LazyRegion.of(context)
    return context if lazy is None or REGION_KEY in context else lazy.open(context)
