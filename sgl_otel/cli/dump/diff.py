"""`sgl-otel dump diff`: where two runs first differ by more than noise."""

from __future__ import annotations

from argparse import Namespace

from sgl_otel.cli.dump import resolve
from sgl_otel.cli.dump.report import report
from sgl_otel.dumps import diff


def run(args: Namespace) -> int:
    a = resolve(args.a, args.source_a or args.source)
    b = resolve(args.b, args.source_b or args.source)
    return report(diff(a, b, rtol=args.rtol, atol=args.atol, root=args.root), args)
