"""The pytest fixture `recorded_prompts`, for asserting on what the code under test sent.

pytest loads this module by itself wherever sgl-otel is installed.
"""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

import sgl_otel
from sgl_otel._core.settings import Settings
from sgl_otel._setup import pinned
from sgl_otel.spans import runtime

if TYPE_CHECKING:
    from sgl_otel.query.records import Generation, Region

__all__ = ["Recording", "recorded_prompts"]


class Recording:
    """What the test has recorded so far. Each read waits for SGLang's queued work."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def regions(self, name: str | None = None) -> list[Region]:
        """Oldest first."""
        sgl_otel.flush()
        return sgl_otel.search(name, self.directory, limit=None)[::-1]

    def generations(self, region: str | None = None) -> list[Generation]:
        """Oldest first: all of them, or those below regions of this name."""
        found = {each.span_id: each for r in self.regions(region) for each in r.generations}
        return sorted(found.values(), key=lambda each: each.start_ns)

    def generation(self, name: str | None = None, region: str | None = None) -> Generation:
        """The one generation with this variable name or span name, or the only one of all."""
        __tracebackhide__ = True
        recorded = self.generations(region)
        names = (name, f"gen {name}", f"select {name}")
        found = [each for each in recorded if name is None or each.name in names]
        if len(found) != 1:
            wanted = "one generation" if name is None else f"one generation named {name!r}"
            pytest.fail(f"expected {wanted}, and recorded {[each.name for each in recorded]}")
        return found[0]


@pytest.fixture
def recorded_prompts(
    tmp_path_factory: pytest.TempPathFactory, monkeypatch: pytest.MonkeyPatch
) -> Iterator[Recording]:
    """Records every model call of the test, in or out of a region, and exports nothing."""
    from opentelemetry.sdk.trace import TracerProvider, sampling

    before = runtime.current
    directory = tmp_path_factory.mktemp("sgl-otel")
    with monkeypatch.context() as environment:
        environment.delenv("OTEL_SDK_DISABLED", raising=False)
        # A provider of its own keeps out the application's sampler and exporters.
        provider = TracerProvider(sampling.ALWAYS_ON, shutdown_on_exit=False)
    settings = Settings.load(
        directory=directory,
        endpoint="",
        enabled=True,
        trace_all=True,
        capture_content=True,
        redact=before.settings.redact if before else None,
    )
    with pinned(settings, provider):
        yield Recording(directory)
