"""`sgl-otel dump show`: a table of one step's taps, and a plot of their magnitude by layer."""

from __future__ import annotations

import math
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace

from rich.text import Text

from sgl_otel.cli.dump import resolve
from sgl_otel.cli.render.messages import one_line
from sgl_otel.cli.render.terminal import console, print_json
from sgl_otel.dumps.dtypes import DTYPES
from sgl_otel.dumps.errors import DumpError
from sgl_otel.dumps.records import StepInfo, Tap
from sgl_otel.dumps.series import Entry, entries
from sgl_otel.dumps.statistics import Statistics, Summary

_BARS = "▁▂▃▄▅▆▇█"
_COLUMNS = ("tap", "shape", "dtype", "rows", "min", "max", "mean", "NaN", "Inf")
_LEFT_ALIGNED = 4


@dataclass(frozen=True)
class _Shown:
    location: str
    info: StepInfo
    taps: list[tuple[Tap, Summary]]

    @property
    def first_bad(self) -> tuple[Tap, Summary] | None:
        return next((pair for pair in self.taps if _is_bad(pair[1].real)), None)


def run(args: Namespace) -> int:
    found = entries(resolve(args.target, args.source), args.root)
    candidates = _select(found, args)
    # A collective spreads a NaN to every rank, so within a step the earliest tap is the source.
    read: list[_Shown] = []
    for entry in candidates:
        if read and entry.info.step != read[-1].info.step:
            if any(step.first_bad for step in read):
                break
            read = []
        read.append(_read(entry))
    shown = min(read, key=lambda s: s.taps.index(s.first_bad) if s.first_bad else math.inf)
    if args.json:
        print_json(_document(shown, found))
        return 0
    out = console()
    for line in (*_heading(shown, found), *_table(shown), *_plot(shown), *_verdict(shown)):
        out.print(line, soft_wrap=True)
    return 0


def _select(found: list[Entry], args: Namespace) -> list[Entry]:
    chosen = [
        entry
        for entry in found
        if args.step in (None, entry.info.step) and args.rank in (None, entry.info.rank)
    ]
    if not chosen:
        ranks = sorted({entry.info.rank for entry in found})
        raise DumpError(
            f"no dump has that step and rank: there are steps {found[0].info.step} to "
            f"{found[-1].info.step}, and ranks {ranks}"
        )
    if args.request is None:
        return chosen
    holding = [entry for entry in chosen if entry.info.locates(args.request)] or chosen[:1]
    return [replace(entry, request=args.request) for entry in holding]


def _read(entry: Entry) -> _Shown:
    with entry.open() as reader:
        taps = [(tap, reader.summary(tap)) for tap in reader.taps.values()]
        return _Shown(reader.location, reader.info, taps)


def _document(shown: _Shown, found: list[Entry]) -> dict[str, object]:
    return {
        "uri": shown.location,
        **asdict(shown.info),
        "first_non_finite": shown.first_bad[0].key if shown.first_bad else None,
        "taps": [
            {**asdict(tap), "dtype": DTYPES[tap.dtype].name, **asdict(summary)}
            for tap, summary in shown.taps
        ],
        "dumps": [{"step": e.info.step, "rank": e.info.rank, "uri": e.location} for e in found],
    }


def _heading(shown: _Shown, found: list[Entry]) -> Iterator[Text]:
    info = shown.info
    facts = [f"step {info.step}", f"rank {info.rank}", info.mode, f"{len(shown.taps)} taps"]
    if info.key is not None:
        facts.append(f"key {info.key}")
    if info.rows is not None:
        facts.append(f"{info.rows} of {info.padded_rows} rows real")
    yield Text(one_line(", ".join(facts)), "bold")
    yield Text(one_line(shown.location), "dim")
    if info.trace_id:
        yield Text(one_line(f"trace {info.trace_id}"), "dim")
    if len(found) > 1:
        runs = len({entry.info.run for entry in found})
        among = f"steps {found[0].info.step} to {found[-1].info.step}"
        among += f", in {runs} run folders" if runs > 1 else ""
        yield Text(f"one of {len(found)} dumps ({among}): choose with --step and --rank", "dim")
    yield Text()


def _table(shown: _Shown) -> Iterator[Text]:
    rows: list[tuple[tuple[str, ...], str]] = [(_COLUMNS, "bold")]
    for tap, summary in shown.taps:
        shape = "×".join(map(str, tap.shape)) or "scalar"
        part = "real" if shown.info.has_rows(tap) else "all"
        cells = (one_line(tap.key), shape, DTYPES[tap.dtype].name, part, *_cells(summary.real))
        rows.append((cells, "red" if _is_bad(summary.real) else ""))
        if summary.padding is not None:
            rows.append((("", "", "", "padding", *_cells(summary.padding)), "dim"))
    widths = [max(len(cells[at]) for cells, _ in rows) for at in range(len(_COLUMNS))]
    for cells, style in rows:
        padded = (
            cell.ljust(width) if at < _LEFT_ALIGNED else cell.rjust(width)
            for at, (cell, width) in enumerate(zip(cells, widths, strict=True))
        )
        yield Text("  ".join(padded), style)


def _cells(statistics: Statistics) -> tuple[str, ...]:
    numbers = (statistics.min, statistics.max, statistics.mean)
    counts = str(statistics.nan), str(statistics.inf)
    return *("-" if number is None else f"{number:.4g}" for number in numbers), *counts


def _plot(shown: _Shown) -> Iterator[Text]:
    """One line for each tap name, and one column for each layer."""
    series: dict[str, dict[int, Statistics]] = defaultdict(dict)
    for tap, summary in shown.taps:
        if tap.layer is not None:
            series[one_line(tap.key.removeprefix(f"layers.{tap.layer}."))][tap.layer] = summary.real
    if not series:
        return
    layers = sorted({layer for by_layer in series.values() for layer in by_layer})
    yield Text()
    yield Text(f"magnitude (rms, log scale) by layer, {layers[0]} to {layers[-1]}", "bold")
    width = max(map(len, series))
    for name, by_layer in series.items():
        sizes = [each.rms for each in by_layer.values() if each.rms and not _is_bad(each)]
        low, high = min(sizes, default=0.0), max(sizes, default=0.0)
        bars = "".join(_bar(by_layer.get(layer), low, high) for layer in layers)
        line = Text(f"{name:<{width}}  {bars}  {low:.3g} to {high:.3g}")
        line.highlight_regex("!+", "red")
        yield line


def _bar(statistics: Statistics | None, low: float, high: float) -> str:
    if statistics is None:
        return " "
    if _is_bad(statistics):
        return "!"
    if not statistics.rms:
        return "_"
    # A range under a factor of 2 is not stretched, so that noise does not look like a trend.
    span = max(math.log(high) - math.log(low), math.log(2))
    return _BARS[round((math.log(statistics.rms) - math.log(low)) / span * (len(_BARS) - 1))]


def _verdict(shown: _Shown) -> Iterator[Text]:
    yield Text()
    for skipped in shown.info.skipped:
        yield Text(one_line(f"not saved: {skipped.key} ({skipped.reason})"), "yellow")
    if shown.first_bad is None:
        yield Text("no NaN or Inf in real rows", "green")
        return
    tap, summary = shown.first_bad
    row = "" if summary.real.bad_row is None else f", row {summary.real.bad_row}"
    place = f"{tap.key}{row}, step {shown.info.step}, rank {shown.info.rank}"
    yield Text(one_line(f"first NaN or Inf: {place}"), "bold red")


def _is_bad(statistics: Statistics) -> bool:
    return bool(statistics.nan or statistics.inf)
