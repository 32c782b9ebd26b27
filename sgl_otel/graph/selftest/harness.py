"""What a check runs on: a device, a way to capture graphs, and a folder for the dumps."""

from collections.abc import Callable
from pathlib import Path

import torch

from sgl_otel._core.names.graph import FINGERPRINT_DATA, FINGERPRINT_EVENT
from sgl_otel._setup import flush
from sgl_otel.dumps import Dump, load_dump
from sgl_otel.dumps.fingerprint import Fingerprint, read_fingerprints
from sgl_otel.graph.replayable import capture_graph
from sgl_otel.query import search


class Unsupported(Exception):
    """The check needs something that this machine lacks."""


class Harness:
    def __init__(self, device: str, folder: Path) -> None:
        self.device = torch.device(device)
        self.folder = folder
        self.is_gpu = self.device.type == "cuda"
        self._pool = torch.cuda.graph_pool_handle() if self.is_gpu else None
        self._random = torch.Generator().manual_seed(0)

    def capture(self, forward: Callable[[], object]) -> Callable[[], object]:
        """All of a harness's graphs share one memory pool, as an engine's buckets do."""
        return capture_graph(forward, self.device, self._pool)

    def random(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self._random).to(self.device)

    def dumps(self) -> list[Dump]:
        expect(flush(timeout=60).pending == 0, "the writer did not finish within a minute")
        return [load_dump(path) for path in sorted(self.folder.rglob("*.safetensors"))]

    def fingerprints(self) -> dict[str, Fingerprint]:
        expect(flush(timeout=60).pending == 0, "the checker did not finish within a minute")
        spans = (span for found in search(None, source=self.folder) for span in found.spans)
        events = (event for span in spans for event in span.events)
        return read_fingerprints(
            event.attributes[FINGERPRINT_DATA]
            for event in events
            if event.name == FINGERPRINT_EVENT
        )

    def needs_gpu(self) -> None:
        if not self.is_gpu:
            raise Unsupported("needs a GPU")


def expect(condition: object, otherwise: str) -> None:
    if not condition:
        raise AssertionError(otherwise)


def expect_equal(dump: Dump, key: str, wanted: torch.Tensor) -> None:
    """Bit for bit, which also works for the dtypes that torch cannot compare."""
    expect(key in dump, f"step {dump.info.step} lacks {key}")
    got, wanted = dump[key], wanted.cpu()
    same_kind = got.dtype == wanted.dtype and got.shape == wanted.shape
    bits = (side.reshape(-1).contiguous().view(torch.uint8) for side in (got, wanted))
    expect(same_kind and torch.equal(*bits), f"{key} is wrong in step {dump.info.step}")
