"""`sgl-otel dump diff` and `verify`: where a run first departs from its reference."""

from argparse import Namespace

from sgl_otel._core.errors import require
from sgl_otel.cli.dump.report import report
from sgl_otel.cli.dump.targets import resolve
from sgl_otel.cli.render.terminal import print_notes
from sgl_otel.dumps import diff
from sgl_otel.dumps.series import TraceDumps
from sgl_otel.query import ids


def run_diff(args: Namespace) -> int:
    a = resolve(args.a, args.source_a or args.source)
    b = resolve(args.b, args.source_b or args.source)
    return report(diff(a, b, rtol=args.rtol, atol=args.atol, root=args.root), args)


def run_verify(args: Namespace) -> int:
    served = resolve(args.target, args.source)
    require("torch", "all")
    from sgl_otel.diagnose import storage
    from sgl_otel.diagnose.verify.taps import verify

    spans = ids.resolve(args.target, args.source).spans() if isinstance(served, TraceDumps) else ()
    comparison = verify(
        served,
        checkpoint=args.model,
        trust_remote_code=args.trust_remote_code,
        device=args.device,
        root=args.root,
        records=[each for stored in map(storage.read, spans) if stored for each in stored.records],
        progress=lambda text: print_notes([text]),
    )
    return report(comparison, args)
