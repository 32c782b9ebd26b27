"""List recorded regions, newest first. Only the spans that are shown are read."""

import heapq
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

from rich.text import Text

from sgl_otel._core.names import diagnose
from sgl_otel._core.names.graph import DUMP_URI
from sgl_otel.cli.arguments import add_filter_arguments, read_filter
from sgl_otel.cli.render.messages import labelled_replies
from sgl_otel.cli.render.terminal import (
    console,
    counted,
    excerpt,
    local_time,
    one_line,
    print_json,
    print_lines,
    print_notes,
)
from sgl_otel.cli.render.tools import label_of
from sgl_otel.cli.render.tree import heading
from sgl_otel.query.calls import CAUSE
from sgl_otel.query.find import Search, explain_miss, open_source
from sgl_otel.query.messages import TEXT, TOOL_RESULT, prompt_parts, tool_parts
from sgl_otel.query.outline import CALL, SERVED, SpanNode
from sgl_otel.query.records import Generation, Span, span_json
from sgl_otel.query.regions import StoredRegion
from sgl_otel.query.text import Hit, TextQuery

_CONTEXT = 80
_MOST_SHOWN = 3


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
            found = (_json(each, search.text) for each in regions)
            ending = {"complete": lambda: not search.notes, "notes": lambda: search.notes}
            print_json({"regions": found, **ending})
        else:
            for region in regions:
                print_lines(_region_lines(region, search.text))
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
            for _, span, hits in _matches(region, text)
            for hit in hits
        ]
    return found | {"generations": (span_json(s) for s in spans if isinstance(s, Generation))}


def _region_lines(region: StoredRegion, text: TextQuery | None) -> Iterator[Text]:
    head = region.read(next(region.nodes()))
    problems: Counter[str] = Counter()
    dumps, calls = set(), 0
    for node in region.nodes([DUMP_URI]):
        problems.update(node.problems)
        calls += node.kind == CALL
        if isinstance(uri := region.value(node, DUMP_URI), str):
            dumps.add(uri)
    yield Text.assemble(
        (f"{local_time(head.start)}  ", "dim"),
        (f"{head.trace_id}  ", "yellow"),
        heading(head),
        *((f"  {_counted(count, problem)}", "bold red") for problem, count in problems.items()),
        (f"  {counted(len(dumps), 'dump')}" if dumps else "", "dim"),
    )
    if head.status == "error" and head.error:
        yield Text(f"  {excerpt(head.error, _width())}", "red")
    yield from _first_few(region, calls) if text is None else _first_match(region, text, calls)


def _matches(region: StoredRegion, text: TextQuery) -> Iterator[tuple[SpanNode, Span, list[Hit]]]:
    """Each span that has the text, oldest first, less the messages that an earlier one had."""
    seen: set[int] = set()
    for node in sorted(region.nodes_with(text), key=lambda each: each.start_ns):
        span = region.read(node, brief=True)
        if hits := {hash(hit.text): hit for hit in text.hits(span)}:
            yield node, span, [hit for key, hit in hits.items() if key not in seen]
            seen.update(hits)


def _counted(count: int, problem: str) -> str:
    if problem.startswith(CAUSE):
        return one_line(problem) + f" ×{count}" * (count > 1)
    return counted(count, problem)


def _first_few(region: StoredRegion, calls: int) -> Iterator[Text]:
    """Its first calls, and before those the calls and tools that have a problem."""
    nodes = (n for n in region.nodes([diagnose.CAUSE_KIND]) if n.kind == CALL or n.problems)
    shown = heapq.nsmallest(_MOST_SHOWN, nodes, key=lambda node: (not node.problems, node.start_ns))
    for node in sorted(shown, key=lambda each: each.start_ns):
        span = region.read(node, brief=True)
        yield from _exchange(span, [])
        if node.problems:
            name = None if node.kind == CALL else span.name
            said = ": ".join(filter(None, [", ".join(node.problems), name, span.error]))
            if any(each.startswith(CAUSE) for each in node.problems):
                kind = region.value(node, diagnose.CAUSE_KIND)
                said += f" ({kind}): sgl-otel why {span.span_id}"
            yield Text(f"  {excerpt(said, _width())}", "red")
    if hidden := calls - sum(node.kind == CALL for node in shown):
        yield Text(f"  … and {hidden} more: sgl-otel show {region.head.trace_id[:12]}", "dim")


def _first_match(region: StoredRegion, text: TextQuery, calls: int) -> Iterator[Text]:
    """A conversation repeats a text in every later prompt, so only its first span is shown."""
    found = _matches(region, text)
    if (first := next(found, None)) is None:
        return
    node, span, hits = first
    yield from _exchange(span, hits)
    later = sum(each.kind == CALL for each, _, _ in found)
    if node.kind == CALL:
        number = sum(n.kind == CALL and n.start_ns <= node.start_ns for n in region.nodes())
        where, noun = f"call {number} of {calls}", "later one"
    else:
        where, noun = one_line(span.name), "call"
    where += f", then in {counted(later, noun)}" if later else ""
    if calls > 1 or node.kind != CALL:
        yield Text(f"  first in {where}: sgl-otel show {span.span_id}", "dim")


def _exchange(span: Span, hits: Sequence[Hit]) -> Iterator[Text]:
    """The end of the prompt, where requests differ, and the start of the reply, or their hits."""
    unshown = list(hits)
    if isinstance(span, Generation):
        asked = [(part.label, part) for part in (*tool_parts(span), *prompt_parts(span))]
        for said, from_end in ((asked, True), (list(labelled_replies(span)), False)):
            labels = {"completion" if not from_end and p.kind == TEXT else p.label for _, p in said}
            readable = [(k, p) for k, p in said if not from_end or p.kind in (TEXT, TOOL_RESULT)]
            if hit := next((each for each in unshown if each.where in labels), None):
                unshown.remove(hit)
                yield _hit_line(hit)
            elif readable:
                label, part = readable[-1]
                yield _line(label, Text(excerpt(part.text, _width(), from_end=from_end)))
    if hits and len(unshown) == len(hits):
        yield _hit_line(hits[0])


def _hit_line(hit: Hit) -> Text:
    shown = Text(excerpt(hit.text, _width(), around=(hit.start, hit.stop)))
    shown.highlight_words([one_line(hit.text[hit.start : hit.stop])], "reverse")
    return _line(label_of(hit.where), shown)


def _line(label: str, text: Text) -> Text:
    return Text.assemble((f"  {one_line(label):11} ", "dim"), text or "(empty)")


def _width() -> int:
    terminal = console()
    return max(terminal.width - 16, 30) if terminal.is_terminal else 160
