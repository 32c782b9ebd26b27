"""The CUDA code path: on the double, and on a GPU where there is one."""

import gc
import weakref
from contextlib import ExitStack
from functools import partial
from unittest import mock

import pytest
import torch

import sgl_otel
from sgl_otel.graph import gdebug, selftest
from sgl_otel.graph.selftest import overhead
from sgl_otel.graph.selftest.harness import Harness
from tests.support import cuda_graph

NEEDS_INDUCTOR = "torch.compile with reduce-overhead"
NEEDS_A_BUSY_GPU = "a step does not wait for the GPU"


def model(x, taps=3):
    for layer in range(taps):
        x = x + 1
        gdebug.capture_tensor("x", x, layer)
    return x


def captured(forward):
    forward()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        forward()
    return graph


def test_a_replay_runs_no_python_and_dumps_the_new_input(device, recorded):
    static, calls = torch.zeros(8, 2, device=device), []
    with sgl_otel.region("R"):
        with gdebug.capturing(key=8):
            graph = captured(lambda: calls.append(model(static)))
        for value in (10, 20):
            static.fill_(value)
            with gdebug.step(key=8, rows=5):
                graph.replay()
    assert len(calls) == 2  # the warm-up and the capture
    assert [dump["layers.2.x"].tolist() for dump in recorded.load()] == [
        [[13, 13]] * 5,
        [[23, 23]] * 5,
    ]
    assert [span.attributes["sgl.graph.mode"] for span in recorded.spans()] == ["replay"] * 2
    (capture,) = recorded.spans("graph.capture")
    assert capture.attributes["sgl.graph.taps"] == 3
    assert "sgl.dump.uri" not in capture.attributes


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [name for name in selftest.CHECKS if name not in (NEEDS_INDUCTOR, NEEDS_A_BUSY_GPU)]
)
def test_the_selftest_passes_with_the_double(gpu, name, tmp_path):
    selftest.run_check(selftest.CHECKS[name], Harness("cuda", tmp_path))


def test_the_selftest_finds_no_wait_on_a_double_that_is_busy_until_it_is_asked(gpu, tmp_path):
    stream, busy = torch.cuda.current_stream(), ExitStack()
    query = stream.query

    def query_and_go_on():
        with busy:
            return query()

    with (
        mock.patch.object(
            torch.cuda, "_sleep", side_effect=lambda _: busy.enter_context(gpu.held())
        ),
        mock.patch.object(stream, "query", query_and_go_on),
    ):
        selftest.run_check(selftest.CHECKS[NEEDS_A_BUSY_GPU], Harness("cuda", tmp_path))


@pytest.mark.cuda
@pytest.mark.parametrize("name", selftest.CHECKS)
def test_the_selftest_passes_on_a_gpu(name, tmp_path):
    selftest.run_check(selftest.CHECKS[name], Harness("cuda", tmp_path))


def test_off_or_unselected_a_tap_adds_no_kernel(gpu, recorded):
    static = torch.zeros(2, device="cuda")
    assert captured(lambda: model(static)).kernel_count == 3 + 3 + 1  # adds, copies, the counter
    gdebug.enable(layers=9)
    assert captured(lambda: model(static)).kernel_count == 3
    gdebug.disable()
    assert captured(lambda: model(static)).kernel_count == 3


def test_overflow_is_loud_and_saves_no_stale_tap(device, recorded, caplog):
    gdebug.enable(arena_bytes=50 * 256)
    static = torch.zeros(64, device=device)
    graph = captured(lambda: model(static, 60))
    assert "SGLANG_GRAPH_DEBUG_ARENA_BYTES" in caplog.text
    graph.replay()
    (dump,) = recorded.load()
    assert list(dump) == [f"layers.{layer}.x" for layer in range(50)]
    assert [tap.key for tap in dump.info.skipped] == [f"layers.{n}.x" for n in range(50, 60)]
    for span in recorded.spans() + recorded.spans("graph.capture"):
        assert (span.status, span.attributes["sgl.graph.taps_skipped"]) == ("error", 10)
    assert sgl_otel.flush().dropped >= 10


def test_a_segment_replayed_twice_in_a_step_keeps_both_replays(device, recorded):
    static = torch.zeros(1, device=device)
    graph = captured(lambda: model(static, 1))
    with gdebug.step():
        graph.replay()
        static.fill_(5)
        graph.replay()
    assert {k: int(t) for k, t in recorded.load()[0].items()} == {
        "layers.0.x": 1,
        "layers.0.x#2": 6,
    }


def test_graphs_are_held_weakly_and_forgotten_on_reset(device, recorded):
    static = torch.zeros(1, device=device)
    with gdebug.capturing(key=1):
        graph = captured(lambda: model(static))
    graph.reset()
    with torch.cuda.graph(graph):
        static.add_(1)
    graph.replay()
    reference = weakref.ref(graph)
    del graph
    gc.collect()
    assert reference() is None
    assert recorded.files() == []


def test_a_graph_outlives_a_new_configuration(device, recorded):
    static = torch.zeros(1, device=device)
    graph = captured(lambda: model(static))
    gdebug.disable()
    graph.replay()
    gdebug.enable(arena_bytes="1M")
    static.fill_(4)
    graph.replay()
    assert [int(dump["layers.0.x"]) for dump in recorded.load()] == [5]


