"""Turns dumps on in the process that runs a server's model, and taps that model."""

from sgl_otel._core.errors import Error
from sgl_otel._core.guard import contained, warn_once
from sgl_otel.integrations.serving import process

is_on = False


@contained
def turn_on() -> None:
    """Importing `graph` starts a run of dumps, so only a model's own process calls this."""
    global is_on
    try:
        from sgl_otel.graph import batch, gdebug
    except Error as error:
        warn_once("server dumps", f"tensors are not dumped: {error}")
    else:
        batch.explicit_only()
        is_on = gdebug.enabled()


@contained
def watch(model: object) -> None:
    """Tap the modules that `SGLANG_GRAPH_DEBUG_MODULES` names, or flight mode's default ones."""
    from sgl_otel.graph import batch, gdebug

    watches: list[tuple[str, ...]] = [(pattern,) for pattern in process.options.modules]
    for patterns in watches or ([()] if batch.is_flight_mode() else []):
        try:
            gdebug.watch(model, *patterns)
        except Error as error:
            warn_once(f"modules {patterns}", f"SGLANG_GRAPH_DEBUG_MODULES: {error}")


def save_before_crash() -> None:
    if is_on:
        from sgl_otel.graph import batch

        batch.save_before_crash()
