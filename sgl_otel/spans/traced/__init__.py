"""`@traced`: a span around each call of a function, coroutine or generator."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeVar, cast, overload

from sgl_otel._core.errors import SettingError
from sgl_otel.spans.regions import check_region
from sgl_otel.spans.traced import generators
from sgl_otel.spans.traced.recorders import TOOL_TYPES, RegionRecorder, ToolRecorder

F = TypeVar("F", bound=Callable[..., Any])
Kind = Literal["region", "tool", "retrieval"]


@overload
def traced(name: F, *, kind: Kind = ...) -> F: ...
@overload
def traced(
    name: str | None = None, attributes: Mapping[str, object] | None = None, *, kind: Kind = ...
) -> Callable[[F], F]: ...
def traced(
    name: Any = None, attributes: Mapping[str, object] | None = None, *, kind: Kind = "region"
) -> Any:
    """Make each call a region, named `name` or after the function.

    A generator's region lasts from its first item to its last, and is current only while the
    generator's own code runs. The same goes for the body of a streaming response that the
    function returns.

    With `kind="tool"` or `kind="retrieval"`, each call is an `execute_tool` span instead, which
    has the call's arguments and result.
    """
    if callable(name) or isinstance(name, classmethod):
        return traced(None, attributes, kind=kind)(name)
    if kind not in ("region", *TOOL_TYPES):
        raise SettingError(f"kind must be 'region', 'tool' or 'retrieval', not {kind!r}")

    def decorate(function: F) -> F:
        if isinstance(function, classmethod | staticmethod):
            return cast(F, type(function)(decorate(function.__func__)))
        own_name = "__qualname__" if kind == "region" else "__name__"
        label = getattr(function, own_name, type(function).__name__) if name is None else name
        check_region(label, attributes)
        if kind == "region":
            recorder = RegionRecorder(label, attributes)
        else:
            recorder = ToolRecorder(label, attributes, function, TOOL_TYPES[kind])
        return cast(F, functools.update_wrapper(_wrap(function, recorder), function))

    return decorate


def _wrap(function: Any, recorder: RegionRecorder) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        with recorder.start(args, kwargs) as span:
            result = function(*args, **kwargs)
            recorder.returned(span, result)
            return result

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        with recorder.start(args, kwargs) as span:
            result = await function(*args, **kwargs)
            recorder.returned(span, result)
            return result

    if inspect.isasyncgenfunction(function):
        return generators.wrap_async(function, recorder.start_steps)
    if inspect.isgeneratorfunction(function):
        return generators.wrap(function, recorder.start_steps)
    return call_async if inspect.iscoroutinefunction(function) else call
