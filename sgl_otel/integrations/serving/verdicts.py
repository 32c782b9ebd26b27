"""Checks a request's output against its schema, on a thread of its own, and then ends its spans."""

import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait

from sgl_otel._core.guard import contained
from sgl_otel._core.names import grammar as names
from sgl_otel.integrations.serving import process
from sgl_otel.integrations.serving.outputs import Prompt
from sgl_otel.spans.span import RecordingSpan, Span
from sgl_otel.spans.validity import record_validity

MAX_WAIT_NS = 10 * 10**9
"""A request that has waited longer for its turn is not checked, which bounds the queue."""

_checker = ThreadPoolExecutor(1, thread_name_prefix="sgl-otel-verdicts")
_pending: set[Future[None]] = set()


def check_and_end(spans: Sequence[Span], prompts: Sequence[Prompt]) -> None:
    """Returns at once. The first span gets the verdict, and all keep this moment as their end."""
    try:
        future = _checker.submit(_run, spans, prompts, time.time_ns())
    except RuntimeError:  # The interpreter is exiting, and starts no more work on threads.
        _run(spans, prompts, time.time_ns())
    else:
        _pending.add(future)
        future.add_done_callback(_pending.discard)


def on_flush(seconds: float) -> int:
    return len(wait(_pending.copy(), seconds).not_done)


def _run(spans: Sequence[Span], prompts: Sequence[Prompt], end_ns: int) -> None:
    if time.time_ns() - end_ns > MAX_WAIT_NS:
        spans[0].set({names.OUTPUT_UNCHECKED: "busy"})
    elif isinstance(spans[0], RecordingSpan):
        _check(spans[0], prompts)
    for span in spans:
        span.end(end_ns)


@contained
def _check(span: RecordingSpan, prompts: Sequence[Prompt]) -> None:
    """Stops at the first choice that is not known to be valid, and describes that one."""
    span.wants_content &= process.options.prompts
    found, before = span.body.attributes, 0
    for prompt in prompts:
        choices = prompt.in_order()
        if (constraint := prompt.constraint) is not None:
            found.pop(names.OUTPUT_VALID, None)
            constraint.list_ignored(span)
            if not choices or any(each.finish_reason in (None, "abort") for each in choices):
                span.set({names.OUTPUT_UNCHECKED: "aborted"})
                return
            answers = [(constraint.answer(each), each.finish_reason) for each in choices]
            record_validity(span, constraint.schema, answers)
            if isinstance(index := found.get(names.INVALID_INDEX), int):
                span.set({names.INVALID_INDEX: before + index})
            if not found.get(names.OUTPUT_VALID):
                return
        before += len(choices)
