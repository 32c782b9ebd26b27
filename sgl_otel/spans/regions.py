"""Regions: the named spans that turn recording on for everything inside them."""

from collections.abc import Mapping
from typing import Any

from opentelemetry.context import Context

from sgl_otel._core import names
from sgl_otel._core.errors import SettingError
from sgl_otel._core.guard import contain
from sgl_otel._core.otel_private import SUPPRESS_KEY
from sgl_otel.spans import contexts, runtime
from sgl_otel.spans.base import OFF, REGION_KEY, Span, span_in
from sgl_otel.spans.span import RecordingSpan, start_span
from sgl_otel.spans.text import values


def region(name: str, attributes: Mapping[str, object] | None = None) -> Span:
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
) -> Span:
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
) -> Span:
    """Start a span below the current region. Outside one, it needs `trace_all` or `force`."""
    if parent is None:
        parent = contexts.get_current()
    if not (force or should_record(parent)):
        return OFF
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
