"""What the SGLang and vLLM test servers share: the model, the process and its log, and HTTP."""

import contextlib
import functools
import os
import signal
import subprocess
import time
from collections.abc import Mapping
from pathlib import Path

import requests

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROOT = Path(__file__).resolve().parents[2]


@functools.cache
def model_folder() -> str:
    from huggingface_hub import snapshot_download

    files = ["config.json", "generation_config.json", "model.safetensors", "*token*.json"]
    return snapshot_download(MODEL, allow_patterns=files)


def clean_environment() -> dict[str, str]:
    """This process's variables less any of ours or the engines', offline and on loopback."""
    ours = ("OTEL_", "SGL_OTEL", "SGLANG_", "VLLM_")
    return {
        **{name: value for name, value in os.environ.items() if not name.startswith(ours)},
        "GLOO_SOCKET_IFNAME": "lo",
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
    }


def install_plugin(module: str, group: str, folder: Path) -> dict[str, str]:
    """Variables under which an engine finds `module.register` in an entry-point group."""
    metadata = folder / "site" / "test_plugin-0.dist-info"
    metadata.mkdir(parents=True, exist_ok=True)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: test-plugin\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(f"[{group}]\ntest = {module}:register\n")
    return {"PYTHONPATH": os.pathsep.join([str(metadata.parent), str(ROOT)])}


class ModelServer:
    """Starts at once, so that several can load side by side: call wait() before a request."""

    ready: str
    """What the log says once the server takes requests."""

    def __init__(self, folder: Path, port: int, command: list, env: Mapping[str, str]):
        folder.mkdir(parents=True, exist_ok=True)
        self.url = f"http://127.0.0.1:{port}"
        self.data = folder / ".sgl-otel"
        self._log = folder / "server.log"
        self._http = requests.Session()
        self._http.trust_env = False
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                command, cwd=folder, env=env, stdout=log, stderr=log, start_new_session=True
            )

    def __enter__(self):
        return self

    def __exit__(self, *exception) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def wait(self):
        deadline = time.monotonic() + 600
        while self.ready not in self.log():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"The server did not start:\n{self.log()[-4000:]}")
            time.sleep(0.1)
        return self

    def log(self) -> str:
        return self._log.read_text(errors="replace")

    def warnings(self) -> list[str]:
        return [line for line in self.log().splitlines() if "sgl_otel: " in line]

    def get(self, path: str, **options) -> requests.Response:
        return self._http.get(self.url + path, timeout=120, **options)

    def post(self, path: str, body: object, **options) -> requests.Response:
        return self._http.post(self.url + path, json=body, timeout=120, **options)
