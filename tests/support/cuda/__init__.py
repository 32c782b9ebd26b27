"""A strict test double for CUDA, on a CPU. Code under test needs no hooks to run on it.

While it is installed, `torch.cuda` has two devices, and `device="cuda"` gives plain tensors that
say `is_cuda`. It punishes what CUDA leaves undefined:

- Work runs some milliseconds after its launch. Where streams are not ordered, the work that was
  launched last runs first.
- New memory, freed memory and the target of a copy to the host that has not yet run all hold
  0xFF bytes, which read as NaN or -1. Graphs that share a pool reuse each other's freed memory.
- A kernel that fails, such as `multinomial` on NaN, is a sticky error. No queued work runs after
  it, on any stream, and every later CUDA call raises. Freeing pinned memory then, which
  aborts a real process, fails the test at its end.
- During a capture, a wait or query on any thread raises and invalidates the capture.

`gpu` has the controls and counters. Kernels are torch's CPU kernels. Calls that bypass
`__torch_function__` are not modelled: backward passes, inductor's code and `torch.compile`.
"""

import threading
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch

from tests.support.cuda import api, functions
from tests.support.cuda.runtime import gpu

__all__ = ["gpu", "host_ahead", "install", "installed"]


@contextmanager
def installed(unified=False):
    """Covers this thread and those started from now on. Enter it before dumps are turned on.

    `unified` is for an engine that keeps its inputs on the CPU while its model is on the device.
    Kernels then take host tensors by address, captures record host operators too, the host may
    read device memory, and so work runs as soon as it is launched.
    """
    start_thread = threading.Thread._bootstrap_inner

    def start_with_double(thread):
        with functions.Interceptor():
            start_thread(thread)

    with (
        gpu.running(unified),
        mock.patch.multiple(torch.cuda, **api.REPLACEMENTS),
        mock.patch.object(torch.Tensor, "record_stream", api.record_stream),
        mock.patch.object(threading.Thread, "_bootstrap_inner", start_with_double),
        functions.Interceptor(),
    ):
        yield gpu


@contextmanager
def host_ahead():
    """The GPU, real or not, starts on the block's work only after the host has launched it all."""
    if not gpu.is_installed:
        torch.cuda._sleep(4_000_000_000)
    with gpu.held():
        yield


_for_good = ExitStack()


def install(unified=False):
    """Install the double for the rest of the process."""
    return _for_good.enter_context(installed(unified))
