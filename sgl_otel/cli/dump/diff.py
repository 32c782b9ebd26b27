"""`sgl-otel dump diff`: where two runs first part."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator, Sequence
from dataclasses import asdict

from rich.text import Text

from sgl_otel.cli.dump import resolve
from sgl_otel.cli.render.messages import one_line
from sgl_otel.cli.render.terminal import console, print_json
from sgl_otel.dumps import Comparison, diff

_MOST = 8


def run(args: Namespace) -> int:
    a, b = (resolve(target, args.source) for target in (args.a, args.b))
    comparison = diff(a, b, rtol=args.rtol, atol=args.atol, root=args.root)
    if args.json:
        first = comparison.first_divergence
        key = None if first is None else first.key
        print_json({"ok": comparison.ok, "first_divergence": key, **asdict(comparison)})
    else:
        out = console()
        for text, style in _lines(comparison):
            out.print(Text(one_line(text), style), soft_wrap=True)
    return 0 if comparison.ok else 1


def _lines(comparison: Comparison) -> Iterator[tuple[str, str]]:
    if (first := comparison.first_divergence) is None:
        yield str(comparison), "green" if comparison.ok else "yellow"
    else:
        yield f"first divergence: {first.key}", "bold red"
        yield f"  {first}", ""
        if first.index:
            rows = _listed([str(row) for row in first.rows])
            yield f"  at index {list(first.index)}; {first.count} values differ, in rows {rows}", ""
        if first.request is not None:
            yield f"  row {first.row} is request {first.request}", ""
        yield f"  A: {first.a}", "dim"
        yield f"  B: {first.b}", "dim"
        yield f"{comparison.diverging_steps} of {comparison.steps} steps differ", ""
        later = dict.fromkeys(
            found.key for found in comparison.divergences if found.key != first.key
        )
        if later:
            yield f"taps that differ after it: {_listed(list(later))}", ""
    for label, items in (
        ("never change in the graph, but do in eager steps", comparison.frozen),
        ("taps only in A", comparison.only_in_a),
        ("taps only in B", comparison.only_in_b),
        ("steps only in A", [name.rpartition("/")[2] for name in comparison.steps_only_in_a]),
        ("steps only in B", [name.rpartition("/")[2] for name in comparison.steps_only_in_b]),
        ("not saved", comparison.skipped),
    ):
        if items:
            yield f"{label}: {_listed(items)}", "yellow"


def _listed(items: Sequence[str]) -> str:
    more = f" and {len(items) - _MOST} more" if len(items) > _MOST else ""
    return ", ".join(items[:_MOST]) + more
