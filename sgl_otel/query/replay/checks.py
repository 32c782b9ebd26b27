"""Sends many recorded calls at once, and holds each new answer to what is expected of it."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from sgl_otel._core.errors import Error
from sgl_otel.query.messages import REASONING, TOOL_CALL, message_parts, reply_parts
from sgl_otel.query.replay.prepared import Replay
from sgl_otel.query.replay.server import ModelServer


@dataclass(frozen=True)
class AnswerRules:
    """Texts match in any case, and whatever their whitespace."""

    wanted: Sequence[str]
    unwanted: Sequence[str]

    def failure(self, answer: str, *, is_final: bool) -> str | None:
        """A step that only calls a tool, as it did before, need not have the wanted texts."""
        said = _folded(answer)
        lacks = [f"lacks {each!r}" for each in self.wanted if _folded(each) not in said]
        has = [f"has {each!r}" for each in self.unwanted if _folded(each) in said]
        return ", ".join(lacks * is_final + has) or None


@dataclass(frozen=True)
class Outcome:
    replay: Replay
    answer: str
    failure: str | None
    changed: bool = False


def send_all(
    server: ModelServer, replays: Sequence[Replay], expected: AnswerRules, jobs: int
) -> list[Outcome]:
    """Raises if the first call cannot be made, since then no other can."""
    outcomes = [_send(server, replays[0], expected)]

    def send(replay: Replay) -> Outcome:
        try:
            return _send(server, replay, expected)
        except Error as error:
            return Outcome(replay, "", str(error))

    threads = ThreadPoolExecutor(jobs)
    try:
        return [*outcomes, *threads.map(send, replays[1:])]
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def _send(server: ModelServer, replay: Replay, expected: AnswerRules) -> Outcome:
    reply = server.ask(replay.request)
    if reply.error:
        return Outcome(replay, "", reply.error.message)
    before = [[p for p in each if p.kind != REASONING] for each in reply_parts(replay.call.span)]
    after = [[p for p in message_parts(c.message) if p.kind != REASONING] for c in reply.choices]
    is_step = all(any(p.kind == TOOL_CALL for p in each) for each in (*before, *after))
    old, new = (["\n".join(p.text for p in each) for each in side] for side in (before, after))
    failures = (expected.failure(answer, is_final=not is_step) for answer in new or [""])
    return Outcome(replay, "\n".join(new), next(filter(None, failures), None), old != new)


def _folded(text: str) -> str:
    return " ".join(text.casefold().split())
