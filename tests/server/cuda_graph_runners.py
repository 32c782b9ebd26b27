"""An SGLang plugin for tests: the scheduler runs its model on the strict CUDA double.

Its streams, pinned buffers and CUDA graph runners are then those it uses on a GPU, while its layers
keep their plain torch kernels. Requests named `graph-...` run in the graphs.
"""

import sys
from types import SimpleNamespace

import torch
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from tests.server.graph_runners import MODEL_RUNNER, register_runners
from tests.support import cuda
from tests.support.cuda import api
from tests.support.cuda.memory import weak_reference

WEAK_REFERENCES = "sglang.srt.model_executor.runner_backend_utils.weak_ref_tensor"
TRITON_KERNELS = {
    "activation.softcap.cast_to_float32_logits": lambda logits, out: out.copy_(logits),
    "memory.small_copy.try_small_copy": lambda *_: False,
}


def register():
    register_runners("graph", build)
    HookRegistry.register(f"{MODEL_RUNNER}.__init__", move_to_cuda, HookType.BEFORE)
    HookRegistry.register(f"{MODEL_RUNNER}._forward_raw", damage_kv_cache, HookType.BEFORE)
    for name, replacement in TRITON_KERNELS.items():
        HookRegistry.register(f"sglang.kernels.ops.{name}", replacement, HookType.REPLACE)


def move_to_cuda(*_, **__):
    """By now SGLang has chosen its CPU kernels, and its process groups are gloo's."""
    from sglang.srt.platforms import current_platform
    from sglang.srt.runtime_context import get_context

    assert torch.distributed.is_initialized()
    cuda.install()
    torch.version.cuda = None  # or modules imported from now on would want CUDA-only kernels
    vars(torch.cpu).update(api.REPLACEMENTS)  # where SGLang has already chosen its device module
    type(current_platform).is_pin_memory_available = lambda _, device=None: str(device) != "cpu"
    sys.modules[WEAK_REFERENCES] = SimpleNamespace(weak_ref_tensors=weak_reference)
    get_context().override("tests", device="cuda")


def build(model_runner, config):
    from sglang.srt.model_executor.runner import DecodeCudaGraphRunner, PrefillCudaGraphRunner

    config.decode.bs = [1, 4]
    config.prefill.bs, config.prefill.max_bs, config.prefill.backend = [8, 32], 32, "breakable"
    (
        model_runner.attention_layers,
        model_runner.moe_layers,
        model_runner.moe_fusions,
        model_runner.dsa_indexers,
        model_runner.mha_companion_layers,
    ) = model_runner.get_cuda_graph_layers(model_runner.model.model)
    return PrefillCudaGraphRunner(model_runner), DecodeCudaGraphRunner(model_runner)


def damage_kv_cache(model_runner, batch, *_):
    """A request whose id ends in `nan@N` finds NaN in layer 1's cache when it is at position N."""
    for row, rid in enumerate(batch.rids):
        if rid.endswith(f"nan@{int(batch.seq_lens_cpu[row]) - 1}"):
            slots = model_runner.req_to_token_pool.req_to_token[batch.req_pool_indices[row, None]]
            values = model_runner.token_to_kv_pool.get_value_buffer(1)
            values.index_fill_(0, slots[:, 1].long(), torch.nan)
