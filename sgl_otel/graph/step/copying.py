"""Queues the copies and reductions of one step's taps. Nothing here waits for a GPU.

Full mode copies each tensor to the host. Flight mode copies it to the history on its own device,
and sends the host only its rows' ranges. Stats mode sends ranges and moments, and keeps no tensor.
In any mode, a tensor that is not copied to the host is reduced to ranges, so that it is checked.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from sgl_otel._core.guard import reraise_interruption
from sgl_otel._core.names.graph import MODE_COMPILED, MODE_EAGER, MODE_REPLAY
from sgl_otel.graph.base import reductions
from sgl_otel.graph.base.arena import GraphSegment, Stack
from sgl_otel.graph.base.copies import (
    BufferSlice,
    Copies,
    IntegerCopy,
    Integers,
    ReplayCopy,
    TapCopy,
)
from sgl_otel.graph.base.device import Device
from sgl_otel.graph.base.projector import can_project
from sgl_otel.graph.base.spec import OVERFLOW, PACKED, Place, Spec
from sgl_otel.graph.options import FULL, STATS


def add_tap(copies: Copies, spec: Spec, tensor: torch.Tensor, place: Place, compiled: bool) -> None:
    """Copy a tap that is firing now."""
    with copies.lock:
        if compiled and copies.mode == MODE_EAGER:
            copies.mode = MODE_COMPILED
        try:
            copy = TapCopy(spec, place) if spec.skipped else _tap(copies, spec, tensor, place)
        except RuntimeError as error:
            reraise_interruption(error)
            copy = TapCopy(spec.skip(f"it could not be copied: {type(error).__name__}"), place)
        copies.parts.append(copy)


def add_replay(
    copies: Copies, segment: GraphSegment, at: int | None = None, optional: bool = False
) -> None:
    """Copy a segment's taps behind its replay. `at` places a replay that we did not see."""
    with copies.lock:
        if not optional:
            copies.mode = MODE_REPLAY
        copy = ReplayCopy(segment, was_seen=at is None, is_optional=optional)
        if segment.arena is not None:
            copy = _replay(copies, copy)
        copies.parts.insert(len(copies.parts) if at is None else at, copy)


def add_integers(copies: Copies, named: Mapping[str, Integers]) -> None:
    """Token ids or positions. Those on a GPU are sent like a tap's ranges."""
    with copies.lock:
        if copies.is_closed:
            return
        on_gpu = {n: v for n, v in named.items() if isinstance(v, torch.Tensor) and v.is_cuda}
        for name in named.keys() - on_gpu.keys():
            copies.integers[name] = np.array(named[name].reshape(-1).tolist(), np.int64)
        if on_gpu:
            device = copies.devices[next(iter(on_gpu.values())).device]
            device.sync_side_stream()
            with copies.on_side_stream(device) as flag:
                sent = {n: copies.send(device, v.long().contiguous()) for n, v in on_gpu.items()}
            for name, block in sent.items():
                copies.integers[name] = IntegerCopy(block, on_gpu[name].numel(), flag)


def _tap(copies: Copies, spec: Spec, tensor: torch.Tensor, place: Place) -> TapCopy:
    if tensor.requires_grad:
        tensor = tensor.detach()
    if not (tensor.is_cpu or tensor.is_cuda):  # such as Apple's MPS
        tensor = tensor.cpu()
    device, mode = copies.devices[tensor.device], copies.options.mode
    fits = spec.room <= copies.bytes_left
    values = copies.reserve_values(device, spec.room) if fits else None
    must_reduce = mode != FULL or values is None
    if must_reduce:
        device.sync_side_stream()
    if values is not None and not values.buffer.put_now(values.offset, spec, tensor):
        values.buffer.put(values.offset, spec, tensor)
    if not must_reduce:  # the host's copy is checked
        return TapCopy(spec, place, values, copies.flag_now(device))
    shape, dtype = reductions.row_shape(spec, copies.rows), reductions.range_dtype(spec.dtype)
    ranges = moments = projection = None
    with copies.on_side_stream(device) as flag:
        if spec.room and spec.dtype not in PACKED:
            rows = tensor.reshape(math.prod(shape), -1)
            if dtype is not None:
                out = torch.empty((len(rows), 2), dtype=dtype, device=device.device)
                reductions.row_ranges(rows, out)
                ranges = copies.send(device, out)
            if mode == STATS:
                moments = copies.send(device, _summed(copies, reductions.row_moments(rows)))
            if copies.picked_rows and can_project(spec, copies.rows):
                picked = rows.index_select(0, _picked_rows(copies, device))
                projection = copies.send(device, device.projector.project(picked))
    spec = spec if fits else spec.skip(OVERFLOW)
    return TapCopy(spec, place, values, flag, shape, ranges, moments, projection)


