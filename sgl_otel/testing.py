"""For pytest: the fixture `recorded_prompts`, and the marker `playback` with its flag.

pytest loads this module by itself wherever sgl-otel is installed.
"""

from __future__ import annotations

import hashlib
import os
import re
import shutil
from collections.abc import Generator, Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

import sgl_otel
from sgl_otel._core.settings import Settings
from sgl_otel._setup import pinned, stop
from sgl_otel.spans import runtime

if TYPE_CHECKING:
    from sgl_otel.integrations.playback import Playback
    from sgl_otel.query.records import Generation, Region

__all__ = ["Recording", "recorded_prompts"]

_FLAG = "--record-calls"
_PLAYBACK: pytest.StashKey[Playback] = pytest.StashKey()
_HAS_PASSED = pytest.StashKey[bool]()
_NOTE = "sgl-otel"


class Recording:
    """What the test has recorded so far. Each read waits for SGLang's queued work."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def regions(self, name: str | None = None) -> list[Region]:
        """Oldest first."""
        __tracebackhide__ = True
        if sgl_otel.flush().dropped:  # A test that something was not sent would pass unseen.
            pytest.fail("part of this test's record was lost: the warning in its log says why")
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
    tmp_path_factory: pytest.TempPathFactory,
    monkeypatch: pytest.MonkeyPatch,
) -> Iterator[Recording]:
    """Records every model call of the test as it was sent, and exports nothing."""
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
    with pinned(replace(settings, is_verbatim=True), provider):
        yield Recording(directory)
    shutil.rmtree(directory, ignore_errors=True)  # It has whatever secrets the test has sent.


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("sgl-otel").addoption(
        _FLAG,
        action="store_true",
        help="send the model calls of tests that are marked `playback`, and write their files anew",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "playback(source=None, ignore=(), ignore_fields=()): answer the test's model calls from "
        f"its own file, which {_FLAG} writes, or from `source`",
    )


@pytest.fixture(autouse=True)
def _sgl_otel_playback(request: pytest.FixtureRequest) -> Iterator[None]:
    """A fixture, so that the calls of the test's other fixtures are played too."""
    __tracebackhide__ = True
    item: pytest.Item = request.node
    if (marker := item.get_closest_marker("playback")) is None:
        yield
        return
    from sgl_otel.integrations.playback import files, playback

    options = dict(marker.kwargs)
    source = options.pop("source", None) or next(iter(marker.args), None) or _own_file(item)
    path = item.path.parent / source
    recording: Recording = request.getfixturevalue("recorded_prompts")
    if request.config.getoption(_FLAG) and path.suffix in files.SUFFIXES:
        failures = request.session.testsfailed  # unittest's do not raise in `pytest_runtest_call`.
        yield
        has_passed = item.stash.get(_HAS_PASSED, False) and request.session.testsfailed == failures
        # On the test's report, which reaches the terminal from a worker of xdist too.
        item.user_properties.append((_NOTE, _save(recording, path, has_passed)))
    elif not path.exists():
        advice = f": run the test once with {_FLAG}" if path.suffix in files.SUFFIXES else ""
        pytest.fail(f"{path} does not exist{advice}", pytrace=False)
    else:
        with playback(os.path.relpath(path), **options) as item.stash[_PLAYBACK]:
            yield


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    """A call with no match fails the test itself, and not just its teardown."""
    __tracebackhide__ = True
    playing = item.stash.get(_PLAYBACK, None)
    try:
        yield
    except (Exception, pytest.fail.Exception) as error:
        if playing is not None:
            playing.check(error)
        raise
    if playing is not None:
        playing.check()
    item.stash[_HAS_PASSED] = True


def pytest_terminal_summary(terminalreporter: Any) -> None:
    for report in chain.from_iterable(terminalreporter.stats.values()):
        if note := dict(getattr(report, "user_properties", ())).get(_NOTE):
            terminalreporter.line(note)


def _own_file(item: pytest.Item) -> Path:
    name = item.nodeid.partition("::")[2].replace("::", ".") or item.name
    safe = re.sub(r"[^\w.\[\]-]", "_", name)[:120]
    # Parameters that differ only in case or punctuation must not share a file.
    if safe != name or (parameters := name.partition("[")[2]) != parameters.lower():
        safe += "-" + hashlib.sha256(name.encode()).hexdigest()[:8]
    return Path("recordings", item.path.stem, f"{safe}.yaml")


def _save(recording: Recording, path: Path, has_passed: bool) -> str:
    from sgl_otel.integrations.playback import exchanges, files

    owner = runtime.current
    assert owner is not None  # `recorded_prompts` keeps tracing on.
    stop()  # This ends the streams that the test has left open.
    real = exchanges.from_generations(recording.generations())
    if not has_passed and (path.exists() or not real):
        return f"did not write {path}, since the test did not pass"
    saved = [each.cleaned(owner.cleaner) for each in real]
    files.write(path, saved)
    lines = [f"recorded {len(saved)} {'call' if len(saved) == 1 else 'calls'} in {path}"]
    for number, (before, after) in enumerate(zip(real, saved, strict=True), 1):
        if after.response != before.response or after.has_gaps:
            lines.append(
                f"  warning: the reply of call {number} will not be played as it came, "
                "since the file leaves out credentials, media and what `redact` changes"
            )
    return "\n".join(lines)
