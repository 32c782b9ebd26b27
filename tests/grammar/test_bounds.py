"""No compile outlives its limits, or harms the process that asked for it."""

import os
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest

import sgl_otel
from sgl_otel.grammar import GrammarError, compile_schema, compiler
from sgl_otel.grammar.worker import pool
from tests.support.compile_workers import workers
from tests.support.grammars import SLOW_FOR_OUTLINES, accepts, object_of, records, spans

pytestmark = pytest.mark.slow

HUGE_REGEX = next(
    case["schema"] for case in records("grammar-cases.jsonl") if "24_nested" in case["name"]
)
PRELUDE = """
import os, sys
from sgl_otel.grammar import compile_schema
from tests.support.grammars import SLOW_FOR_OUTLINES, plain_tokenizer
tokenizer = plain_tokenizer()
"""


def busy_worker(parent=None):
    for _ in range(3000):
        for worker in workers(parent):
            if worker.cpu_times().user > 1:
                return worker
        time.sleep(0.01)
    raise AssertionError("no worker became busy")


def start(program, tmp_path):
    (tmp_path / "program.py").write_text(PRELUDE + program)
    environment = os.environ | {"PYTHONPATH": os.getcwd()}
    command = [sys.executable, tmp_path / "program.py"]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


def test_a_compile_that_runs_out_of_time_is_killed_and_shows_its_phase(tracing, tokenizer):
    pool.stop_idle()
    compile_schema({"type": "null"}, tokenizer, "outlines")
    (worker,) = workers()
    with sgl_otel.region("SLOW"), pytest.raises(GrammarError) as late:
        compile_schema(SLOW_FOR_OUTLINES, tokenizer, "outlines", timeout=2)
    assert (late.value.kind, late.value.pointer) == ("timeout", "/properties/text")
    assert "grammar.index" in str(late.value)
    assert worker.wait(60) in (None, -signal.SIGKILL)
    phases = {span.name: span for span in spans(tracing, "grammar.")}
    assert (phases["grammar.regex"].status, phases["grammar.index"].status) == ("ok", "error")
    attributes = phases["grammar.compile"].attributes
    assert attributes["sgl.grammar.failed_phase"] == "grammar.index"
    assert attributes["sgl.grammar.hotspots"][0] == "/properties/text/maxLength 100%"
    assert attributes["sgl.grammar.regex.size"] > 0
    assert compile_schema(SLOW_FOR_OUTLINES, tokenizer).engine == "llguidance"


def test_a_compile_that_runs_out_of_memory_aborts_only_its_worker(by_byte):
    with pytest.raises(GrammarError, match=r"max_memory \(100 MiB\) in grammar.regex") as stopped:
        compile_schema(HUGE_REGEX, by_byte, "outlines", timeout=60, max_memory=100 << 20)
    assert stopped.value.kind == "memory"
    assert accepts(compile_schema(HUGE_REGEX, by_byte), by_byte, "[[]]")


def test_auto_falls_back_to_llguidance_when_outlines_dies(tracing, tokenizer):
    pool.stop_idle()
    schema = object_of(text={"type": "string", "maxLength": 50}, id={"const": 2**53 + 1})
    with sgl_otel.region("FALLBACK"):
        grammar = compile_schema(schema, tokenizer, timeout=60, max_memory=40 << 20)
    assert (grammar.engine, grammar.reason) == (
        "llguidance",
        "outlines failed in grammar.index (memory)",
    )
    assert [span.status for span in spans(tracing, "grammar.index")] == ["error"]
    assert [span.status for span in spans(tracing)] == ["ok"]


def test_a_pattern_that_backtracks_forever_stalls_only_the_worker(by_byte):
    compile_schema({"const": "starts the worker"}, by_byte, "outlines")
    schema = {"enum": ["a" * 60 + "!"], "pattern": "^(a|aa)+$"}
    with pytest.raises(GrammarError, match=r"timed out after 1 s in grammar\.analysis"):
        compile_schema(schema, by_byte, timeout=1)


def test_a_parser_that_is_slow_to_build_stalls_only_the_worker(by_byte):
    schema = {"type": "object", "required": [str(number) for number in range(100_000)]}
    with pytest.raises(GrammarError, match="timed out after 2 s"):
        compile_schema(schema, by_byte, "llguidance", timeout=2)


