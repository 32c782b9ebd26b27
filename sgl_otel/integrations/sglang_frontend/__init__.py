"""Traces SGLang's frontend language, from inside its interpreter."""

from collections.abc import Mapping
from typing import Any

from sgl_otel._core.patcher import Add, Integration, Wrap
from sgl_otel.integrations.sglang_frontend import backend_calls, programs
from sgl_otel.integrations.sglang_frontend.executors import state_of
from sgl_otel.integrations.sglang_frontend.forwarding import forward_json_schema
from sgl_otel.spans import runtime
from sgl_otel.spans.regions import check_region

__all__ = ["DISABLED", "INTEGRATION", "forward_json_schema"]

_INTERPRETER = "sglang.lang.interpreter"


def begin_debug_region(
    state: Any, name: str, attributes: Mapping[str, object] | None = None
) -> None:
    """Record this state's work from here on, until `end_debug_region()` or the program's end."""
    # The state of SGLang's dry run has no executor.
    executor_state = state_of(getattr(state, "stream_executor", None))
    if executor_state is not None and runtime.current is not None:
        check_region(name, attributes)
        executor_state.begin_region(name, attributes)


def end_debug_region(state: Any) -> None:
    """End this state's innermost region, once the work that was queued in it is done."""
    executor_state = state_of(getattr(state, "stream_executor", None))
    if executor_state is not None and runtime.current is not None:
        executor_state.end_region()


_METHODS = [
    Add(_INTERPRETER, "ProgramState.begin_debug_region", begin_debug_region),
    Add(_INTERPRETER, "ProgramState.end_debug_region", end_debug_region),
]

DISABLED = Integration("sglang", _METHODS)

INTEGRATION = Integration(
    "sglang",
    [
        *_METHODS,
        Wrap(_INTERPRETER, "run_program", programs.run_program),
        Wrap(_INTERPRETER, "run_program_batch", programs.run_batch),
        Wrap(_INTERPRETER, "StreamExecutor.submit", programs.submit),
        Wrap(_INTERPRETER, "StreamExecutor.fork", programs.fork),
        Wrap(_INTERPRETER, "StreamExecutor._thread_worker_func", programs.run_worker),
        Wrap(_INTERPRETER, "StreamExecutor._execute", programs.execute),
        Wrap(_INTERPRETER, "StreamExecutor._execute_gen", backend_calls.execute),
        Wrap(_INTERPRETER, "StreamExecutor._execute_select", backend_calls.execute),
        Wrap(_INTERPRETER, "StreamExecutor._execute_role_end", backend_calls.end_turn),
        Wrap(_INTERPRETER, "StreamExecutor._execute_separate_reasoning", backend_calls.end_turn),
        Wrap("sglang.lang.tracer", "extract_prefix_by_tracing", programs.dry_run),
        Wrap("sglang.lang.tracer", "trace_program", programs.dry_run),
        Wrap("sglang.lang.backend.runtime_endpoint", "http_request", backend_calls.send),
    ],
    distribution="sglang",
    versions=">=0.5.2",
)
