"""The driver: queues of work, the order in which it runs, captures, allocation and errors."""

import itertools
import math
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from tests.support.cuda import memory
from tests.support.cuda.memory import Block

DEVICES = 2
LATENCY = 0.005
"""Seconds for which launched work stays queued, unless the host waits for it."""

CudaError = getattr(torch, "AcceleratorError", RuntimeError)
NOT_WHILE_CAPTURING = "operation not permitted when stream is capturing"


@dataclass
class Work:
    """A kernel, a copy or a wait. A graph launches the same one at each replay."""

    run: Callable = lambda: None
    is_ready: Callable = lambda: True
    on_launch: Callable = lambda stream: None
    on_drop: Callable = lambda: None
    """Called instead of `run` after a sticky error."""
    is_kernel: bool = True


@dataclass(eq=False)
class Capture:
    origin: "Queue"
    pool: object
    error_mode: str
    thread: threading.Thread = field(default_factory=threading.current_thread)
    work: list = field(default_factory=list)
    unjoined: dict = field(default_factory=dict)
    """The position of the last work on each forked stream that the origin has not waited for."""
    broken_by: str | None = None

    def refuse(self, message):
        self.broken_by = f"{message}, on thread {threading.current_thread().name}"
        raise CudaError(f"CUDA error: {message}")

    def check(self):
        if self.broken_by:
            raise CudaError(
                "CUDA error: operation failed due to a previous error during capture "
                f"({self.broken_by})"
            )


class Queue:
    """The driver's side of a stream."""

    def __init__(self, device_index):
        self.device_index = device_index
        self.pending = deque()
        self.launched = self.finished = 0
        self.capture = None


class _Thread(threading.local):
    def __init__(self):
        self.device = 0
        self.streams = {}


