"""List recorded regions, newest first."""

from __future__ import annotations

import difflib
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterable, Iterator

from rich.text import Text

from sgl_otel._core.errors import Error
from sgl_otel.cli.render.messages import answered, asked, excerpt, one_line
from sgl_otel.cli.render.terminal import console, print_json
from sgl_otel.cli.render.tree import heading, local_time, print_lines
from sgl_otel.query.filters import Filter
from sgl_otel.query.find import find, open_source
from sgl_otel.query.records import STATUSES, Generation, Region, region_json
from sgl_otel.query.source import Source

_MOST_GENERATIONS = 3
_MOST_SUGGESTIONS = 5


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--region", metavar="NAME", help="a region's name, or a glob such as 'TEXT_*'")
    add("--text", help="text in a prompt or completion, in any case")
    add(
        "--attribute",
        metavar="KEY=VALUE",
        type=_pair,
        action="append",
        default=[],
        help="an attribute of the region or of a span below it; may be repeated",
    )
    add("--status", choices=STATUSES)
    add("--since", metavar="TIME", help="an age such as 15m, or a time such as 2026-01-31T09:30")
    add("--until", metavar="TIME")
    add("--min-duration", metavar="DURATION", help="such as 250ms or 2s")
    add("--max-duration", metavar="DURATION")
    add("--limit", type=_limit, default=20, help="a number, or 'all' (default: 20)")
    add_source_arguments(parser)


def add_source_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--source", help="a data folder, or the URL of a Jaeger or a Tempo (default: SGL_OTEL_DIR)"
    )
    parser.add_argument("--json", action="store_true", help="print JSON, with every text whole")


def run(args: Namespace) -> int:
    wanted = Filter.parse(
        args.region,
        text=args.text,
        attributes=dict(args.attribute),
        status=args.status,
        since=args.since,
        until=args.until,
        min_duration=args.min_duration,
        max_duration=args.max_duration,
    )
    with open_source(args.source) as source:
        results = find(source, wanted, args.limit)
        notes = results.notes if results else [_explain_miss(source, wanted), *results.notes]
    if args.json:
        regions = [region_json(region) for region in results]
        print_json({"regions": regions, "complete": results.complete, "notes": results.notes})
    else:
        for region in results:
            print_lines(list(_lines(region, wanted.text)))
    print_notes(notes)
    return 0


def print_notes(notes: Iterable[str]) -> None:
    sys.stdout.flush()
    for note in notes:
        print(one_line(note), file=sys.stderr)


def _explain_miss(source: Source, wanted: Filter) -> str:
    """Says why nothing was found. A name that the source does not have is an error."""
    known = source.region_names()
    by_name_alone = wanted == Filter(wanted.name)
    if wanted.name is not None and (by_name_alone or not any(map(wanted.accepts_name, known))):
        if trace_id := source.trace_below(wanted.name):
            advice = (
                "it is still running, or ran in a program that records elsewhere. "
                f"`sgl-otel show {trace_id}` draws the spans that are here."
            )
        else:
            advice = _suggestion(wanted.name, known - {wanted.name})
        problem = f"no region named {wanted.name!r} in {source.label}"
        raise Error(" ".join([f"{problem}: {advice}", *source.notes]))
    if not known or by_name_alone:
        return (
            f"No regions in {source.label}. Run `sgl-otel demo`, or look elsewhere with --source."
        )
    return f"No region in {source.label} passes every filter."


def _suggestion(name: str, known: set[str]) -> str:
    if not known:
        return "a region is listed once it has ended, and --source looks elsewhere."
    folded = {each.casefold(): each for each in sorted(known)}
    asked = name.casefold().strip("*")
    near = difflib.get_close_matches(asked, folded, _MOST_SUGGESTIONS)
    near += [each for each in folded if asked in each and each not in near]
    if near:
        return f"did you mean {' or '.join(repr(folded[each]) for each in near[:3])}?"
    return "`sgl-otel search` with no --region lists the newest."


def _lines(region: Region, text: str | None) -> Iterator[Text]:
    count = len(region.dumps)
    yield Text.assemble(
        (f"{local_time(region)}  ", "dim"),
        (f"{region.trace_id}  ", "yellow"),
        heading(region),
        (f"  {count} dump{'s' * (count > 1)}" if count else "", "dim"),
    )
    if region.status == "error" and region.error:
        yield Text(f"  {excerpt(region.error, _width())}", "red")
    generations = region.generations
    if text is not None:
        alone = Filter(text=text).accepts_contents
        generations = [each for each in generations if alone([each])]
    for generation in generations[:_MOST_GENERATIONS]:
        yield from _exchange(generation, text)
    if (hidden := len(generations) - _MOST_GENERATIONS) > 0:
        yield Text(f"  … and {hidden} more: sgl-otel show {region.trace_id[:12]}", "dim")


def _exchange(generation: Generation, text: str | None) -> Iterator[Text]:
    """The end of the prompt, where requests differ, and the start of the completion."""
    for said, from_end in ((asked(generation), True), (answered(generation), False)):
        part = list(said)[::-1]
        matching = [each for each in part if text and text.lower() in each[1].lower()]
        for role, body in (matching or part)[:1]:
            shown = Text(excerpt(body, _width(), around=text, from_end=from_end) or "(empty)")
            shown.highlight_words([text] if text else [], "reverse", case_sensitive=False)
            yield Text.assemble((f"  {one_line(role):11} ", "dim"), shown)


def _width() -> int:
    terminal = console()
    return max(terminal.width - 16, 30) if terminal.is_terminal else 160


def _pair(argument: str) -> tuple[str, str]:
    key, equals, value = argument.partition("=")
    if not key or not equals:
        raise ArgumentTypeError(f"{argument!r} is not KEY=VALUE, such as user.tier=free")
    return key, value


def _limit(argument: str) -> int | None:
    if argument != "all" and not (argument.isdecimal() and int(argument) > 0):
        raise ArgumentTypeError(f"{argument!r} is not a number from 1 up, or 'all'")
    return None if argument == "all" else int(argument)
