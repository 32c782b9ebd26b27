"""Only the lines of a trace that have a text, each under the span in which it first came."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from rich.text import Text

from sgl_otel._core import names
from sgl_otel.cli.render.rows import MESSAGE, Row, View, row_lines
from sgl_otel.cli.render.terminal import excerpt
from sgl_otel.cli.render.tools import label_of
from sgl_otel.cli.render.tree import heading
from sgl_otel.query.ids import Selection
from sgl_otel.query.messages.json_lines import readable
from sgl_otel.query.text import Hit, TextQuery

_LONGEST_LINE = 300


def matching_lines(selection: Selection, text: TextQuery, view: View) -> Iterator[Text]:
    calls = replace(selection, span=None).calls()
    numbers = {call.span.span_id: f"#{number} " for number, call in enumerate(calls, 1)}
    seen: set[Row] = set()
    for span in sorted(selection.spans(), key=lambda each: each.start_ns):
        if span.attributes.get(names.KIND) == names.KIND_ANNOTATION:
            continue
        hits = text.hits(selection.trace.with_content(span, brief=True))
        rows = dict.fromkeys(row for hit in hits for row in _rows(hit, text, view))
        if new := [row for row in rows if row not in seen]:
            number = numbers.get(span.span_id, "")
            yield Text.assemble((number, "dim"), heading(span), (f"  {span.span_id}", "dim"))
            yield from row_lines(new, view, "   ")
            seen.update(new)


def _rows(hit: Hit, text: TextQuery, view: View) -> Iterator[Row]:
    """A match that runs over several lines is given with the text around it."""
    lines = readable(hit.source).split("\n")
    found = [each for line in lines if (each := text.find(line))]
    for line, start, stop in found or [(hit.text, hit.start, hit.stop)]:
        is_whole = len(line) <= _LONGEST_LINE or (view.full and found)
        shown = line if is_whole else excerpt(line, _LONGEST_LINE, around=(start, stop))
        yield Row(label_of(hit.where), shown, MESSAGE)
