"""List recorded regions, newest first."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from itertools import chain
from typing import Any

from sgl_otel._core.names.graph import DUMP_URI
from sgl_otel.cli.arguments import add_filter_arguments, read_filter
from sgl_otel.cli.render.listing import matches, region_lines
from sgl_otel.cli.render.terminal import print_json, print_lines, print_notes
from sgl_otel.query.find import Search, explain_miss, open_source
from sgl_otel.query.outline import CALL, SERVED
from sgl_otel.query.records import Generation, span_json
from sgl_otel.query.regions import StoredRegion
from sgl_otel.query.text import TextQuery

_CONTEXT = 80


def add_arguments(parser: ArgumentParser) -> None:
    add_filter_arguments(parser, limit=20)


def run(args: Namespace) -> int:
    wanted = read_filter(args)
    with open_source(args.source) as source:
        search = Search(source, wanted, args.limit)
        rest = iter(search)
        first = next(rest, None)
        miss = [] if first else [explain_miss(source, wanted)]
        regions = chain([first] if first else [], rest)
        if args.json:
            print_json(
                {
                    "regions": (_json(each, search.text) for each in regions),
                    "complete": lambda: not search.notes,
                    "notes": lambda: search.notes,
                }
            )
        else:
            for region in regions:
                print_lines(list(region_lines(region, search.text)))
    print_notes([*miss, *search.notes])
    return 0


def _json(region: StoredRegion, text: TextQuery | None) -> dict[str, Any]:
    """Its generations are read as they are printed, since together they can be very long."""
    head, *below = region.nodes([DUMP_URI])
    below.sort(key=lambda node: node.start_ns)
    spans = (region.read(node) for node in below if node.kind in (CALL, SERVED))
    uris = (region.value(node, DUMP_URI) for node in (head, *below))
    found = {
        **span_json(region.read(head)),
        "problems": [
            {"span_id": region.read(node, brief=True).span_id, "kind": kind}
            for node in below
            for kind in node.problems
        ],
        "dumps": list(dict.fromkeys(uri for uri in uris if isinstance(uri, str))),
    }
    if text is not None:
        found["matches"] = [
            {
                "span_id": span.span_id,
                "name": span.name,
                "where": hit.where,
                "excerpt": hit.text[max(hit.start - _CONTEXT, 0) : hit.stop + _CONTEXT],
            }
            for _, span, hits in matches(region, text)
            for hit in hits
        ]
    return found | {"generations": (span_json(s) for s in spans if isinstance(s, Generation))}
