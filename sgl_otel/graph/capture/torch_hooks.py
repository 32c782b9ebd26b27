"""Notices the captures and replays of `torch.cuda.CUDAGraph` and `torch.accelerator.Graph`.

Their methods are wrapped even where torch offers hooks. Its capture hook runs once the capture is
live, which is too late to allocate the arena or to stop the writer.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary, finalize

import torch

from sgl_otel._core import patcher
from sgl_otel._core.guard import containing
from sgl_otel.graph.base.arena import GraphSegment
from sgl_otel.graph.capture import captures
from sgl_otel.graph.capture.captures import Capture
from sgl_otel.graph.step import recorder, scope

NAME = "torch graphs"


@dataclass(frozen=True)
class _UnderWay:
    capture: Capture
    is_own: bool
    """Whether it began with this graph, not with a `capturing` block."""
    abandon: finalize[Any, Any]


# Weak, since engines must be able to destroy their graphs before NCCL shuts down.
_segments: WeakKeyDictionary[object, GraphSegment] = WeakKeyDictionary()
_under_way: WeakKeyDictionary[object, _UnderWay] = WeakKeyDictionary()


def apply() -> None:
    classes = [("torch.cuda", "CUDAGraph")]
    if hasattr(getattr(torch, "accelerator", None), "Graph"):
        classes.append(("torch.accelerator", "Graph"))
    methods = {"capture_begin": _begin, "capture_end": _end, "replay": _replay, "reset": _reset}
    targets = [
        patcher.Wrap(module, f"{name}.{method}", wrap)
        for module, name in classes
        for method, wrap in methods.items()
        if hasattr(getattr(getattr(torch, module.removeprefix("torch.")), name), method)
    ]
    patcher.apply(patcher.Integration(NAME, targets))


def undo() -> None:
    patcher.undo(NAME)


def _begin(original: Callable[..., Any], graph: object, *args: Any, **kwargs: Any) -> Any:
    with containing("the start of a graph capture"):
        _segments.pop(graph, None)
        outer = captures.thread.capture
        if recorder.current and (capture := outer or captures.begin(recorder.current)):
            # If the capture is never ended, close ours when the graph is collected.
            abandon = finalize(graph, _close, capture, outer is None)
            _under_way[graph] = _UnderWay(capture, outer is None, abandon)
            # Only now is the device certain: a `capturing` block may begin before it is chosen.
            if torch.cuda.is_initialized() and not captures.is_stream_capturing():  # type: ignore[no-untyped-call]
                capture.allocate(torch.device("cuda", torch.cuda.current_device()))
    try:
        result = original(graph, *args, **kwargs)
    except BaseException as error:
        _finish(graph, error)
        raise
    with containing("the start of a graph capture"):
        if (under_way := _under_way.get(graph)) is not None:
            under_way.capture.begin_graph()
    return result


def _end(original: Callable[..., Any], graph: object, *args: Any, **kwargs: Any) -> Any:
    try:
        result = original(graph, *args, **kwargs)
    except BaseException as error:
        _finish(graph, error)
        raise
    _finish(graph)
    return result


def _replay(original: Callable[..., Any], graph: object, *args: Any, **kwargs: Any) -> Any:
    if (segment := _segments.get(graph)) is None:
        return original(graph, *args, **kwargs)
    return scope.replay(segment, lambda: original(graph, *args, **kwargs))


def _reset(original: Callable[..., Any], graph: object, *args: Any, **kwargs: Any) -> Any:
    _finish(graph)
    _segments.pop(graph, None)
    return original(graph, *args, **kwargs)


def _finish(graph: object, error: BaseException | None = None) -> None:
    with containing("the end of a graph capture"):
        if (under_way := _under_way.pop(graph, None)) is not None:
            under_way.abandon.detach()
            segment = _close(under_way.capture, under_way.is_own, error)
            if segment is not None and error is None:
                _segments[graph] = segment


def _close(
    capture: Capture, is_own: bool, error: BaseException | None = None
) -> GraphSegment | None:
    segment = capture.end_graph()
    if is_own:
        captures.end(capture, error)
    return segment
