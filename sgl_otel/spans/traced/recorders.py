"""What `@traced` records of a call: a region, or a tool's span with its arguments and result."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from sgl_otel._core import names
from sgl_otel._core.guard import contained, ignoring
from sgl_otel._core.names import genai, tools
from sgl_otel.spans import runtime
from sgl_otel.spans.base import OFF, Span
from sgl_otel.spans.regions import region, start_in_region
from sgl_otel.spans.traced.generators import Steps
from sgl_otel.spans.traced.responses import cover_body

TOOL_TYPES = {"tool": "function", "retrieval": "datastore"}
MAX_ITEMS = 1_000
"""How many items of a generator are kept as a tool's result."""


class RegionRecorder:
    def __init__(self, name: str, attributes: Mapping[str, object] | None) -> None:
        self._name = name
        self._attributes = attributes

    def start(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Span:
        return region(self._name, self._attributes)

    def start_steps(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Steps:
        return Steps(self.start(args, kwargs))

    def returned(self, span: Span, result: object) -> None:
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
        self._function = function
        self._description = inspect.getdoc(function) if inspect.isroutine(function) else None
        self._marks = {
            names.KIND: tools.KIND_TOOL,
            genai.OPERATION_NAME: tools.EXECUTE_TOOL,
            tools.NAME: name,
            tools.TYPE: tool_type,
        }

    def start(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Span:
        return OFF if runtime.current is None else self._start(args, kwargs) or OFF

    def start_steps(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Steps:
        span = self.start(args, kwargs)
        return _ToolSteps(span) if span.wants_content else Steps(span)

    def returned(self, span: Span, result: object) -> None:
        span.set_text(tools.RESULT, result)

    @contained
    def _start(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Span:
        span = start_in_region(self._name, self._marks, force=True)
        if self._attributes:
            span.set_attributes(self._attributes)
        if span.wants_content:
            span.set_text(tools.DESCRIPTION, self._description)
            span.set_text(tools.ARGUMENTS, self._by_name(args, kwargs))
        span.checkpoint()
        return span

    def _by_name(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments as a model would have written them: no defaults, and no `self`."""
        with ignoring(TypeError, ValueError):  # The call is wrong, or there is no signature.
            bound = inspect.signature(self._function).bind(*args, **kwargs)
            named = {**bound.arguments}
            for name, parameter in bound.signature.parameters.items():
                if parameter.kind is parameter.VAR_KEYWORD:
                    named |= named.pop(name, {})
            return {name: value for name, value in named.items() if name not in ("self", "cls")}
        return {**{str(place): value for place, value in enumerate(args)}, **kwargs}


class _ToolSteps(Steps):
    def __init__(self, span: Span) -> None:
        super().__init__(span)
        self._items: list[object] = []
        self._count = 0

    def yielded(self, item: object) -> None:
        self._count += 1
        if self._count <= MAX_ITEMS:
            self._items.append(item)

    def end(self) -> None:
        if self._count > MAX_ITEMS:
            self._items.append(f"[… {self._count - MAX_ITEMS:,} items left out …]")
        self.span.set_text(tools.RESULT, self._items)
        super().end()
