"""Lets vLLM's CUDA wheel serve on a CPU: pass `--worker-cls vllm_on_cpu.Worker`.

Plain PyTorch stands in for the four C++ kernels that the wheel lacks. Triton's interpreter runs
the others, except sampling and grammar masks, which take it a second a step.
"""

import torch
from vllm import _cpu_ops as ops
from vllm.v1.worker import cpu_worker  # first, since it adapts the modules below to a CPU

# isort: split
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker.cpu.structured_outputs import CPUStructuredOutputsWorker
from vllm.v1.worker.gpu import model_runner
from vllm.v1.worker.gpu.sample import sampler


def store(key, value, key_cache, value_cache, slots, *_, **__):
    size, count = key_cache.shape[2], min(len(slots), len(key))
    real = slots[:count] >= 0
    slots = slots[:count][real]
    key_cache[slots // size, :, slots % size] = key[:count][real]
    value_cache[slots // size, :, slots % size] = value[:count][real]


def attend(
    query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **_
):
    starts, size = query_start_loc.tolist(), key_cache.shape[2]
    for row, length in enumerate(seq_lens.tolist()):
        first, last = starts[row], starts[row + 1]
        if first == last or not length:
            continue
        blocks = block_table[row, : -(-length // size)].long()
        k, v = (
            c[blocks].transpose(0, 1).flatten(1, 2)[:, :length] for c in (key_cache, value_cache)
        )
        mask = torch.ones(last - first, length, dtype=torch.bool).tril(length - (last - first))
        output[first:last] = torch.nn.functional.scaled_dot_product_attention(
            query[first:last].transpose(0, 1), k, v, mask, scale=scale, enable_gqa=True
        ).transpose(0, 1)


def sample(logits, requests, temperatures, *_, **__):
    """The logits are already divided by the temperature. Seeds are not honoured."""
    noise = -torch.empty(logits.shape).exponential_().clamp(min=1e-20).log()
    return (logits + noise * (temperatures[requests] > 0)[:, None]).argmax(-1)


ops.cpu_attn_reshape_and_cache = store
ops.cpu_attention_with_kv_cache = attend
ops.cpu_attn_get_scheduler_metadata = lambda **_: None
torch.ops._C.init_cpu_memory_env = lambda nodes: None
sampler.gumbel_sample = sample
topk_topp_sampler.HAS_TRITON = False  # The interpreter fails on this kernel. vLLM has it in torch.
model_runner.StructuredOutputsWorker = CPUStructuredOutputsWorker


class Worker(cpu_worker.CPUWorker):
    pass
