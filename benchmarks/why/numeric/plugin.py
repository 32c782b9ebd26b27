"""Plants the fault that the file NUMERIC_FAULT names, in a running SGLang or vLLM."""

import functools
import json
import os
import sys
from pathlib import Path

from benchmarks.why.numeric.faults import ATTENTION, Planted

_planted: Planted | None = None


def register():
    if "sglang" in sys.modules:
        from sglang.srt.plugins.hook_registry import HookRegistry, HookType

        runner = "sglang.srt.model_executor.model_runner.ModelRunner"
        HookRegistry.register(f"{runner}.forward", _sglang_step, HookType.BEFORE)
        sampler = "sglang.srt.layers.sampler.Sampler.forward"
        HookRegistry.register(sampler, _sglang_sample, HookType.BEFORE)


def _step(model, is_decode: bool) -> Planted:
    global _planted
    _planted = _planted or Planted(model)
    _planted.step = _planted.step + 1 if is_decode else 0
    _planted.switch(*json.loads(Path(os.environ["NUMERIC_FAULT"]).read_text()))
    return _planted


def _sglang_step(runner, batch, *_, **__):
    planted = _step(runner.model, batch.forward_mode.is_decode())
    planted.values = runner.token_to_kv_pool.get_value_buffer


def _sglang_sample(_, output, *__, **___):
    output.next_token_logits = _planted.before_sampling(output.next_token_logits)


def __getattr__(name: str):
    if name != "Worker":
        raise AttributeError(name)
    return _vllm_worker()


@functools.cache
def _vllm_worker():
    import vllm_on_cpu
    from vllm.v1.worker.gpu.sample.sampler import Sampler

    def values(layer):
        cache = _planted.block(layer, ATTENTION).attn.kv_cache
        return cache.view(*cache.shape[:2], 2, cache.shape[2], -1)[:, :, 1]

    class Worker(vllm_on_cpu.Worker):
        def execute_model(self, scheduled):
            if sizes := scheduled.num_scheduled_tokens.values():
                _step(self.get_model(), max(sizes) == 1).values = values
            return super().execute_model(scheduled)

    def sample(sampler, logits, *args, original=Sampler.__call__):
        return original(sampler, _planted.before_sampling(logits) if _planted else logits, *args)

    Sampler.__call__ = sample
    return Worker
