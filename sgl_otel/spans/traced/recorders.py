"""What `@traced` records of a call: a region, or a tool's span with its arguments and result."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from sgl_otel._core import names
from sgl_otel._core.guard import contained, ignoring
from sgl_otel._core.names import genai, tools
from sgl_otel.journal.records import to_json
from sgl_otel.spans import runtime
from sgl_otel.spans.base import OFF, LiveSpan
from sgl_otel.spans.regions import region, start_in_region
from sgl_otel.spans.span import RecordingSpan
from sgl_otel.spans.text import media, secrets, values
from sgl_otel.spans.traced.generators import Steps
from sgl_otel.spans.traced.responses import cover_body

TOOL_TYPES = {"tool": "function", "retrieval": "datastore"}
MAX_VALUE_SIZE = 1 << 20
"""How many characters are kept of a tool's arguments, and of its result."""
MAX_ITEMS = 1_000
"""How many items of a generator are kept as a tool's result."""


class RegionRecorder:
    def __init__(self, name: str, attributes: Mapping[str, object] | None) -> None:
        self._name = name
        self._attributes = attributes

    def start(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> LiveSpan:
        return region(self._name, self._attributes)

    def start_steps(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Steps:
        return Steps(self.start(args, kwargs))

    def returned(self, span: LiveSpan, result: object) -> None:
        if span is not OFF:
            cover_body(result, span)


class ToolRecorder(RegionRecorder):
    def __init__(
        self,
        name: str,
        attributes: Mapping[str, object] | None,
        function: Callable[..., Any],
        tool_type: str,
    ) -> None:
        super().__init__(f"{tools.EXECUTE_TOOL} {name}", attributes)
        self._positional = _positional_names(function)
        self._description = inspect.getdoc(function) if inspect.isroutine(function) else None
        self._marks = {
            names.KIND: tools.KIND_TOOL,
            genai.OPERATION_NAME: tools.EXECUTE_TOOL,
            tools.NAME: name,
            tools.TYPE: tool_type,
        }

    def start(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> LiveSpan:
        return OFF if runtime.current is None else self._start(args, kwargs) or OFF

    def start_steps(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Steps:
        span = self.start(args, kwargs)
        return _ToolSteps(span) if span.wants_content else Steps(span)

    def returned(self, span: LiveSpan, result: object) -> None:
        if span.wants_content and result is not None:
            _set_value(span, tools.RESULT, result)

    @contained
    def _start(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> LiveSpan:
        span = start_in_region(self._name, self._marks, force=True)
        if self._attributes:
            span.set_attributes(self._attributes)
        if span.wants_content:
            span.set_text(tools.DESCRIPTION, self._description)
            _set_value(span, tools.ARGUMENTS, self._by_name(args, kwargs))
        span.checkpoint()
        return span

    def _by_name(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments as a model would have written them: no defaults, and no `self`."""
        named = dict(zip(self._positional, args, strict=False))
        if rest := args[len(named) :]:
            named["args"] = rest
        return {name: v for name, v in (named | {**kwargs}).items() if name not in ("self", "cls")}


def _copier(span: LiveSpan) -> values.Copier:
    redact = span.body.redact if isinstance(span, RecordingSpan) else values.safe_str
    return values.Copier(room=MAX_VALUE_SIZE, before_cut=lambda text: redact(secrets.strike(text)))


@contained
def _set_value(span: LiveSpan, key: str, value: object) -> None:
    _set_copy(span, key, _copier(span).copy(value))


@contained
def _set_copy(span: LiveSpan, key: str, copy: object) -> None:
    """Text stays as it is, and any structure becomes JSON."""
    copy = media.without_media(copy)
    span.set_text(key, copy if isinstance(copy, str) else to_json(copy))


def _positional_names(function: Callable[..., Any]) -> list[str]:
    with ignoring(TypeError, ValueError):  # Some built-in functions have no signature.
        parameters = inspect.signature(function).parameters.values()
        return [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return []


class _ToolSteps(Steps):
    def __init__(self, span: LiveSpan) -> None:
        super().__init__(span)
        self._items: list[object] = []
        self._copier = _copier(span)
        self._count = 0

    @contained
    def yielded(self, item: object) -> None:
        """Copied at once: the generator may change the item, and its consumer may drop it."""
        self._count += 1
        if self._count <= MAX_ITEMS and self._copier.room > 0:
            self._items.append(self._copier.copy(item))

    def end(self) -> None:
        if unseen := self._count - len(self._items):
            self._items.append(values.left_out(unseen, "items"))
        _set_copy(self.span, tools.RESULT, self._items)
        super().end()
