"""A step's spans: one for each traced request of a batch, or one for the step as a whole."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from sgl_otel._core.names import graph as names
from sgl_otel.dumps.records import BadRow, Skipped, StepInfo
from sgl_otel.graph.base.step import Step
from sgl_otel.graph.options import FLIGHT
from sgl_otel.graph.output.withholding import select_rows, with_requests
from sgl_otel.spans.base import LiveSpan
from sgl_otel.spans.regions import region_name, start_in_region
from sgl_otel.spans.span import start_span

MAX_ROUTINE_SPANS = 8
"""In flight mode, a batch with more traced requests gets its spans only if it is saved. Spans are
made under the GIL, and 256 of them take longer than a GPU's step."""


class StepSpans:
    """A server's step has none for an untraced request, unless that request went wrong.

    Rows are numbered as in the step's dump, which may hold only some of the batch's.
    """

    def __init__(
        self, step: Step, info: StepInfo, found: Sequence[BadRow], is_new_fault: bool
    ) -> None:
        """A new fault must show on some span, whichever request it hit."""
        self._step, self._info = step, info
        self._end_ns: int | None = step.end_ns
        self._spans: list[tuple[LiveSpan, str | None]] = []
        self._ended: list[tuple[LiveSpan, str | None]] = []
        self._ids: dict[int, tuple[str | None, str | None]] = {}
        self._has_own = False
        self._has_failed: set[LiveSpan] = set()
        self._attributes = {
            **step.attributes,
            names.MODE: info.mode,
            names.STEP_NUMBER: step.number,
            names.RANK: step.rank,
            names.KEY: step.label,
            names.ROWS: info.rows,
        }
        traced = [request.id for request in step.requests if request.context is not None]
        is_routine = step.options.mode == FLIGHT and not is_new_fault
        if is_routine and len(traced) > MAX_ROUTINE_SPANS:
            self._start_for({bad.request for bad in found})
        else:
            self._start_for(set(traced))
        if step.is_served:
            victim = found[0].request if found else None
            is_shown = any(victim in (None, request) for _, request in self._spans)
            needs_own = is_new_fault and not is_shown
        else:
            is_clean = is_routine and not found and step.error is None
            needs_own = not is_clean or region_name(step.parent) is not None
        if needs_own:
            self._start_own()

    def _start_own(self) -> None:
        step, self._has_own = self._step, True
        span = start_in_region(
            names.STEP, self._attributes, parent=step.parent, force=True, start_ns=step.start_ns
        )
        self._spans.append((span, None))

    def _start_for(self, ids: Collection[str | None]) -> None:
        step = self._step
        if not ids or not step.is_served:
            return
        info = with_requests(step, self._info)
        selection = select_rows(step, info, ())
        placed = {rows.id: rows for rows in (selection or info).requests if rows.start is not None}
        for at, request in enumerate(step.requests):
            if request.context is not None and request.id in ids and at not in self._ids:
                bounds = (rows := placed.get(request.id)) and [rows.start, rows.stop]
                own = {**self._attributes, names.REQUEST_ID: request.id, names.REQUEST_ROWS: bounds}
                span = start_span(names.STEP, own, parent=request.context, start_ns=step.start_ns)
                self._spans.append((span, request.id))
                self._ids[at] = _ids(span)

    def identify(self) -> StepInfo:
        """The step's description, with its requests and the ids of its spans."""
        requests = list(with_requests(self._step, self._info).requests)
        for at, (trace_id, span_id) in self._ids.items():
            requests[at] = replace(requests[at], trace_id=trace_id, span_id=span_id)
        steps = self._ended or self._spans
        trace_id, span_id = _ids(steps[0][0]) if len(steps) == 1 else (None, None)
        return replace(self._info, trace_id=trace_id, span_id=span_id, requests=tuple(requests))

    def report_taps(self, taps: int, lost: Sequence[Skipped]) -> None:
        for span, _ in self._spans:
            span.set({names.TAPS: taps})
            report_skipped(span, lost)

    def blame(self, found: Sequence[BadRow]) -> None:
        """Fail each span whose own rows went bad, naming the first tap at which they did."""
        for span, request in self._spans:
            own = (bad for bad in found if request is None or bad.request in (None, request))
            if (bad := next(own, None)) is not None:
                span.set(
                    {
                        names.BAD_TAP: bad.tap,
                        names.BAD_ROW: bad.row,
                        names.BAD_REQUEST: bad.request,
                        names.BAD_POSITION: bad.position,
                    }
                )
                span.fail(non_finite_message(bad, self._info), names.NON_FINITE)
                self._has_failed.add(span)

    def mark_repeat(self) -> None:
        for span in self._has_failed:
            span.set({names.DUMP_DROPPED: "repeat"})

    def drop(self, reason: str, message: str, total: int) -> None:
        for span, _ in self._spans:
            span.set({names.DUMP_DROPPED: reason, names.DUMP_DROPPED_TOTAL: total})
            if span not in self._has_failed:  # a NaN matters more than the missing file
                span.fail(message, reason)
        self.end()

    def link(self, uri: str, size: int, upload_failed: str | None = None) -> None:
        """`upload_failed` is why the URI is of the local copy."""
        link = {names.DUMP_URI: uri, names.DUMP_BYTES: size}
        for span, _ in self._spans:
            span.set({**link, names.DUMP_UPLOAD_FAILED: upload_failed})
        self.end()

    def end(self) -> None:
        error, self._step.error = self._step.error, None  # its traceback holds the model's tensors
        for span, _ in self._spans:
            if error is not None and span not in self._has_failed:
                span.fail(error)
            span.end(self._end_ns)

    def reopen(self) -> None:
        """A step that is saved after its spans have ended is linked from a child of each."""
        attributes = {names.STEP_NUMBER: self._step.number, names.RANK: self._step.rank}
        ended, self._spans = self._spans, []
        self._start_for({request.id for request in self._step.requests})
        if not (self._step.is_served or self._has_own):
            self._start_own()
        self.end()
        self._ended, self._end_ns = ended + self._spans, None
        self._spans = [
            (start_span(names.SAVE, attributes, parent=span.context), request)
            for span, request in self._ended
        ]


def report_skipped(span: LiveSpan, skipped: Sequence[Skipped]) -> None:
    if skipped:
        span.set({names.TAPS_SKIPPED: len(skipped)})
        span.fail(skipped_message(skipped), names.TAPS_LOST)


def skipped_message(skipped: Sequence[Skipped]) -> str:
    others = f", nor were {len(skipped) - 1} more" if len(skipped) > 1 else ""
    return f"tap {skipped[0].key!r} was not saved{others} ({skipped[0].reason})"


def non_finite_message(bad: BadRow, info: StepInfo) -> str:
    row = "" if bad.row is None else f", row {bad.row}"
    request = "" if bad.request is None else f", request {bad.request!r}"
    position = "" if bad.position is None else f", position {bad.position}"
    where = f"{bad.tap!r}{row}, step {info.step}, rank {info.rank}{request}{position}"
    return f"NaN or Inf first at {where}"


def _ids(span: LiveSpan) -> tuple[str | None, str | None]:
    return (span.trace_id, span.span_id) if span.get_span_context().is_valid else (None, None)
