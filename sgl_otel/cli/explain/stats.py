"""Counts, latencies and tokens, by region or by an attribute."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from typing import Any

from rich.cells import cell_len
from rich.text import Text

from sgl_otel.cli.arguments import add_filter_arguments
from sgl_otel.cli.explain.scanning import Scan
from sgl_otel.cli.render.terminal import (
    duration,
    excerpt,
    plain,
    print_json,
    print_lines,
    print_notes,
)
from sgl_otel.query.explain.stats import MOST_GROUPS, OTHERS, Statistics

_NAME_WIDTH = 40
_NUMBER = "{:,}".format
_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "count": ("count", _NUMBER),
    "errors": ("errors", _NUMBER),
    "calls": ("calls", _NUMBER),
    "invalid_outputs": ("invalid", _NUMBER),
    "cut_outputs": ("cut", _NUMBER),
    "duration_p50": ("p50", duration),
    "duration_p95": ("p95", duration),
    "first_chunk_p50": ("TTFT p50", duration),
    "first_chunk_p95": ("TTFT p95", duration),
    "input_tokens": ("tokens in", _NUMBER),
    "output_tokens": ("out", _NUMBER),
    "cached_share": ("cached", "{:.0%}".format),
    "compile_time": ("compile", duration),
}
_HIDDEN_WHEN_EMPTY = ("cut_outputs", "first_chunk_p50", "first_chunk_p95", "compile_time")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--by", metavar="KEY", help="group by this attribute, such as gen_ai.request.model"
    )
    add_filter_arguments(parser, limit=None)


def run(args: Namespace) -> int:
    scan, statistics = Scan(args), Statistics()
    for region in scan.regions(nested=not args.by):
        if args.by:
            statistics.add_by_attribute(region, args.by)
        else:
            statistics.add_by_name(region)
    rows = [group.as_json() for group in statistics.groups()]
    remarks = [scan.miss] if scan.miss else []
    if len(rows) > MOST_GROUPS:
        remarks.append(f"Past {MOST_GROUPS:,} groups, the rest are counted as {OTHERS}.")
    if args.by and [row["name"] for row in rows] == [None]:
        remarks.append(f"No span has {args.by!r}: `sgl-otel show last --full` lists attributes.")
    if args.json:
        print_json(
            {"regions": rows, "by": args.by, "complete": not scan.notes, "notes": scan.notes}
        )
    elif rows:
        print_lines(_table(args.by or "region", rows))
    print_notes([*remarks, *scan.notes])
    return 0


def _table(title: str, rows: list[dict[str, Any]]) -> list[Text]:
    names = [title, *("(none)" if row["name"] is None else plain(row["name"]) for row in rows)]
    names = [excerpt(name, _NAME_WIDTH) for name in names]
    width = max(map(cell_len, names))
    lines = [Text(name + " " * (width - cell_len(name))) for name in names]
    for key, (heading, form) in _COLUMNS.items():
        if key not in _HIDDEN_WHEN_EMPTY or any(row[key] for row in rows):
            cells = [heading, *("-" if row[key] is None else form(row[key]) for row in rows)]
            width = max(map(len, cells))
            for line, cell in zip(lines, cells, strict=True):
                line.append(f"  {cell:>{width}}")
    lines[0].stylize("dim")
    return lines
