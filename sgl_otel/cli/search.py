"""List recorded regions, newest first."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace

from sgl_otel.cli.arguments import add_filter_arguments, read_filter
from sgl_otel.cli.render.listing import region_lines
from sgl_otel.cli.render.terminal import print_json, print_lines, print_notes
from sgl_otel.query.calls import region_calls
from sgl_otel.query.find import explain_miss, find, open_source
from sgl_otel.query.records import Region, region_json


def add_arguments(parser: ArgumentParser) -> None:
    add_filter_arguments(parser, limit=20)


def run(args: Namespace) -> int:
    wanted = read_filter(args)
    with open_source(args.source) as source:
        results = find(source, wanted, args.limit)
        notes = results.notes if results else [explain_miss(source, wanted), *results.notes]
    if args.json:
        regions = [{**region_json(each), "problems": _problems(each)} for each in results]
        print_json({"regions": regions, "complete": results.complete, "notes": results.notes})
    else:
        for region in results:
            print_lines(list(region_lines(region, wanted.text)))
    print_notes(notes)
    return 0


def _problems(region: Region) -> list[dict[str, str]]:
    calls = region_calls(region)
    return [
        {"span_id": call.span.span_id, "kind": kind} for call in calls for kind in call.problems
    ]
