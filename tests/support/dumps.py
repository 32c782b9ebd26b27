"""Recording dumps in tests, and finding them again."""

import functools
import os
import subprocess
import sys
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

import sgl_otel
from sgl_otel.dumps.fingerprint import find_blocks, project, read_fingerprints
from sgl_otel.graph import batch, gdebug
from sgl_otel.graph.base import arena
from sgl_otel.graph.step import recorder
from tests.support import cuda

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
_CUDA_DEVICES = ["double", pytest.param("cuda", marks=pytest.mark.cuda)]


def fingerprints_in(spans):
    """By request, joined."""
    return read_fingerprints(
        event.attributes["sgl.fingerprint.safetensors"]
        for span in spans
        for event in span.events
        if event.name == "sgl.fingerprint"
    )


@dataclass(frozen=True)
class Recorded:
    directory: Path

    def files(self):
        assert sgl_otel.flush(60).pending == 0
        return sorted(self.directory.rglob("*.safetensors"))

    def load(self, **options):
        return [sgl_otel.load_dump(path, **options) for path in self.files()]

    def fingerprints(self):
        return fingerprints_in(self.spans("graph.fingerprint"))

    def spans(self, name="graph.step"):
        assert sgl_otel.flush(60).pending == 0
        regions = sgl_otel.search(None, source=self.directory, limit=None)
        spans = {span.span_id: span for region in regions for span in region.spans}
        return sorted((s for s in spans.values() if s.name == name), key=lambda s: s.start_ns)


@pytest.fixture
def recorded(tracing):
    """Dumps on, with the default options."""
    gdebug.enable()
    yield Recorded(tracing)
    gdebug.disable()
    batch.explicit_only(False)
    batch.describe_model(None)
    recorder.has_seen_private = False
    arena.by_key.clear()
    arena.arenas.clear()  # the double's cuda:0 is not a real GPU's


@pytest.fixture
def gpu():
    """The CUDA double with its controls and counters, in place of `device`. Ask for it first."""
    with cuda.installed() as double:
        yield double


@pytest.fixture(params=_CUDA_DEVICES)
def device(request):
    """`cuda:0`, on the double and then on a real GPU. Ask for it first."""
    with cuda.installed() if request.param == "double" else nullcontext():
        yield torch.device("cuda:0")


def on_each_device(test):
    return pytest.mark.parametrize("device", _CUDA_DEVICES, indirect=True)(test)


def breaks_cuda(test):
    """On a real GPU, run the test in a process of its own, since its CUDA error may outlast it."""

    @functools.wraps(test)
    def isolated(*args, **kwargs):
        if cuda.gpu.is_installed or "TEST_IS_ISOLATED" in os.environ:
            return test(*args, **kwargs)
        name = os.environ["PYTEST_CURRENT_TEST"].removesuffix(" (call)").split("@")[0]
        command = [sys.executable, "-m", "pytest", "-q", name]
        env = {**os.environ, "TEST_IS_ISOLATED": "1"}
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    return isolated


def record_run(folder, steps, *, rows=None, request_ids=None, **options):
    """Save one eager step for each dict of tensors, and return the folder."""
    gdebug.enable(directory=folder, wait=True, **options)
    for taps in steps:
        with gdebug.step(rows=rows, request_ids=request_ids):
            for key, tensor in taps.items():
                name, layer = key if isinstance(key, tuple) else (key, None)
                gdebug.capture_tensor(name, tensor, layer)
    gdebug.disable()
    return folder


def project_blocks(model, ids):
    """The projection of each block's output under transformers, by layer and role."""
    found = {}
    with ExitStack() as hooks, torch.no_grad():
        for block in find_blocks(model.named_modules()):

            def keep(_module, _args, output, key=(block.layer, block.role)):
                output = output[0] if isinstance(output, tuple) else output
                found[key] = project(output.reshape(len(ids), -1).numpy())

            hooks.enter_context(block.module.register_forward_hook(keep))
        model(ids[None])
    return found
