"""A real Jaeger on loopback, started from the configuration file that compose mounts."""

import contextlib
import os
import shutil
import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BINARY = ROOT / ".tools" / "jaeger"
CONFIGURATION = ROOT / "deploy" / "jaeger.yaml"
PORTS = ("OTLP_GRPC", "OTLP_HTTP", "QUERY_HTTP", "QUERY_GRPC", "HEALTH")


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(count)]
        for each in sockets:
            each.bind(("127.0.0.1", 0))
        return [each.getsockname()[1] for each in sockets]


class Jaeger:
    """`with Jaeger(folder) as jaeger`. After stop(), start() resumes on the same ports and data."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._ports = dict(zip(PORTS, free_ports(len(PORTS)), strict=True))
        self._process: subprocess.Popen | None = None
        self.otlp_http = self._url("OTLP_HTTP")
        self.otlp_grpc = self._url("OTLP_GRPC")
        self.query_url = self._url("QUERY_HTTP")

    def __enter__(self) -> "Jaeger":
        self.start()
        return self

    def __exit__(self, *exception) -> None:
        self.stop()

    def start(self) -> None:
        if self._process is not None:
            return
        self._folder.mkdir(parents=True, exist_ok=True)
        log = self._folder / "jaeger.log"
        with log.open("ab") as output:
            self._process = subprocess.Popen(
                [BINARY, "--config", CONFIGURATION],
                env=self._environment(),
                stdout=output,
                stderr=output,
            )
        deadline = time.monotonic() + 120
        while not self._healthy():
            if self._process.poll() is not None or time.monotonic() > deadline:
                self.stop()
                raise RuntimeError(f"Jaeger did not start:\n{log.read_text()[-2000:]}")
            time.sleep(0.05)

    def stop(self) -> None:
        process, self._process = self._process, None
        if process is None:
            return
        process.terminate()
        try:
            process.wait(30)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()

    def _url(self, port: str) -> str:
        return f"http://127.0.0.1:{self._ports[port]}"

    def _environment(self) -> dict[str, str]:
        return {
            **{key: value for key, value in os.environ.items() if not key.startswith("OTEL_")},
            **{f"JAEGER_{name}_PORT": str(port) for name, port in self._ports.items()},
            "JAEGER_LISTEN_HOST": "127.0.0.1",
            "JAEGER_UI_CONFIG": str(CONFIGURATION.with_name("jaeger-ui.json")),
            "JAEGER_DATA_DIR": str(self._folder),
        }

    def _healthy(self) -> bool:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            direct.open(f"{self._url('HEALTH')}/status", timeout=2).close()
        except OSError:
            return False
        return True


class ComposedJaeger(Jaeger):
    """The compose file's Jaeger in a project of its own, for machines with Docker and no Go."""

    def __exit__(self, *exception) -> None:
        self._compose("down", "--volumes")

    def start(self) -> None:
        self._compose("up", "--detach", "--wait", "jaeger")

    def stop(self) -> None:
        self._compose("stop", "jaeger")

    def _compose(self, *arguments: str) -> None:
        project = f"sgl-otel-test-{self._ports['HEALTH']}"
        command = ["docker", "compose", "--project-name", project, *arguments]
        subprocess.run(command, cwd=ROOT, env=self._environment(), check=True)


def _has_docker() -> bool:
    return shutil.which("docker") is not None and all(
        subprocess.run(["docker", *arguments], capture_output=True).returncode == 0
        for arguments in (["compose", "version"], ["info"])
    )


@contextlib.contextmanager
def running(folder: Path) -> Iterator[Jaeger]:
    if not BINARY.exists() and not _has_docker():
        pytest.skip("no Jaeger: install Go and run `make .tools/jaeger`, or start Docker")
    with (Jaeger if BINARY.exists() else ComposedJaeger)(folder) as server:
        yield server
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def jaeger(tmp_path_factory) -> Iterator[Jaeger]:
    """Shared by every test: use region names of your own, and do not stop it."""
    with running(tmp_path_factory.mktemp("jaeger")) as server:
        yield server


@pytest.fixture
def own_jaeger(tmp_path_factory) -> Iterator[Jaeger]:
    """Empty, and for one test alone, which may stop and start it."""
    with running(tmp_path_factory.mktemp("jaeger")) as server:
        yield server
