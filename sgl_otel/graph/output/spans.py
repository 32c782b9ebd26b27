"""A step's spans: one for the step, or one for each traced request of a batch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from sgl_otel._core.names import graph as names
from sgl_otel.dumps.records import RequestRows, Skipped, StepInfo
from sgl_otel.graph.output.snapshot import BadRows
from sgl_otel.graph.output.upload import Link
from sgl_otel.graph.step.job import Job, Request
from sgl_otel.spans.base import Span
from sgl_otel.spans.regions import start_in_region
from sgl_otel.spans.span import start_span


class Report:
    def __init__(self, job: Job) -> None:
        self._end_ns: int | None = job.end_ns
        self._spans: list[tuple[Span, RequestRows | None]] = []
        attributes = {
            **job.attributes,
            names.MODE: job.frame.mode,
            names.STEP_NUMBER: job.number,
            names.RANK: job.rank,
            names.KEY: job.label,
            names.ROWS: job.rows,
        }
        requests = []
        for request, start, stop in _row_ranges(job.requests):
            if request.context is None:
                requests.append(RequestRows(request.id, start, stop))
                continue
            span = start_span(names.STEP, attributes, parent=request.context, start_ns=job.start_ns)
            bounds = None if start is None else [start, stop]
            span.set({names.REQUEST_ID: request.id, names.REQUEST_ROWS: bounds})
            requests.append(RequestRows(request.id, start, stop, *_ids(span)))
            self._spans.append((span, requests[-1]))
        if not self._spans:
            span = start_in_region(
                names.STEP, attributes, parent=job.parent, force=True, start_ns=job.start_ns
            )
            self._spans.append((span, None))
        self.requests = tuple(requests)
        self.ids = _ids(self._spans[0][0]) if len(self._spans) == 1 else (None, None)
        self._error = job.error

    def describe(self, mode: str, taps: int, skipped: Sequence[Skipped]) -> None:
        for span, _ in self._spans:
            span.set({names.MODE: mode, names.TAPS: taps})
            report_skipped(span, skipped)

    def blame(self, bad: Sequence[BadRows], info: StepInfo) -> None:
        """Fail each span whose own rows went bad, naming the first tap at which they did."""
        for span, request in self._spans:
            for found in bad:
                own = info.request_rows(found.tap, request.id) if request else None
                rows = [row for row in found.rows if own is None or row in own]
                if rows or own is None:
                    span.set({names.BAD_TAP: found.tap.key, names.BAD_ROW: next(iter(rows), None)})
                    span.fail(describe_bad(found, rows, info), names.NON_FINITE)
                    break

    def drop(self, reason: str, message: str, total: int) -> None:
        for span, _ in self._spans:
            span.set({names.DUMP_DROPPED: reason, names.DUMP_DROPPED_TOTAL: total})
            if not getattr(span, "status", 0):  # a NaN is the better thing to say
                span.fail(message, reason)
        self.end()

    def link(self, link: Link) -> None:
        for span, _ in self._spans:
            span.set(
                {
                    names.DUMP_URI: link.uri,
                    names.DUMP_BYTES: link.size,
                    names.DUMP_UPLOAD_FAILED: link.upload_failed,
                }
            )
        self.end()

    def end(self) -> None:
        error, self._error = self._error, None
        for span, _ in self._spans:
            if error is not None:
                span.fail(error)
            span.end(self._end_ns)

    def reopen(self, info: StepInfo) -> None:
        """A step that is saved after its spans have ended is linked from a child of each."""
        attributes = {names.STEP_NUMBER: info.step, names.RANK: info.rank}
        self._end_ns = None
        self._spans = [
            (start_span(names.SAVE, attributes, parent=span.context), request)
            for span, request in self._spans
        ]


def report_skipped(span: Span, skipped: Sequence[Skipped]) -> None:
    if skipped:
        span.set({names.TAPS_SKIPPED: len(skipped)})
        span.fail(describe_skipped(skipped), names.TAPS_LOST)


def describe_skipped(skipped: Sequence[Skipped]) -> str:
    others = f", nor were {len(skipped) - 1} more" if len(skipped) > 1 else ""
    return f"tap {skipped[0].key!r} was not saved{others} ({skipped[0].reason})"


def describe_bad(found: BadRows, rows: Sequence[int], info: StepInfo) -> str:
    row = f", row {rows[0]}" if rows else ""
    return f"NaN or Inf first at {found.tap.key!r}{row}, step {info.step}, rank {info.rank}"


def _ids(span: Span) -> tuple[str | None, str | None]:
    return (span.trace_id, span.span_id) if span.get_span_context().is_valid else (None, None)


def _row_ranges(requests: Sequence[Request]) -> Iterator[tuple[Request, int | None, int | None]]:
    start: int | None = 0
    for request in requests:
        stop = None if start is None or request.rows is None else start + request.rows
        yield request, None if stop is None else start, stop
        start = stop