class Gpu:
    """There is one, so that tensors and streams that outlive a test stay usable in the next.

    Attributes:
        copied_to_host: Bytes for which a copy to the host was launched, by stream.
        touched: The devices on which each thread made a CUDA call, by the thread's name.
        waits: How often each thread waited for the device, by the thread's name.
        kernels: How many kernels and copies were launched, those in replays included.
        error: The sticky error, once the kernel that causes it has run.
        largest_allocation: Set it to make larger allocations on a device run out of memory.
    """

    def __init__(self):
        self.default_streams = {}
        self.generator = torch.Generator()
        self.is_installed = self.is_unified = False
        self._changed = threading.Condition()
        self._order = itertools.count()
        self._freed = deque()
        self._reset()

    def _reset(self):
        self.copied_to_host, self.waits = Counter(), Counter()
        self.touched = defaultdict(set)
        self.kernels = 0
        self.error = None
        self.is_initialized = False
        self.thread = _Thread()
        self._busy, self._capturing = set(), set()
        self._held = {}
        self._pinned = set()
        self._would_abort = False
        self.largest_allocation = math.inf
        self._pools = defaultdict(list)

    @contextmanager
    def running(self, unified):
        self._reset()
        self.is_installed, self.is_unified = True, unified
        device = threading.Thread(target=self._make_progress, name="cuda-double", daemon=True)
        device.start()
        try:
            yield
        finally:
            with self._changed:
                self.is_installed = False
                self._run_ready()
                self._drop_pending()
                for stream in self._capturing:
                    stream.capture = None
                self._changed.notify_all()
            device.join()
        assert not self._would_abort, "freeing pinned memory after a CUDA error aborts the process"

    @contextmanager
    def held(self, stream=None):
        """Run nothing on the stream, or on any. A wait for it by this thread fails the test."""
        with self._changed:
            self._held[stream] = threading.current_thread()
        try:
            yield
        finally:
            with self._changed:
                del self._held[stream]

    @property
    def pinned_bytes(self):
        """Pinned memory that this test holds, each block rounded up to a power of two."""
        with self._changed:
            self._reclaim()
            return sum(_power_of_two(block.bytes.nbytes) for block in self._pinned)

    def call(self, device):
        """Every CUDA call starts here."""
        self.is_initialized = True
        self.touched[threading.current_thread().name].add(device)
        self.raise_if_failed()

    def raise_if_failed(self):
        if self.error is not None:
            raise CudaError(f"CUDA error: device-side assert triggered ({self.error})")

    def unsafe_call(self, device, stream=None):
        """A wait, a query or a pinned allocation, which a capture on any thread may forbid."""
        with self._changed:
            self.call(device)
            for capture in {each.capture for each in self._capturing}:
                is_own = capture.thread is threading.current_thread()
                if (
                    (stream is not None and stream.capture is capture)
                    or capture.error_mode == "global"
                    or (capture.error_mode == "thread_local" and is_own)
                ):
                    capture.refuse(NOT_WHILE_CAPTURING)

    def launch(self, stream, *works):
        with self._changed:
            self.call(stream.device_index)
            self._reclaim()
            if stream.capture:
                stream.capture.check()
            self._enqueue(stream, works)
            if self.is_unified:
                self._run_ready()

    def wait(self, stream, position=None):
        """Block until the stream has run its first `position` pieces of work, or all of them."""
        with self._changed:
            position = stream.launched if position is None else position
            self.waits[threading.current_thread().name] += 1
            while stream.finished < position:
                if self._run_ready(until=lambda: stream.finished >= position):
                    continue
                holders = self._held.get(None), self._held.get(stream)
                assert threading.current_thread() not in holders, "the host waited for the GPU"
                self._changed.wait(LATENCY)
            self.call(stream.device_index)

    def synchronize(self, stream):
        self.unsafe_call(stream.device_index, stream)
        self.wait(stream)

    def synchronize_device(self, device):
        with self._changed:
            self.call(device)
            self._reclaim()
            for stream in self._capturing:
                if stream.device_index == device:
                    stream.capture.refuse(NOT_WHILE_CAPTURING)
            for stream in [each for each in self._busy if each.device_index == device]:
                self.wait(stream)

    def join_capture(self, stream, capture):
        with self._changed:
            self._reclaim()
            stream.capture = capture
            self._capturing.add(stream)

    def end_capture(self, capture):
        with self._changed:
            self._reclaim()
            for stream in [each for each in self._capturing if each.capture is capture]:
                stream.capture = None
                self._capturing.remove(stream)

    def allocate(self, layout, stream):
        """In a capture, take the smallest block that is free in its pool, whoever freed it."""
        with self._changed:
            self.call(stream.device_index)
            self._reclaim()
            if layout.nbytes > self.largest_allocation:
                raise torch.OutOfMemoryError("CUDA out of memory")
            pool = stream.capture and stream.capture.pool
            free = self._pools[pool, stream]
            if fitting := [block for block in free if len(block.bytes) >= layout.nbytes]:
                free.remove(block := min(fitting, key=lambda each: len(each.bytes)))
                return block.lend(layout, self._on_free)
            return Block(layout.nbytes, stream, pool).lend(layout, self._on_free)

    def allocate_pinned(self, layout):
        with self._changed:
            self.unsafe_call(self.thread.device)
            self._pinned.add(block := Block(layout.nbytes))
            return block.lend(layout, self._on_free)

    def _on_free(self, block):
        """A finalizer, which can run anywhere, so it leaves the work to `_reclaim`."""
        self._would_abort |= self.error is not None and block in self._pinned and block.is_shared
        self._freed.append(block)

    def _reclaim(self):
        """A freed block is its stream's to reuse at once, which poison stands for."""
        while self._freed:
            block = self._freed.popleft()
            poison = Work(block.poison, is_kernel=False)
            if block in self._pinned:
                self._pinned.remove(block)
                # Its free records an event on each stream that used it.
                for stream in self._capturing if block.is_shared else ():
                    stream.capture.broken_by = "pinned memory was freed"
            elif block.device is None or block.recorded_streams or self.error is not None:
                continue
            elif block.pool is not None:
                self._pools[block.pool, block.stream].append(block)
                if block.stream.capture:
                    self._enqueue(block.stream, [poison])
            elif block.is_shared and not block.stream.capture:
                self._enqueue(block.stream, [poison])

    def _enqueue(self, stream, works):
        if capture := stream.capture:
            capture.work += works
            if stream is not capture.origin and any(work.is_kernel for work in works):
                capture.unjoined[stream] = len(capture.work)
        elif works:
            order = next(self._order)
            for work in works:
                work.on_launch(stream)
                self.kernels += work.is_kernel
                stream.pending.append((order, work))
            stream.launched += len(works)
            if not self._busy:
                self._changed.notify_all()
            self._busy.add(stream)

    def _make_progress(self):
        while self.is_installed:
            with self._changed:
                self._changed.wait_for(lambda: self._busy or not self.is_installed)
            time.sleep(LATENCY)
            with self._changed:
                self._run_ready()

    def _run_ready(self, until=lambda: False):
        """Run the work launched last first, to expose any missing wait. True if any ran."""
        has_run = False
        with torch.inference_mode(), memory.direct():
            while None not in self._held and not until():
                free = (each for each in self._busy if each not in self._held)
                if not (ready := [each for each in free if each.pending[0][1].is_ready()]):
                    break
                stream = max(ready, key=lambda each: each.pending[0][0])
                has_run = True
                try:
                    stream.pending[0][1].run()
                except Exception as error:
                    self.error = f"{type(error).__name__}: {error}"
                    self._drop_pending()
                    break
                stream.pending.popleft()
                stream.finished += 1
                if not stream.pending:
                    self._busy.remove(stream)
        return has_run

    def _drop_pending(self):
        for stream in self._busy:
            while stream.pending:
                stream.pending.pop()[1].on_drop()
            stream.finished = stream.launched
        self._busy.clear()


def _power_of_two(size):
    return size and 1 << (size - 1).bit_length()


gpu = Gpu()
