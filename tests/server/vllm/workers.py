"""vLLM workers for tests, which plant faults, or do on a CPU what its CPU platform turns off."""

import contextlib
from types import SimpleNamespace

import torch
import vllm_on_cpu
from vllm import _cpu_ops as ops
from vllm.compilation import cuda_graph
from vllm.config import CompilationMode, CUDAGraphMode
from vllm.platforms import current_platform
from vllm.v1.worker.gpu import cudagraph_utils
from vllm.v1.worker.workspace import init_workspace_manager

from tests.support import cuda
from tests.support.cuda import kernels

LONGEST = 64
GRAPH_WRAPPER = "vllm.compilation.cuda_graph.CUDAGraphWrapper"


class FaultyWorker(vllm_on_cpu.Worker):
    """Damages a weight of layer 1 during each step of a request whose id asks for it."""

    def execute_model(self, scheduled):
        ids = " ".join(scheduled.num_scheduled_tokens)
        weight = self.get_model().get_submodule("model.layers.1.mlp.down_proj").weight.data
        healthy = weight.clone()
        if "damaged" in ids:
            weight[:64] *= 2
        if "poisoned" in ids:
            weight[0, 0] = torch.nan
        try:
            return super().execute_model(scheduled)
        finally:
            weight.copy_(healthy)


class GraphWorker(vllm_on_cpu.Worker):
    """Runs vLLM's own graph capture and replay over the strict CUDA double, once asked to."""

    def load_model(self, *args, **kwargs):
        cuda.install(unified=True)
        platform = type(current_platform)
        platform.graph_pool_handle = staticmethod(torch.cuda.graph_pool_handle)
        platform.get_static_graph_wrapper_cls = staticmethod(lambda: GRAPH_WRAPPER)
        cudagraph_utils.current_stream = cuda_graph.current_stream = torch.cuda.current_stream
        ops.cpu_attn_reshape_and_cache, ops.cpu_attention_with_kv_cache = store, attend
        super().load_model(*args, **kwargs)
        torch.ops._C.weak_ref_tensor = lambda tensor: tensor
        self.get_model().to("cuda")
        kernels.PYTHON_NAMESPACES.add("vllm")

    def capture_graphs(self):
        """Full graphs for decoding, and for prefills, a graph between each two attentions."""
        runner, config = self.model_runner, self.vllm_config.compilation_config
        config.cudagraph_mode = CUDAGraphMode.FULL_AND_PIECEWISE
        config.decode_cudagraph_capture_request_sizes = [1, 4]
        config.prefill_cudagraph_capture_token_sizes = [32]
        config.max_cudagraph_capture_size = 32
        cudagraph_utils.graph_capture = on_a_side_stream
        runner.cudagraph_manager = cudagraph_utils.ModelCudaGraphManager(
            self.vllm_config, self.device, config.cudagraph_mode, {1: runner.max_num_reqs}
        )
        init_workspace_manager(self.device)
        runner.capture_model()


class PiecewiseWorker(GraphWorker):
    """Compiles as on a GPU: with vLLM's own backend, which splits the model at each attention."""

    def load_model(self, *args, **kwargs):
        config = self.vllm_config.compilation_config
        config.mode = CompilationMode.VLLM_COMPILE
        config.cudagraph_mode = CUDAGraphMode.FULL_AND_PIECEWISE  # to wrap each piece
        config.splitting_ops, config.compile_sizes = list(config._attention_ops), []
        torch.cuda.get_rng_state = torch.cuda.set_rng_state = lambda *_: None  # Dynamo calls them.
        super().load_model(*args, **kwargs)


@contextlib.contextmanager
def on_a_side_stream(*_):
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        yield SimpleNamespace(stream=stream)


def store(key, value, key_cache, value_cache, slots, *_, **__):
    """With fixed shapes. Padding goes to block 0, which vLLM gives to no request."""
    slots, size = slots[: len(key)].clamp(min=0), key_cache.shape[2]
    key_cache[slots // size, :, slots % size] = key[: len(slots)]
    value_cache[slots // size, :, slots % size] = value[: len(slots)]


def attend(query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, **given):
    """With fixed shapes: each row sees the first `LONGEST` places of its request's cache."""
    rows, ends = torch.arange(len(query)), query_start_loc[1:]
    request = (rows[:, None] >= ends).sum(1).clamp(max=len(ends) - 1)
    position = (seq_lens[request] - ends[request] + rows).clamp(min=0)
    blocks = given["block_table"][request, : LONGEST // key_cache.shape[2]].long()
    visible = (torch.arange(LONGEST) <= position[:, None])[:, None, None]
    keys, values = (  # A capture leaves NaN in block 0, which a mask alone would let through.
        cache[blocks].transpose(1, 2).flatten(2, 3).where(visible.mT, 0)
        for cache in (key_cache, value_cache)
    )
    attended = torch.nn.functional.scaled_dot_product_attention(
        query[:, :, None], keys, values, visible, scale=scale, enable_gqa=True
    )
    output.copy_(attended[:, :, 0])
