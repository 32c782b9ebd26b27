"""Finds the dumps that a command's argument stands for."""

import os

from sgl_otel._core.names.graph import BAD_TAP, DUMP_DROPPED, DUMP_URI
from sgl_otel.dumps.errors import DumpError
from sgl_otel.dumps.series import Dumps, TraceDumps
from sgl_otel.query import ids


def resolve(target: str, source: str | None) -> Dumps:
    """An ID becomes the dumps that its spans link to. A path of that name wins."""
    if os.path.exists(target) or not ids.is_id(target):
        return target
    selection = ids.resolve(target, source)
    trace_id, spans = selection.trace.trace_id, selection.spans()
    faults = (span for span in spans if BAD_TAP in span.attributes)
    first = min(faults, key=lambda span: span.start_ns, default=None)
    # The flight recorder links a step from a child of its span.
    saved = {id_ for s in spans if DUMP_URI in s.attributes for id_ in (s.span_id, s.parent_id)}
    unsaved = first.error if first and first.span_id not in saved else None
    if not selection.dumps:
        advice = unsaved or "run with SGLANG_GRAPH_DEBUG=1"
        raise DumpError(f"trace {trace_id} links to no dump: {advice}")
    return TraceDumps(
        trace_id,
        tuple(selection.dumps),
        dropped=sum(DUMP_DROPPED in span.attributes for span in spans),
        span_ids=frozenset(span.span_id for span in spans) if selection.span else None,
        fault_not_saved=unsaved,
    )
