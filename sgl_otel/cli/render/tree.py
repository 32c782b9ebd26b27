"""Draws a trace as a tree."""

import json
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from rich.text import Text

from sgl_otel._core import names
from sgl_otel._core.names import clients, diagnose, genai, grammar, graph
from sgl_otel.cli.render.messages import generation_rows
from sgl_otel.cli.render.rows import DATA, LINK, Row, View, row_lines
from sgl_otel.cli.render.terminal import duration, one_line, plain, print_lines
from sgl_otel.cli.render.tools import tool_rows
from sgl_otel.query.ids import Selection
from sgl_otel.query.messages import parsed
from sgl_otel.query.messages.conversation import Conversation, Turn
from sgl_otel.query.records import Generation, Span, is_annotation, is_region
from sgl_otel.query.text import BULK
from sgl_otel.query.traces import Trace

_LONGEST_RUN = 5
_LONGEST_LIST = 200
_PER_TOKEN = ("logprobs", "_ids", "tokens")
_OURS = ("sgl.", "gen_ai.", "error.")
_STATUS_STYLES = {"error": "bold red", "unfinished": "bold yellow"}
_FACTS = {
    genai.REQUEST_MODEL: "{}",
    genai.USAGE_INPUT_TOKENS: "{} tokens in",
    genai.USAGE_CACHED_TOKENS: "{} cached",
    genai.USAGE_OUTPUT_TOKENS: "{} out",
    genai.RESPONSE_FINISH_REASONS: "finish {}",
    clients.STREAM_OUTCOME: "stream {}",
    clients.RESPONSE_STATUS: "{}",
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
    clients.TOOL_CALL_PROBLEMS: "tool calls",
    graph.BAD_TAP: "non-finite",
    graph.DUMP_DROPPED: "dropped",
}


def print_tree(selection: Selection, view: View) -> None:
    trace, calls = selection.trace, selection.trace.calls
    numbers = {call.span.span_id: f"#{number}" for number, call in enumerate(calls, 1)}
    rendered = {each.span_id: numbers[call.span.span_id] for call in calls for each in call.served}
    # The server's rendered prompts are a conversation of their own.
    sent, served = Conversation(), Conversation()
    top = _entries(trace, None, view) if selection.span is None else [selection.span]
    # Each entry: a span or a folded run, the guide for its first line, and that for the rest.
    stack = [(entry, "", "") for entry in reversed(top)]
    while stack:
        entry, first, rest = stack.pop()
        if isinstance(entry, list):
            print_lines([Text.assemble((first + _summary(entry), "dim"))])
            continue
        span = trace.with_content(entry, brief=not view.full)
        turn, number = None, numbers.get(entry.span_id)
        if isinstance(span, Generation) and not view.whole_text:
            label = number or rendered.get(span.span_id, "an earlier call")
            turn = (sent if number else served).add(span, label)
        below = _entries(trace, entry.span_id, view)
        first += f"{number} " if number and len(calls) > 1 else ""
        print_span(span, view, first, rest + ("│  " if below else "   "), turn)
        for position, child in enumerate(reversed(below)):
            branch, stem = ("└─ ", "   ") if position == 0 else ("├─ ", "│  ")
            stack.append((child, rest + branch, rest + stem))


def print_span(
    span: Span, view: View, first: str = "", guide: str = "   ", turn: Turn | None = None
) -> None:
    """With `turn`, a generation's prompt is shown only where it differs from an earlier one."""
    rows = list(_rows(span, view, turn))
    print_lines([Text.assemble((first, "dim"), heading(span)), *row_lines(rows, view, guide)])


def heading(span: Span) -> Text:
    text = Text.assemble((one_line(span.name), "bold cyan" if is_region(span) else "bold"))
    if span.status != "unfinished":
        text.append(f"  {duration(span.duration)}", "green")
    if span.status != "ok":
        text.append(f"  {span.status}", _STATUS_STYLES[span.status])
    attributes = span.attributes
    facts = [
        form.format(plain(attributes[key])) for key, form in _FACTS.items() if key in attributes
    ]
    if (model := attributes.get(genai.REQUEST_MODEL)) and span.name.endswith(f" {model}"):
        facts.remove(plain(model))
    if isinstance(waited := attributes.get(genai.RESPONSE_TIME_TO_FIRST_CHUNK), float):
        facts.append(f"first chunk {duration(waited)}")
    if (attempts := attributes.get(clients.REQUEST_COUNT, 1)) != 1:
        facts.append(f"{attempts} requests")
    if attributes.get(grammar.OUTPUT_VALID) is True:
        facts.append("valid")
    return text.append(f"  {one_line(' · '.join(facts))}", "dim") if facts else text


def _rows(span: Span, view: View, turn: Turn | None) -> Iterator[Row]:
    attributes = span.attributes
    is_users = is_region(span) or is_annotation(span)
    for key, value in attributes.items():
        if view.full or (is_users and not key.startswith(_OURS)):
            yield _attribute_row(key, value)
    if isinstance(span, Generation):
        yield from generation_rows(span, turn or Conversation().add(span, ""), view)
    if view.full:
        for event in span.events:
            yield Row("event", event.name)
            yield from (_attribute_row(*each, "  ") for each in event.attributes.items())
    else:
        yield from tool_rows(attributes)
        yield from (Row(_LISTS[key], plain(attributes[key])) for key in _LISTS if key in attributes)
        if attributes.get(clients.REQUEST_COUNT, 1) != 1 and (causes := _failed_attempts(span)):
            yield Row("attempts", f"failed with {plain(causes)}", "yellow")
    for key, label in _WARNINGS.items():
        if attributes.get(key):
            yield Row(label, plain(attributes[key]), "yellow")
    if stage := attributes.get(diagnose.CAUSE_STAGE):
        kind = attributes.get(diagnose.CAUSE_KIND)
        yield Row("cause", f"{stage} ({kind}): sgl-otel why {span.span_id}", "red")
    if graph.DUMP_URI in attributes:
        yield Row("dump", str(attributes[graph.DUMP_URI]), LINK)
    if span.status == "unfinished":
        yield Row("unfinished", "its process ended while it was open", "yellow")
    elif span.status == "error":
        yield Row("error", span.error or str(attributes.get(names.ERROR_TYPE, "")), "red")
    if span.incomplete:
        yield Row("incomplete", span.incomplete, "yellow")


def _attribute_row(key: str, value: Any, indent: str = "") -> Row:
    """What has an entry for each token is summarised. `--json` has it whole."""
    if key in BULK:
        return Row(indent + key, f"{BULK[key]}, in {len(str(value)):,} characters", "dim")
    if key == clients.RESPONSE_BODY and isinstance(body := parsed(value), dict | list):
        return Row(key, json.dumps(_without_token_lists(body, False), ensure_ascii=False))
    is_record = key in (diagnose.RECORD, diagnose.RECORD_TEXT)
    return Row(indent + key, plain(value), DATA if is_record else "")


def _without_token_lists(value: Any, is_per_token: bool) -> Any:
    if isinstance(value, dict):
        return {
            key: _without_token_lists(item, is_per_token or key.endswith(_PER_TOKEN))
            for key, item in value.items()
        }
    if not isinstance(value, list):
        return value
    if is_per_token and len(json.dumps(value)) > _LONGEST_LIST:
        return f"… {len(value):,} items …"
    return [_without_token_lists(item, is_per_token) for item in value]


def _failed_attempts(span: Span) -> list[Any]:
    failures = (each.attributes for each in span.events if each.name == clients.ATTEMPT)
    return [each.get(clients.HTTP_STATUS, each.get(names.ERROR_TYPE)) for each in failures]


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
