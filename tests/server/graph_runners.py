"""What the two test plugins that build SGLang's graph runners on a machine with no GPU share.

A request picks its runners by the start of its id, so one server can run a batch both ways.
"""

import torch
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

MODEL_RUNNER = "sglang.srt.model_executor.model_runner.ModelRunner"
LONGEST = 64


def register_runners(prefix, build):
    """`build(model_runner, config)` returns the prefill runner, or None, and the decode runner."""
    runners = {}

    def build_runners(_, model_runner, *args, **kwargs):
        from sglang.srt.model_executor.graph_shared_output import GraphSharedOutput
        from sglang.srt.runtime_context import get_exec

        fix_attention_shapes(model_runner.attn_backend)
        config = get_exec().graph.cuda_graph_config
        config.decode.bs, config.decode.max_bs, config.decode.backend = [4], 4, "full"
        model_runner.graph_shared_output = GraphSharedOutput.create_for_model_runner(model_runner)
        runners[prefix] = build(model_runner, config)

    def pick_runners(model_runner, batch, *_):
        chosen = runners.get(batch.rids[0].split("-")[0], (None, None))
        model_runner.prefill_cuda_graph_runner, model_runner.decode_cuda_graph_runner = chosen

    HookRegistry.register(f"{MODEL_RUNNER}.init_cuda_graphs", build_runners, HookType.AFTER)
    HookRegistry.register(f"{MODEL_RUNNER}._forward_raw", pick_runners, HookType.BEFORE)


def fix_attention_shapes(backend):
    """The torch backend's decode attention reads lengths on the host, which no graph can hold."""

    def attend(query, output, keys, values, slots, requests, lengths, *_, scaling, **__):
        visible = torch.arange(LONGEST, device=lengths.device) < lengths[:, None]
        tokens = slots[requests, :LONGEST] * visible  # stale entries may be another request's
        attended = torch.nn.functional.scaled_dot_product_attention(
            query[:, :, None],
            keys[tokens].transpose(1, 2),
            values[tokens].transpose(1, 2),
            attn_mask=visible[:, None, None],
            scale=scaling,
            enable_gqa=True,
        )
        output.copy_(attended[:, :, 0])

    kind = type(backend)
    kind._run_sdpa_forward_decode = staticmethod(attend)
    kind.init_cuda_graph_state = kind.init_cpu_graph_state = lambda *_: None
    kind.init_forward_metadata_capture_cpu_graph = lambda *_: None
    kind.get_cuda_graph_seq_len_fill_value = kind.get_cpu_graph_seq_len_fill_value = lambda _: 1
