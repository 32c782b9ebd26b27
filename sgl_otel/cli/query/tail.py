"""Print generations, regions and failures as they end, until interrupted."""

import sys
from argparse import ArgumentParser, Namespace
from contextlib import suppress

from sgl_otel._core import names
from sgl_otel._core.names import diagnose
from sgl_otel.cli.arguments import add_source_arguments, add_view_arguments
from sgl_otel.cli.render.rows import View
from sgl_otel.cli.render.terminal import print_json, print_notes
from sgl_otel.cli.render.tree import print_span
from sgl_otel.query.filters import Filter
from sgl_otel.query.find import open_source
from sgl_otel.query.messages.conversation import Conversation
from sgl_otel.query.records import Generation, Span, span_json

_REMEMBERED_CALLS = 200
_NOTABLE = (names.KIND, diagnose.CAUSE_STAGE)


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--region", metavar="NAME", help="a region's name, or a glob")
    add_source_arguments(parser)
    add_view_arguments(parser)


def run(args: Namespace) -> int:
    wanted, view = Filter.parse(args.region), View(args.whitespace, args.full)
    conversation = Conversation(_REMEMBERED_CALLS)
    with suppress(KeyboardInterrupt), open_source(args.source, must_exist=False) as source:
        spans = source.follow()
        print_notes([f"Following {source.label}. Press Ctrl-C to stop."])
        for span in spans:
            if not _is_shown(span, wanted):
                continue
            if args.json:
                print_json(span_json(span), indent=None)
            else:
                _print(span, view, conversation)
            sys.stdout.flush()
            print_notes(source.notes)
            source.notes.clear()
    return 0


def _print(span: Span, view: View, conversation: Conversation) -> None:
    """A chat's turns are often in different traces, so a call is named by its span id."""
    first, turn = f"{span.start.astimezone():%H:%M:%S}  {span.trace_id[:12]}  ", None
    if isinstance(span, Generation):
        first += f"{span.span_id[:8]} "
        turn = None if view.full else conversation.add(span, span.span_id[:8])
    print_span(span, view, first, turn=turn)


def _is_shown(span: Span, wanted: Filter) -> bool:
    region = span.attributes.get(names.REGION_NAME)
    is_notable = span.status != "ok" or not span.attributes.keys().isdisjoint(_NOTABLE)
    return is_notable and isinstance(region, str) and wanted.accepts_name(region)