def test_a_failed_capture_leaves_dumps_working(gpu, recorded):
    static = torch.zeros(1, device="cuda")
    with pytest.raises(RuntimeError, match="capturing"), gdebug.capturing(key=1):
        captured(lambda: model(static).item())
    with gdebug.step(key=1):
        model(static)
    assert [dump.info.mode for dump in recorded.load()] == ["eager"]
    assert recorded.spans("graph.capture")[0].status == "error"


@pytest.mark.slow
def test_compiled_taps_are_captured_too(device, recorded):
    """As under reduce-overhead: one live run, then capture and replay within a step."""
    traced = torch.fx.experimental.proxy_tensor.make_fx(lambda x: model(x))(torch.zeros(2))
    static, graph = torch.zeros(2, device=device), torch.cuda.CUDAGraph()
    for step in range(3):
        static.fill_(10 * step)
        with gdebug.step():
            if step == 1:
                with torch.cuda.graph(graph):
                    traced(static)
            graph.replay() if step else traced(static)
    found = [(d.info.mode, len(d), int(d["layers.2.x"][0])) for d in recorded.load()]
    assert found == [("compiled", 3, 3), ("replay", 3, 13), ("replay", 3, 23)]


class TestReplaysThatBypassTheGraphClass:
    """Only the counter inside the graph can tell what ran."""

    @pytest.fixture
    def graphs(self, gpu, recorded):
        self.static = torch.zeros(8, 16, device="cuda")
        graphs = {}
        for size in (8, 4):
            with gdebug.capturing(key=size):
                graphs[size] = captured(partial(model, self.static[:size]))
        return graphs

    def test_each_bucket_is_dumped(self, graphs, recorded):
        for value, size in enumerate((8, 4, 4, 8)):
            self.static.fill_(value)
            with gdebug.step(key=size):
                graphs[size].launch()
                gdebug.capture_tensor("logits", self.static)
        for value, (size, dump) in enumerate(zip((8, 4, 4, 8), recorded.load(), strict=True)):
            assert list(dump) == ["layers.0.x", "layers.1.x", "layers.2.x", "logits"]
            assert dump.info.mode == "replay"
            assert torch.equal(dump["layers.2.x"], torch.full((size, 16), value + 3.0))

    @pytest.mark.parametrize("launched", [(), (4,), (8, 4), (4, 8)])
    def test_a_stale_or_overwritten_buffer_is_never_saved(self, graphs, recorded, launched):
        graphs[8].launch()
        with gdebug.step(key=8):
            for size in launched:
                graphs[size].launch()
        (span,) = recorded.spans()
        assert recorded.files() == []
        assert (span.status, span.attributes["sgl.dump.dropped"]) == ("error", "stale")

    def test_a_replay_that_overwrote_another_is_reported(self, graphs, recorded):
        with gdebug.step(key=8):
            graphs[8].launch()
            graphs[8].launch()
        assert len(recorded.load()[0]) == 3
        assert "replayed 2 times" in recorded.spans()[0].error

    @pytest.mark.parametrize("taps", [3, 2])
    def test_an_eager_fallback_under_the_same_key_is_not_stale(self, graphs, recorded, taps):
        with gdebug.step(key=8):
            model(self.static, taps)
        assert len(recorded.load()[0]) == taps
        (span,) = recorded.spans()
        assert (span.status, span.attributes["sgl.graph.mode"]) == ("ok", "eager")


def test_a_segment_that_did_not_run_is_left_out_and_named(gpu, recorded):
    static = torch.zeros(2, device="cuda")
    with gdebug.capturing(key=2):
        first = captured(lambda: gdebug.capture_tensor("a", static + 1))
        second = captured(lambda: gdebug.capture_tensor("b", static + 2))
    for graphs in ((first, second), (first,)):
        with gdebug.step(key=2):
            for graph in graphs:
                graph.launch()
    both, short = recorded.load()
    assert (list(both), list(short)) == (["a", "b"], ["a"])
    assert [(tap.key, tap.reason[:5]) for tap in short.info.skipped] == [("b", "stale")]


def test_a_host_tensor_in_a_cuda_capture_is_reported_not_frozen(device, recorded):
    static, host = torch.zeros(2, device="cuda"), torch.zeros(2)
    captured(lambda: (model(static), gdebug.capture_tensor("host", host))).replay()
    assert [tap.key for tap in recorded.load()[0].info.skipped] == ["host"]


def test_a_graph_of_cpu_operators_is_dumped_too(recorded):
    static = torch.zeros(2)
    with gdebug.capturing(key=2):
        replay = cuda_graph.capture_graph(lambda: model(static))
    static.fill_(10)
    with gdebug.step(key=2):
        replay()
    (dump,) = recorded.load()
    assert (dump.info.mode, dump["layers.2.x"].tolist()) == ("replay", [13, 13])


@pytest.mark.slow
def test_the_selftests_timing_runs_every_mode_and_checks_every_step(gpu, monkeypatch):
    for name, value in {"LAYERS": 1, "ROWS": (2,), "_STEPS": 2, "_OUTPUT_TOKENS": 3}.items():
        monkeypatch.setattr(overhead, name, value)
    results = [(each.mode, each.unchecked) for each in overhead.measure(rounds=1, width=16)]
    assert results == [("fingerprints", 0), ("flight", 0), ("stats", 0), ("full", 0)]
