"""Draws what differs between two runs, with changed words as `[-old-]{+new+}`."""

from collections.abc import Iterator
from dataclasses import asdict
from itertools import groupby
from typing import Any

from rich.text import Text

from sgl_otel.cli.render.terminal import counted, local_time, mark_whitespace, one_line, safe
from sgl_otel.query.diff import CALL, OUTCOME, PARAMETER, CallPair, Difference, RunDiff
from sgl_otel.query.ids import Selection
from sgl_otel.query.messages.align import align_words

_CONTEXT = 60
_LONGEST_CHANGE = 600
_LONGEST_VALUE = 60
_MOST_CALLS = 10
_MOST_PIECES = 60
_INDENT = " " * 4


def diff_json(a: Selection, b: Selection, found: RunDiff) -> dict[str, Any]:
    first = found.first
    return {
        "a": {"trace_id": a.trace.trace_id, "span_id": a.span and a.span.span_id},
        "b": {"trace_id": b.trace.trace_id, "span_id": b.span and b.span.span_id},
        "same": first is None,
        "first_difference": first and {"call": first.number, **_json(first.differences[0])},
        "calls": [
            {
                "call": pair.number,
                "a": pair.a and pair.a.span.span_id,
                "b": pair.b and pair.b.span.span_id,
                "differences": list(map(_json, pair.differences)),
            }
            for pair in found.pairs
        ],
    }


def _json(found: Difference) -> dict[str, Any]:
    """A repeated difference only points to the call that has its texts."""
    if found.first_seen is not None:
        return {"kind": found.kind, "where": found.where, "first_seen": found.first_seen}
    return {**asdict(found), "changes": found.changes}


def diff_lines(a: Selection, b: Selection, found: RunDiff, *, full: bool) -> list[Text]:
    lines = [_title("A", a, "red"), _title("B", b, "green")]
    if (first := found.first) is None:
        lines.append(Text(f"No difference in {counted(len(found.pairs), 'call')}.", "green"))
    else:
        lead = first.differences[0]
        where = f"only {'A' if first.a else 'B'} has it" if lead.kind == CALL else lead.where
        lines.append(Text(f"First difference: call {first.number}, {one_line(where)}\n", "bold"))
        lines += _calls(found.pairs, full)
    return lines


def _title(side: str, run: Selection, style: str) -> Text:
    head = run.spans()[0]
    facts = f"  {local_time(head.start)}  {run.trace.trace_id}  {one_line(head.name)}"
    return Text.assemble((side, style), (facts, "dim"))


def _calls(pairs: list[CallPair], full: bool) -> Iterator[Text]:
    def has_new_difference(pair: CallPair) -> bool:
        return any(each.first_seen is None for each in pair.differences)

    drawn = 0
    runs = groupby(pairs, lambda pair: (has_new_difference(pair), bool(pair.differences)))
    for (is_new, differs), same in runs:
        run = list(same)
        if not is_new:
            numbers = f"#{run[0].number}" + f" to #{run[-1].number}" * (len(run) > 1)
            yield Text(f"{numbers}  {'no new difference' if differs else 'equal'}", "dim")
        for pair in run if is_new else ():
            if (drawn := drawn + 1) > _MOST_CALLS and not full:
                left = counted(sum(map(has_new_difference, pairs)) - _MOST_CALLS, "more call")
                yield Text(f"… and {left} with differences: --full lists them", "dim")
                return
            yield from _call(pair, full)


def _call(pair: CallPair, full: bool) -> Iterator[Text]:
    spans = [call.span for call in (pair.a, pair.b) if call]
    heading = Text(f"#{pair.number} {one_line(spans[0].name)}", "bold")
    ids = " ".join(span.span_id for span in spans)
    if len(spans) == 1:
        side, style = ("A", "red") if pair.a else ("B", "green")
        hint = f"  sgl-otel show {ids}"
        yield Text.assemble(heading, (f"  only in {side}", style), (hint, "dim"))
        return
    yield Text.assemble(heading, (f"  {ids}", "dim"))
    for each in pair.differences:
        if each.first_seen is None:
            yield from _difference(each, full)
    folded = [f"{counted(pair.equal_messages, 'message')} equal"] * bool(pair.equal_messages)
    if repeats := sum(each.first_seen is not None for each in pair.differences):
        folded.append(f"{counted(repeats, 'difference')} shown above")
    if folded:
        yield Text(f"  … {', '.join(folded)}", "dim")


def _difference(found: Difference, full: bool) -> Iterator[Text]:
    label, a, b = Text(f"  {one_line(found.where)}", "cyan"), found.a, found.b
    if found.kind in (PARAMETER, OUTCOME) and max(len(a or ""), len(b or "")) <= _LONGEST_VALUE:
        old, new = (one_line("(absent)" if value is None else value) for value in (a, b))
        yield Text.assemble(label, "  ", (old, "red"), " → ", (new, "green"))
        return
    yield label if None not in (a, b) else label.append(f"  only in {'B' if a is None else 'A'}")
    pieces = align_words(a or "", b or "")
    # Texts with little in common read better one after the other than interleaved.
    unchanged = sum(len(old) for old, new in pieces if old == new)
    if unchanged * 3 < min(len(a or ""), len(b or "")):
        body = Text("\n").join([_change(a or "", "", full), _change("", b or "", full)])
    else:
        body = Text()
        for at, (old, new) in enumerate(pieces if full else pieces[:_MOST_PIECES]):
            head, tail = _CONTEXT * (at > 0), _CONTEXT * (at < len(pieces) - 1)
            if old != new:
                body.append(_change(old, new, full))
            else:
                body.append(Text(safe(old)) if full else _ends(old, head, tail))
        if len(pieces) > _MOST_PIECES and not full:
            body.append(" … more changes: use --full", "dim")
    yield from (Text(_INDENT) + line for line in body.split("\n"))


def _change(old: str, new: str, full: bool) -> Text:
    # Spaces between words are marked only where they are all that changed.
    only_blanks = "".join(old.split()) == "".join(new.split())
    text = Text()
    for words, before, after, style in ((old, "[-", "-]", "red"), (new, "{+", "+}", "green")):
        if words:
            marked = mark_whitespace(words, between_words=only_blanks)
            size = len(marked) if full else _LONGEST_CHANGE // 2
            text.append(Text.assemble(before, _ends(marked, size, size), after, style=style))
    return text


def _ends(text: str, head: int, tail: int) -> Text:
    if (hidden := len(text) - head - tail) <= _CONTEXT:
        return Text(safe(text))
    fold = (f"⟨{hidden:,} characters⟩", "dim")
    return Text.assemble(safe(text[:head]), fold, safe(text[len(text) - tail :]))
