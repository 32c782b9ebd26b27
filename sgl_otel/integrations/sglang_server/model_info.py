"""Records which checkpoint the server runs, and how it is split over ranks."""

from typing import Any


def describe(runner: Any) -> None:
    from sglang.srt.runtime_context import get_parallel

    from sgl_otel.graph.taps.description import describe_served

    config, parallel = runner.model_config, get_parallel()
    describe_served(
        runner.model,
        config.hf_text_config,
        engine="sglang",
        checkpoint=config.model_path,
        revision=config.revision,
        dtype=config.dtype,
        ranks=parallel.tp_size,
        stages=parallel.pp_size,
        attention_groups=parallel.tp_size // parallel.attn_tp_size,
        quantization=config.quantization,
        kv_cache_dtype=str(runner.kv_cache_dtype).removeprefix("torch."),
    )
