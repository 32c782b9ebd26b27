"""Prints a comparison: the verdict, a table of error by tap, and a plot of it by layer."""

import math
import re
import shlex
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict

from rich.text import Text

from sgl_otel.cli.render.table import table
from sgl_otel.cli.render.terminal import one_line, print_json, print_lines
from sgl_otel.dumps import Comparison, Divergence
from sgl_otel.dumps.compare.results import TapError

_MOST = 8
_TABLE_ROWS = 12
_PLOT_HEIGHT = 8
_BARS = " ▁▂▃▄▅▆▇█"


def report(comparison: Comparison, args: Namespace) -> int:
    first = comparison.first_divergence
    if args.json:
        head = {"ok": comparison.ok, "verdict": str(comparison)}
        keys = {
            "first_divergence": first and first.key,
            "first_difference": comparison.first_difference,
        }
        print_json(head | keys | asdict(comparison))
    else:
        print_lines(list(_lines(comparison, args.all)))
    return 0 if comparison.ok else 1


def _lines(comparison: Comparison, in_full: bool) -> Iterator[Text]:
    if (first := comparison.first_divergence) is None:
        is_clear = comparison.ok and not comparison.statistics_only
        yield _line(str(comparison), "green" if is_clear else "yellow")
    else:
        yield from _divergence(first)
    if comparison.taps:
        steps = f"{comparison.diverging_steps} of {comparison.steps} steps differ" if first else ""
        different = comparison.first_difference
        identical = f"the first tap that is not bit-identical is {different}"
        rows = f"{comparison.rows} rows were paired by {comparison.paired_by}"
        rows += f" {comparison.coverage}" if first else ""
        facts = (rows, steps, identical if different else "every tap is bit-identical")
        yield _line("; ".join(filter(None, facts)))
    if comparison.first_difference or in_full:
        yield Text()
        yield from _table(comparison, in_full)
        yield from _plot(comparison)
    if remarks := list(_remarks(comparison)):
        yield Text()
        yield from remarks
    if first is not None:
        yield Text()
        yield _line(f"Try next: sgl-otel dump show {shlex.quote(first.b)}", "dim")


def _divergence(first: Divergence) -> Iterator[Text]:
    yield _line(f"first divergence: {first.key}", "bold red")
    yield _line(f"  {first.evidence}")
    yield _line(f"  {first}")
    if first.index:
        rows = _listed([str(row) for row in first.rows])
        yield _line(f"  at index {list(first.index)}; {first.count} values differ, in rows {rows}")
    owner = [f"request {first.request}"] * (first.request is not None)
    owner += [f"position {first.position}"] * (first.position is not None)
    if owner:
        yield _line(f"  row {first.row} is {', '.join(owner)}")
    yield _line(f"  A: {first.a}", "dim")
    yield _line(f"  B: {first.b}", "dim")


def _table(comparison: Comparison, in_full: bool) -> Iterator[Text]:
    """The taps around the divergence, or else the first to differ and those nearest to one."""
    errors, first = comparison.errors, comparison.first_divergence
    keys = [error.key for error in errors]
    if in_full or len(errors) <= _TABLE_ROWS:
        chosen = set(range(len(errors)))
    elif first is not None:
        at = keys.index(first.key)
        chosen = set(range(max(at - 5, 0), min(at + 4, len(errors))))
    else:
        ratios = [(error.median / (error.noise or math.inf), error.worst) for error in errors]
        chosen = {*sorted(range(len(errors)), key=ratios.__getitem__)[-4:], len(errors) - 1}
    if comparison.first_difference:
        chosen.add(keys.index(comparison.first_difference))
    is_partial = _is_partial(comparison)
    heading = ("tap", "median error", "worst row", *["in its rows"] * is_partial, "noise", "")
    rows = [(heading, "bold")]
    for at in sorted(chosen):
        error = errors[at]
        numbers = (error.median, error.worst, *[error.in_fault] * is_partial, error.noise)
        is_first = first is not None and error.key == first.key
        label = one_line(error.key) + (f" ({error.section})" if error.section else "")
        cells = (label, *("-" if n is None else f"{n:.2g}" for n in numbers), "◀" * is_first)
        rows.append((cells, "bold red" if is_first else ""))
    yield from table(rows, left_aligned=1)
    if len(chosen) < len(errors):
        yield _line(f"{len(chosen)} of {len(errors)} taps: --all lists every one", "dim")


def _is_partial(comparison: Comparison) -> bool:
    """Whether the fault is in so few rows that the median over all of them hides it."""
    first = comparison.first_divergence
    own = (error for error in comparison.errors if first and error.key == first.key)
    return any((error.in_fault or 0) > 2 * error.median for error in own)


