"""The places where faults are planted. Each answers a batch of prompts inside a named region."""

import json
import time
import warnings
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch
import transformers

import sgl_otel
from benchmarks.why.numeric.faults import Planted
from sgl_otel.dumps.fingerprint import find_blocks
from sgl_otel.graph import gdebug
from tests.support.sglang_server import Server
from tests.support.vllm_server import VllmServer

TOKENS = 32
PLUGIN = "benchmarks.why.numeric.plugin"
FLIGHT = {
    "SGL_OTEL": "1",
    "SGL_OTEL_SERVER_PROMPTS": "1",
    "SGLANG_GRAPH_DEBUG": "1",
    "SGLANG_GRAPH_DEBUG_MODE": "flight",
}
TWO_RANKS = {"SGLANG_CPU_OMP_THREADS_BIND": "0|1", "SGLANG_NCCL_SO_PATH": "none"}
CHECKPOINTS = {
    "smollm2": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "gpt2": "openai-community/gpt2",
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
    "random-moe": "openai-community/gpt2",  # for its tokenizer
}
RANDOM_MOE = {"hidden_size": 128, "num_hidden_layers": 6, "initializer_range": 0.08}
RANDOM_MOE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
RANDOM_MOE |= {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
"""A hard case: a rerouted token loses half its MLP, and nothing damps that in later layers."""


class Served:
    """SmolLM2-135M in bfloat16, with prompts cut into chunks of 48 tokens."""

    layers, features = 30, frozenset({"rope"})

    def __init__(self, name: str, folder: Path) -> None:
        self._switch, self._salt = folder / "fault.json", 0
        self.plant(None, 0)
        env = {**FLIGHT, "NUMERIC_FAULT": str(self._switch), "SGL_OTEL_DIR": str(folder / "data")}
        if name == "vllm":
            flags = "--worker-cls", f"{PLUGIN}.Worker", "--max-num-batched-tokens", "48"
            self.server = VllmServer(folder, *flags, env=env, plugin=PLUGIN)
        else:
            has_two = name == "sglang-tp2"
            flags = "--chunked-prefill-size", "48", "--tp-size", str(1 + has_two)
            env |= TWO_RANKS if has_two else {}
            self.server = Server(folder, *flags, env=env, plugin=PLUGIN, overlap=has_two)

    def __enter__(self):
        try:
            self.server.wait()
        except BaseException:
            self.server.__exit__()
            raise

    def __exit__(self, *_) -> None:
        time.sleep(3)  # its workers write the last fingerprint on a thread of their own
        self.server.__exit__()

    def plant(self, name: str | None, layer: int) -> None:
        self._switch.write_text(json.dumps([name, layer]))
        self._salt += 1  # so that nothing that a fault has touched is found in the cache

    def answer(self, region: str, prompts: list[str], sampling: dict) -> None:
        body = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "prompt": prompts}
        body |= {"max_tokens": TOKENS, "ignore_eos": True, "cache_salt": str(self._salt)}
        headers = {"x-sgl-region": region}
        reply = self.server.post("/v1/completions", body | sampling, headers=headers)
        assert reply.ok, reply.text


class InProcess:
    def __init__(self, name: str, folder: Path) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        warnings.simplefilter("ignore", FutureWarning)
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(
            CHECKPOINTS[name], padding_side="left"
        )
        self._tokenizer.pad_token = self._tokenizer.eos_token
        checkpoint = CHECKPOINTS[name]
        if name == "random-moe":
            checkpoint, size = folder / "checkpoint", len(self._tokenizer)
            config = transformers.AutoConfig.for_model("qwen3_moe", vocab_size=size, **RANDOM_MOE)
            random = transformers.AutoModelForCausalLM.from_config(config)
            random.bfloat16().save_pretrained(checkpoint)
        model = self.model = transformers.AutoModelForCausalLM.from_pretrained(
            checkpoint, dtype=torch.bfloat16, experts_implementation="eager"
        ).requires_grad_(False)
        self._planted = planted = Planted(model)
        self.layers = planted.layers
        self.features = {"gpt2": set(), "smollm2": {"rope"}}.get(name, {"rope", "experts"})
        model.register_forward_pre_hook(self._note_step, with_kwargs=True)

        def with_fault(*args, **kwargs):
            found = type(model)._get_logits_processor(model, *args, **kwargs)
            found.insert(min(len(found), 1), lambda _, logits: planted.before_sampling(logits))
            return found

        model._get_logits_processor = with_fault
        sgl_otel.configure(directory=folder / "data", endpoint="")

    def __enter__(self):
        pass

    def __exit__(self, *_) -> None:
        gdebug.disable()
        sgl_otel.shutdown()

    def _note_step(self, _, args, kwargs) -> None:
        planted, cache = self._planted, kwargs.get("cache") or kwargs.get("past_key_values")
        planted.step = planted.step + 1 if kwargs["input_ids"].shape[1] == 1 else 0
        planted.values = lambda layer: cache.layers[layer].values

    def plant(self, name: str | None, layer: int) -> None:
        self._planted.switch(name, layer)

    def answer(self, region: str, prompts: list[str], sampling: dict) -> None:
        gdebug.enable(mode="flight")
        with sgl_otel.region(region):
            self._generate(prompts, sampling)
        sgl_otel.flush(60)

    def dump(self, folder: Path, prompts: list[str]) -> Path:
        """The same greedy answer with full taps."""
        gdebug.enable(mode="full", directory=folder, wait=True)
        blocks = find_blocks(self.model.named_modules())
        taps = [*(block.path for block in blocks), "lm_head"]
        with gdebug.watch(self.model, *taps, inputs=False):
            self._generate(prompts, {"temperature": 0})
        gdebug.disable()
        return folder

    def _generate(self, prompts: list[str], sampling: dict) -> None:
        options = {"top_k": 0, **sampling, "do_sample": bool(sampling["temperature"])}
        options.pop("frequency_penalty", None)
        with products_in_float32():
            self.model.generate(
                **self._tokenizer(prompts, padding=True, return_tensors="pt"),
                max_new_tokens=TOKENS,
                min_new_tokens=TOKENS,
                **options,
            )


@contextmanager
def products_in_float32():
    """Sums in float32 and rounds once, as bfloat16 kernels do, but far faster on a CPU."""
    linear, addmm = torch.nn.functional.linear, torch.addmm

    def wide_linear(x, weight, bias=None):
        if x.numel() < 4 * x.shape[-1]:
            return linear(x, weight, bias)
        return linear(x.float(), weight.float(), bias if bias is None else bias.float()).to(x.dtype)

    def wide_addmm(bias, x, weight):
        return addmm(bias.float(), x.float(), weight.float()).to(x.dtype)

    with (
        mock.patch("torch.nn.functional.linear", wide_linear),
        mock.patch("torch.addmm", wide_addmm),
    ):
        yield
