"""Draw one trace as a tree, with its timings, prompts, completions and dump links."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace

from rich.text import Text

from sgl_otel.cli.render.messages import one_line
from sgl_otel.cli.render.terminal import print_json
from sgl_otel.cli.render.tree import View, local_time, print_lines, print_tree
from sgl_otel.cli.search import add_source_arguments, print_notes
from sgl_otel.query.ids import resolve
from sgl_otel.query.records import span_json


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("trace", metavar="TRACE", help="a trace id, or the start of one")
    add_source_arguments(parser)
    add_view_arguments(parser)


def add_view_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--whitespace", action="store_true", help="mark spaces, tabs and line ends in messages"
    )
    parser.add_argument(
        "--full", action="store_true", help="show long texts whole, every step and every attribute"
    )


def run(args: Namespace) -> int:
    selection = resolve(args.trace, args.source)
    trace = selection.trace
    if args.json:
        spans = [span_json(trace.whole(span)) for _, span in trace.walk(None)]
        print_json({"trace_id": trace.trace_id, "spans": spans, "notes": selection.notes})
    else:
        spans_sent = list(trace.sent.values())
        services = ", ".join(dict.fromkeys(span.service for span in spans_sent if span.service))
        title = f"trace {trace.trace_id}  {local_time(spans_sent[0])}  {one_line(services)}"
        print_lines([Text(title, "dim")])
        print_tree(trace, View(args.whitespace, args.full))
    print_notes(selection.notes)
    return 0
