"""List model calls, one flat row for each, newest first."""

from argparse import ArgumentParser, Namespace
from datetime import datetime
from itertools import islice
from typing import Any

from sgl_otel.cli.arguments import add_filter_arguments, add_price_argument, read_filter
from sgl_otel.cli.render import terminal
from sgl_otel.cli.render.table import aligned
from sgl_otel.cli.render.terminal import counted, dollars, duration, excerpt, local_time
from sgl_otel.query.find import explain_miss, open_source
from sgl_otel.query.usage.call_table import CallTable
from sgl_otel.query.usage.prices import Prices
from sgl_otel.wire.messages import read_message

_COLUMNS = {
    "start": 19,
    "span": 16,
    "region": 16,
    "model": 24,
    "time": -9,
    "tokens in": -9,
    "out": -7,
    "cached": -7,
    "cost": -9,
    "problems": 0,
}
"""The width of each, which is negative for numbers. Rows are printed as they are read."""


def add_arguments(parser: ArgumentParser) -> None:
    add_filter_arguments(parser, limit=None, noun="calls")
    add_price_argument(parser)
    parser.add_argument(
        "--full", action="store_true", help="add each prompt, completion and tool call"
    )


def run(args: Namespace) -> int:
    wanted, prices, count = read_filter(args), Prices(args.prices), 0
    with open_source(args.source) as source:
        rows = iter(CallTable(source, wanted, prices, full=args.full))
        for count, row in enumerate(islice(rows, args.limit), 1):
            if args.json:
                terminal.print_json(row, indent=None)
                continue
            if count == 1:
                terminal.console().print(_line(list(_COLUMNS)), style="dim", soft_wrap=True)
            print(_line(_cells(row)))
            if args.full:
                print(f"  prompt      {excerpt(_last_text(row['prompt']), 160, from_end=True)}")
                print(f"  completion  {excerpt(row['completion'] or '', 160)}")
        notes = source.notes if count else [explain_miss(source, wanted, "call"), *source.notes]
        if next(rows, None) is not None:
            notes.append(f"More match than the {counted(count, 'call')} listed: raise --limit.")
    terminal.print_notes(notes)
    return 0


def _cells(row: dict[str, Any]) -> list[str]:
    def count(key: str, absent: str) -> str:
        return absent if row[key] is None else f"{row[key]:,}"

    return [
        *(local_time(datetime.fromisoformat(row["start"])), row["span_id"]),
        *(str(row["region"] or "-"), row["model"] or "-"),
        "-" if row["duration"] is None else duration(row["duration"]),
        *(count("input_tokens", "?"), count("output_tokens", "?"), count("cached_tokens", "-")),
        "?" if row["cost"] is None else dollars(row["cost"]),
        ", ".join(row["problems"]),
    ]


def _line(cells: list[str]) -> str:
    pairs = zip(cells, _COLUMNS.values(), strict=True)
    fitted = [excerpt(cell, width - 1 if len(cell) > width > 0 else 200) for cell, width in pairs]
    return aligned(fitted, list(_COLUMNS.values()))


def _last_text(prompt: Any) -> str:
    if prompt and isinstance(prompt, list):
        return " ".join(part.text for part in read_message(prompt[-1]).parts)
    return str(prompt or "")
