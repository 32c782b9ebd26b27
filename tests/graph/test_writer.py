"""The queue, the disk and other processes."""

import os
import sys
import threading

import pytest
import safetensors
import torch

import sgl_otel
from sgl_otel.cli import main
from sgl_otel.dumps import diff
from sgl_otel.graph import gdebug
from sgl_otel.graph.step import recorder
from tests.support.dumps import Recorded
from tests.support.programs import script

KIB = 1024


def run(steps, first=0, is_bad=False):
    for step in range(first, first + steps):
        x = torch.full((KIB // 4,), float(step))
        x[0] = torch.nan if is_bad else step
        with gdebug.step():
            gdebug.capture_tensor("x", x)


@pytest.fixture
def disk(monkeypatch):
    """Stalls each dump until `disk.set()`."""
    moving, write = threading.Event(), safetensors.serialize_file
    moving.stalled = threading.Event()

    def stalling(*arguments):
        moving.stalled.set()
        assert moving.wait(60)
        write(*arguments)

    monkeypatch.setattr(safetensors, "serialize_file", stalling)
    yield moving
    moving.set()


def test_a_stalled_disk_costs_counted_drops_and_never_a_wait(recorded, disk):
    gdebug.enable(queue_bytes=4 * KIB)
    run(10)
    assert disk.stalled.wait(60)
    assert recorder.current.checker.worker.wait(60) == 0
    result = sgl_otel.flush(0.05)
    assert (result.pending, result.dropped >= 6) == (4, True)
    assert list(recorded.directory.rglob("*.safetensors")) == []
    assert not any(r.dumps for r in sgl_otel.search(None, source=recorded.directory))
    disk.set()
    assert [dump["x"].unique().tolist() for dump in recorded.load()] == [[0], [1], [2], [3]]
    dropped = recorded.spans()[4:]
    assert [span.attributes["sgl.dump.dropped"] for span in dropped] == ["queue_full"] * 6
    assert dropped[-1].attributes["sgl.dump.dropped_total"] == 6
    run(1, first=10)
    assert recorded.load()[-1].info.step == 10


def test_waiting_loses_no_step(recorded, disk):
    gdebug.enable(queue_bytes=4 * KIB, wait=True)
    steps = threading.Thread(target=run, args=(10,))
    steps.start()
    steps.join(0.2)
    assert steps.is_alive()
    disk.set()
    steps.join()
    assert [dump["x"].unique().tolist() for dump in recorded.load()] == [[n] for n in range(10)]


def test_a_step_larger_than_the_queue_is_dropped_even_when_waiting(recorded):
    gdebug.enable(queue_bytes=KIB, wait=True)
    with gdebug.step():
        for _ in range(2):
            gdebug.capture_tensor("x", torch.zeros(KIB // 4))
    run(1)
    assert [span.attributes.get("sgl.dump.dropped") for span in recorded.spans()] == [
        "queue_full",
        None,
    ]


def values(recorded):
    return sorted(int(dump["x"][-1]) for dump in recorded.load())


def test_the_disk_budget_is_the_folders_and_the_oldest_steps_make_room(recorded, caplog):
    foreign = recorded.directory / "dumps" / "mine" / "step-000000.rank0.safetensors.copy"
    foreign.parent.mkdir(parents=True)
    foreign.write_bytes(bytes(9 * KIB))
    for restart in range(3):
        gdebug.enable(disk_bytes="5K")
        run(2, first=2 * restart)
    assert values(recorded) == [3, 4, 5]
    assert sum(path.stat().st_size for path in recorded.files()) <= 5 * KIB
    assert "SGLANG_GRAPH_DEBUG_DISK_BYTES" in caplog.text
    assert foreign.exists()


def test_the_step_in_which_a_fault_began_is_deleted_last_even_by_a_later_run(recorded):
    gdebug.enable(disk_bytes="7K")
    run(1)
    run(3, first=1, is_bad=True)
    run(2, first=4)
    assert values(recorded) == [1, 2, 3, 5]
    gdebug.enable(disk_bytes="4K")
    run(3, first=6)
    assert values(recorded) == [1, 8]


@pytest.mark.parametrize("target", ["folder", "trace"])
def test_show_says_how_many_steps_are_missing(recorded, capsys, target):
    gdebug.enable(disk_bytes="5K")
    with sgl_otel.region("R") as region:
        run(5)
        with gdebug.step():
            gdebug.capture_tensor("x", torch.zeros(9 * KIB))
    folder = recorded.files()[0].parent
    what = str(folder) if target == "folder" else region.trace_id
    assert main(["dump", "show", what, "--source", str(recorded.directory)]) == 0
    assert "3 steps are missing" in capsys.readouterr().out


def test_a_step_that_finds_the_queue_full_is_checked_and_its_nan_is_saved(recorded, disk):
    gdebug.enable(queue_bytes=2 * KIB)
    run(5)
    run(1, first=5, is_bad=True)
    assert disk.stalled.wait(60)
    disk.set()
    last = recorded.load()[-1]
    assert (last.info.step, last.info.bad.tap, list(last)) == (5, "x", ["x.range"])


@pytest.mark.slow
def test_a_full_disk_leaves_no_part_of_a_file_and_dumps_resume(tmp_path):
    program = """
        import resource, torch, sgl_otel
        from sgl_otel.graph import gdebug

        for limit in (100_000, resource.RLIM_INFINITY):
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
            with gdebug.step():
                gdebug.capture_tensor("x", torch.zeros(100_000))
            sgl_otel.flush(60)
    """
    script(program, env={"SGLANG_GRAPH_DEBUG": 1, "SGL_OTEL_DIR": tmp_path / "data"})
    recorded = Recorded(tmp_path / "data")
    assert "File too large" in recorded.spans()[0].error
    (path,) = recorded.files()
    assert sorted(os.listdir(path.parent)) == ["dropped", "step-000001.rank0.safetensors"]


def test_a_folder_that_cannot_be_made_does_not_harm_the_program(recorded, tmp_path):
    (tmp_path / "file").touch()
    gdebug.enable(directory=tmp_path / "file" / "dumps")
    run(1)
    assert recorded.spans()[0].attributes["sgl.dump.dropped"] == "write_failed"


def test_the_writer_reads_the_device_but_never_during_a_capture(gpu, recorded):
    gdebug.enable(mode="flight")
    with gdebug.step():
        gdebug.capture_tensor("x", torch.ones(2, device="cuda"))
    assert recorded.files() == []
    with gdebug.capturing():
        gdebug.save_recent()
        assert sgl_otel.flush(0.3).pending
        assert not gpu.waits.get("sgl-otel-dumps")
    assert len(recorded.files()) == 1
    assert gpu.waits["sgl-otel-dumps"]


def test_runs_in_one_folder_do_not_collide(recorded):
    for value in range(3):
        gdebug.enable()
        run(1, first=value)
    assert sorted(int(dump["x"][0]) for dump in recorded.load()) == [0, 1, 2]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["double", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_two_ranks_dump_200_taps_in_three_buckets(tmp_path, kind):
    program = f"""
        import multiprocessing, torch, torch.distributed as dist
        from tests.support import cuda
        from sgl_otel.graph import gdebug

        def forward(x, leak):
            for layer in range(200):
                x = x + 1
                if leak and layer == 150:
                    x[1:2] += 5
                gdebug.capture_tensor("x", x, layer)
            return x

        def rank_main(rank):
            dist.init_process_group("gloo", "file://{tmp_path}/meet", rank=rank, world_size=2)
            if {kind!r} == "double":
                gdebug.disable()
                cuda.install()
            static = torch.zeros(8, 16, device="cuda")
            for side in ("eager", "graph"):
                gdebug.enable(directory="{tmp_path}/" + side, wait=True)
                graphs = {{size: torch.cuda.CUDAGraph() for size in (8, 4, 2) if side == "graph"}}
                for size, graph in graphs.items():
                    with gdebug.capturing(size), torch.cuda.graph(graph):
                        forward(static[:size], leak=(rank, size) == (1, 4))
                for step, size in enumerate((2, 8, 4, 8, 4, 2)):
                    total = torch.tensor(float(step))
                    dist.all_reduce(total)
                    static.fill_(total.item() + rank)
                    with gdebug.step(size, rows=size - 1):
                        graphs[size].replay() if graphs else forward(static[: size - 1], False)
            dist.destroy_process_group()

        fork = multiprocessing.get_context("fork")
        ranks = [fork.Process(target=rank_main, args=(rank,)) for rank in range(2)]
        [rank.start() for rank in ranks]
        [rank.join() for rank in ranks]
        assert [rank.exitcode for rank in ranks] == [0, 0]
    """
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    variables = {"SGLANG_GRAPH_DEBUG": 1, "SGL_OTEL_DIR": tmp_path, "GLOO_SOCKET_IFNAME": loopback}
    script(program, env={**variables, "OMP_NUM_THREADS": 1})
    comparison = diff(tmp_path / "eager", tmp_path / "graph")
    assert (comparison.steps, comparison.taps, comparison.diverging_steps) == (12, 2400, 2)
    first = comparison.first_divergence
    assert (first.key, first.rank, first.step, first.row) == ("layers.150.x", 1, 2, 1)
    assert first.b.endswith("step-000002.rank1.safetensors")


@pytest.mark.slow
def test_a_worker_process_saves_its_pending_dumps_as_it_ends(tmp_path):
    program = """
        import multiprocessing, safetensors, time, torch
        from sgl_otel.graph import gdebug

        def run(value):
            for _ in range(3):
                with gdebug.step():
                    gdebug.capture_tensor("x", torch.tensor(value))

        write = safetensors.serialize_file
        safetensors.serialize_file = lambda *arguments: time.sleep(0.1) or write(*arguments)
        run(1)
        child = multiprocessing.get_context("fork").Process(target=run, args=(2,))
        child.start()
        child.join()
    """
    script(program, env={"SGLANG_GRAPH_DEBUG": 1, "SGL_OTEL_DIR": tmp_path})
    uris = [uri for region in sgl_otel.search(None, source=tmp_path) for uri in region.dumps]
    assert sorted(int(sgl_otel.load_dump(uri)["x"]) for uri in uris) == [1, 1, 1, 2, 2, 2]
