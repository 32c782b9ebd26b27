"""The thread that finishes requests off their path, and its check of an output against a schema."""

import os
import threading
import time
from collections.abc import Sequence
from queue import SimpleQueue
from typing import Protocol

from sgl_otel._core.guard import contained
from sgl_otel._core.names import grammar as names
from sgl_otel.integrations.serving.outputs import EnginePrompt
from sgl_otel.spans.span import RecordingSpan
from sgl_otel.spans.validity import record_validity

MAX_WAIT_NS = 10 * 10**9
"""A request that has waited longer is not checked against its schema, which bounds the queue."""

_GATHER_SECONDS = 0.1
"""A busy server's requests are finished in batches, which costs far less than a wake-up each."""
_MAX_BATCH = 64


class Job(Protocol):
    """A request that ended at `end_ns`. Neither method raises."""

    def check(self, end_ns: int, *, is_late: bool) -> None: ...

    def end(self, end_ns: int) -> None: ...


class _RequestQueue:
    def __init__(self) -> None:
        self.jobs: SimpleQueue[tuple[Job, int]] = SimpleQueue()
        self.submitted = self.done = 0
        self.progress = threading.Condition()
        self.hurry = threading.Event()
        threading.Thread(target=self._run, name="sgl-otel-verdicts", daemon=True).start()

    def _run(self) -> None:
        while True:
            count = min(self.jobs.qsize() or 1, _MAX_BATCH)
            _finish([self.jobs.get() for _ in range(count)])
            with self.progress:
                self.done += count
                self.progress.notify_all()
            if self.jobs.qsize() < _MAX_BATCH:
                self.hurry.wait(_GATHER_SECONDS)
                self.hurry.clear()


def _finish(batch: list[tuple[Job, int]]) -> None:
    """Each write hands the GIL to the event loop, so all the checks run before the first."""
    for job, end_ns in batch:
        job.check(end_ns, is_late=time.time_ns() - end_ns > MAX_WAIT_NS)
    for job, end_ns in batch:
        job.end(end_ns)


_checkers: list[_RequestQueue] = []
os.register_at_fork(after_in_child=_checkers.clear)


def submit(job: Job) -> None:
    """Returns at once."""
    try:
        if not _checkers:
            _checkers.append(_RequestQueue())
    except RuntimeError:  # The interpreter is exiting, and starts no more threads.
        _finish([(job, time.time_ns())])
    else:
        _checkers[0].submitted += 1
        _checkers[0].jobs.put((job, time.time_ns()))


def on_flush(seconds: float) -> int:
    if not _checkers:
        return 0
    checker = _checkers[0]
    wanted = checker.submitted
    checker.hurry.set()
    with checker.progress:
        checker.progress.wait_for(lambda: checker.done >= wanted, seconds)
    return max(0, wanted - checker.done)


@contained
def check_schemas(
    span: RecordingSpan, prompts: Sequence[EnginePrompt], with_content: bool, *, is_late: bool
) -> None:
    """Stops at the first sample that is not known to be valid, and describes that one."""
    shows_errors, span.wants_content = span.wants_content, with_content
    try:
        before = 0
        for prompt in prompts:
            if not _meets_schema(span, prompt, before, is_late):
                return
            before += len(prompt.samples)
    finally:
        span.wants_content = shows_errors


def _meets_schema(span: RecordingSpan, prompt: EnginePrompt, before: int, is_late: bool) -> bool:
    if (constraint := prompt.constraint()) is None:
        return True
    found, samples = span.body.attributes, prompt.in_order()
    found.pop(names.OUTPUT_VALID, None)
    if is_late:
        span.set({names.OUTPUT_UNCHECKED: "busy"})
        return False
    constraint.list_ignored(span)
    if not samples or any(each.finish_reason in (None, "abort") for each in samples):
        span.set({names.OUTPUT_UNCHECKED: "aborted"})
        return False
    answers = [(constraint.answer(each), each.finish_reason) for each in samples]
    record_validity(span, constraint.schema, answers)
    if isinstance(index := found.get(names.INVALID_INDEX), int):
        samples[index].is_valid = False
        span.set({names.INVALID_INDEX: before + index})
    if not found.get(names.OUTPUT_VALID):
        return False
    for sample in samples:
        sample.is_valid = True
    return True
