"""A generation's tools, prompt and reply as rows, without what an earlier call has shown."""

import json
from collections.abc import Iterator
from itertools import groupby

from sgl_otel._core.names import clients
from sgl_otel.cli.render.rows import DATA, MESSAGE, Row, View
from sgl_otel.cli.render.terminal import counted, excerpt
from sgl_otel.query.calls import Call
from sgl_otel.query.messages import PLAIN_PROMPT, TEXT, TOOL_RESULT, FlatPart, parsed, reply_parts
from sgl_otel.query.messages.align import Pair, Piece, align_words
from sgl_otel.query.messages.conversation import Turn
from sgl_otel.query.records import Generation

_SHORTEST_FOLD = 200
_CONTEXT = 40
_SUMMARY_WIDTH = 80


def generation_rows(generation: Generation, turn: Turn, view: View) -> Iterator[Row]:
    if view.one_call and not view.full:
        call = Call(generation)
        for name, value in (call.body_parameters() or call.attribute_parameters()).items():
            yield Row(name, json.dumps(value, ensure_ascii=False, default=str))
    yield from _tool_rows(turn, view)
    if previous := generation.attributes.get(f"{clients.REQUEST_PREFIX}previous_response_id"):
        yield Row("history", f"on the server, up to response {previous}", "dim")
    yield from _prompt_rows(turn)
    yield from (Row(label, part.text, MESSAGE) for label, part in labelled_replies(generation))


def labelled_replies(generation: Generation) -> Iterator[tuple[str, FlatPart]]:
    choices = reply_parts(generation)
    for number, parts in enumerate(choices, 1):
        label = "completion" if len(choices) == 1 else f"choice {number}"
        yield from ((label if part.kind == TEXT else part.kind, part) for part in parts)


def _tool_rows(turn: Turn, view: View) -> Iterator[Row]:
    is_related = any(old == new for old, new in turn.pairs)
    if turn.tools == turn.base_tools:
        if turn.tools and not is_related:
            yield Row("tools", f"as in {turn.base}", "dim")
        return
    before = {tool.name: tool for tool in turn.base_tools if is_related}
    added = [tool for tool in turn.tools if before.get(tool.name) != tool]
    for at, tool in enumerate(added):
        text = tool.text if view.whole_text or tool.name in before else _signature(tool)
        yield Row("" if at else "new tools" if before else "tools", text)
    names = [str(tool.name) for tool in turn.tools]
    if removed := [str(name) for name in before if name not in names]:
        yield Row("tools", f"no longer offered: {', '.join(removed)}", "yellow")
    elif names and not added:
        yield Row("tools", f"in another order than in {turn.base}: {', '.join(names)}", "yellow")


def _signature(tool: FlatPart) -> str:
    fields = parsed(tool.text)
    schema = fields.get("parameters") or fields.get("input_schema")
    names = schema.get("properties") if isinstance(schema, dict) else None
    signature = f"{tool.name}({', '.join(names if isinstance(names, dict) else ())})"
    return f"{signature}  {excerpt(str(fields.get('description') or ''), _SUMMARY_WIDTH)}".rstrip()


def _prompt_rows(turn: Turn) -> Iterator[Row]:
    # After the last part that both calls have, the call branches off and rewrites nothing.
    shared_to = max((at for at, (old, new) in enumerate(turn.pairs) if old == new), default=-1)
    for (is_history, is_same, is_gone), group in groupby(
        enumerate(turn.pairs),
        lambda each: (each[0] <= shared_to, each[1][0] == each[1][1], each[1][1] is None),
    ):
        pairs = [pair for _, pair in group]
        if is_same:
            is_all = len(pairs) == sum(old is not None for old, _ in turn.pairs)
            as_in = f"{_messages(pairs, 1)} as in {turn.base}"
            yield Row("history", f"continues {turn.base}" if is_all else as_in, "dim")
        elif is_gone and is_history:
            yield Row("history", f"{_messages(pairs, 0)} of {turn.base} dropped", "yellow")
        for old, new in pairs:
            if new is not None and not is_same:
                yield from _part_rows(old, new, turn.base, is_history)


def _messages(pairs: list[Pair], side: int) -> str:
    return counted(len({part.message for pair in pairs if (part := pair[side])}), "message")


def _part_rows(
    old: FlatPart | None, new: FlatPart, base: str | None, is_history: bool
) -> Iterator[Row]:
    is_long = old is not None and min(len(old.text), len(new.text)) >= _SHORTEST_FOLD
    rows = _edited_rows(align_words(old.text, new.text), base) if old and is_long else []
    is_edit = bool(rows) and new.role != PLAIN_PROMPT
    rows = rows or [Row("", new.text, DATA if new.kind == TOOL_RESULT else MESSAGE)]
    if is_history or is_edit:
        rows.insert(0, Row("", f"{'changed' if old else 'inserted'} since {base}:", "yellow"))
    if new.kind == TOOL_RESULT and new.name:
        rows[0] = rows[0]._replace(lead=f"{new.name} → ")
    yield rows[0]._replace(label=new.label)
    yield from rows[1:]


def _edited_rows(pieces: list[Piece], base: str | None) -> list[Row]:
    """The new text with its long unchanged stretches folded. Empty if it has none."""
    rows, pending = [], ""
    for at, (old, new) in enumerate(pieces):
        if old != new or len(new) < _SHORTEST_FOLD:
            pending += new
            continue
        head, tail = _CONTEXT * (at > 0), _CONTEXT * (at < len(pieces) - 1)
        rows += [Row("", pending + new[:head], MESSAGE)] * (at > 0)
        rows.append(Row("", f"… {len(new) - head - tail:,} characters as in {base} …", "dim"))
        pending = new[len(new) - tail :]
    return [*rows, Row("", pending, MESSAGE)] if rows and pending else rows
