"""Finds the recorded reply to each request, and keeps count of those that have none."""

import threading
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import urlsplit

from sgl_otel import wire
from sgl_otel._core.guard import warn_once
from sgl_otel.integrations.playback import matching
from sgl_otel.integrations.playback.answers import Answer, answer_for
from sgl_otel.integrations.playback.exchanges import Exchange, PlaybackError, cleaned_request
from sgl_otel.integrations.playback.matching import Lines, RequestMatcher
from sgl_otel.spans import runtime
from sgl_otel.spans.text.cleaning import Cleaner

__tracebackhide__ = True

_RETRY_HEADER = "x-stainless-retry-count"

players: list["Player"] = []
"""Of the blocks that are open, in any thread. The innermost answers."""


def answer(method: str, url: str, headers: Mapping[str, Any], body: object) -> Answer | None:
    """None for a request that is no model call, which is sent as usual."""
    parts, playing = urlsplit(url), players[-1:]
    if not playing or method.upper() != "POST" or wire.protocol_at(parts.path) is None:
        return None
    if isinstance(body, bytes | str) and "content-encoding" not in headers:
        request = wire.request_at(parts.path, wire.parse_json(body))
        is_retry = headers.get(_RETRY_HEADER, "0") != "0"
        return request and answer_for(playing[0].play(request, is_retry), request, parts.query)
    if "json" not in str(headers.get("content-type", "json")):
        return None
    raise playing[0].miss(f"the body of a call to {parts.path} is streamed or compressed")


class Player:
    def __init__(self, exchanges: Sequence[Exchange], matcher: RequestMatcher, label: str) -> None:
        self.exchanges = exchanges
        self.plays = [0] * len(exchanges)
        self.misses: list[str] = []
        self._matcher = matcher
        self._label = label
        self._lines = [matcher.lines(exchange.sent) for exchange in exchanges]
        self._unplayed: dict[Lines, deque[int]] = defaultdict(deque)
        for index, lines in enumerate(self._lines):
            self._unplayed[lines].append(index)
        self._last_played: dict[Lines, int] = {}
        self._lock = threading.Lock()

    def play(self, request: wire.Request, is_retry: bool) -> Exchange:
        """Equal requests get their replies in the recorded order, each once."""
        lines = self._as_recorded(request)
        with self._lock:
            index = self._next(lines, is_retry) if lines in self._unplayed else None
            if index is not None:
                self._last_played[lines] = index
                self.plays[index] += 1
        if index is None:
            raise self.miss(self._explain(lines, request))
        exchange, call = self.exchanges[index], f"call {index + 1} of {self._label}"
        if exchange.problem:
            raise self.miss(f"{call} cannot be played, since {exchange.problem}")
        if exchange.has_gaps:
            warn_once(call, f"{call} is played without the credentials or media of its real reply")
        return exchange

    def miss(self, message: str) -> PlaybackError:
        if (message := f"Not sent: {message}") not in self.misses:
            self.misses.append(message)
        return PlaybackError(message)

    def _as_recorded(self, request: wire.Request) -> Lines:
        """A recording has no credentials and no media, and may have been redacted."""
        lines, owner = self._matcher.lines(cleaned_request(request, Cleaner(None))), runtime.current
        if lines in self._unplayed or owner is None or not owner.cleaner.redacts:
            return lines
        return self._matcher.lines(cleaned_request(request, owner.cleaner))

    def _next(self, lines: Lines, is_retry: bool) -> int | None:
        unplayed, last = self._unplayed[lines], self._last_played.get(lines)
        if last is None or not (failed := self.exchanges[last]).has_failed:
            return unplayed.popleft() if unplayed else None
        # A client's own retries are one recorded call. Any further retry fails alike.
        is_same_call = is_retry and self.plays[last] < failed.attempts
        return last if is_same_call or not unplayed else unplayed.popleft()

    def _explain(self, lines: Lines, request: wire.Request) -> str:
        if not self.exchanges:
            return f"{self._label} has no calls, and one was made to {request.path}"
        if times := self._lines.count(lines):
            return (
                f"call {self._lines.index(lines) + 1} of {self._label} was made again, and has "
                f"only {times} recorded {'reply' if times == 1 else 'replies'}"
            )
        order = sorted(range(len(self.exchanges)), key=lambda index: self.plays[index] > 0)
        index = order[matching.nearest(lines, [self._lines[each] for each in order])]
        return (
            f"no call in {self._label} matches. The nearest is call {index + 1} "
            f"(- recorded, + now):\n{matching.difference(self._lines[index], lines)}"
        )
