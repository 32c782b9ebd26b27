"""Counts, latencies, tokens and cost, by region or by attributes."""

from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from rich.text import Text

from sgl_otel.cli.arguments import add_filter_arguments, add_price_argument
from sgl_otel.cli.render.table import table
from sgl_otel.cli.render.terminal import counted, dollars, duration, excerpt, plain, print_report
from sgl_otel.cli.scanning import Scan
from sgl_otel.query.find import LISTS_ATTRIBUTES
from sgl_otel.query.usage.prices import HAS_TABLE, Prices
from sgl_otel.query.usage.stats import MOST_GROUPS, OTHERS, RegionStatistics, Totals

_Row = dict[str, Any]
_NAME_WIDTH = 40
_MOST_MODELS = 5
_NUMBER = "{:,}".format


def _cell(key: str, form: Callable[[Any], str] = _NUMBER) -> Callable[[_Row], str]:
    return lambda row: "-" if row[key] is None else form(row[key])


def _sum(key: str, form: Callable[[Any], str], unknown: str) -> Callable[[_Row], str]:
    """One that leaves calls out is marked as a lower bound."""
    return lambda row: "?" if row[key] is None else "≥" * bool(row[unknown]) + form(row[key])


_TOOL_ERRORS = ("failed_tools", "unknown_tools", "broken_tool_calls")
_COLUMNS: dict[str, Callable[[_Row], str]] = {
    "count": _cell("count"),
    "errors": _cell("errors"),
    "calls": _cell("calls"),
    "invalid": _cell("invalid_outputs"),
    "cut": _cell("cut_outputs"),
    "filtered": _cell("filtered_outputs"),
    "tool errors": lambda row: _NUMBER(sum(row[key] for key in _TOOL_ERRORS)),
    "causes": lambda row: _NUMBER(sum(row["causes"].values())),
    "p50": _cell("duration_p50", duration),
    "p95": _cell("duration_p95", duration),
    "TTFT p50": _cell("first_chunk_p50", duration),
    "TTFT p95": _cell("first_chunk_p95", duration),
    "tokens in": _sum("input_tokens", _NUMBER, "calls_without_tokens"),
    "out": _sum("output_tokens", _NUMBER, "calls_without_tokens"),
    "cached": _cell("cached_share", "{:.0%}".format),
    "cost": _sum("cost", dollars, "calls_without_cost"),
    "compile": _cell("compile_time", duration),
}
_HIDDEN_WHEN_EMPTY = ("cut", "filtered", "tool errors", "causes", "TTFT p50", "TTFT p95", "compile")
_EMPTY = {"0", "-", duration(0)}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--by",
        metavar="KEY",
        action="append",
        default=[],
        help="group by this attribute, such as gen_ai.request.model or user.id; may be repeated",
    )
    add_filter_arguments(parser, limit=None)
    add_price_argument(parser)


def run(args: Namespace) -> int:
    keys = list(dict.fromkeys(args.by))
    scan, statistics = Scan(args), RegionStatistics(keys, Prices(args.prices))
    for region in scan.regions(nested=not keys):
        statistics.add(region, scan.wanted)
    groups = statistics.groups()
    rows = [group.as_json() for group in groups]
    notes = [*filter(None, [scan.miss]), *_remarks(keys, groups), *scan.notes]
    by = keys[0] if len(keys) == 1 else keys or None
    report = {"regions": rows, "by": by, "complete": not scan.notes}
    print_report(args.json, report, _table(keys or ["region"], groups, rows) if rows else (), notes)
    return 0


def _remarks(keys: list[str], groups: list[Totals]) -> Iterator[str]:
    if len(groups) > MOST_GROUPS:
        yield f"Past {MOST_GROUPS:,} groups, the rest are counted as {OTHERS}."
    for at, key in enumerate(keys):
        if groups and all(group.values[at] is None for group in groups):
            yield f"No span has {key!r}: {LISTS_ATTRIBUTES}."
    if any(group.without_tokens for group in groups):
        yield (
            "Some calls report no token counts, so their tokens and cost are unknown. A stream of "
            'OpenAI\'s needs stream_options={"include_usage": true}.'
        )
    unpriced = sum((group.unpriced for group in groups), Counter[str | None]())
    if unpriced:
        models = [repr(m) if m else "calls with no model" for m, _ in unpriced.most_common()]
        more = [counted(len(models) - _MOST_MODELS, "more model")] * (len(models) > _MOST_MODELS)
        listed = ", ".join(models[:_MOST_MODELS] + more)
        extra = "" if HAS_TABLE else "install the `prices` extra for the providers' own, or "
        yield f"No price is known for {listed}: {extra}give your own with --prices FILE."
    if any(row["causes"] for row in map(Totals.as_json, groups)):
        yield "The server found a cause in some calls: `sgl-otel why` with the same filters."


def _table(titles: list[str], groups: list[Totals], rows: list[_Row]) -> Iterator[Text]:
    columns = []
    for at, title in enumerate(titles):
        values = ("(none)" if g.values[at] is None else plain(g.values[at]) for g in groups)
        columns.append([excerpt(each, _NAME_WIDTH) for each in (title, *values)])
    for title, form in _COLUMNS.items():
        cells = list(map(form, rows))
        if title not in _HIDDEN_WHEN_EMPTY or not _EMPTY.issuperset(cells):
            columns.append([title, *cells])
    heading, *lines = zip(*columns, strict=True)
    return table([(heading, "dim"), *((line, "") for line in lines)], len(titles))
