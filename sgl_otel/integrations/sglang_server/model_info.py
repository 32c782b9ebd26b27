"""Records which checkpoint the server runs, and how it is split over ranks."""

from typing import Any


def describe(runner: Any) -> None:
    from sglang.srt.runtime_context import get_parallel

    from sgl_otel.graph.taps.description import describe_served

    config = runner.model_config
    describe_served(
        runner.model,
        config.hf_text_config,
        engine="sglang",
        checkpoint=config.model_path,
        revision=config.revision,
        dtype=config.dtype,
        ranks=get_parallel().tp_size,
    )
