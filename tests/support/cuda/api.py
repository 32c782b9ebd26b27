"""What replaces the classes and functions of `torch.cuda`."""

import functools
import itertools
import time
from contextlib import contextmanager
from types import SimpleNamespace

import torch

from tests.support.cuda.memory import block_of
from tests.support.cuda.runtime import DEVICES, Capture, CudaError, Queue, Work, gpu

CYCLES_PER_SECOND = 2e9
MEMORY = 8 << 30

_pool_ids = itertools.count(1)


def index_of(device):
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    if index is not None and index >= DEVICES:
        raise CudaError("CUDA error: invalid device ordinal")
    return gpu.thread.device if index is None else index


class Stream(Queue):
    def __init__(self, device=None, priority=0):
        super().__init__(index_of(device))
        self.device = torch.device("cuda", self.device_index)
        self.cuda_stream = id(self)
        gpu.is_initialized = True

    def synchronize(self):
        gpu.synchronize(self)

    def query(self):
        gpu.unsafe_call(self.device_index, self)
        return self.finished == self.launched

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        event.wait(self)

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())


class Event:
    def __init__(self, enable_timing=False, blocking=False, interprocess=False):
        self._is_timed = enable_timing
        self._stream = self._capture = self._time = None
        self._position = 0

    def record(self, stream=None):
        stream = stream or current_stream()
        if self._stream and self._stream.device != stream.device:
            raise RuntimeError("Event device does not match recording stream's device")
        gpu.launch(stream, *[Work(self._note_time, is_kernel=False)] * self._is_timed)
        self._stream, self._capture = stream, stream.capture
        self._position = len(stream.capture.work) if stream.capture else stream.launched

    def wait(self, stream=None):
        stream = stream or current_stream()
        source, position, capture = self._stream, self._position, self._capture
        gpu.call(stream.device_index)
        if source is None:
            return
        if stream.capture not in (None, capture):
            stream.capture.refuse("dependency created on uncaptured work in another stream")
        if capture is None:
            gpu.launch(stream, Work(is_ready=lambda: source.finished >= position, is_kernel=False))
        elif capture.origin.capture is not capture:
            raise CudaError("CUDA error: invalid argument")  # its capture has ended
        else:
            gpu.join_capture(stream, capture)
            if capture.unjoined.get(source, position + 1) <= position:
                del capture.unjoined[source]
                if stream is not capture.origin:
                    capture.unjoined[stream] = len(capture.work)

    def query(self):
        self._check_on_host()
        return self._stream is None or self._stream.finished >= self._position

    def synchronize(self):
        self._check_on_host()
        if self._stream:
            gpu.wait(self._stream, self._position)

    def elapsed_time(self, end):
        if not (self.query() and end.query()):
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return (end._time - self._time) * 1000

    def _note_time(self):
        self._time = time.perf_counter()

    def _check_on_host(self):
        """These calls open a context on the thread's current device, not on the event's."""
        if self._capture:
            self._capture.refuse(
                "operation not permitted on an event last recorded in a capturing stream"
            )
        if self._stream:
            gpu.unsafe_call(gpu.thread.device)


class CUDAGraph:
    def __init__(self, keep_graph=False):
        self._capture = self._work = None

    def capture_begin(self, pool=None, capture_error_mode="global"):
        stream = current_stream()
        gpu.call(stream.device_index)
        if self._work is not None:
            raise RuntimeError("This CUDAGraph instance already owns a captured graph.")
        if stream is default_stream():
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        if stream.capture:
            raise CudaError("CUDA error: the operation cannot be performed in the present state")
        self._capture = Capture(stream, pool or graph_pool_handle(), capture_error_mode)
        gpu.join_capture(stream, self._capture)

    def capture_end(self):
        capture = self._capture
        if current_stream() is not capture.origin:
            raise RuntimeError("Capture must end on the same stream it began on.")
        gpu.end_capture(capture)
        gpu.call(capture.origin.device_index)
        capture.check()
        if capture.unjoined:
            capture.refuse("capturing stream has unjoined work")
        self._work = capture.work

    def replay(self):
        self.launch()

    def launch(self):
        """Not in torch: a replay that bypasses `replay`, as SGLang's deduplicated graphs do."""
        if self._work is None:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        stream = current_stream(self._capture.origin.device)
        if stream.capture:
            raise RuntimeError("Cannot prepare for replay during capturing stage.")
        gpu.launch(stream, *self._work)

    def reset(self):
        self._capture = self._work = None

    def pool(self):
        return self._capture.pool

    @property
    def kernel_count(self):
        """Not in torch."""
        return sum(work.is_kernel for work in self._work)


