"""`sgl-otel dump verify`: where a server departs from transformers, for one served request."""

from __future__ import annotations

import sys
from argparse import Namespace

from sgl_otel._core.errors import require
from sgl_otel.cli.dump import resolve
from sgl_otel.cli.dump.report import report
from sgl_otel.cli.render.terminal import safe
from sgl_otel.diagnose import storage
from sgl_otel.diagnose.record import Record
from sgl_otel.dumps.series import TraceDumps
from sgl_otel.query import ids


def run(args: Namespace) -> int:
    served = resolve(args.target, args.source)
    require("torch", "all")
    from sgl_otel.diagnose.verify.taps import verify

    comparison = verify(
        served,
        checkpoint=args.model,
        trust_remote_code=args.trust_remote_code,
        device=args.device,
        root=args.root,
        records=_records(args) if isinstance(served, TraceDumps) else (),
        progress=lambda text: print(safe(text), file=sys.stderr, flush=True),
    )
    return report(comparison, args)


def _records(args: Namespace) -> list[Record]:
    found = map(storage.read, ids.resolve(args.target, args.source).spans())
    return [record for stored in found if stored for record in stored.records]
