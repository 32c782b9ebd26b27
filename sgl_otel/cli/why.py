"""Name the stage at which a call went wrong, or count the causes of many."""

from __future__ import annotations

import sys
from argparse import ArgumentParser, Namespace

from sgl_otel._core.errors import SettingError
from sgl_otel._core.names import genai
from sgl_otel.cli.arguments import ID_HELP, add_filter_arguments, read_filter
from sgl_otel.cli.render import diagnosis as render
from sgl_otel.cli.render.terminal import counted, one_line, print_json, print_lines, print_notes
from sgl_otel.cli.scanning import Scan
from sgl_otel.diagnose.case import Inquiry
from sgl_otel.diagnose.groups import by_cause
from sgl_otel.diagnose.prompt.quotes import Quote, first_call_with
from sgl_otel.diagnose.reading import WrongReference, read_call
from sgl_otel.diagnose.storage import RecordError
from sgl_otel.diagnose.why import diagnose
from sgl_otel.query.calls import Call, stream_calls
from sgl_otel.query.filters import Filter
from sgl_otel.query.ids import is_own_source, resolve

_LIMIT = 200


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("id", metavar="ID", nargs="?", help=f"{ID_HELP}. With none, all that the filters find")
    add("--call", type=int, metavar="N", help="which of the trace's calls, as `show` numbers them")
    add(
        "--model",
        metavar="NAME_OR_FOLDER",
        help="the reference: the model as it should have been served (default: the served "
        "checkpoint, if it is on this machine)",
    )
    add("--url", help="a server that may be asked: to score tokens, or to answer for --quote")
    add("--quote", metavar="TEXT", help="words of the answer: find the line that led to them")
    add("--budget", type=int, default=40, metavar="N", help="most calls for --quote (default: 40)")
    add("--force", action="store_true", help="as for replay: send a record that is not exact")
    add_filter_arguments(parser, limit=_LIMIT)


def run(args: Namespace) -> int:
    if args.budget < 1:
        raise SettingError("--budget must be a number of calls from 1 up")
    inquiry = Inquiry(
        args.model,
        args.url,
        args.quote,
        budget=args.budget,
        force=args.force,
        is_own_source=args.quote is not None and is_own_source(args.source, args.id),
        source=args.source,
        progress=_progress,
    )
    if args.id is None:
        if args.call is not None or args.quote is not None:
            raise SettingError("--call and --quote need the ID of a trace")
        return _many(args, inquiry)
    if read_filter(args) != Filter.parse(None):
        raise SettingError("give an ID or filters, not both")
    return _one(args, inquiry)


def _one(args: Namespace, inquiry: Inquiry) -> int:
    """Of a trace with several calls, the first that has a cause, or else the last."""
    selection = resolve(args.id, args.source)
    calls = [selection.call(args.call)] if args.call is not None else selection.calls()
    own = [each for each in calls if selection.span and each.span.span_id == selection.span.span_id]
    calls = own or list(filter(_generates, calls))
    if not calls:
        raise SettingError(f"trace {selection.trace.trace_id} has no call of a model there")
    if inquiry.quote is not None:
        calls = [first_call_with(Quote(inquiry.quote), calls)]
    found = diagnose([read_call(each, selection.trace, inquiry) for each in calls])
    faulty = [each for each in found if each.cause]
    damaged = [each for each in found if each.evidence.damage]
    shown = (faulty or damaged or found[-1:])[0]
    notes = [*shown.notes, *selection.notes]
    if len(found) > 1:
        which = f"the first of {len(faulty)} with a cause" if faulty else "none has a cause"
        notes.insert(
            0,
            f"This is call {shown.evidence.call.span.span_id}, of {counted(len(found), 'call')}: "
            f"{which}. --call N picks another.",
        )
    if args.json:
        print_json(render.one_json(shown, notes))
    else:
        print_lines(render.one_lines(shown, notes))
    if shown.evidence.damage and not shown.cause:
        raise RecordError("no cause was found, but the record is not whole")
    return int(shown.cause is not None)


def _many(args: Namespace, inquiry: Inquiry) -> int:
    scan, calls = Scan(args), []
    unread: list[Exception] = []
    for region in scan.regions(nested=False):
        for call in filter(_generates, stream_calls(region.walk(brief=True))):
            try:
                calls.append(read_call(call, region.trace, inquiry))
            except (RecordError, WrongReference) as error:
                unread.append(error)
    if not calls:
        raise SettingError(str(unread[0] if unread else scan.miss or "those regions have no calls"))
    found = diagnose(calls)
    notes = list(scan.notes)
    if unread:
        notes.append(f"Left out {counted(len(unread), 'call')}. Of the first: {unread[0]}.")
    if damaged := [each.evidence.damage for each in found if each.evidence.damage]:
        notes.append(f"In {counted(len(damaged), 'call')}: {damaged[0]}")
    groups = by_cause(found)
    if args.json:
        print_json(render.many_json(found, groups, notes))
    else:
        print_lines(render.many_lines(found, groups))
        print_notes(notes)
    return int(bool(groups))


def _generates(call: Call) -> bool:
    return bool(call.span.attributes.get(genai.OPERATION_NAME) != genai.EMBEDDINGS)


def _progress(line: str) -> None:
    print(one_line(line), file=sys.stderr, flush=True)
