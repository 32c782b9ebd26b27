"""The real vLLM server on a CPU and on loopback, from the environment in tests/envs/vllm*."""

import json
import re
import shutil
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

PYTHON = ROOT / ".venvs/vllm/bin/python"
ON_A_CPU = [
    *("--dtype", "bfloat16", "--max-model-len", "512", "--max-num-seqs", "8"),
    *("--max-num-batched-tokens", "512", "--kv-cache-memory-bytes", "200000000"),
    *("--block-size", "32", "--worker-cls", "vllm_on_cpu.Worker"),
    *("--kernel-config", '{"enable_jit_warmup": false}', "--enforce-eager"),
]


def two_layers(folder: Path) -> Path:
    """The model's first two layers, for tests that do not read the output.

    vLLM refuses a checkpoint with more layers than its configuration, so this writes a new one.
    """
    from safetensors.torch import load_file, save_file

    whole, cut = Path(model_folder()), folder / "two-layers"
    shutil.copytree(whole, cut, ignore=shutil.ignore_patterns("*.safetensors"))
    config = json.loads((whole / "config.json").read_text())
    (cut / "config.json").write_text(json.dumps({**config, "num_hidden_layers": 2}))
    weights = load_file(whole / "model.safetensors")
    kept = {k: v for k, v in weights.items() if not re.search(r"layers\.(?![01]\.)", k)}
    save_file(kept, cut / "model.safetensors")
    return cut


def environment(folder: Path, variables: Mapping[str, str]) -> dict[str, str]:
    # vLLM inspects a model's class in a subprocess, for ten seconds, and caches what it finds.
    (inspected := PYTHON.parents[1] / "modelinfos").mkdir(exist_ok=True)
    (folder / "cache").mkdir(parents=True, exist_ok=True)
    (folder / "cache" / "modelinfos").symlink_to(inspected)
    return {
        **clean_environment(),
        # Without these four, vLLM reports usage and looks for an outward-facing address.
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_LOOPBACK_IP": "127.0.0.1",
        # Triton's interpreter runs the kernels of the production `GPUModelRunner`.
        "VLLM_TARGET_DEVICE": "cpu",
        "TRITON_INTERPRET": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_CACHE_ROOT": str(folder / "cache"),
        "VLLM_CONFIG_ROOT": str(folder / "config"),
        **variables,
    }


class VllmServer(ModelServer):
    ready = "Application startup complete"

    def __init__(
        self, folder: Path, *flags: str, env: Mapping[str, str], plugin: str = "", model=None
    ):
        """`plugin` names a module whose `register` is installed as a further vLLM plugin."""
        (port,) = free_ports(1)
        command = [PYTHON.with_name("vllm"), "serve", model or model_folder()]
        command += ["--served-model-name", MODEL]
        command += ["--host", "127.0.0.1", "--port", str(port), *ON_A_CPU, *flags]
        found = install_plugin(plugin, "vllm.general_plugins", folder) if plugin else {}
        super().__init__(folder, port, command, environment(folder, {**env, **found}))

    def complete(self, prompt, *, headers=None, **fields) -> requests.Response:
        """A greedy `/v1/completions`."""
        body = {"model": MODEL, "prompt": prompt, "temperature": 0, "max_tokens": 3, **fields}
        return self.post("/v1/completions", body, headers=headers, stream=body.get("stream", False))
