"""Draws a trace as a tree."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from rich.cells import cell_len, chop_cells
from rich.text import Text

from sgl_otel._core import names
from sgl_otel._core.names import clients, genai, grammar, graph
from sgl_otel.cli.render.messages import answered, asked, display_lines, one_line
from sgl_otel.cli.render.terminal import console
from sgl_otel.query.records import Generation, Span
from sgl_otel.query.traces import Trace, is_region

_LONGEST_RUN = 5
_LABEL_WIDTH = 11
_OURS = ("sgl.", "gen_ai.", "error.")
_STATUS_STYLES = {"error": "bold red", "unfinished": "bold yellow"}
_FACTS = {
    genai.REQUEST_MODEL: "{}",
    genai.USAGE_INPUT_TOKENS: "{} tokens in",
    genai.USAGE_CACHED_TOKENS: "{} cached",
    genai.USAGE_OUTPUT_TOKENS: "{} out",
    genai.RESPONSE_FINISH_REASONS: "finish {}",
    clients.STREAM_OUTCOME: "stream {}",
    clients.FORK_INDEX: "fork {}",
    grammar.ENGINE: "{}",
    grammar.CACHE: "cache {}",
    graph.STEP_NUMBER: "step {}",
    graph.MODE: "{}",
    graph.ROWS: "rows {}",
    graph.TAPS: "taps {}",
}
_LISTS = {clients.SELECT_CHOICES: "choices", clients.SELECT_SCORES: "scores"}
_WARNINGS = {
    grammar.UNENFORCED: "unenforced",
    grammar.INVALID_CAUSE: "invalid",
    grammar.INVALID_MESSAGE: "invalid",
    clients.REQUEST_SCHEMA_DROPPED: "schema not sent",
    graph.BAD_TAP: "non-finite",
    graph.DUMP_DROPPED: "dropped",
}


@dataclass(frozen=True)
class View:
    whitespace: bool = False
    full: bool = False
    """Fold nothing, shorten nothing, and list every attribute."""


def print_tree(trace: Trace, view: View) -> None:
    # Each entry: a span or a folded run, the guide for its first line, and that for the rest.
    stack = [(entry, "", "") for entry in reversed(_entries(trace, None, view))]
    while stack:
        entry, first, rest = stack.pop()
        if isinstance(entry, list):
            print_lines([Text.assemble((first + _summary(entry), "dim"))])
            continue
        below = _entries(trace, entry.span_id, view)
        print_span(trace.whole(entry), view, first, rest + ("│  " if below else "   "))
        for position, child in enumerate(reversed(below)):
            branch, stem = ("└─ ", "   ") if position == 0 else ("├─ ", "│  ")
            stack.append((child, rest + branch, rest + stem))


def print_span(span: Span, view: View, first: str = "", guide: str = "   ") -> None:
    print_lines([Text.assemble((first, "dim"), heading(span)), *_details(span, view, guide)])


def print_lines(lines: Sequence[Text]) -> None:
    # Links and ids must survive copying, so rich is not allowed to wrap them.
    console().print(Text("\n").join(lines), soft_wrap=True)


def heading(span: Span) -> Text:
    text = Text.assemble((one_line(span.name), "bold cyan" if is_region(span) else "bold"))
    if span.status != "unfinished":
        text.append(f"  {duration(span.duration)}", "green")
    if span.status != "ok":
        text.append(f"  {span.status}", _STATUS_STYLES[span.status])
    attributes = span.attributes
    facts = [
        form.format(_plain(attributes[key])) for key, form in _FACTS.items() if key in attributes
    ]
    if isinstance(waited := attributes.get(genai.RESPONSE_TIME_TO_FIRST_CHUNK), float):
        facts.append(f"first chunk {duration(waited)}")
    if attributes.get(grammar.OUTPUT_VALID) is True:
        facts.append("valid")
    return text.append(f"  {one_line(' · '.join(facts))}", "dim") if facts else text


def duration(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.0f} µs"
    if seconds < 1:
        return f"{seconds * 1e3:.{1 if seconds < 0.1 else 0}f} ms"
    return f"{seconds:.2f} s" if seconds < 120 else f"{seconds // 60:.0f} min {seconds % 60:.0f} s"


def local_time(span: Span) -> str:
    return f"{span.start.astimezone():%Y-%m-%d %H:%M:%S}"


def _details(span: Span, view: View, guide: str) -> Iterator[Text]:
    rows = list(_rows(span, view))
    column = max([_LABEL_WIDTH, *(len(label) for label, _, _ in rows if len(label) < 40)]) + 1
    terminal = console()
    width = max(terminal.width - cell_len(guide) - column, 30) if terminal.is_terminal else None
    for label, value, style in rows:
        label = one_line(label)
        is_link = style == "link"
        shown = display_lines(
            value, whitespace=view.whitespace and style == "text", full=view.full or is_link
        )
        for line, is_remark in shown:
            look = "dim" if is_remark else {"link": "blue", "text": ""}.get(style, style)
            for piece in _wrapped(line, width) if width and not is_link else [line]:
                yield Text.assemble((f"{guide}{label:{column - 1}} ", "dim"), (piece, look))
                label = ""


def _wrapped(line: str, width: int) -> list[str]:
    """Breaks after a space where it can, and drops nothing."""
    pieces = re.findall(rf".{{1,{width}}}(?:(?<= )|$)|.{{{width}}}", line)
    return [part for piece in pieces for part in chop_cells(piece, width)] or [""]


def _rows(span: Span, view: View) -> Iterator[tuple[str, str, str]]:
    """Label, text and style."""
    attributes = span.attributes
    for key, value in attributes.items():
        if view.full or (is_region(span) and not key.startswith(_OURS)):
            yield key, _plain(value), ""
    if isinstance(span, Generation):
        yield from ((role, text, "text") for role, text in (*asked(span), *answered(span)))
    for key, label in _LISTS.items():
        if key in attributes and not view.full:
            yield label, _plain(attributes[key]), ""
    for event in span.events if view.full else ():
        yield "event", event.name, ""
        yield from ((f"  {key}", _plain(value), "") for key, value in event.attributes.items())
    for key, label in _WARNINGS.items():
        if attributes.get(key):
            yield label, _plain(attributes[key]), "yellow"
    if graph.DUMP_URI in attributes:
        yield "dump", str(attributes[graph.DUMP_URI]), "link"
    if span.status == "unfinished":
        yield "unfinished", "its process ended while it was open", "yellow"
    elif span.status == "error":
        yield "error", span.error or str(attributes.get(names.ERROR_TYPE, "")), "red"
    if span.incomplete:
        yield "incomplete", span.incomplete, "yellow"


def _entries(trace: Trace, parent_id: str | None, view: View) -> list[Span | list[Span]]:
    """A span's children, with the middle of each long run of uneventful steps as one list."""

    def is_routine(span: Span) -> bool:
        eventful = span.status != "ok" or any(map(span.attributes.get, _WARNINGS))
        return span.name == graph.STEP and not eventful and not view.full

    entries: list[Span | list[Span]] = []
    for routine, same in groupby(trace.children(parent_id), is_routine):
        run = list(same)
        entries += [*run[:2], run[2:-1], run[-1]] if routine and len(run) > _LONGEST_RUN else run
    return entries


def _summary(run: list[Span]) -> str:
    times = [span.duration for span in run]
    return (
        f"… {len(run):,} more {run[0].name}  {duration(sum(times))} in all, "
        f"slowest {duration(max(times))}  (--full lists them)"
    )


def _plain(value: Any) -> str:
    return ", ".join(map(str, value)) if isinstance(value, list) else str(value)