def _plot(comparison: Comparison) -> Iterator[Text]:
    """A bar for each layer's largest median error, and a line at the noise level."""
    is_partial, first = _is_partial(comparison), comparison.first_divergence
    by_layer: dict[int, list[TapError]] = defaultdict(list)
    for error in comparison.errors:
        if error.layer is not None and error.noise:
            by_layer[error.layer].append(error)
    layers = sorted(by_layer)
    bars = [
        max(((e.in_fault or 0) if is_partial else e.median) for e in by_layer[n]) for n in layers
    ]
    if len(layers) < 2 or not any(bars):
        return
    noise = [by_layer[layer][-1].noise for layer in layers]
    low = min(noise) / 2
    high = max(value for value in (*bars, *noise, low * 16) if math.isfinite(value))

    def height(value: float) -> float:
        return _PLOT_HEIGHT * math.log(min(max(value, low), high) / low) / math.log(high / low)

    width = 2 if len(layers) <= 40 else 1
    rows = "in the rows that diverge" if is_partial else "median"
    yield Text()
    yield Text(f"error by layer ({rows}, log scale); ─ is the noise level", "bold")
    for level in reversed(range(_PLOT_HEIGHT)):
        value = low * (high / low) ** ((level + 1) / _PLOT_HEIGHT)
        line = Text(f"{value:8.2g} │" if level % 2 else f"{'':8} │")
        for layer, bar, usual in zip(layers, bars, noise, strict=True):
            cell = _BARS[round(min(max(height(bar) - level, 0), 1) * 8)]
            mark = "─" if min(int(height(usual)), _PLOT_HEIGHT - 1) == level else " "
            is_wrong = first is not None and first.layer is not None and layer >= first.layer
            shown = "!" if math.isinf(bar) else cell.strip() or mark
            line.append(shown if width == 2 or mark == " " else mark, "red" if is_wrong else "")
            line.append(mark * (width - 1))
        line.rstrip()
        yield line
    axis = ""
    for at, layer in enumerate(layers):
        if at % 5 == 0:
            axis = axis.ljust(at * width) + str(layer)
    yield Text(f"{'layer':>8}  {axis}")
    if first is not None and first.layer in layers:
        yield Text(" " * (10 + width * layers.index(first.layer)) + f"▲ {first.layer}", "bold red")


def _remarks(comparison: Comparison) -> Iterator[Text]:
    has_divergence = comparison.first_divergence is not None
    for parting in comparison.partings[not has_divergence : _MOST]:
        yield _line(f"request {parting.request}: {parting}" if parting.request else str(parting))
    if has_divergence and comparison.dropped:
        yield _line(
            f"{comparison.dropped} steps were dropped, and may hold an earlier fault", "yellow"
        )
    if has_divergence and comparison.statistics_only:
        yield _line("only statistics were compared, so the cause may be earlier", "yellow")
    if has_divergence:
        yield from (_line(fault, "red") for fault in comparison.faults)
    by_reason: dict[str, list[str]] = defaultdict(list)
    for entry in comparison.not_compared:
        key, _, reason = entry.rpartition(": ")
        by_reason[f"not compared ({reason})"].append(key)
    for label, items in (
        ("never change in the graph, but do in eager steps", comparison.frozen),
        ("taps only in A", across_layers(comparison.only_in_a)),
        ("taps only in B", across_layers(comparison.only_in_b)),
        ("steps only in A", [name.rpartition("/")[2] for name in comparison.steps_only_in_a]),
        ("steps only in B", [name.rpartition("/")[2] for name in comparison.steps_only_in_b]),
        ("not saved", comparison.skipped),
        *((label, across_layers(keys)) for label, keys in by_reason.items()),
    ):
        if items:
            yield _line(f"{label}: {_listed(items)}", "yellow")
    yield from (_line(f"note: {note}", "dim") for note in comparison.notes)


def across_layers(keys: Iterable[str]) -> list[str]:
    """`layers.*.q` for a tap that several layers have."""
    same: dict[str, list[str]] = defaultdict(list)
    for key in keys:
        same[re.sub(r"^layers\.\d+\.", "layers.*.", key)].append(key)
    return [pattern if len(each) > 2 else ", ".join(each) for pattern, each in same.items()]


def _line(text: str, style: str = "") -> Text:
    return Text(one_line(text), style)


def _listed(items: Sequence[str]) -> str:
    more = f" and {len(items) - _MOST} more" if len(items) > _MOST else ""
    return ", ".join(items[:_MOST]) + more
