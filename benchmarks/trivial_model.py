"""A plugin for either server that replaces the model by one which always says "1", at no cost."""

import importlib.util

ONE = 33
"""The token "1", which also satisfies an integer schema."""


def register() -> None:
    if importlib.util.find_spec("sglang"):
        from sglang.srt.plugins.hook_registry import HookRegistry, HookType

        target = "sglang.srt.managers.tp_worker.TpModelWorker.forward_batch_generation"
        HookRegistry.register(target, _sglang_step, HookType.REPLACE)
    else:
        from vllm.v1.worker.worker_base import WorkerWrapperBase

        WorkerWrapperBase.execute_model = _vllm_execute
        WorkerWrapperBase.sample_tokens = _vllm_sample


def _sglang_step(worker, batch, *_, **__):
    import torch
    from sglang.srt.layers.logits_processor import LogitsProcessorOutput
    from sglang.srt.managers.utils import GenerationBatchResult

    tokens = torch.full((len(batch.reqs),), ONE)
    return GenerationBatchResult(LogitsProcessorOutput(None), next_token_ids=tokens)


def _vllm_execute(worker, scheduled):
    worker.running = list(scheduled.num_scheduled_tokens)
    return None if worker.running else _vllm_sample(worker, None)


def _vllm_sample(worker, _):
    from vllm.v1.outputs import ModelRunnerOutput

    ids = worker.running
    return ModelRunnerOutput(
        req_ids=ids,
        sampled_token_ids=[[ONE] for _ in ids],
    )