def test_a_small_schema_needs_a_worker_only_if_it_is_slow_to_analyse(by_byte, monkeypatch):
    pool.stop_idle()
    with monkeypatch.context() as patient:
        patient.setattr(compiler, "_INLINE_SECONDS", 60)
        assert accepts(compile_schema({"type": "integer", "maximum": 5}, by_byte), by_byte, "5")
        assert not accepts(compile_schema({"pattern": "^a{2}$"}, by_byte), by_byte, '"a"')
    assert workers() == []
    pairs_to_keep_apart = {"oneOf": [{"const": number} for number in range(250)]}
    assert compile_schema(pairs_to_keep_apart, by_byte, "llguidance").unenforced == []
    assert len(workers()) == 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("pattern", ["^(a{300}){300}$", "^[a&&b]$"], ids=["slow", "warns"])
def test_an_unusual_pattern_is_left_to_a_worker(pattern, by_byte, monkeypatch):
    pool.stop_idle()
    monkeypatch.setattr(compiler, "_INLINE_SECONDS", 60)
    assert compile_schema({"pattern": pattern}, by_byte).unenforced == []
    assert len(workers()) == 1


def test_a_worker_killed_from_outside_is_reported_or_replaced(tokenizer):
    pool.stop_idle()
    threading.Thread(target=lambda: busy_worker().kill()).start()
    with pytest.raises(GrammarError, match=r"crashed in grammar\.\w+: exit status -9"):
        compile_schema(SLOW_FOR_OUTLINES, tokenizer, "outlines", timeout=60)
    compile_schema({"const": 1}, tokenizer, "outlines")
    (idle,) = workers()
    idle.kill()
    while workers():
        time.sleep(0.01)
    assert compile_schema({"const": 2}, tokenizer, "outlines").engine == "outlines"


def test_a_worker_that_dies_just_as_it_is_taken_is_replaced(tokenizer, monkeypatch):
    pool.stop_idle()
    compile_schema({"const": 1}, tokenizer, "outlines")
    (idle,) = workers()
    monkeypatch.setattr(pool.CompileWorker, "is_connected", lambda _: idle.kill() or True)
    assert compile_schema({"const": 2}, tokenizer, "outlines").engine == "outlines"


def test_it_works_without_a_main_guard_in_a_daemon_and_after_a_fork(tmp_path):
    program = """
import multiprocessing
print("started", compile_schema({"const": 1}, tokenizer, "outlines").engine, flush=True)
def child():
    print("daemon", compile_schema({"const": 2}, tokenizer, "outlines").engine, flush=True)
process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
process.start()
process.join()
print("parent", compile_schema({"const": 3}, tokenizer, "outlines").engine)
"""
    printed, _ = start(program, tmp_path).communicate()
    assert printed.splitlines() == ["started outlines", "daemon outlines", "parent outlines"]


@pytest.mark.parametrize(
    "then", ["pass", "print(compile_schema({'const': 2}, tokenizer, 'outlines').engine)"]
)
def test_descriptors_that_the_program_closed_and_reused_are_left_alone(then, tmp_path):
    program = f"""
import atexit, gc, socket
def still_open():
    gc.collect()
    for near, far in pairs:
        near.sendall(b"a"), far.sendall(b"b")
        assert (far.recv(9), near.recv(9)) == (b"a", b"b")
    print("untouched")
atexit.register(still_open)
compile_schema({{"const": 1}}, tokenizer, "outlines")
from sgl_otel.grammar.worker import pool
os.closerange(3, 100)
pairs = [socket.socketpair() for _ in range(10)]
{then}
pool.stop_idle()
"""
    printed = start(program, tmp_path).communicate()[0].splitlines()
    assert printed == ["outlines"] * (then != "pass") + ["untouched"]


def test_it_works_as_a_notebook_runs_it(tmp_path):
    """No file behind __main__, streams with no descriptor, and a running event loop."""
    program = """
import asyncio, io
del sys.modules["__main__"].__file__
real, sys.stdin, sys.stdout, sys.stderr = sys.stdout, None, io.StringIO(), io.StringIO()
async def cell():
    return compile_schema({"const": 1}, tokenizer, "outlines").engine
print(asyncio.run(cell()), file=real)
"""
    assert start(program, tmp_path).communicate()[0] == "outlines\n"


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_no_worker_outlives_its_host_for_long(ending, tmp_path):
    program = "compile_schema({'type': 'string', 'maxLength': 10**5}, tokenizer, 'outlines', 6)"
    with start(program, tmp_path) as host:
        worker = busy_worker(host.pid)
        host.send_signal(ending)
    for _ in range(1500):
        try:
            if worker.status() == "zombie":
                return
        except psutil.NoSuchProcess:
            return
        time.sleep(0.01)
    worker.kill()
    pytest.fail("the worker ran on")
