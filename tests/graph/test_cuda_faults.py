"""What goes wrong only on a GPU: sticky errors, several devices, streams and pinned memory."""

import gc
import time

import pytest
import torch

import sgl_otel
from sgl_otel.dumps.reader import DumpReader
from sgl_otel.graph import gdebug
from sgl_otel.graph.batch import BatchRequest, batch_step, save_before_crash
from tests.support import cuda
from tests.support.dumps import breaks_cuda
from tests.support.programs import script

LAYERS, BUCKET = 4, 4
MODES = ["flight", "stats", "full"]
IDS = ["a", "b", "c"]


class Engine:
    """Layer L of step N holds N + L + 1. `nan_at=(layer, row)` makes a row NaN from there on."""

    def __init__(self, device="cuda", *, graph=True, layers=LAYERS, rows=BUCKET, width=16):
        self.static = torch.zeros(rows, width, dtype=torch.bfloat16, device=device)
        self.addends = torch.ones(layers, rows, 1, dtype=torch.bfloat16, device=device)
        self.graph, self.steps = None, 0
        if graph:
            self.capture()

    def capture(self):
        self.graph = torch.cuda.CUDAGraph()
        with gdebug.capturing(key=len(self.static)):
            self.forward()
            with torch.cuda.graph(self.graph):
                self.forward()

    def forward(self):
        self.output = self.static
        for layer, addend in enumerate(self.addends):
            self.output = self.output + addend
            gdebug.capture_tensor("x", self.output, layer)

    def run(self, nan_at=None):
        self.static.fill_(self.steps)
        self.addends.fill_(1)
        if nan_at:
            self.addends[nan_at].fill_(torch.nan)
        self.steps += 1
        self.graph.replay() if self.graph else self.forward()

    def step(self, nan_at=None):
        with gdebug.step(key=len(self.static), request_ids=IDS):
            self.run(nan_at)

    def sample(self):
        return torch.multinomial(self.output[: len(IDS)].float().softmax(-1), 1)


def on_disk(folder):
    """Each dump's `info`, with no flush, as after a kill."""
    infos = []
    for path in sorted(folder.rglob("*.safetensors")):
        with DumpReader(str(path)) as dump:
            infos.append(dump.info)
    return infos


def where(info):
    return info.bad and (info.step, info.bad.tap, info.bad.row, info.bad.request)


def findings(recorded):
    recorded.files()
    return [where(info) for info in on_disk(recorded.directory)]


def holds_its_step(dump):
    return list(dump) == [f"layers.{n}.x" for n in range(LAYERS)] and all(
        (tensor == dump.info.step + layer + 1).all() for layer, tensor in enumerate(dump.values())
    )


@pytest.fixture
def sticky():
    return pytest.raises(RuntimeError, match="device-side assert")


