"""The memory and the side stream that the recorder keeps for each device."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property

import torch

from sgl_otel._core.guard import warn_once
from sgl_otel.dumps.dtypes import Array
from sgl_otel.graph.base import gate, projector
from sgl_otel.graph.base.buffer import Buffer
from sgl_otel.graph.base.pool import Pool
from sgl_otel.graph.base.projector import Projector
from sgl_otel.graph.options import FLIGHT, FULL, Options, variable

ARRIVED = 0x53474C5F4F54454C
"""Copied to the host behind other copies. A thread that reads it there needs no CUDA call."""

_RESULT_BYTES = 16 << 20


class Device:
    """Each pool is allocated at its first use, so a mode pays only for its own."""

    def __init__(self, device: torch.device, options: Options) -> None:
        self.device = device
        self.is_gpu = device.type == "cuda"
        self.error: BaseException | None = None
        """The sticky CUDA error, once there has been one."""
        self._options = options
        self._buffers: list[Buffer] = []
        self.results = self._host_pool(_RESULT_BYTES)
        """Host memory for reductions, token ids and arrival flags."""
        if self.is_gpu:
            self.side_stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
            self._arrived = self._allocate(8).word(0)
            self._flagging_streams: set[torch.cuda.Stream] = set()

    @cached_property
    def queue(self) -> Pool:
        """Host memory in which full mode's tensors wait for the writer."""
        return self._host_pool(self._options.host_queue_bytes)

    @cached_property
    def history(self) -> Pool | None:
        """Device memory that holds the tensors of flight mode's recent steps."""
        if not self.is_gpu:
            return Pool(Buffer(self._options.history_bytes(None)))
        total = torch.cuda.get_device_properties(self.device).total_memory
        try:
            return Pool(self._allocate(size := self._options.history_bytes(total)))
        except torch.OutOfMemoryError:
            warn_once(
                "no history",
                f"{self.device} has no room for the flight recorder's {size >> 20} MiB, so steps "
                f"are checked and their tensors are not kept: lower {variable('queue_bytes')}",
            )
            return None

    @cached_property
    def projector(self) -> Projector:
        """To be used on the side stream alone, which orders it behind its own upload."""
        buffer = self._allocate(projector.BYTES) if self.is_gpu else Buffer(projector.BYTES)
        return Projector(buffer, self._host_pool(projector.SOURCE_BYTES).buffer)

    def pool_for(self, mode: str) -> Pool | None:
        """Where a mode keeps tensors."""
        return self.queue if mode == FULL else self.history if mode == FLIGHT else None

    def grow_results(self, needed: int) -> None:
        """No budget limits checking, so this pool grows for a step that does not fit in it."""
        self.results = self._host_pool(2 * max(self.results.size, 2 * needed))

    def sync_side_stream(self) -> None:
        """Start the side stream behind the work that the current stream has so far."""
        if self.is_gpu:
            self.side_stream.wait_stream(torch.cuda.current_stream(self.device))

    @contextmanager
    def on_side_stream(self, flag: torch.Tensor | None) -> Iterator[None]:
        """Run the block beside the work queued since `sync_side_stream`. Set the flag, and join.

        The join makes the results reach the host before any later kernel can fault. A sampler
        that asserts on NaN logits is such a kernel.
        """
        if flag is None:
            yield
            return
        main, side = torch.cuda.current_stream(self.device), self.side_stream
        try:
            with torch.cuda.stream(side):
                yield
                side.wait_stream(main)
                self.set_flag(flag, side)
        finally:
            main.wait_stream(side)

    def set_flag(self, flag: torch.Tensor, stream: torch.cuda.Stream) -> None:
        """Queue the copy of `ARRIVED` to a pinned word. `stream` must be the current one."""
        if stream not in self._flagging_streams:  # no stream is ordered behind another's fill
            self._arrived.fill_(ARRIVED)
            self._flagging_streams.add(stream)
        flag.copy_(self._arrived, True)

    def read(self, buffer: Buffer, offset: int, size: int) -> Array:
        """Bytes of a buffer whose copies have arrived. For the writer thread only."""
        if buffer.device.type == "cpu":
            return buffer.array[offset : offset + size]
        with gate.no_capture():
            torch.cuda.set_device(self.device)  # a new thread would open a context on GPU 0
            with torch.cuda.stream(self._readback_stream):
                return buffer.bytes.narrow(0, offset, size).cpu().numpy()

    def has_failed(self) -> bool:
        """Ask CUDA whether it has a sticky error, unless a capture forbids asking."""
        if self.is_gpu and self.error is None:
            with gate.no_capture(wait=False) as is_allowed:
                try:
                    if is_allowed:
                        self.side_stream.query()
                except RuntimeError as error:
                    self.error = error.with_traceback(None)
        return self.error is not None

    def close(self, is_idle: bool) -> None:
        """Free GPU and pinned memory here, so that the garbage collector cannot do it later.

        Freeing pinned memory records CUDA events. That breaks a capture on any thread, and after
        a sticky error it aborts the process.
        """
        if self.is_gpu and is_idle and not self.has_failed():
            with gate.no_capture(wait=False) as is_allowed:
                while is_allowed and self._buffers:
                    vars(self).pop("projector", None)
                    self._buffers.pop().free()
        self.abandon()

    def abandon(self) -> None:
        """For when CUDA may not be called, as in a forked child."""
        while self.is_gpu and self._buffers:
            self._buffers.pop().leak()

    @cached_property
    def _readback_stream(self) -> torch.cuda.Stream:
        """Not the side stream, for which the model's stream waits at every step."""
        return torch.cuda.Stream(self.device)  # type: ignore[no-untyped-call]

    def _allocate(self, size: int) -> Buffer:
        """On a thread of its own, since the caller's allocations may be going to a private pool.

        Inductor's do during a warm-up, and it raises if any of them outlives the call.
        """

        def allocate() -> Buffer:
            torch.cuda.set_device(self.device)
            with torch.cuda.stream(self.side_stream):
                return Buffer(size, self.device)

        with ThreadPoolExecutor(1, "sgl-otel-allocate") as thread:
            self._buffers.append(thread.submit(allocate).result())
        return self._buffers[-1]

    def _host_pool(self, size: int) -> Pool:
        if self.is_gpu:
            size = 1 << size.bit_length() - 1  # torch would round pinned memory up to a power of 2
            with torch.cuda.device(self.device):
                buffer = Buffer(size, pinned=True)
        else:
            buffer = Buffer(size)
        self._buffers.append(buffer)
        return Pool(buffer)


class Devices(dict[torch.device, Device]):
    def __init__(self, options: Options) -> None:
        self._options = options

    def __missing__(self, device: torch.device) -> Device:
        return self.setdefault(device, Device(device, self._options))

    def any_failed(self) -> bool:
        return any(device.has_failed() for device in list(self.values()))
