"""Warns, while a server runs, of watched modules that its steps do not call."""

from __future__ import annotations

import re

from sgl_otel._core.guard import warn_once
from sgl_otel.graph.base.record import Step
from sgl_otel.graph.output.snapshot import Snapshot

_PART = re.compile(r"(?:^|(?<=\.))(?:input|output)\b")


class SilentModules:
    def __init__(self) -> None:
        self._seen: set[int] = set()
        """The numbers of taps that steps have had. Comparing every step's keys would cost more."""

    def check(self, step: Step, snapshot: Snapshot) -> None:
        options = step.options
        if len(snapshot.taps) in self._seen or options.names or options.layers:
            return
        self._seen.add(len(snapshot.taps))
        keys = (data.tap.key for data in snapshot.taps)
        fired = {key[: part.start()] for key in keys for part in _PART.finditer(key)}
        if silent := [path for prefix, path in step.watched.items() if prefix not in fired]:
            listed = ", ".join(map(repr, silent[:5])) + (", ..." if len(silent) > 5 else "")
            warn_once(
                f"silent {listed}",
                f"{len(silent)} watched modules did not fire in step {step.number} ({listed}), so "
                "nothing checks them there: a fused or compiled path skips them. Watch the "
                "modules around them",
            )