class TestAStickyError:
    @pytest.mark.parametrize("graph", [True, False])
    @pytest.mark.parametrize("mode", MODES)
    @breaks_cuda
    def test_the_bad_row_is_on_disk_though_the_host_ran_ahead(
        self, device, recorded, sticky, mode, graph
    ):
        gdebug.enable(mode=mode, keep=4)
        engine = Engine(graph=graph)
        for _ in range(5):  # which also loads every kernel, since loading one waits for the GPU
            engine.step()
            engine.sample()
        with cuda.host_ahead():
            for nan_at in ((2, 1), None):
                engine.step(nan_at)
                engine.sample()
        with sticky:
            torch.cuda.synchronize()
        save_before_crash()
        infos = {info.step: info for info in on_disk(recorded.directory)}
        assert where(infos[5]) == (5, "layers.2.x", 1, "b")
        assert {2, 3, 4} <= set(infos)
        if 6 in infos:  # it never ran
            assert (len(infos[6].skipped), infos[6].bad) == (LAYERS, None)
        if mode == "flight":
            (before,) = (dump for dump in recorded.load() if dump.info.step == 4)
            lost = {tap.key for tap in before.info.skipped if "CUDA error" in tap.reason}
            # A real GPU takes some milliseconds to fail, in which the writer may still read it.
            assert len(lost) == LAYERS or not cuda.gpu.is_installed
            for layer in range(LAYERS):
                key = f"layers.{layer}.x"
                values, width = (before[f"{key}.range"], 2) if key in lost else (before[key], 16)
                assert values.tolist() == [[5 + layer] * width] * 3

    @breaks_cuda
    def test_it_is_on_disk_before_the_error_leaves_the_step(self, device, recorded, sticky):
        gdebug.enable(mode="flight")
        engine = Engine()
        engine.step()
        with sticky, gdebug.step(key=BUCKET, request_ids=IDS):
            engine.run(nan_at=(1, 2))
            engine.sample().tolist()
        found = [where(info) for info in on_disk(recorded.directory)]
        assert found == [None, (1, "layers.1.x", 2, "c")]

    @pytest.mark.parametrize("ending", [save_before_crash, gdebug.disable])
    @breaks_cuda
    def test_with_no_nan_in_any_tap_the_history_is_saved(self, device, recorded, sticky, ending):
        gdebug.enable(mode="flight")
        engine = Engine()
        for _ in range(3):
            engine.step()
        with sticky:
            engine.output[torch.full((1,), 99, device=device)].tolist()
        ending()
        assert [info.step for info in on_disk(recorded.directory)] == [0, 1, 2]

    @pytest.mark.parametrize("mode", MODES)
    def test_in_the_middle_of_a_step_it_spares_the_earlier_taps(self, gpu, recorded, sticky, mode):
        gdebug.enable(mode=mode)
        x = torch.full((3, 2), torch.nan, device="cuda")
        with sticky, gdebug.step(request_ids=IDS):
            with gpu.held():
                gdebug.capture_tensor("router", x)
                torch.multinomial(x, 1)
                gdebug.capture_tensor("expert", x)
            torch.cuda.synchronize()
        (info,) = on_disk(recorded.directory)
        assert where(info) == (0, "router", 0, "a")
        assert "expert" in [tap.key for tap in info.skipped]

    @pytest.mark.parametrize("mode", MODES)
    def test_later_taps_raise_nothing_and_blame_no_setting(
        self, gpu, recorded, sticky, mode, caplog
    ):
        gdebug.enable(mode=mode)
        engine = Engine()
        engine.step(nan_at=(0, 0))
        with sticky:
            engine.sample().tolist()
        with gdebug.step():
            gdebug.capture_tensor("x", engine.static)
        assert findings(recorded)[0] == (0, "layers.0.x", 0, "a")
        assert "selection" not in caplog.text

    @pytest.mark.slow
    @pytest.mark.parametrize(
        ("kind", "mode"),
        [("double", "flight"), *(pytest.param("cuda", m, marks=pytest.mark.cuda) for m in MODES)],
    )
    def test_a_program_with_only_taps_dies_of_its_own_error(self, tmp_path, kind, mode):
        program = f"""
            import torch
            if {kind!r} == "double":
                from tests.support import cuda
                cuda.install()
            from sgl_otel.graph import gdebug

            for step in range(9):
                logits = torch.full((2, 8), torch.nan if step == 4 else 1.0, device="cuda")
                gdebug.capture_tensor("logits", logits)
                torch.multinomial(logits.softmax(-1), 1).tolist()
        """
        env = {"SGLANG_GRAPH_DEBUG": 1, "SGLANG_GRAPH_DEBUG_MODE": mode, "SGL_OTEL_DIR": tmp_path}
        done = script(program, env=env, check=False)
        assert (done.returncode, "device-side assert" in done.stderr) == (1, True), done.stderr
        assert [where(info) for info in on_disk(tmp_path)] == [None] * 4 + [(4, "logits", 0, None)]


