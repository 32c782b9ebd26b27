"""Turns dumps on in the process that runs a server's model, and taps that model."""

from typing import Any

from sgl_otel._core.errors import Error
from sgl_otel._core.guard import warn_once
from sgl_otel.graph import batch
from sgl_otel.graph.taps.description import describe_served
from sgl_otel.integrations.serving import process

is_on = False


def turn_on(*_: Any, **__: Any) -> None:
    """The hook before a model is loaded. Importing `gdebug` starts a run of dumps."""
    global is_on
    process.start()
    try:
        from sgl_otel.graph import gdebug
    except Error as error:
        warn_once("server dumps", f"tensors are not dumped: {error}")
    else:
        batch.explicit_only()
        is_on = gdebug.enabled()


def watch(model: Any, config: Any, **described: Any) -> None:
    """Tap the modules that `SGLANG_GRAPH_DEBUG_MODULES` names, or flight mode's default ones.

    Args:
        config: The engine's `ModelConfig`. The fields that are read here are alike in both.
        described: The other arguments of `describe_served`.
    """
    if not is_on:
        return
    from sgl_otel.graph import gdebug

    watches: list[tuple[str, ...]] = [(pattern,) for pattern in process.options.modules]
    for patterns in watches or ([()] if batch.is_flight_mode() else []):
        try:
            gdebug.watch(model, *patterns)
        except Error as error:
            warn_once(f"modules {patterns}", f"SGLANG_GRAPH_DEBUG_MODULES: {error}")
    describe_served(
        model,
        config.hf_text_config,
        revision=config.revision,
        dtype=config.dtype,
        quantization=config.quantization,
        **described,
    )
