"""`sgl-otel dump show`: a table of one step's taps, and a plot of their magnitude by layer."""

import math
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace

from rich.text import Text

from sgl_otel.cli.dump.output_token import find_token, token_lines
from sgl_otel.cli.dump.report import across_layers
from sgl_otel.cli.dump.targets import resolve
from sgl_otel.cli.render.table import table
from sgl_otel.cli.render.terminal import one_line, print_json, print_lines
from sgl_otel.dumps.dtypes import DTYPES
from sgl_otel.dumps.errors import DumpError
from sgl_otel.dumps.records import BadRow, StepInfo, Tap
from sgl_otel.dumps.series import DumpFile, Dumps, TraceDumps, dump_files, missing_steps
from sgl_otel.dumps.statistics import Statistics, Summary, measure

_BARS = "▁▂▃▄▅▆▇█"
_COLUMNS = ("tap", "shape", "dtype", "rows", "min", "max", "mean", "NaN", "Inf")


@dataclass(frozen=True)
class _Shown:
    location: str
    info: StepInfo
    taps: list[tuple[Tap, Summary]]
    is_one_request: bool
    others: dict[str, Statistics]
    """By tap, of the ranges of its withheld rows."""

    @property
    def first_bad(self) -> tuple[Tap, Summary] | None:
        """The recorder's own verdict comes first, since it knows a mask's -inf from a fault."""
        bad = [pair for pair in self.taps if _is_bad(pair[1].real)]
        named = (pair for pair in bad if self.info.bad and pair[0].key == self.info.bad.tap)
        return next(named, bad[0] if bad else None)

    @property
    def bad(self) -> BadRow | None:
        """The flight recorder may name a tap whose tensor it did not keep."""
        if self.info.bad is not None and not self.is_one_request:
            return self.info.bad
        return self.first_bad and BadRow(self.first_bad[0].key, self.first_bad[1].real.bad_row)


def run_show(args: Namespace) -> int:
    source = resolve(args.target, args.source)
    found = dump_files(source, args.root)
    missing = missing_steps(source, found)
    token, candidates = None, found
    if args.token is not None:
        token, candidates = find_token(found, args.token, args.request)
    candidates = _select(candidates, args)
    flagged = [file for file in candidates if file.info.bad or file.info.error]
    if flagged and args.request is None:
        candidates = [file for file in candidates if file.info.step == flagged[0].info.step]
    # A collective spreads a NaN to every rank, so within a step the earliest tap is the source.
    read: list[_Shown] = []
    for file in candidates:
        if read and file.info.step != read[-1].info.step:
            if any(step.first_bad for step in read):
                break
            read = []
        read.append(_read(file))
    shown = min(read, key=lambda s: s.taps.index(s.first_bad) if s.first_bad else math.inf)
    if args.json:
        document = _document(shown, found) | {"missing_steps": missing}
        print_json(document | ({"token": asdict(token)} if token else {}))
        return 0
    heading = (*token_lines(token), *_heading(shown, [])) if token else _heading(shown, found)
    print_lines(
        [*heading, *_table(shown), *_plot(shown), *_verdict(shown), *_losses(source, missing)]
    )
    return 0


def _select(found: list[DumpFile], args: Namespace) -> list[DumpFile]:
    chosen = [
        file
        for file in found
        if args.step in (None, file.info.step) and args.rank in (None, file.info.rank)
    ]
    if not chosen:
        ranks = sorted({file.info.rank for file in found})
        raise DumpError(
            f"no dump has that step and rank: there are steps {found[0].info.step} to "
            f"{found[-1].info.step}, and ranks {ranks}"
        )
    if args.request is None:
        return chosen
    holding = [file for file in chosen if file.info.locates(args.request)] or chosen[:1]
    return [replace(file, request=args.request) for file in holding]


def _read(file: DumpFile) -> _Shown:
    with file.open() as reader:
        taps = [(tap, reader.summary(tap)) for tap in reader.taps.values()]
        ranges = {key: reader.others(tap) for key, tap in reader.taps.items()}
        others = {key: measure(reader.whole(tap)) for key, tap in ranges.items() if tap}
        return _Shown(reader.location, file.info, taps, file.request is not None, others)


def _document(shown: _Shown, found: list[DumpFile]) -> dict[str, object]:
    return {
        "uri": shown.location,
        **asdict(shown.info),
        "first_non_finite": shown.bad and shown.bad.tap,
        "taps": [
            {**asdict(tap), "dtype": DTYPES[tap.dtype].name, **asdict(summary)}
            for tap, summary in shown.taps
        ],
        "dumps": [{"step": f.info.step, "rank": f.info.rank, "uri": f.location} for f in found],
    }


def _heading(shown: _Shown, found: list[DumpFile]) -> Iterator[Text]:
    info = shown.info
    facts = [f"step {info.step}", f"rank {info.rank}", info.mode, f"{len(shown.taps)} taps"]
    if info.key is not None:
        facts.append(f"key {info.key}")
    if info.rows is not None:
        facts.append(f"{info.rows} of {info.padded_rows} rows real")
    if info.others:
        facts.append(f"{len(info.others)} of the batch's requests withheld")
    yield Text(one_line(", ".join(facts)), "bold")
    yield Text(one_line(shown.location), "dim")
    if info.trace_id:
        yield Text(one_line(f"trace {info.trace_id}"), "dim")
    if len(found) > 1:
        runs = len({file.info.run for file in found})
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
        if (others := shown.others.get(tap.key)) is not None:
            low, high, _, *counts = _cells(others)
            flags = ("0" if count == "0" else "some" for count in counts)
            rows.append((("", "", "", "withheld", low, high, "-", *flags), "dim"))
    return table(rows, left_aligned=4)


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
    by_reason: dict[str, list[str]] = defaultdict(list)
    for skipped in shown.info.skipped:
        by_reason[skipped.reason].append(skipped.key)
    for reason, keys in by_reason.items():
        yield Text(one_line(f"not saved: {', '.join(across_layers(keys))} ({reason})"), "yellow")
    info = shown.info
    if info.error:
        yield Text(one_line(f"the step ended in an error: {info.error}"), "bold red")
    if (bad := shown.bad) is None:
        yield Text("no NaN or Inf in real rows", "green")
        return
    place: dict[str, object] = {"row": bad.row, "step": info.step, "rank": info.rank}
    place |= {"request": bad.request, "position": bad.position}
    words = (f"{name} {value}" for name, value in place.items() if value is not None)
    yield Text(one_line(f"first NaN or Inf: {bad.tap}, {', '.join(words)}"), "bold red")


def _losses(source: Dumps, missing: int) -> Iterator[Text]:
    if isinstance(source, TraceDumps) and source.fault_not_saved:
        yield Text(one_line(f"in a step that was not saved: {source.fault_not_saved}"), "bold red")
    if missing:
        steps = "1 step is" if missing == 1 else f"{missing} steps are"
        advice = "dropped or deleted: `sgl-otel search --status error` finds any that held a NaN"
        yield Text(f"{steps} missing ({advice})", "yellow")


def _is_bad(statistics: Statistics) -> bool:
    return bool(statistics.nan or statistics.inf)