class TestTheSecondGpu:
    @pytest.mark.parametrize("mode", MODES)
    def test_no_thread_opens_a_context_on_gpu_0(self, gpu, recorded, mode):
        gdebug.enable(mode=mode)
        torch.cuda.set_device(1)
        engine = Engine()
        torch.cuda._sleep(500_000_000)  # long enough for the recorder to ask CUDA what is wrong
        engine.step()
        engine.step(nan_at=(0, 0))
        assert len(recorded.files()) == 2
        gdebug.disable()
        assert set().union(*gpu.touched.values()) == {1}

    @pytest.mark.parametrize("mode", MODES)
    def test_taps_on_it_do_not_touch_the_current_device(self, gpu, recorded, mode):
        gdebug.enable(mode=mode)
        Engine("cuda:1", graph=False).step(nan_at=(1, 0))
        assert findings(recorded) == [(0, "layers.1.x", 0, "a")]
        assert set().union(*gpu.touched.values()) == {1}

    @pytest.mark.parametrize("warms_up", [True, False])
    def test_it_may_be_chosen_inside_the_capturing_block(self, gpu, recorded, warms_up):
        assert not torch.cuda.is_initialized()
        with gdebug.capturing(key=BUCKET), torch.cuda.device(1):
            engine, graph = Engine(graph=False), torch.cuda.CUDAGraph()
            if warms_up:
                engine.forward()
            with torch.cuda.graph(graph):
                engine.forward()
        engine.graph = graph
        with torch.cuda.device(1):
            engine.step()
        assert holds_its_step(*recorded.load())
        assert set().union(*gpu.touched.values()) == {1}

    def test_a_model_split_over_both_is_checked_in_order(self, gpu, recorded):
        gdebug.enable(mode="flight")
        first = torch.ones(3, 2, device="cuda:0")
        with gpu.held(), gdebug.step(request_ids=IDS):
            gdebug.capture_tensor("first", first)
            gdebug.capture_tensor("second", first.to("cuda:1") * torch.inf)
            gdebug.capture_tensor("third", first * torch.nan)
        (dump,) = recorded.load()
        assert (list(dump), dump.info.bad.tap) == (["first", "second", "third"], "second")


class TestACleanStep:
    @pytest.mark.parametrize("graph", [True, False])
    @pytest.mark.parametrize("mode", ["flight", "stats"])
    def test_it_sends_little_on_a_side_stream_and_never_waits(self, gpu, recorded, mode, graph):
        gdebug.enable(mode=mode)
        engine = Engine(graph=graph, rows=64, width=4096)
        with gpu.held():
            engine.step()
        assert sgl_otel.flush(60).pending == 0
        assert 0 < gpu.copied_to_host.total() < LAYERS * engine.static.nbytes / 500
        assert torch.cuda.current_stream() not in gpu.copied_to_host

    @pytest.mark.parametrize("graph", [True, False])
    def test_none_goes_unchecked_when_the_history_is_full(self, gpu, recorded, graph):
        gdebug.enable(mode="flight", queue_bytes="16K")
        engine = Engine(graph=graph)
        with gpu.held():
            for step in range(40):
                engine.step(nan_at=(3, 2) if step == 37 else None)
        assert list(filter(None, findings(recorded))) == [(37, "layers.3.x", 2, "c")]

    def test_of_untraced_requests_it_costs_no_span(self, gpu, recorded):
        gdebug.enable(mode="flight")
        engine = Engine(rows=256)
        with batch_step([BatchRequest(str(row), 1) for row in range(256)]):
            engine.run()
        assert recorded.spans() == recorded.files() == []

    @pytest.mark.parametrize("graph", [True, False])
    def test_the_history_has_each_steps_own_values(self, device, recorded, graph):
        gdebug.enable(mode="flight")
        engine = Engine(graph=graph)
        streams = [torch.cuda.current_stream(), torch.cuda.Stream()]
        for step in range(30):
            streams[step % 2].wait_stream(streams[1 - step % 2])
            with torch.cuda.stream(streams[step % 2]):
                engine.step(nan_at=(0, 0) if step == 20 else None)
        *history, bad = recorded.load()
        assert [dump.info.step for dump in history] == list(range(13, 20))
        assert all(map(holds_its_step, history))
        assert where(bad.info) == (20, "layers.0.x", 0, "a")

    @pytest.mark.parametrize("mode", MODES)
    @pytest.mark.parametrize("graph", [True, False])
    def test_a_tap_is_checked_as_it_was_before_an_in_place_change(self, gpu, recorded, mode, graph):
        class InPlace(Engine):
            def forward(self):
                gdebug.capture_tensor("x", x := self.static + 1)
                x.fill_(torch.nan)

        gdebug.enable(mode=mode)
        engine = InPlace(graph=graph)
        with gpu.held():
            engine.step()
        gdebug.save_recent()
        assert findings(recorded) == [None]


@pytest.mark.parametrize("graph", [True, False])
@pytest.mark.parametrize("mode", MODES)
def test_a_tap_past_the_arena_is_still_checked(device, recorded, mode, graph):
    gdebug.enable(mode=mode, arena_bytes=4 * 256)
    engine = Engine(graph=graph, layers=64)
    engine.step(nan_at=(50, 3))  # padding
    engine.step(nan_at=(60, 1))
    assert findings(recorded) == [None, (1, "layers.60.x", 1, "b")]


