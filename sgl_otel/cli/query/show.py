"""Draw one trace as a tree, or one call alone and whole."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from dataclasses import replace

from rich.text import Text

from sgl_otel.cli.arguments import ID_HELP, add_source_arguments, add_view_arguments
from sgl_otel.cli.render.matches import matching_lines
from sgl_otel.cli.render.rows import View
from sgl_otel.cli.render.terminal import local_time, one_line, print_json, print_lines, print_notes
from sgl_otel.cli.render.tree import print_tree
from sgl_otel.query.ids import resolve
from sgl_otel.query.records import Generation, span_json
from sgl_otel.query.text import TextQuery


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("id", metavar="ID", help=ID_HELP)
    parser.add_argument("--call", type=int, metavar="N", help="only this call, whole")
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
        spans_sent = list(trace.spans.values())
        services = ", ".join(dict.fromkeys(span.service for span in spans_sent if span.service))
        title = f"trace {trace.trace_id}  {local_time(spans_sent[0].start)}  {one_line(services)}"
        print_lines([Text(title, "dim")])
        is_one_call = bool(
            selection.span and isinstance(trace.with_content(selection.span), Generation)
        )
        view = View(args.whitespace, args.full, is_one_call)
        if text is None:
            print_tree(selection, view)
        else:
            lines = list(matching_lines(selection, text, view))
            print_lines(lines or [Text(f"No line has {one_line(args.text)!r}.")])
    print_notes(selection.notes)
    return 0
