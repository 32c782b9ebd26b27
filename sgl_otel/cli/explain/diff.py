"""Show where two runs' requests and completions differ."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace

from sgl_otel._core.errors import Error, SettingError
from sgl_otel.cli.arguments import ID_HELP, add_source_arguments
from sgl_otel.cli.render.differences import diff_json, print_diff
from sgl_otel.cli.render.terminal import print_json, print_notes
from sgl_otel.query.explain.diff import diff_runs
from sgl_otel.query.ids import last_runs, resolve


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("ids", metavar="ID", nargs="*", help=f"two runs, each {ID_HELP}")
    parser.add_argument("--region", metavar="NAME", help="compare this region's last two runs")
    parser.add_argument("--full", action="store_true", help="fold no text, and list every call")
    add_source_arguments(parser)


def run(args: Namespace) -> int:
    if len(args.ids) != (2 if args.region is None else 0):
        raise SettingError("give two ids, or --region NAME for that region's last two runs")
    if args.ids:
        a, b = (resolve(each, args.source) for each in args.ids)
    else:
        a, b = last_runs(args.region, args.source)
    calls = a.calls(), b.calls()
    if not any(calls):
        raise Error("neither run holds a model call: `sgl-otel show ID` draws what they hold")
    found = diff_runs(*calls)
    notes = list(dict.fromkeys([*a.notes, *b.notes, *found.notes]))
    if args.json:
        print_json({**diff_json(a, b, found), "notes": notes})
    else:
        print_diff(a, b, found, full=args.full)
    print_notes(notes)
    return 1 if found.first else 0
