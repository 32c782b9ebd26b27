"""`dump save` and `dump set`, against processes that are running."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import sgl_otel
from sgl_otel.cli import main
from sgl_otel.dumps import control
from sgl_otel.graph import gdebug
from sgl_otel.graph.replayable import capture_graph
from tests.support.waiting import eventually

ENGINE = """
import sys, time, torch
from sgl_otel.graph import gdebug
for step in range(5):
    gdebug.capture_tensor("x", torch.full((2,), float(step)))
time.sleep(1)  # idle, so that its last step counts as ended
print(flush=True)
sys.stdin.read()
"""


@pytest.fixture
def dump(recorded, capsys, monkeypatch):
    monkeypatch.setattr(control, "_FIRST_REPLY_SECONDS", 60)
    monkeypatch.setattr(control, "_OTHER_REPLIES_SECONDS", 0)

    def run(*arguments):
        status = main(["dump", *arguments, "--source", str(recorded.directory)])
        return status, "".join(capsys.readouterr())

    return run


@pytest.mark.slow
def test_save_reaches_every_process_that_uses_the_folder(tmp_path, monkeypatch, capsys):
    for name in ("_FIRST_REPLY_SECONDS", "_OTHER_REPLIES_SECONDS"):
        monkeypatch.setattr(control, name, 60)
    variables = {"SGLANG_GRAPH_DEBUG": "1", "SGLANG_GRAPH_DEBUG_MODE": "flight"}
    variables |= {"SGLANG_GRAPH_DEBUG_KEEP": "2", "SGL_OTEL_DIR": str(tmp_path), **os.environ}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    command = [sys.executable, "-c", ENGINE]
    with (
        subprocess.Popen(command, env=variables | {"RANK": "0"}, **pipes) as first,
        subprocess.Popen(command, env=variables | {"RANK": "1"}, **pipes) as second,
        ThreadPoolExecutor() as threads,
    ):
        first.stdout.readline(), second.stdout.readline()
        saving = threads.submit(main, ["dump", "save", "--source", str(tmp_path), "--json"])
        eventually(lambda: len(list(tmp_path.glob("control/[!.]*.reply"))) == 2)
        monkeypatch.setattr(control, "_OTHER_REPLIES_SECONDS", 0)
        assert saving.result() == 0
        replies = json.loads(capsys.readouterr().out)
        files = sorted(tmp_path.rglob("*.safetensors"), key=lambda path: path.name)
    assert [(r["pid"], r["saved"]) for r in replies["processes"]] == [
        (first.pid, 2),
        (second.pid, 2),
    ]
    assert [int(sgl_otel.load_dump(path)["x"][0]) for path in files] == [3, 3, 4, 4]
    assert list((tmp_path / "control").glob("[!.]*")) == []


def test_set_changes_the_mode_steps_and_selection_of_a_captured_graph(gpu, recorded, dump):
    x = torch.ones(2, device="cuda")
    replay = capture_graph(lambda: [gdebug.capture_tensor("x", x, n) for n in range(3)], x.device)
    assert "set mode=flight" in dump("save")[1]
    status, printed = dump("set", "mode=flight", "layers=1-2", "SGLANG_GRAPH_DEBUG_STEPS=1-")
    assert (status, printed.endswith("in flight mode from step 0\n")) == (0, True)
    replay(), replay()
    assert recorded.files() == []
    assert "saved 1 step in" in dump("save")[1]
    dump("set", "mode=full", "layers=all")
    replay()
    assert [(d.info.step, len(d)) for d in recorded.load()] == [(1, 2), (2, 3)]


@pytest.mark.parametrize(
    ("setting", "named"),
    [("mode=fast", "full, flight or stats"), ("arena_bytes=1G", "cannot be set"), ("x", "NAME=")],
)
def test_a_bad_setting_changes_nothing(recorded, dump, setting, named):
    status, printed = dump("set", "names=none", setting)
    assert (status, named in printed) == (2, True)
    with gdebug.step():
        gdebug.capture_tensor("x", torch.ones(1))
    assert len(recorded.files()) == 1


def test_with_no_process_the_command_says_so(dump, monkeypatch):
    monkeypatch.setattr(control, "_FIRST_REPLY_SECONDS", 0)
    gdebug.disable()
    status, printed = dump("save")
    assert (status, "no process with dumps on" in printed) == (2, True)
