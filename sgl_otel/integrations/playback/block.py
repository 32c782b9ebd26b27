"""The `with` block, and the sources that it takes."""

import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TypeAlias

import wrapt

from sgl_otel._core import patcher
from sgl_otel._core.errors import SettingError
from sgl_otel.integrations.playback import files
from sgl_otel.integrations.playback.exchanges import Exchange, PlaybackError, from_generations
from sgl_otel.integrations.playback.matching import RequestMatcher
from sgl_otel.integrations.playback.player import Player, players
from sgl_otel.integrations.playback.transports import HOOKS
from sgl_otel.query import ids, search
from sgl_otel.query.records import Generation, Region

Source: TypeAlias = str | os.PathLike[str] | Region | Generation | Iterable[Region | Generation]

_KEYS = {
    "openai": ("OPENAI_API_KEY",),
    "anthropic": ("ANTHROPIC_API_KEY",),
    "gcp.gemini": ("GEMINI_API_KEY",),
    "aws.bedrock": ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"),
}
"""Without these, each provider's client refuses to start."""

_awaited: set[str] = set()


def playback(
    source: Source,
    *,
    ignore: Iterable[str | re.Pattern[str]] = (),
    ignore_fields: Iterable[str] = (),
) -> "Playback":
    """A `with` block in which recorded replies answer the model calls of every thread.

    A call with no match is not sent. It raises, and the block raises too when it ends.

    Args:
        source: An export, a data folder, a test's YAML file, the id or Jaeger URL of a trace,
            "last", or regions and generations from `search`.
        ignore: Regular expressions for text that may differ, such as a timestamp.
        ignore_fields: Fields of the request that may differ, such as `seed` or `metadata.run`.
    """
    matcher = RequestMatcher(ignore, ignore_fields)
    label = os.fspath(source) if isinstance(source, str | os.PathLike) else "the recording"
    return Playback(_load(source, label), matcher, label)


class Playback:
    """Each `with` block plays the recording from its start."""

    def __init__(self, exchanges: list[Exchange], matcher: RequestMatcher, label: str) -> None:
        self._recording = (exchanges, matcher, label)
        self._player = Player(*self._recording)
        self._keys: list[str] = []

    @property
    def unplayed(self) -> int:
        """How many recorded calls the program has not made."""
        return self._player.plays.count(0)

    def check(self, error: BaseException | None = None) -> None:
        """Raise for the calls that have had no match since the last check."""
        __tracebackhide__ = True
        misses, self._player.misses = self._player.misses, []
        if misses and not (isinstance(error, PlaybackError) and misses == [str(error)]):
            others = f"\n{len(misses) - 1} more had no match." if misses[1:] else ""
            raise PlaybackError(misses[0] + others) from error

    def __enter__(self) -> "Playback":
        if self._player in players:
            raise SettingError("this playback is open already: call playback() for another")
        self._player = Player(*self._recording)
        players.append(self._player)
        try:
            for module in HOOKS:
                _hook(module)
        except BaseException:
            self._close()
            raise
        for provider in {exchange.sent.provider(None) for exchange in self._player.exchanges}:
            self._keys += [name for name in _KEYS.get(provider, ()) if name not in os.environ]
        os.environ.update(dict.fromkeys(self._keys, "unused"))
        return self

    def __exit__(self, kind: object, error: BaseException | None, stack: object) -> None:
        __tracebackhide__ = True
        self._close()
        if isinstance(error, Exception | SystemExit | None):
            self.check(error)

    async def __aenter__(self) -> "Playback":
        return self.__enter__()

    async def __aexit__(self, kind: object, error: BaseException | None, stack: object) -> None:
        self.__exit__(kind, error, stack)

    def _close(self) -> None:
        players.remove(self._player)
        while self._keys:
            os.environ.pop(self._keys.pop(), None)
        if not players:
            for hook in HOOKS.values():
                patcher.undo(hook.name)


def _hook(module: str) -> None:
    if module not in sys.modules:
        if module not in _awaited:
            _awaited.add(module)
            wrapt.register_post_import_hook(lambda _: _hook(module), module)
    elif players and sys.modules[module] is not None and not patcher.apply(HOOKS[module]):
        raise PlaybackError(f"playback cannot keep this version of {module} from sending")


def _load(source: Source, label: str) -> list[Exchange]:
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        if path.suffix in files.SUFFIXES:
            return files.read(path)
        if isinstance(source, str) and ids.is_id(source) and not path.exists():
            source = [call.span for call in ids.resolve(source).calls()]
        elif "://" in label:
            raise SettingError(
                f"{label} names no trace: give a trace's URL, or what `search` found"
            )
        else:
            source = search(None, source, limit=None)
    generations: list[Generation] = []
    for each in source if isinstance(source, Iterable) else [source]:
        if not isinstance(each, Region | Generation):
            raise SettingError(f"source must be a path, a trace id or regions, not {each!r}")
        generations += each.generations if isinstance(each, Region) else [each]
    if not (exchanges := from_generations(generations)):
        raise PlaybackError(
            f"{label} has no call that was made over HTTP and recorded with its content"
        )
    return exchanges
