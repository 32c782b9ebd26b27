"""Show where two runs' requests and completions differ, or what sets groups of runs apart."""

from argparse import ArgumentParser, Namespace

from sgl_otel._core.errors import Error, SettingError
from sgl_otel.cli.arguments import ID_HELP, add_filter_arguments, read_filter
from sgl_otel.cli.render.differences import diff_json, diff_lines
from sgl_otel.cli.render.groups import groups_json, groups_lines
from sgl_otel.cli.render.terminal import print_report
from sgl_otel.cli.scanning import Scan
from sgl_otel.query.diff import diff_runs
from sgl_otel.query.filters import Filter
from sgl_otel.query.groups import GroupComparison
from sgl_otel.query.ids import last_runs, resolve


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("ids", metavar="ID", nargs="*", help=f"two runs, each {ID_HELP}")
    add(
        "--by",
        metavar="KEY",
        help="compare all of --region's runs, and not its last two, in groups: by an attribute "
        "such as service.version, a condition such as 'score<0.5', or a time such as 2h",
    )
    add("--full", action="store_true", help="fold no text, and list every call or difference")
    add_filter_arguments(parser, limit=None)


def run(args: Namespace) -> int:
    wanted = read_filter(args)
    if args.by is not None and not args.ids:
        return _of_groups(args)
    if args.by is not None or len(args.ids) != (2 if args.region is None else 0):
        raise SettingError(
            "give two ids, or --region NAME for that region's last two runs, or with --by KEY for "
            "groups of its runs"
        )
    if args.limit is not None or (args.ids and wanted != Filter()):
        raise SettingError("filters go with --region and not with ids, and --limit with --by")
    if args.ids:
        a, b = (resolve(each, args.source) for each in args.ids)
    else:
        a, b = last_runs(wanted, args.source)
    calls = a.calls(), b.calls()
    if not any(calls):
        raise Error("neither run holds a model call: `sgl-otel show ID` draws what they hold")
    found = diff_runs(*calls)
    notes = list(dict.fromkeys([*a.notes, *b.notes, *found.notes]))
    print_report(args.json, diff_json(a, b, found), diff_lines(a, b, found, full=args.full), notes)
    return 1 if found.first else 0


def _of_groups(args: Namespace) -> int:
    scan, comparison = Scan(args), GroupComparison(args.by)
    for region in scan.regions(nested=False):
        comparison.add(region)
    if scan.miss:
        raise SettingError(scan.miss)
    found = comparison.result()
    notes = [*found.notes, *scan.notes]
    print_report(args.json, groups_json(found), groups_lines(found, full=args.full), notes)
    return 1 if found.findings else 0
