"""The real SGLang server on a CPU and on loopback, from the environment in tests/envs/server*."""

from collections.abc import Mapping
from pathlib import Path

import requests

from tests.support.jaeger import free_ports
from tests.support.model_server import (
    MODEL,
    ROOT,
    ModelServer,
    clean_environment,
    install_plugin,
    model_folder,
)

PYTHON = ROOT / ".venvs/server/bin/python"
ON_A_CPU = [
    *("--device", "cpu", "--dtype", "bfloat16"),
    *("--attention-backend", "torch_native", "--sampling-backend", "pytorch"),
    *("--max-total-tokens", "4096", "--context-length", "2048", "--sleep-on-idle"),
]
TWO_LAYERS = ("--json-model-override-args", '{"num_hidden_layers": 2}')
"""For tests that do not read the output."""


def environment(folder: Path, variables: Mapping[str, str]) -> dict[str, str]:
    return {
        **clean_environment(),
        "SGLANG_USE_CPU_ENGINE": "1",
        # Without this, SGLang looks for an outward-facing address.
        "SGLANG_HOST_IP": "127.0.0.1",
        # The default rendezvous, a TCP store, listens on every interface.
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": (folder / "rendezvous").as_uri(),
        "TORCHDYNAMO_DISABLE": "1",
        "OUTLINES_CACHE_DIR": str(folder / "outlines"),
        **variables,
    }


class Server(ModelServer):
    ready = "ready to roll"

    def __init__(
        self, folder: Path, *flags: str, env: Mapping[str, str], plugin: str = "", overlap=False
    ):
        """`plugin` names a module whose `register` is installed as a further SGLang plugin."""
        port, nccl_port = free_ports(2)
        command = [PYTHON, "-m", "sglang.launch_server", "--model-path", model_folder()]
        command += ["--served-model-name", MODEL, "--host", "127.0.0.1", "--port", str(port)]
        command += ["--nccl-port", str(nccl_port), *ON_A_CPU, *flags]
        command += [] if overlap else ["--disable-overlap-schedule"]
        found = install_plugin(plugin, "sglang.srt.plugins", folder) if plugin else {}
        super().__init__(folder, port, command, environment(folder, {**env, **found}))

    def generate(self, text, *, headers=None, fields=None, **sampling) -> requests.Response:
        """A greedy `/generate`. `fields` go beside the text and the sampling parameters."""
        sampling = {"temperature": 0, "max_new_tokens": 4, **sampling}
        body = {"text": text, "sampling_params": sampling, **(fields or {})}
        return self.post("/generate", body, headers=headers, stream=body.get("stream", False))
