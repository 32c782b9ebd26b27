"""The options, memory and threads of one run. While `current` is None, dumps are off."""

import itertools
import time
from collections.abc import Mapping

from sgl_otel._core.guard import lose
from sgl_otel.graph.base.copies import Copies
from sgl_otel.graph.base.device import Devices
from sgl_otel.graph.base.step import Step
from sgl_otel.graph.options import Options
from sgl_otel.graph.output.checker import Checker
from sgl_otel.graph.output.writer import Writer
from sgl_otel.graph.step.implicit import ImplicitSteps
from sgl_otel.spans import runtime

CRASH_SECONDS = 10.0
"""How long a failing step or server is held up so that its report reaches the disk."""


class Recorder:
    def __init__(self, options: Options) -> None:
        self.options = self.initial_options = options
        self.devices = Devices(options)
        self.writer = Writer(options)
        self.checker = Checker(options, self.writer)
        self.implicit = ImplicitSteps(self)
        self.last_step: int | None = None
        self._numbers = itertools.count()
        self.unsampled: Step | None = None
        """The last step, while the checker waits for its sampled tokens."""

    def next_number(self) -> int | None:
        """The next step's number, or None if that step is not selected."""
        number = self.last_step = next(self._numbers)
        return number if self.options.wants_step(number) else None

    def new_step(self, number: int = 0) -> Step:
        self.end_sampling()
        options = self.options
        copies = Copies(self.devices, options, self.checker)
        return Step(
            copies, options, number, model=model, roles=roles, stores_tokens=stores_tokens()
        )

    def submit(self, step: Step) -> None:
        if step.sampled is not None:
            self.unsampled = step
        self.checker.submit(step)

    def discard(self, step: Step) -> None:
        self.checker.discard(step.copies)

    def end_sampling(self) -> None:
        """Stop waiting for the last step's sampled tokens."""
        step, self.unsampled = self.unsampled, None
        if step is not None and step.sampled is not None:
            step.sampled.set()

    def change(self, changes: Mapping[str, str]) -> None:
        self.options = self.options.changed(changes)
        self.writer.disk_bytes = self.options.disk_bytes

    def flush(self, seconds: float) -> int:
        self.implicit.release()
        self.end_sampling()
        return self.wait(seconds)

    def wait(self, seconds: float) -> int:
        """Wait for the steps submitted so far, and return how many are still pending."""
        deadline = time.monotonic() + seconds
        return self.checker.wait(deadline) + self.writer.flush(deadline)

    def close(self) -> None:
        self.flush(0)
        if self.devices.any_failed():
            self.checker.save_recent()
        if stuck := self.checker.close() + self.writer.close():
            lose("dumps", f"{stuck} dumps were still waiting for the GPU or the disk", stuck)
        for device in list(self.devices.values()):
            device.close(is_idle=not stuck)


current: Recorder | None = None

engine_driven = False
"""Whether only the steps of `batch_step` count."""

model: Mapping[str, object] | None = None
"""What `describe_model` was told."""

roles: dict[tuple[str, int | None], str] = {}
"""Of the watched taps that are a block's output, by name and layer."""

watched: dict[str, str] = {}
"""The path of each watched module, by the prefix of its taps' keys. It is replaced, not changed."""

has_seen_private = False
"""Whether a private request has run, whose tokens may linger in the engine's static buffers."""


def stores_tokens() -> bool:
    """Token ids spell out text, in a form that a `redact` callback cannot read."""
    settings = runtime.current and runtime.current.settings
    return not settings or (settings.capture_content and settings.redact is None)
