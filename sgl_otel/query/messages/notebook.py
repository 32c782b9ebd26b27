"""Records as HTML tables for a notebook, with all recorded text escaped."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from datetime import datetime
from html import escape
from typing import Protocol

from sgl_otel.query.messages import FlatPart, RecordedCall, prompt_parts, reply_parts
from sgl_otel.query.messages.conversation import Conversation

_MOST_ROWS = 200
_LONGEST_CELL = 2000
_STYLE = "text-align:left;vertical-align:top;white-space:pre-wrap"


class _Outcome(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def status(self) -> str: ...
    @property
    def error(self) -> str | None: ...


class _Call(_Outcome, RecordedCall, Protocol):
    pass


class _Region(_Outcome, Protocol):
    @property
    def trace_id(self) -> str: ...
    @property
    def start(self) -> datetime: ...
    @property
    def duration(self) -> float: ...
    @property
    def generations(self) -> Sequence[_Call]: ...


def results_html(results: Sequence[_Region], notes: Iterable[str]) -> str:
    rows = [("start", "region", "trace", "seconds", "status", "calls", "last completion")]
    for region in results[:_MOST_ROWS]:
        calls = region.generations
        start, seconds = f"{region.start.astimezone():%Y-%m-%d %H:%M:%S}", f"{region.duration:.3f}"
        last = "".join(calls[-1].completions[:1])[:120] if calls else ""
        rows.append(
            (start, region.name, region.trace_id, seconds, region.status, str(len(calls)), last)
        )
    return _table(" ".join([f"{len(results):,} regions.", *notes]), rows)


def region_html(region: _Region) -> str:
    """Each generation with only the messages that are new in it."""
    conversation = Conversation()
    rows: list[Sequence[str]] = []
    for number, generation in enumerate(region.generations[:_MOST_ROWS], 1):
        turn = conversation.add(generation, f"#{number}")
        rows.append((f"#{number}", f"{generation.name}  {generation.error or ''}"))
        rows += _rows(generation, (new for old, new in turn.pairs if new and new != old))
    title = f"{region.name}: {region.status}, {region.duration:.3f} s, trace {region.trace_id}"
    return _table(title, rows)


def generation_html(generation: _Call) -> str:
    title = f"{generation.name}: {generation.error or generation.status}"
    return _table(title, _rows(generation, prompt_parts(generation)))


def _rows(generation: _Call, prompt: Iterable[FlatPart]) -> list[Sequence[str]]:
    replies = (part for choice in reply_parts(generation) for part in choice)
    return [(part.label, part.text) for part in (*prompt, *replies)]


def _table(caption: str, rows: Sequence[Sequence[str]]) -> str:
    body = "".join(f"<tr>{''.join(map(_cell, row))}</tr>" for row in rows)
    # The class keeps MathJax from reading text between dollar signs as a formula.
    table = f"<table class='tex2jax_ignore'><caption>{escape(caption)}</caption>{body}</table>"
    return table.encode(errors="backslashreplace").decode()


def _cell(text: str) -> str:
    if (hidden := len(text) - _LONGEST_CELL) > 0:
        half = _LONGEST_CELL // 2
        text = f"{text[:half]}\n… {hidden:,} characters not shown …\n{text[-half:]}"
    return f"<td style='{_STYLE}'>{escape(text)}</td>"