@contextmanager
def graph(cuda_graph, pool=None, stream=None, capture_error_mode="global"):
    synchronize()
    with StreamContext(stream or _capture_stream(current_device())):
        cuda_graph.capture_begin(pool, capture_error_mode=capture_error_mode)
        try:
            yield
        finally:
            cuda_graph.capture_end()


@functools.cache
def _capture_stream(device):
    return Stream(device)


def graph_pool_handle():
    return 0, next(_pool_ids)


def default_stream(device=None):
    gpu.is_initialized = True
    index = index_of(device)
    return gpu.default_streams.get(index) or gpu.default_streams.setdefault(index, Stream(index))


def current_stream(device=None):
    return gpu.thread.streams.get(index_of(device)) or default_stream(device)


def set_stream(stream):
    gpu.thread.device = stream.device_index
    gpu.thread.streams[stream.device_index] = stream


class StreamContext:
    def __init__(self, stream):
        self._stream, self._before = stream, []

    def __enter__(self):
        if self._stream:
            self._before = [current_stream(self._stream.device), current_stream()]
            set_stream(self._stream)

    def __exit__(self, *_):
        for stream in self._before:
            set_stream(stream)


def current_device():
    gpu.is_initialized = True
    return gpu.thread.device


def set_device(device):
    gpu.thread.device = index_of(device)
    gpu.call(gpu.thread.device)


@contextmanager
def on_device(device):
    before = gpu.thread.device
    if device is not None and device != -1:
        gpu.is_initialized, gpu.thread.device = True, index_of(device)
    try:
        yield
    finally:
        gpu.thread.device = before


def synchronize(device=None):
    gpu.synchronize_device(index_of(device))


def is_current_stream_capturing():
    gpu.raise_if_failed()  # torch opens no context to answer this
    return current_stream().capture is not None


def record_stream(tensor, stream):
    block_of(tensor).recorded_streams.add(stream)


def sleep(cycles):
    end = functools.cache(lambda: time.monotonic() + cycles / CYCLES_PER_SECOND)
    gpu.launch(current_stream(), Work(end.cache_clear, lambda: end() <= time.monotonic()))


REPLACEMENTS = {
    "CUDAGraph": CUDAGraph,
    "Event": Event,
    "Stream": Stream,
    "StreamContext": StreamContext,
    "_sleep": sleep,
    "current_device": current_device,
    "current_stream": current_stream,
    "default_stream": default_stream,
    "device": on_device,
    "device_count": lambda: DEVICES,
    "empty_cache": lambda: None,
    "get_device_capability": lambda device=None: (9, 0),
    "get_device_name": lambda device=None: "CUDA test double",
    "get_device_properties": lambda device=None: SimpleNamespace(
        name="CUDA test double", major=9, minor=0, total_memory=MEMORY, is_integrated=False
    ),
    "graph": graph,
    "graph_pool_handle": graph_pool_handle,
    "init": current_device,
    "is_available": lambda: True,
    "is_current_stream_capturing": is_current_stream_capturing,
    "is_initialized": lambda: gpu.is_initialized,
    "manual_seed": gpu.generator.manual_seed,
    "manual_seed_all": gpu.generator.manual_seed,
    "mem_get_info": lambda device=None: (MEMORY, MEMORY),
    "set_device": set_device,
    "set_stream": set_stream,
    "stream": StreamContext,
    "synchronize": synchronize,
}
