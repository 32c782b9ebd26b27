"""Flight mode's history of recent steps, and which faults are worth writing it for."""

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import replace

from sgl_otel._core.guard import warn_once
from sgl_otel.dumps.records import BadRow
from sgl_otel.graph.base.pool import Lease, Pool
from sgl_otel.graph.base.step import Step
from sgl_otel.graph.options import variable
from sgl_otel.graph.output.writer import CheckedStep, Writer

MAX_REPORTS = 5
"""For one tap or one type of exception, as long as their dumps exist."""
_STEPS_IN_FLIGHT = 3
_MAX_BAD_REQUESTS = 4096


class History:
    """Used by the checker thread alone."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._steps: deque[CheckedStep] = deque()
        self._held: Counter[Pool] = Counter()

    def add(self, checked: CheckedStep) -> None:
        copies, keep, short = checked.step.copies, checked.step.options.keep, False
        if any(lease.nbytes > _room(lease) for lease in copies.leases()):
            # Its tensors would push out every other step, so it keeps only its ranges.
            for data in checked.snapshot.taps:
                data.values = None
            copies.release()
        self._steps.append(checked)
        self._held.update({lease.pool: lease.nbytes for lease in copies.leases()})
        while len(self._steps) > keep:
            self._pop().step.copies.release()
        while any(self._held[lease.pool] > _room(lease) for lease in copies.leases()):
            self._pop().step.copies.release()
            short = True
        if short:
            warn_once(
                "flight recorder short",
                f"the flight recorder has room for {len(self._steps)} steps, not {keep}: "
                f"raise {variable('queue_bytes')}",
            )

    def save(self, most: int | None = None, victims: frozenset[str | None] = frozenset()) -> None:
        """Write the last `most` steps, newest first in case the process is about to die."""
        steps = [self._pop() for _ in range(len(self._steps))]
        for age, checked in enumerate(reversed(steps)):
            if most is None or age < most:
                checked.spans.reopen()
                self._writer.submit(replace(checked, victims=checked.victims | victims))
            else:
                checked.step.copies.release()

    def _pop(self) -> CheckedStep:
        checked = self._steps.popleft()
        self._held.subtract({lease.pool: lease.nbytes for lease in checked.step.copies.leases()})
        return checked


def _room(lease: Lease) -> int:
    """What the history may hold of a pool. The rest is for steps that are yet to be checked."""
    return lease.pool.size - min(_STEPS_IN_FLIGHT * lease.nbytes, lease.pool.size // 2)


class Repeats:
    """Keeps a lasting NaN from filling the disk.

    A fault is a repeat if the last step had it too, or if its request has been bad since an earlier
    step. Any fault is one once `MAX_REPORTS` like it are on disk. Deleting them starts over.
    """

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._reports: dict[str, list[tuple[int, int]]] = {}
        self._last_cause: str | None = None
        self._bad_requests: dict[str, None] = {}

    def is_repeat(self, step: Step, found: Sequence[BadRow], error: str | None) -> bool:
        """To be asked about every step, clean ones too."""
        cause = found[0].tap if found else error
        victims = {bad.request for bad in found if bad.request is not None}
        is_lasting = cause == self._last_cause or bool(
            victims and victims <= self._bad_requests.keys()
        )
        self._last_cause = cause
        if self._bad_requests:
            for request in step.requests:
                self._bad_requests.pop(request.id, None)
        self._bad_requests |= dict.fromkeys(victims)
        while len(self._bad_requests) > _MAX_BAD_REQUESTS:
            del self._bad_requests[next(iter(self._bad_requests))]
        if cause is None:
            return False
        if not self._writer.worker.pending:  # or a dump that is still to be written looks deleted
            for reports in self._reports.values():
                reports[:] = [each for each in reports if not self._writer.store.has_deleted(*each)]
        reports = self._reports.setdefault(cause, [])
        # A NaN in a KV cache shows at another tap than the one that wrote it there.
        if (is_lasting and any(self._reports.values())) or len(reports) >= MAX_REPORTS:
            return True
        reports.append((step.number, step.rank))
        return False
