import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

import sgl_otel
from tests.support.scripted import Server


@dataclass
class Proxy:
    url: str
    directory: Path
    process: subprocess.Popen

    def region(self, name):
        """A span is written just after its reply's last byte has been passed on."""
        deadline = time.monotonic() + 60
        while time.monotonic() < deadline:
            found = sgl_otel.search(name, self.directory) if self.directory.exists() else []
            if found and found[0].status != "unfinished":
                return found[0]
            time.sleep(0.02)
        pytest.fail(f"the proxy recorded no region {name}")

    def generation(self, name):
        [found] = self.region(name).generations
        return found


@contextmanager
def _running(to, folder, setup="", **variables):
    program = f"{setup}\nfrom sgl_otel.cli import main\nraise SystemExit(main())"
    command = [sys.executable, "-c", program, "proxy", "--to", to, "--port", "0"]
    variables = {**os.environ, "SGL_OTEL_DIR": str(folder / "data"), **variables}
    with subprocess.Popen(command, env=variables, stderr=subprocess.PIPE, text=True) as process:
        try:
            said = process.stderr.readline()
            url = re.match(r"Passing (http://127\.0\.0\.1:\d+) to", said)
            assert url, said
            yield Proxy(url[1], folder / "data", process)
        finally:
            process.kill()


@pytest.fixture(scope="session")
def running_proxy():
    return _running


@pytest.fixture(scope="module")
def upstream():
    with Server() as running:
        yield running


@pytest.fixture(scope="module")
def proxy(upstream, tmp_path_factory):
    with _running(upstream.url, tmp_path_factory.mktemp("proxy")) as started:
        yield started
