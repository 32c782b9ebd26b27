"""Runs a step eagerly and as a graph, and compares every tap."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from sgl_otel._core.errors import SettingError
from sgl_otel.dumps import Comparison, DumpError, diff
from sgl_otel.graph.batch import forget
from sgl_otel.graph.capture import captures, torch_hooks
from sgl_otel.graph.options import FULL, Options
from sgl_otel.graph.replayable import capture_graph
from sgl_otel.graph.step import recorder
from sgl_otel.graph.step.recorder import Recorder
from sgl_otel.graph.step.scope import step
from sgl_otel.graph.taps import op
from sgl_otel.graph.taps.unpack import tap_output


def compare(
    forward: Callable[..., object],
    *inputs: object,
    steps: int = 1,
    prepare: Callable[[int], object] | None = None,
    state: Iterable[torch.Tensor] = (),
    rows: int | None = None,
    poison: bool = False,
    directory: str | os.PathLike[str] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> Comparison:
    """Capture `forward(*inputs)` as a graph, then run each step both ways and compare the taps.

    The graph is a CUDA graph if an input is on a GPU, and a `make_fx` trace if not. The result of
    `forward` is tapped too, as `result`. Dumps need not be on.

    Args:
        inputs: The static inputs, whose addresses the graph keeps.
        prepare: Called with each step's number, to update the inputs as the engine would.
        state: Tensors that a step changes, such as a KV cache. Both ways start from equal values.
        rows: How many rows are real. Only they are compared.
        poison: Fill the graph's padding rows with NaN, to show any leak into real rows. It goes
            into the floating-point inputs or, if there are none, the first such tap.
        directory: Where the two runs' dumps go. By default, where all dumps do.
    """
    given = [leaf for leaf in tree_leaves(inputs) if isinstance(leaf, torch.Tensor)]
    mutable = [*given, *state]
    if not isinstance(steps, int) or steps < 1:
        raise SettingError(f"steps={steps!r} is not valid: use a whole number from 1 up")
    if not all(isinstance(tensor, torch.Tensor) for tensor in mutable):
        raise SettingError("state must be a list of tensors")
    device = next((tensor.device for tensor in mutable if tensor.is_cuda), torch.device("cpu"))
    padding = _Poison(given, rows) if poison else None

    def run() -> None:
        tap_output("result", forward(*inputs), None)

    def run_poisoned() -> None:
        with padding.in_first_tap() if padding else nullcontext():
            run()

    base = recorder.current.options if recorder.current else Options.load()
    folder = base.directory if directory is None else Options.load(directory=directory).directory
    options = replace(base, directory=folder, mode=FULL, steps=None, every=1, wait=True)
    eager, graph, key = Recorder(options), Recorder(options), _Key()
    in_inference = any(tensor.is_inference() for tensor in mutable)
    try:
        with torch.inference_mode() if in_inference else torch.no_grad():
            on_device = torch.cuda.device(device) if device.type == "cuda" else nullcontext()
            with recording_to(graph), _restoring(mutable), on_device, captures.capturing(key):
                replay = capture_graph(run_poisoned, device)
            for number in range(steps):
                if prepare is not None:
                    prepare(number)
                with recording_to(eager), _restoring(mutable), step(key=_Key(), rows=rows):
                    run()
                with recording_to(graph), padding.in_inputs() if padding else nullcontext():  # noqa: SIM117
                    with step(key=key, rows=rows):
                        replay()
    finally:
        forget(key)
        eager.close()
        graph.close()
    if not (eager.writer.store.saved and graph.writer.store.saved):
        raise DumpError("no step was saved: have forward return a tensor, or see the warning above")
    found = diff(eager.writer.store.location, graph.writer.store.location, rtol=rtol, atol=atol)
    dropped = eager.writer.dropped + graph.writer.dropped
    return replace(found, dropped=dropped, coverage=replace(found.coverage, against=""))


class _Key:
    """A step key that cannot collide with the program's."""

    def __str__(self) -> str:
        return "compare"


class _Poison:
    def __init__(self, inputs: Sequence[torch.Tensor], rows: int | None) -> None:
        sizes = [len(tensor) for tensor in inputs if tensor.ndim]
        if rows is None or not any(size > rows for size in sizes):
            raise SettingError("poison needs padding: pass rows, fewer than the inputs have")
        self._rows, self._padded = rows, next(size for size in sizes if size > rows)
        self._inputs = [tensor for tensor in inputs if self._fits(tensor)]

    @contextmanager
    def in_inputs(self) -> Iterator[None]:
        padding = [tensor[self._rows :] for tensor in self._inputs]
        with _restoring(padding):
            for rows in padding:
                rows.fill_(torch.nan)
            yield

    @contextmanager
    def in_first_tap(self) -> Iterator[None]:
        """Token ids cannot be NaN, but what the model embeds them as can."""

        def poison(tensor: torch.Tensor) -> None:
            if self._fits(tensor):
                op.thread.before_tap = None
                tensor[self._rows :].fill_(torch.nan)

        op.thread.before_tap = None if self._inputs else poison
        try:
            yield
            if op.thread.before_tap is not None:
                raise SettingError("poison found no padded floating-point input or tap: add a tap")
        finally:
            op.thread.before_tap = None

    def _fits(self, tensor: torch.Tensor) -> bool:
        is_weight = isinstance(tensor, torch.nn.Parameter)
        return tensor.is_floating_point() and tensor.shape[:1] == (self._padded,) and not is_weight


@contextmanager
def _restoring(tensors: Sequence[torch.Tensor]) -> Iterator[None]:
    # An expanded tensor cannot be written to, so neither the step nor we change it.
    saved = [(t, t.clone()) for t in tensors if 0 not in t.stride() or t.is_contiguous()]
    try:
        yield
    finally:
        for tensor, values in saved:
            tensor.copy_(values)


@contextmanager
def recording_to(owner: Recorder) -> Iterator[Any]:
    """Send taps to this recorder, in place of the program's own."""
    before = recorder.current, recorder.engine_driven
    recorder.current, recorder.engine_driven = owner, False
    torch_hooks.apply()
    try:
        yield
    finally:
        recorder.current, recorder.engine_driven = before
        if recorder.current is None:
            torch_hooks.undo()
