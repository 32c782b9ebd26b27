"""The pass that a command makes over many regions, with progress on standard error."""

import sys
import time
from argparse import Namespace
from collections.abc import Iterator

from sgl_otel.cli.arguments import read_filter
from sgl_otel.cli.render.terminal import counted
from sgl_otel.query.find import Search, explain_miss, open_source
from sgl_otel.query.regions import StoredRegion

_QUIET_SECONDS = 1.0
_TERMINAL_SECONDS = 0.2
_LOG_SECONDS = 5.0
_LOOSE_CALLS = (
    "Calls that are in no region, or in a running one, are left out: `sgl-otel calls` has them."
)


class Scan:
    def __init__(self, args: Namespace) -> None:
        self._args, self.wanted = args, read_filter(args)
        self.notes: list[str] = []
        """Why regions may be missing. Filled once `regions` has ended."""
        self.miss: str | None = None
        """Why no region matched, if none did."""
        self._regions = self._spans = 0
        self._report_at = time.monotonic() + _QUIET_SECONDS

    def regions(self, *, nested: bool) -> Iterator[StoredRegion]:
        limit = self._args.limit
        try:
            with open_source(self._args.source) as source:
                source.on_progress = self._report
                search = Search(source, self.wanted, limit, nested=nested)
                for region in search:
                    self._regions += 1
                    self._report(0)
                    yield region
                if search.has_more:
                    source.note(f"Only the newest {counted(limit, 'region')} were read.")
                if source.newest_loose_call(self.wanted):
                    source.note(_LOOSE_CALLS)
                self.notes = source.notes
                self.miss = None if self._regions else explain_miss(source, self.wanted)
        finally:
            if sys.stderr.isatty():
                print("\r\x1b[K", end="", file=sys.stderr, flush=True)

    def _report(self, spans: int) -> None:
        self._spans += spans
        if (now := time.monotonic()) >= self._report_at:
            is_terminal = sys.stderr.isatty()
            self._report_at = now + (_TERMINAL_SECONDS if is_terminal else _LOG_SECONDS)
            line = f"Reading… {counted(self._regions, 'region')} so far"
            line += f", {counted(self._spans, 'span')} read" * bool(self._spans)
            print(line, end="\r" if is_terminal else "\n", file=sys.stderr, flush=True)
