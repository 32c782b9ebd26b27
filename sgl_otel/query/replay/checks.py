"""Sends many recorded calls at once, and holds each new answer to what is expected of it."""

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from sgl_otel._core.errors import Error
from sgl_otel.query.messages import REASONING, TOOL_CALL, FlatPart, message_parts, reply_parts
from sgl_otel.query.replay.prepared import Replay
from sgl_otel.query.replay.server import ModelServer


@dataclass(frozen=True)
class ReplayResult:
    replay: Replay
    answer: str
    failure: str | None
    changed: bool = False


def send_all(
    server: ModelServer,
    replays: Sequence[Replay],
    wanted: list[str],
    unwanted: list[str],
    jobs: int,
) -> list[ReplayResult]:
    """Texts match in any case, and whatever their whitespace.

    A step that calls a tool, as it did before, need not have the wanted texts if its run's answer
    is checked too. Raises if the first call cannot be made, since then no other can.
    """
    spans = (each.call.span for each in replays)
    answered = {span.trace_id for span in spans if not _is_step(reply_parts(span))}

    def send(replay: Replay) -> ReplayResult:
        reply, span = server.ask(replay.request), replay.call.span
        if reply.error:
            return ReplayResult(replay, "", reply.error.message)
        before, after = reply_parts(span), [message_parts(c.message) for c in reply.choices]
        is_exempt = span.trace_id in answered and _is_step([*before, *after])
        old, new = _answers(before), _answers(after)
        failures = (_failure(each, [] if is_exempt else wanted, unwanted) for each in new or [""])
        return ReplayResult(replay, "\n".join(new), next(filter(None, failures), None), old != new)

    def try_to_send(replay: Replay) -> ReplayResult:
        try:
            return send(replay)
        except Error as error:
            return ReplayResult(replay, "", str(error))

    threads = ThreadPoolExecutor(jobs)
    try:
        return [send(replays[0]), *threads.map(try_to_send, replays[1:])]
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def _is_step(choices: list[list[FlatPart]]) -> bool:
    """Whether each choice calls a tool. An embedding has no choices, and is a step too."""
    return all(any(part.kind == TOOL_CALL for part in parts) for parts in choices)


def _answers(choices: list[list[FlatPart]]) -> list[str]:
    return ["\n".join(part.text for part in parts if part.kind != REASONING) for parts in choices]


def _failure(answer: str, wanted: Iterable[str], unwanted: Iterable[str]) -> str | None:
    said = _folded(answer)
    lacks = [f"lacks {each!r}" for each in wanted if _folded(each) not in said]
    has = [f"has {each!r}" for each in unwanted if _folded(each) in said]
    return ", ".join(lacks + has) or None


def _folded(text: str) -> str:
    return " ".join(text.casefold().split())
