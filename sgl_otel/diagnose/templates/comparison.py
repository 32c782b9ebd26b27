"""Renders a request as the engines would, and finds the line on which two templates differ."""

import calendar
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from difflib import SequenceMatcher
from itertools import product
from typing import Any

from sgl_otel.diagnose import markup
from sgl_otel.diagnose.record import Message, Record, RequestText
from sgl_otel.diagnose.templates.presence import calls_of, spaced, texts_of
from sgl_otel.diagnose.templates.template import Template, TemplateFailure, with_text_parts
from sgl_otel.diagnose.wording import contrast

_MAX_TRIED = 12
_HALF_DAY = 43_200
_PLAIN_ROLES = ("system", "user", "assistant")
_WORD = re.compile(r"[^\W\d_]{2,}")
_ENGINES_WORDS = (
    "type function name description parameters strict defer_loading id index arguments text "
    "content true false null none system user assistant tool "
    "object properties string integer number boolean array dict str int float bool list tuple"
)
"""Engines fill in a tool's or a call's optional fields, and respell a schema's types."""


def render_request(template: Template, record: Record, time: float) -> str:
    """Raises TemplateFailure."""
    messages, variables = _inputs(record)
    said = next((each["content"].strip() for each in messages if each["role"] == "user"), "")
    try:
        rendered = template.render(messages, time, variables)
    except TemplateFailure as failure:
        try:
            return template.render(with_text_parts(messages), time, variables)
        except TemplateFailure:
            raise failure from None
    if said not in rendered and "['type']" in template.source.replace(".type", "['type']"):
        return template.render(with_text_parts(messages), time, variables)
    return rendered


def could_render(template: Template, record: Record, time: float, prompt: str) -> bool:
    """Engines pass content as a string or as parts, and the server's time zone is not recorded."""
    messages, variables = _inputs(record)
    shifts = (0, -1, 1, -2, 2) if "strftime_now" in template.source else (0,)
    for form, shift in product((messages, with_text_parts(messages)), shifts):
        with suppress(TemplateFailure):
            if template.render(form, time + shift * _HALF_DAY, variables) == prompt:
                return True
    return False


def engine_changes(
    template: Template, record: Record, time: float, prompt: str
) -> tuple[list[str], list[str]]:
    """The prompt's words that the template does not write, and the schemas' words that it lacks.

    Words are compared, since engines differ in blanks, in the order of keys and around a prefill.
    """
    if (rendered := _attempt(template, record, time)) in (None, prompt) or not record.text:
        return [], []
    tools = markup.functions(record.text.tools).values()
    dates = " ".join([*calendar.month_name, *calendar.month_abbr, *calendar.day_name])
    request = json.dumps([record.text.tools, record.text.messages])
    known, used = _words(f"{rendered} {request} {dates} {_ENGINES_WORDS}"), _words(prompt)
    schemas = json.dumps([each.get("parameters") for each in tools])
    offered = _words(schemas).keys() - _words(_ENGINES_WORDS).keys()
    lost = [each for each in _words(rendered or "") if each in offered and each not in used]
    return [each for each in used if each not in known], lost


def _words(text: str) -> dict[str, None]:
    """In order, without repeats."""
    plain = spaced(markup.unescaped(markup.unescaped(text)))
    return dict.fromkeys(_WORD.findall(markup.MARKER.sub(" ", plain).lower()))


def _inputs(record: Record) -> tuple[list[Message], dict[str, Any]]:
    text = record.text or RequestText()
    continues = bool(record.parameters.get("continue_final_message"))
    variables = {
        **text.template_arguments,
        "tools": text.tools or None,
        "add_generation_prompt": record.parameters.get("add_generation_prompt", not continues),
    }
    return [as_engines_pass_it(each) for each in text.messages or ()], variables


def is_plain(record: Record) -> bool:
    """Whether every engine hands this request to the template as it came."""
    text = record.text
    return bool(
        text
        and text.messages
        and not (text.tools or record.media or record.grammar)
        and text.messages[-1].get("role") == "user"
        and all(
            each.keys() == {"role", "content"}
            and each["role"] in _PLAIN_ROLES
            and isinstance(each["content"], str)
            for each in text.messages
        )
    )


def differing_line(
    served: Template, reference: Template, record: Record, time: float
) -> tuple[str | None, tuple[str, ...]]:
    """The served line that makes the difference, and lines that show it beside the reference's.

    Of several edits, it is the first whose undoing changes this request's prompt.
    """
    ours, theirs = served.source.splitlines(True), reference.source.splitlines(True)
    edits = [
        edit[1:]
        for edit in SequenceMatcher(None, ours, theirs, autojunk=False).get_opcodes()
        if edit[0] != "equal"
    ]
    if not edits:
        return None, ()

    def matters() -> Iterator[tuple[int, int, int, int]]:
        before = _attempt(served, record, time)
        for a, b, c, d in edits[:_MAX_TRIED]:
            undone = served.edited("".join([*ours[:a], *theirs[c:d], *ours[b:]]))
            if _attempt(undone, record, time) not in (before, None):
                yield a, b, c, d

    a, b, c, d = next(matters(), edits[0]) if len(edits) > 1 else edits[0]
    old, new = "".join(theirs[c:d]).strip(), "".join(ours[a:b]).strip()
    shown = contrast((f"served template, line {a + 1}", new), (f"reference, line {c + 1}", old))
    return (ours[a] if a < b else theirs[c]).strip(), shown


def _attempt(template: Template, record: Record, time: float) -> str | None:
    try:
        return render_request(template, record, time)
    except TemplateFailure:
        return None


def as_engines_pass_it(message: Message) -> Message:
    passed: dict[str, Any] = {key: item for key, item in message.items() if item is not None}
    passed["role"] = message.get("role")
    passed["content"] = "\n".join(texts_of(message.get("content")))
    if reasoning := message.get("reasoning_content") or message.get("reasoning"):
        passed |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), reasoning)
    if calls := calls_of(message):
        passed["tool_calls"] = [
            {**outer, "function": {**call, "arguments": markup.parsed(call.get("arguments") or {})}}
            for outer, call in zip(message["tool_calls"], calls, strict=False)
        ]
    else:
        passed.pop("tool_calls", None)
    return passed