def _replay(copies: Copies, copy: ReplayCopy) -> ReplayCopy:
    segment, arena, mode = copy.segment, copy.segment.arena, copies.options.mode
    assert arena is not None
    device, size = copies.devices[arena.device], len(segment.values)
    fits = size <= copies.bytes_left
    values = copies.reserve_values(device, size) if fits else None
    device.sync_side_stream()
    if values is not None:
        source = arena.values.bytes.narrow(0, segment.values.start, size)
        values.buffer.bytes.narrow(0, values.offset, size).copy_(source, device.is_gpu)
        values = values.plus(-segment.values.start)
    moments: dict[int, BufferSlice] = {}
    with copies.on_side_stream(device) as flag:
        for stack in segment.stacks if mode != FULL or values is None else ():
            if stack.ranges is not None:
                reductions.row_ranges(stack.rows, stack.ranges)
            if mode == STATS:
                summed = _summed(copies, reductions.row_moments(stack.rows))
                moments |= _send_stack(copies, device, stack.indices, summed)
        for index, in_graph in segment.moments.items() if mode == STATS else ():
            moments[index] = copies.send(device, _summed(copies, in_graph))
        projections = _project_segment(copies, device, segment) if copies.picked_rows else None
        source = arena.ranges.bytes.narrow(0, segment.ranges.start, len(segment.ranges))
        ranges = copies.send(device, source).plus(-segment.ranges.start)
    return copy._replace(
        values=values,
        flag=flag,
        ranges=ranges,
        moments=moments,
        projections=projections,
        is_over_budget=not fits,
    )


def _project_segment(
    copies: Copies, device: Device, segment: GraphSegment
) -> dict[int, BufferSlice]:
    """Taps of one width and dtype, as all of a model's blocks are, take one product together."""
    blocks: dict[int, BufferSlice] = {}
    picked, needed = _picked_rows(copies, device), copies.rows or 0
    alike: dict[tuple[torch.dtype, int], list[Stack]] = defaultdict(list)
    for stack in segment.stacks:
        if stack.rows.shape[1] >= needed and can_project(segment.slots[stack.indices[0]].spec):
            alike[stack.rows.dtype, stack.rows.shape[2]].append(stack)
    for (_, width), stacks in alike.items():
        indices = [index for stack in stacks for index in stack.indices]
        rows = stacks[0].rows.new_empty((len(indices), len(picked), width))
        for stack, out in zip(
            stacks, torch.split(rows, [len(s.indices) for s in stacks]), strict=True
        ):
            torch.index_select(stack.rows, 1, picked, out=out)
        projected = device.projector.project(rows.view(-1, width))
        blocks |= _send_stack(copies, device, indices, projected)
    for stack in segment.projected:
        if stack.rows.shape[1] >= needed:
            blocks |= _send_stack(copies, device, stack.indices, stack.rows.index_select(1, picked))
    return blocks


def _picked_rows(copies: Copies, device: Device) -> torch.Tensor:
    """Uploaded for each use: inductor raises if a tensor made in its warm-up outlives the call."""
    count = len(copies.picked_rows)
    block = copies.reserve_results(device, 8 * count)
    block.read(8 * count).view(np.int64)[:] = copies.picked_rows
    pinned = block.buffer.view(block.offset, torch.int64, (count,), (1,))
    return pinned.to(device.device, non_blocking=True)


def _send_stack(
    copies: Copies, device: Device, indices: Sequence[int], stacked: torch.Tensor
) -> dict[int, BufferSlice]:
    """One copy for the results of several taps. Returns each tap's part, by its index."""
    block, size = copies.send(device, stacked), stacked.nbytes // len(indices)
    return {index: block.plus(at * size) for at, index in enumerate(indices)}


def _summed(copies: Copies, moments: torch.Tensor) -> torch.Tensor:
    return reductions.totals(moments, copies.rows) if copies.sums_rows else moments
