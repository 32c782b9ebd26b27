"""The journal beside a program that interrupts it, closes its descriptors or takes its folder."""

import itertools
import json
import os
import shutil
import sys
import threading
from collections import Counter

import pytest

import sgl_otel
from sgl_otel import generation, region
from sgl_otel.journal.losses import read_losses
from sgl_otel.journal.writer import budget
from tests.support.programs import cli, script
from tests.support.receiver import Answer, Receiver
from tests.support.recorded import written

JOURNAL_CODE = ("sgl_otel/journal/", "_core/owned", "_core/trylock")


def names_written(directory):
    """Each span's name as often as it was written, where `search` would drop duplicates."""
    return Counter(span.name for span in written(directory))


def filler(size):
    """Text that the journal does not have yet."""
    return os.urandom(size // 2).hex()


def interrupt(work, step, handler):
    """Runs `work`, and `handler` at its step-th call or return in the journal. False if too few."""
    steps, ran = itertools.count(), []

    def profile(frame, event, argument):
        is_ours = any(part in frame.f_code.co_filename for part in JOURNAL_CODE)
        if is_ours and event in ("call", "c_return") and next(steps) == step:
            ran.append(handler())

    sys.setprofile(profile)
    try:
        work()
    finally:
        sys.setprofile(None)
    return bool(ran)


def call(name="outer"):
    with region(name), generation(name, prompt=filler(70_000)):
        pass


def call_in_thread():
    thread = threading.Thread(target=call, args=["inner"], daemon=True)
    thread.start()
    thread.join(30)


@pytest.mark.slow
@pytest.mark.parametrize("handler", [lambda: call("inner"), call_in_thread], ids=["nested", "join"])
def test_a_handler_can_record_at_any_point_of_a_first_write_or_a_rotation(
    handler, tmp_path, monkeypatch
):
    monkeypatch.setenv("SGL_OTEL_JOURNAL_MB", "0.5")  # Every call fills a segment.
    for step in itertools.count(step=5):
        directory = tmp_path / str(step)
        sgl_otel.configure(directory=directory)
        if not interrupt(call, step, handler):
            break
        assert sgl_otel.flush().dropped == 0
        sgl_otel.shutdown()
        assert names_written(directory) == Counter(["outer", "gen outer", "inner", "gen inner"]), (
            step
        )
        assert not list(directory.glob("journal/*.open")), step
    assert step > 100


def test_an_exception_from_a_handler_reaches_the_program_and_the_span_is_written_once(tracing):
    def stop():
        raise KeyboardInterrupt

    region("first").end()
    for step in itertools.count():
        span = region(f"R{step}")
        try:
            assert not interrupt(span.end, step, stop)
            break
        except KeyboardInterrupt:
            assert names_written(tracing)[f"R{step}"] == 1
    assert step > 10


@pytest.mark.slow
def test_threads_lose_no_span_through_rotations_and_a_kill(tmp_path):
    source = """
        import os, sys, threading, sgl_otel
        sys.setswitchinterval(1e-5)
        sgl_otel.configure()
        barrier = threading.Barrier(9)
        def work():
            for _ in range(100):
                with sgl_otel.region("ended", {"text": os.urandom(10_000).hex()}):
                    pass
            with sgl_otel.region("open"):
                barrier.wait()
                threading.Event().wait()
        for _ in range(8):
            threading.Thread(target=work).start()
        barrier.wait()
        os._exit(0)
    """
    script(source, env={"SGL_OTEL_DIR": tmp_path, "SGL_OTEL_JOURNAL_MB": 24})
    found = sgl_otel.search(None, tmp_path, limit=None)
    states = Counter((each.name, each.status) for each in found)
    assert states == {("ended", "ok"): 800, ("open", "unfinished"): 8}


@pytest.mark.slow
@pytest.mark.parametrize("forks", [False, True])
def test_descriptors_that_the_program_closed_and_reused_are_left_alone(forks, tmp_path):
    source = f"""
        import os, socket, sgl_otel
        sgl_otel.configure(directory="data")
        with sgl_otel.region("service"):
            sgl_otel.region("before").end()
            sgl_otel.flush(30)
            if {forks} and os.fork():
                os._exit(os.wait()[1])
            os.closerange(3, 256)
            pairs = [socket.socketpair() for _ in range(3)]
            files = [open(f"own{{number}}", "ab", buffering=0) for number in range(8)]
            with sgl_otel.region("after"), sgl_otel.generation("after", prompt="private"):
                pass
        print(sgl_otel.flush(30).dropped)
        sgl_otel.shutdown()
        for file in files:
            file.write(b"mine")
        for one, other in pairs:
            one.send(b"a"), other.send(b"b")
            assert (one.recv(9), other.recv(9)) == (b"b", b"a")
    """
    with Receiver(keep_alive=True) as receiver:
        done = script(source, env=receiver.environment, cwd=tmp_path)
    assert (done.stdout, done.stderr) == ("0\n", "")
    assert [path.read_bytes() for path in tmp_path.glob("own*")] == [b"mine"] * 8
    assert receiver.names() == ["after", "before", "gen after", "service"]


@pytest.mark.parametrize("how", ["moved", "deleted"])
def test_spans_are_delivered_or_counted_when_the_folder_goes(how, tmp_path, caplog):
    data, moved = tmp_path / "data", tmp_path / "moved"
    with Receiver() as receiver:
        sgl_otel.configure(directory=data, endpoint=receiver.url)
        with region("open throughout"):
            region("sent").end()
            assert sgl_otel.flush(30).sent == 1
            receiver.script = lambda spans, size: Answer(503)
            for _ in range(3):
                region("unsent").end()
            data.rename(moved) if how == "moved" else shutil.rmtree(data)
            region("later").end()
            receiver.script = lambda spans, size: None
        result = sgl_otel.flush(30)
    assert (result.sent, result.pending, result.dropped) == (3, 0, 3)
    assert receiver.names() == ["later", "open throughout", "sent"]
    assert "was moved or deleted" in caplog.text
    if how == "moved":
        assert {each.name for each in sgl_otel.search(None, moved)} == {"sent", "unsent"}


def test_flush_counts_a_deleted_backlog_of_several_segments(tmp_path, monkeypatch):
    monkeypatch.setenv("SGL_OTEL_JOURNAL_MB", "1")
    sgl_otel.configure(directory=tmp_path / "data", endpoint=Receiver().url)  # It never starts.
    for _ in range(40):
        region("R", {"text": filler(10_000)}).end()
    shutil.rmtree(tmp_path / "data")
    assert sgl_otel.flush().dropped == 40


def test_an_unsent_segment_is_counted_once_whoever_deletes_it(tmp_path, monkeypatch):
    monkeypatch.setenv("SGL_OTEL_JOURNAL_MB", "1")
    sgl_otel.configure(directory=tmp_path, endpoint=Receiver().url)
    for number in range(1, 201):
        region("R", {"text": filler(10_000)}).end()
        if number == 40:
            min(tmp_path.glob("journal/*.jsonl")).unlink()
        if number in (40, 200):
            result = sgl_otel.flush(0)
            assert (result.pending + result.dropped, result.dropped > 0) == (number, True)
    shutil.rmtree(tmp_path)  # Or exit waits for the receiver.


def test_a_folder_that_was_cleaned_up_is_not_made_again_at_exit(tracing, caplog):
    region("R").end()
    shutil.rmtree(tracing)
    sgl_otel.shutdown()
    assert (tracing.exists(), caplog.text) == (False, "")


@pytest.mark.slow
def test_many_writers_keep_to_one_budget_and_count_what_it_deletes(tmp_path):
    source = """
        import multiprocessing, os, sgl_otel
        from pathlib import Path
        from sgl_otel.journal.writer.budget import used_bytes
        def work():
            for _ in range(40):
                with sgl_otel.region("R", {"text": os.urandom(10_000).hex()}):
                    pass
                if barrier.wait() == 0:
                    print(used_bytes(Path("data")), flush=True)
        sgl_otel.configure(directory="data")
        context = multiprocessing.get_context("fork")
        barrier = context.Barrier(16)
        workers = [context.Process(target=work) for _ in range(16)]
        [worker.start() for worker in workers], [worker.join() for worker in workers]
    """
    done = script(source, env={"SGL_OTEL_JOURNAL_MB": 4}, cwd=tmp_path)
    kept = sgl_otel.search("R", tmp_path / "data", limit=None)
    assert 2 << 20 < max(map(int, done.stdout.split())) <= 4 << 20
    assert len(kept) + sum(loss.count for loss in read_losses(tmp_path / "data")) == 16 * 40


def test_earlier_runs_are_deleted_in_steps_spread_over_later_spans(tracing, monkeypatch):
    region("old", {"text": "x" * 5_000}).end()
    sgl_otel.shutdown()
    (segment,) = tracing.glob("journal/*.jsonl")
    for number in range(400):
        shutil.copy(segment, segment.with_name(f"{number}-1-abcdef.000001.jsonl"))
    monkeypatch.setenv("SGL_OTEL_JOURNAL_MB", "1")
    ticks = itertools.count(step=budget.STEP_SECONDS / 50)
    monkeypatch.setattr(budget.time, "thread_time", lambda: next(ticks))
    sgl_otel.configure(directory=tracing)
    files = []
    for _ in range(20):
        region("new").end()
        files.append(len(os.listdir(segment.parent)))
    assert max(before - after for before, after in itertools.pairwise(files)) < 120
    assert budget.used_bytes(tracing) <= 1 << 20
    assert names_written(tracing)["old"] + sgl_otel.flush().dropped == 401


@pytest.mark.slow
def test_a_damaged_record_of_a_dead_process_is_counted(tmp_path):
    source = """
        import os, sgl_otel
        sgl_otel.configure()
        with sgl_otel.region("outer"), sgl_otel.region("inner"):
            os._exit(0)
    """
    script(source, env={"SGL_OTEL_DIR": tmp_path})
    (path,) = tmp_path.glob("journal/*.jsonl")
    path.write_bytes(path.read_bytes().replace(b'"outer"', bytes(7), 1))
    with Receiver() as receiver:
        done = cli("push", "--source", tmp_path, "--endpoint", receiver.url, "--json")
    assert json.loads(done.stdout) == {"sent": 1, "pending": 0, "dropped": 1}
