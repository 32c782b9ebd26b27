"""Tracing a program that does not mention sgl_otel."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

import sgl_otel
from tests.support.programs import cli

APP = """
import multiprocessing, os, subprocess, sys
import openai

def ask(prompt):
    client = openai.OpenAI(base_url=os.environ["URL"], api_key="unused")
    client.responses.create(model="m", input=prompt)

if __name__ == "__main__":
    ask(repr(sys.argv[1:]))
    if sys.argv[1] != "child":
        subprocess.run([sys.executable, __file__, "child"], cwd="elsewhere")
        worker = multiprocessing.get_context("spawn").Process(target=ask, args=["spawned"])
        worker.start()
        worker.join()
        sys.exit(7)
"""


@pytest.fixture
def app(tmp_path, server, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("URL", server.url)
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "app.py").write_text(APP)
    return "app.py"


def prompts():
    return {g.prompt for found in sgl_otel.search(None) for g in found.generations}


def test_a_script_and_its_children_keep_their_arguments_and_exit_code(app):
    done = cli("run", "--", sys.executable, app, "--help", "a b", "--", check=False)

    assert (done.returncode, done.stdout, done.stderr) == (7, "", "")
    assert prompts() == {"['--help', 'a b', '--']", "['child']", "spawned"}


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_reaches_the_program(number, tmp_path):
    source = "import signal, time; signal.signal(signal.SIGTERM, lambda *_: exit(3)); "
    source += "print(flush=True); time.sleep(60)"
    command = [sys.executable, "-m", "sgl_otel", "run", "--", sys.executable, "-c", source]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(number)

    assert process.returncode == (3 if number == signal.SIGTERM else -number)


def test_the_programs_own_sitecustomize_still_runs(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MARK = 'theirs'")
    source = "import sitecustomize; print(sitecustomize.MARK)"
    done = cli("run", sys.executable, "-c", source, cwd=tmp_path, env={"PYTHONPATH": tmp_path})

    assert done.stdout == "theirs\n"


def test_a_python_without_the_package_runs_untraced_and_says_so(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    done = cli("run", "--", tmp_path / "bare/bin/python", "-c", "print('ran')", cwd=tmp_path)

    assert done.stdout == "ran\n"
    assert "install sgl-otel there" in done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="it needs a pidfd")
@pytest.mark.parametrize(
    "command", [["sh", "-c", "exit 3"], [sys.executable, "-c", "import os; os.wait()"]]
)
def test_a_run_that_recorded_nothing_says_so_and_points_to_the_proxy(app, command):
    cli("run", "--", sys.executable, app, "child")
    done = cli("run", "--", *command, check=False, timeout=60)

    assert done.returncode == (3 if command[0] == "sh" else 1)  # It has no child to wait for.
    assert "nothing was recorded" in done.stderr
    assert "sgl-otel proxy" in done.stderr


@pytest.mark.parametrize(
    ("command", "advice"),
    [([], "try `sgl-otel run"), (["./app.py"], "put `python`"), (["python", "-I"], "drop the")],
)
def test_a_command_that_cannot_be_traced_gets_one_line(app, command, advice):
    done = cli("run", "--", *command, check=False)

    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert advice in done.stderr


def test_opentelemetry_instrument_finds_the_entry_point(app, monkeypatch):
    monkeypatch.setenv("SGL_OTEL_TRACE_ALL", "1")
    launcher = Path(sys.executable).with_name("opentelemetry-instrument")
    subprocess.run([launcher, sys.executable, app, "child"], check=True)

    assert prompts() == {"['child']"}
