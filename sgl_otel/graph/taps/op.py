"""`capture_tensor`, and the operator that carries it through tracers and compilers."""

from __future__ import annotations

import itertools
import operator
import threading
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.compiler import is_dynamo_compiling
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from sgl_otel._core.errors import SettingError
from sgl_otel._core.guard import contain, lose, warn_once
from sgl_otel.graph.base.spec import Place, spec_of
from sgl_otel.graph.capture import captures
from sgl_otel.graph.options import matches, within
from sgl_otel.graph.step import copying, recorder, scope
from sgl_otel.graph.step.recorder import Recorder

_NO_LAYER = -1
_is_jit_tracing = torch._C._is_tracing


class _TappingThread(threading.local):
    tracing = False
    """A tracer is running the operator on example values, which are not data."""
    before_tap: Callable[[torch.Tensor], None] | None = None


thread = _TappingThread()

fired: set[tuple[str, int | None]] = set()
"""The name and layer of every tap that has run."""


def capture_tensor(name: str, tensor: torch.Tensor, layer_id: int | None = None) -> None:
    """Save the tensor's present values in this step's dump, as `layers.{layer_id}.{name}`.

    Works in eager code, during graph capture, and under `torch.compile` and `make_fx`. While
    dumps are off, or the tap is not selected, it does nothing and adds nothing to a graph.
    """
    # Dynamo traces this function, so it holds only what Dynamo can evaluate.
    if (owner := recorder.current) is None:
        return
    if not isinstance(name, str) or not name or not isinstance(tensor, torch.Tensor):
        raise SettingError(
            f"capture_tensor takes a name and a tensor, not {name!r} and a {type(tensor).__name__}"
        )
    # Dynamo guards on what it reads, and `dump set` must not cause a recompile.
    options = owner.initial_options if is_dynamo_compiling() else owner.options
    if layer_id is not None:
        if not isinstance(layer_id, int) or layer_id < 0:
            layer_id = _layer_number(layer_id)
        if options.layers is not None and not within(options.layers, layer_id):
            return
    names = options.names
    if is_dynamo_compiling():
        if place := _place(name, names):
            _call_operator(_own_copy(tensor), name, layer_id, place)
    elif names is not None and not matches(names, name):
        return
    elif type(tensor) is torch.Tensor and not (
        is_in_torch_dispatch_mode() or _is_jit_tracing() or thread.before_tap
    ):
        _record(owner, name, layer_id, tensor, (), False)
    else:
        _tap_under_tracer(owner, name, tensor, layer_id)


def _tap_under_tracer(owner: Recorder, name: str, tensor: torch.Tensor, layer: int | None) -> None:
    if thread.before_tap is not None:
        thread.before_tap(tensor)
    if get_proxy_mode() is not None:
        if captures.thread.capture is not None:
            captures.thread.capture.traced(name, layer, tensor)
        thread.tracing = True
        try:
            _call_operator(tensor, name, layer, ())
        finally:
            thread.tracing = False
    elif _is_jit_tracing():
        warn_once("jit taps", "torch.jit.trace cannot keep taps: use torch.compile or make_fx")
    elif not is_fake(tensor):
        _record(owner, name, layer, _local(tensor), (), False)


def _record(
    owner: Recorder,
    name: str,
    layer: int | None,
    tensor: torch.Tensor,
    place: Place,
    compiled: bool,
) -> None:
    try:
        fired.add((name, layer))
        if (capture := captures.thread.capture) is not None:
            capture.put(spec_of(name, layer, tensor), tensor, place)
        elif tensor.is_cuda and captures.is_stream_capturing():
            # Each replay would copy into pool memory, which other steps own by then.
            lose("taps", f"tap {name!r} is in a capture we did not see: use gdebug.capturing")
        elif (active := scope.current()) is not None:
            if active.step is not None:
                spec = spec_of(name, layer, tensor)
                copying.add_tap(active.step.copies, spec, tensor, place, compiled)
        elif not recorder.engine_driven:
            owner.implicit.add_tap(spec_of(name, layer, tensor), tensor, place, compiled)
    except Exception as error:
        contain("capture_tensor", error)


def _run_operator(tensor: torch.Tensor, name: str, layer: int, place: list[int]) -> None:
    if (owner := recorder.current) is None or thread.tracing:
        return
    # The graph may have been built under another selection.
    number = None if layer == _NO_LAYER else layer
    if owner.options.selects(name, number):
        _record(owner, name, number, tensor, place, True)


def _call_operator(tensor: torch.Tensor, name: str, layer: int | None, place: Place) -> None:
    tensor = _local(tensor)
    layer = _NO_LAYER if layer is None else layer
    _TAP(tensor.detach() if tensor.requires_grad else tensor, name, layer, place)


def _local(tensor: Any) -> Any:
    """A DTensor's shard on this rank."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def _own_copy(tensor: torch.Tensor) -> torch.Tensor:
    """Keep inductor from rounding the model's own intermediate to 16 bits in order to tap it.

    It removes a `clone`, but not a flip of a dimension of size 1.
    """
    if tensor.dtype in (torch.bfloat16, torch.float16):
        return _local(tensor).detach().unsqueeze(0).flip(0).squeeze(0)  # type: ignore[no-any-return]
    return tensor


def _layer_number(layer_id: Any) -> int:
    if hasattr(layer_id, "__index__") and (number := operator.index(layer_id)) >= 0:
        return number
    raise SettingError(f"layer_id={layer_id!r} is not valid: use a whole number from 0 up")


_positions: dict[int, itertools.count[int]] = defaultdict(itertools.count)


def _place(name: str, patterns: tuple[str, ...] | None) -> Place:
    """Runs as Dynamo traces. Inductor may reorder taps, so each carries its source position."""
    if not matches(patterns, name):
        return ()
    graph = getattr(torch._guards.CompileContext.current_compile_id(), "frame_id", None) or 0
    return graph, next(_positions[graph])


# What torch.compiler.assume_constant_result does, without the seconds that importing Dynamo takes.
_place._dynamo_marked_constant = True  # type: ignore[attr-defined]

# The operator picks its destination when it runs, so no buffer of ours is an input of the graph.
# It returns nothing and mutates nothing: only its mark as a side effect keeps it in a graph.
_library = torch.library.Library("sgl_otel", "DEF")  # type: ignore[no-untyped-call]
_library.define("tap(Tensor tensor, str name, SymInt layer, int[] place) -> ()")  # type: ignore[no-untyped-call]
_library.impl("tap", _run_operator, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
_library.impl("tap", torch.library.fallthrough_kernel, "Autograd")  # type: ignore[no-untyped-call]
torch.library.register_fake("sgl_otel::tap", lambda *_: None, lib=_library)
_TAP = torch.ops.sgl_otel.tap.default
torch.fx.node.has_side_effect(_TAP)
if not hasattr(torch._library.utils, "is_impure"):
    # Older inductor ignores that mark, and needs an effect token. Newer torch goes without,
    # since AOTAutograd loses them in a graph that mutates views of one tensor, such as a KV pool.
    from torch._higher_order_ops.effects import _EffectType, _register_effectful_op

    _register_effectful_op(_TAP, _EffectType.ORDERED)