@pytest.mark.parametrize("mode", MODES)
def test_a_step_does_not_depend_on_the_stream_that_warmed_up(gpu, recorded, mode):
    gdebug.enable(mode=mode)
    engine, busy = Engine(graph=False), torch.cuda.Stream()
    with gpu.held(busy):
        with torch.cuda.stream(busy), gdebug.capturing():
            engine.forward()  # a warm-up, at which the recorder allocates
        engine.step(nan_at=(0, 0))
        torch.cuda.current_stream().synchronize()
    assert sgl_otel.flush(60).pending == 0
    assert findings(recorded) == [(0, "layers.0.x", 0, "a")]


@pytest.mark.parametrize("graph", [True, False])
def test_a_gpu_with_no_room_for_the_history_still_checks_every_step(gpu, recorded, graph):
    gdebug.enable(mode="flight", arena_bytes="1M")
    gpu.largest_allocation = 64 << 20
    engine = Engine(graph=graph)
    engine.step()
    engine.step(nan_at=(1, 1))
    assert findings(recorded) == [None, (1, "layers.1.x", 1, "b")]


class TestCaptures:
    @pytest.mark.parametrize("mode", MODES)
    @breaks_cuda
    def test_pending_steps_do_not_break_one(self, device, recorded, mode):
        gdebug.enable(mode=mode)
        engine, graph = Engine(), torch.cuda.CUDAGraph()
        torch.cuda._sleep(400_000_000)
        engine.step()
        engine.step(nan_at=(0, 0))
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin()  # which, unlike torch.cuda.graph, does not wait first
            engine.static.add_(1)
            time.sleep(0.3)
            graph.capture_end()
        assert findings(recorded) == [None, (1, "layers.0.x", 0, "a")]

    @pytest.mark.parametrize("mode", MODES)
    def test_pinned_memory_is_freed_by_disable_and_not_by_the_collector(self, gpu, recorded, mode):
        gdebug.enable(mode=mode, queue_bytes="3M")
        engine = Engine()
        engine.step()
        assert gpu.pinned_bytes > 0
        gc.disable()
        try:
            gdebug.disable()
            assert gpu.pinned_bytes == 0
        finally:
            gc.enable()

    def test_pinned_memory_stays_within_the_queue_size(self, gpu, recorded):
        gdebug.enable(mode="stats")
        Engine().step()
        without_queue = gpu.pinned_bytes
        gdebug.enable(mode="full", queue_bytes="3M")
        Engine().step()
        assert 0 < gpu.pinned_bytes - without_queue <= 3 << 20

    def test_turning_dumps_off_during_one_does_not_break_it(self, gpu, recorded):
        gdebug.enable(mode="flight")
        engine, graph = Engine(), torch.cuda.CUDAGraph()
        engine.step()
        with torch.cuda.graph(graph):
            gdebug.disable()
            engine.forward()
        graph.replay()

    def test_the_warm_up_of_reduce_overhead_is_a_step(self, gpu, recorded):
        """Inductor returns the result of its eager first call, and captures in the second."""
        engine, graph = Engine(graph=False), torch.cuda.CUDAGraph()
        engine.run()
        inductor = {"__name__": "torch._inductor.cudagraph_trees", **locals(), "torch": torch}
        exec("with torch.cuda.graph(graph): engine.forward()", inductor)
        engine.graph = graph
        engine.run()
        engine.run()
        assert [holds_its_step(dump) for dump in recorded.load()] == [True] * 3


@pytest.mark.cuda
@pytest.mark.parametrize("mode", ["full", "flight"])
@breaks_cuda
def test_each_call_under_reduce_overhead_is_one_dump(recorded, mode):
    """Inductor refuses any allocation that outlives a warm-up, and its pool outlives a run."""

    @torch.compile(mode="reduce-overhead", fullgraph=True, dynamic=False)
    def model(x):
        gdebug.capture_tensor("x", x + 1)
        return x + 2

    for rows in (2, 3):
        gdebug.enable(mode=mode, directory=recorded.directory / str(rows))
        for call in range(5):
            torch.compiler.cudagraph_mark_step_begin()
            model(torch.full((rows,), float(call), device="cuda"))
        gdebug.save_recent()
        found = [(dump.info.step, dump["x"].tolist()) for dump in recorded.load()[-5:]]
        assert found == [(call, [call + 1] * rows) for call in range(5)]
