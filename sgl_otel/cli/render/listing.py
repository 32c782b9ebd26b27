"""A region in a few lines, for `search`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from rich.text import Text

from sgl_otel.cli.render.messages import labelled_replies
from sgl_otel.cli.render.terminal import console, counted, excerpt, local_time, one_line
from sgl_otel.cli.render.tree import heading
from sgl_otel.query.calls import Call, region_calls
from sgl_otel.query.filters import Filter
from sgl_otel.query.messages import TEXT, TOOL_RESULT, prompt_parts, tool_parts
from sgl_otel.query.records import Generation, Region

_MOST_CALLS = 3


def region_lines(region: Region, text: str | None) -> Iterator[Text]:
    calls = region_calls(region)
    problems = Counter(problem for call in calls for problem in call.problems)
    yield Text.assemble(
        (f"{local_time(region.start)}  ", "dim"),
        (f"{region.trace_id}  ", "yellow"),
        heading(region),
        *((f"  {counted(count, problem)}", "bold red") for problem, count in problems.items()),
        (f"  {counted(len(region.dumps), 'dump')}" if region.dumps else "", "dim"),
    )
    if region.status == "error" and region.error:
        yield Text(f"  {excerpt(region.error, _width())}", "red")
    yield from _calls(region, calls) if text is None else _first_match(calls, text)


def _calls(region: Region, calls: list[Call]) -> Iterator[Text]:
    """The first few, and those with a problem before the others."""
    shown = sorted(calls, key=lambda call: not call.problems)[:_MOST_CALLS]
    for call in sorted(shown, key=lambda call: call.span.start_ns):
        yield from _exchange(call.span, None)
        if call.problems:
            said = ": ".join(filter(None, [", ".join(call.problems), call.span.error]))
            yield Text(f"  {excerpt(said, _width())}", "red")
    if (hidden := len(calls) - _MOST_CALLS) > 0:
        yield Text(f"  … and {hidden} more: sgl-otel show {region.trace_id[:12]}", "dim")


def _first_match(calls: list[Call], text: str) -> Iterator[Text]:
    """A conversation repeats a text in every later prompt, so only its first call is shown."""
    has_text = Filter(text=text).accepts_contents
    matches = [
        (number, span)
        for number, call in enumerate(calls, 1)
        if (span := next((each for each in (call.span, *call.served) if has_text([each])), None))
    ]
    if matches and isinstance(first := matches[0][1], Generation):
        yield from _exchange(first, text)
        if len(calls) > 1:
            later = f", then in {counted(len(matches) - 1, 'later one')}" * (len(matches) > 1)
            where = f"first in call {matches[0][0]} of {len(calls)}{later}"
            yield Text(f"  {where}: sgl-otel show {first.span_id}", "dim")


def _exchange(generation: Generation, text: str | None) -> Iterator[Text]:
    """The end of the prompt, where requests differ, and the start of the completion."""
    asked = [(part.label, part) for part in (*tool_parts(generation), *prompt_parts(generation))]
    for said, from_end in ((asked, True), (list(labelled_replies(generation)), False)):
        matching = [each for each in said if text and text.lower() in each[1].text.lower()]
        readable = [each for each in said if not from_end or each[1].kind in (TEXT, TOOL_RESULT)]
        for label, part in matching[:1] or readable[-1:]:
            shown = Text(excerpt(part.text, _width(), around=text, from_end=from_end) or "(empty)")
            shown.highlight_words([text] if text else [], "reverse", case_sensitive=False)
            yield Text.assemble((f"  {one_line(label):11} ", "dim"), shown)


def _width() -> int:
    terminal = console()
    return max(terminal.width - 16, 30) if terminal.is_terminal else 160
