"""Draw one trace as a tree, or one call alone and whole."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from dataclasses import replace

from rich.text import Text

from sgl_otel.cli.arguments import ID_HELP, add_source_arguments, add_view_arguments
from sgl_otel.cli.render.rows import MESSAGE, Row, View, row_lines
from sgl_otel.cli.render.terminal import (
    excerpt,
    local_time,
    one_line,
    print_json,
    print_lines,
    print_notes,
)
from sgl_otel.cli.render.tools import label_of
from sgl_otel.cli.render.tree import heading, print_tree
from sgl_otel.query.ids import Selection, resolve
from sgl_otel.query.messages.json_lines import readable
from sgl_otel.query.records import Generation, is_annotation, span_json
from sgl_otel.query.text import Hit, TextQuery

_LONGEST_LINE = 300


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("id", metavar="ID", help=ID_HELP)
    parser.add_argument(
        "--call", type=int, metavar="N", help="only this call, whole; -1 is the last"
    )
    parser.add_argument("--text", help="only the lines that have this text, in any case")
    add_source_arguments(parser)
    add_view_arguments(parser)


def run(args: Namespace) -> int:
    selection = resolve(args.id, args.source)
    trace = selection.trace
    if args.call is not None:
        selection = replace(selection, span=trace.spans[selection.call(args.call).span.span_id])
    text = TextQuery(args.text) if args.text else None
    if args.json:
        whole = map(trace.with_content, selection.spans())
        spans = (span_json(span) for span in whole if text is None or any(text.hits(span)))
        print_json({"trace_id": trace.trace_id, "spans": spans, "notes": selection.notes})
    else:
        every = list(trace.spans.values())
        services = ", ".join(dict.fromkeys(span.service for span in every if span.service))
        title = f"trace {trace.trace_id}  {local_time(every[0].start)}  {one_line(services)}"
        print_lines([Text(title, "dim")])
        view = View(args.whitespace, args.full, one_call=isinstance(selection.span, Generation))
        if text is None:
            print_tree(selection, view)
        else:
            lines = list(_matching_lines(selection, text, view))
            print_lines(lines or [Text(f"No line has {one_line(args.text)!r}.")])
    print_notes(selection.notes)
    return 0


def _matching_lines(selection: Selection, text: TextQuery, view: View) -> Iterator[Text]:
    """Each line that has the text, under the span in which it first came."""
    numbers = {call.span.span_id: f"#{n} " for n, call in enumerate(selection.trace.calls, 1)}
    seen: set[Row] = set()
    for span in sorted(selection.spans(), key=lambda each: each.start_ns):
        if is_annotation(span):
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
