"""Did every message and tool reach the prompt, and does it end where the assistant begins?"""

import json
import re
from dataclasses import replace
from itertools import pairwise

from sgl_otel.diagnose import markup
from sgl_otel.diagnose.case import Case
from sgl_otel.diagnose.findings import Finding, fault, ok, unknown
from sgl_otel.diagnose.record import Message, RequestText
from sgl_otel.diagnose.stages.template.ending import wrong_ending
from sgl_otel.diagnose.templates import presence
from sgl_otel.diagnose.templates.comparison import (
    could_render,
    differing_line,
    engine_changes,
    is_plain,
    render_request,
)
from sgl_otel.diagnose.templates.presence import Layout, MessagePiece
from sgl_otel.diagnose.templates.template import TemplateFailure
from sgl_otel.diagnose.wording import contrast, counted, first_difference, listed, quote

_PYTHON_PARTS = re.compile(r"\[\{'(?:type': 'text|text': )|(?<=[>\n])None(?=\s*<)")
_LABELS = ("role", "content", "name", "id", "type", "status")
OTHER_TEMPLATE = "the server was given another template than its checkpoint's: --model judges it"


def check(case: Case) -> Finding | None:
    record, text = case.record, case.record.text
    if not record.chat:
        return None
    prompt = (text.prompt if text.rendered is None else text.rendered) if text else None
    if text is None:
        return unknown(f"the messages and the prompt were not seen: {case.missing}")
    if text.messages is None or prompt is None:
        return unknown("the request did not hold all its messages, or the ids have no text")
    if text.rendered is None and case.was_truncated:
        return unknown("only what was left of the prompt after truncation was recorded")
    layout = Layout(text.messages, prompt)
    found = (
        _lost_message(layout, text)
        or _misnamed_content(layout, text.messages)
        or _misplaced_message(case, layout, text)
        or _stray_text(layout, text.messages)
        or wrong_ending(case, layout, text.messages)
    )
    tools = None if found else _lost_call(case, layout, text) or _lost_tools(case, layout, text)
    if tools and tools.verdict == "fault":
        found = tools
    compared = _compare(case, prompt)
    if found:
        return _with_line(found, case, compared)
    if compared and compared.verdict == "fault":
        return compared
    if changed := _changed_by_engine(case, prompt):
        return changed
    if compared and compared.verdict == "unknown":
        return compared
    if tools:
        return tools
    if case.template and (problem := case.template.problem):
        return unknown(f"every message is in the prompt, but the template cannot be run: {problem}")
    what = counted(len(text.messages), "message")
    what += f" and {counted(len(text.tools), 'tool')}" * bool(text.tools)
    return ok(f"{what} in the prompt" + (f", {compared.summary}" if compared else ""))


def _name(piece: MessagePiece) -> str:
    return f"Message {piece.message} ({piece.role})"


def _lost_message(layout: Layout, text: RequestText) -> Finding | None:
    messages = text.messages or []
    for piece in layout.pieces:
        if piece.at >= 0 or layout.has_reworded(piece):
            continue
        if piece.role == "assistant" and (
            presence.calls_of(messages[piece.message]) or markup.opens_reasoning(piece.text)
        ):
            continue  # Several families drop the words that come with a call.
        at = layout.changed_at(piece)
        if at is None and not (len(piece.text) > 4 and layout.has_letters(piece.text)):
            is_part = sum(each.message == piece.message for each in layout.pieces) > 1
            name = f"Part of {_name(piece).lower()}" if is_part else _name(piece)
            summary = f"{name} never reached the prompt: {quote(piece.text)}."
            return fault("message missing", summary, message=piece.message)
        shown = () if at is None else contrast(("sent", piece.text), ("prompt", layout.rest[at:]))
        summary = f"{_name(piece)} was changed on its way into the prompt."
        return fault("message changed", summary, *shown, message=piece.message)
    return None


def _misnamed_content(layout: Layout, messages: list[Message]) -> Finding | None:
    """A user's words under another key than `content`, which the engine passes over."""
    for index, message in enumerate(messages):
        if message.get("role") in ("user", "system") and not message.get("content"):
            for key, value in message.items():
                if key not in _LABELS and isinstance(value, str) and not layout.has_letters(value):
                    summary = f"Message {index} has its text under {key!r}, and not `content`."
                    return fault("message missing", summary, quote(value), message=index)
    return None


def _misplaced_message(case: Case, layout: Layout, text: RequestText) -> Finding | None:
    """Only turns have a fixed order: instructions and tool results may be moved."""
    long = [
        each for each in layout.pieces if each.at >= 0 and len(each.text) >= presence.UNIQUE_LENGTH
    ]

    def is_unique(piece: MessagePiece) -> bool:
        source = case.record.files and case.record.files.template
        return piece.text not in (source or "") and not presence.occurs_elsewhere(
            piece, text.messages or [], [text.tools, text.template_arguments]
        )

    for piece in long:
        others = (each for each in layout.pieces if each.at < 0)
        is_repeated = piece.text in layout.rest and not any(piece.text in e.text for e in others)
        if is_repeated and is_unique(piece):
            summary = f"{_name(piece)} is in the prompt more than once: {quote(piece.text)}."
            return fault("message repeated", summary, message=piece.message)
    turns = [each for each in long if each.role in ("user", "assistant")]
    for first, second in pairwise(turns):
        if second.at < first.at and all(
            layout.prompt.count(each.text) == 1 for each in (first, second)
        ):
            summary = f"{_name(second)} comes before message {first.message} in the prompt."
            return fault("messages out of order", summary, message=second.message)
    return None


def _stray_text(layout: Layout, messages: list[Message]) -> Finding | None:
    """A template that expects a string prints any other content as Python would."""
    if all(isinstance(each.get("content"), str) and each["content"] for each in messages):
        return None
    for found in _PYTHON_PARTS.finditer(layout.rest):
        if not any(found[0] in each.text for each in layout.pieces if each.at < 0):
            shown = quote(layout.rest[found.start() :].replace("\0", "…"))
            return fault(
                "stray text", f"The prompt has a Python value that no message has: {shown}."
            )
    return None


def _lost_call(case: Case, layout: Layout, text: RequestText) -> Finding | None:
    for index, message in enumerate(text.messages or ()):
        for call in presence.calls_of(message):
            name, arguments = str(call.get("name")), markup.parsed(call.get("arguments"))
            about = f"the call of {name} in message {index}"
            if not all(map(layout.has_letters, [name, *presence.strings_in(arguments)])):
                if case.template and "tool_calls" not in case.template.source:
                    return unknown(f"the template has no place for tool calls, so {about} is lost")
                summary = f"The prompt lacks {about}, or some of its arguments."
                return fault("tool call missing", summary, message=index)
            if isinstance(arguments, dict) and arguments:
                twice = json.dumps(call["arguments"], ensure_ascii=False)
                for wrong, how in ((repr(arguments), "a Python value"), (twice, "a JSON string")):
                    if wrong != json.dumps(arguments, ensure_ascii=False) and wrong in layout.rest:
                        summary = f"The arguments of {about} are printed as {how}: {quote(wrong)}."
                        return fault("tool call garbled", summary, message=index)
    return None


def _lost_tools(case: Case, layout: Layout, text: RequestText) -> Finding | None:
    choice = case.record.parameters.get("tool_choice")
    if not text.tools or choice == "none":
        return None
    tools = markup.functions(text.tools)
    # A name can also come from an earlier call, so more than that must be there.
    lost = [
        name
        for name, tool in tools.items()
        if not all(map(layout.has_letters, [name, *_documented(tool)]))
    ]
    if not lost or (choice == "named" and len(lost) < len(tools)):
        return None
    variables = case.template.variables if case.template else None
    if variables is not None and "tools" not in variables:
        if case.record.grammar and any(
            markup.count_calls(each.text.spelled or each.text.raw or "")
            for each in case.record.choices
            if each.text
        ):
            return unknown("the template has no place for tools, but a grammar forced a call")
        summary = f"The template never reads `tools`, so the model was not told of {listed(lost)}."
    elif any(name in layout.rest for name in lost):
        summary = f"The prompt lacks the description or the parameters of {listed(lost)}."
    else:
        summary = f"{counted(len(lost), 'tool')} never reached the prompt: {listed(lost)}."
    return fault("tools missing", summary)


def _documented(tool: object) -> list[str]:
    fields = tool if isinstance(tool, dict) else {}
    schema = fields.get("parameters")
    names = schema.get("properties") if isinstance(schema, dict) else None
    return [str(fields.get("description") or ""), *(names if isinstance(names, dict) else ())]


def _changed_by_engine(case: Case, prompt: str) -> Finding | None:
    """What an engine does before its template shows in neither template. Servers skip this."""
    record = case.record
    if case.template is None or case.call is None or record.media:
        return None
    added, lost = engine_changes(case.template, record, case.time, prompt)
    if len(added) > 1:
        shown = quote(prompt[max(prompt.lower().find(added[0]), 0) :])
        summary = f"The prompt has text from neither the request nor the template: {shown}."
        return fault("stray text", summary)
    if lost and record.parameters.get("tool_choice") not in ("none", "named"):
        words = listed(map(repr, lost[:4]))
        return fault("tools missing", f"The prompt lacks {words} of the tools' schemas.")
    return None


def _compare(case: Case, prompt: str) -> Finding | None:
    """Both templates render the same input, so what an engine does to messages cancels out."""
    served, reference = case.template, case.reference_template
    if reference is None or case.reference is None:
        return None
    is_same = served is not None and served.source == reference.source
    try:
        expected = render_request(reference, case.record, case.time)
        if is_plain(case.record) and case.request.rendered is not None:
            is_same_text = expected == prompt or could_render(
                reference, case.record, case.time, prompt
            )
            actual = expected if is_same_text else prompt
        elif served is not None:
            actual = render_request(served, case.record, case.time)
        elif is_plain(case.record):  # The prompt was decoded, which may move blanks.
            actual = expected if presence.spaced(prompt) == presence.spaced(expected) else prompt
        else:
            return unknown("the server rendered it without Jinja, so it was not compared")
    except TemplateFailure as failure:
        if is_same:
            return ok("by the reference's own template")
        return unknown(f"it could not be rendered again, for a comparison: {failure}")
    bos = reference.tokens.get("bos_token", "")
    if actual == expected or (bos and expected in (bos + actual, actual.removeprefix(bos))):
        whose = "the served checkpoint" if case.reference.is_served else "the reference"
        return ok(f"as {whose} renders them")  # The tokenizer stage judges a BOS.
    shown = contrast(("prompt", actual), ("reference", expected))
    if case.reference.is_served and not is_same:
        return unknown(OTHER_TEMPLATE, details=shown)
    at = first_difference(actual, expected)
    found = fault("prompt differs", f"The prompt departs from the reference's at character {at:,}.")
    return _with_line(replace(found, details=shown), case, found)


def _with_line(found: Finding, case: Case, compared: Finding | None) -> Finding:
    served, reference = case.template, case.reference_template
    if served is None or reference is None or compared is None:
        return found
    if served.source == reference.source:
        same = "the reference has the same template: the fault is in both, or in the server"
        return replace(found, details=(*found.details, same))
    line, shown = differing_line(served, reference, case.record, case.time)
    return replace(found, details=(*found.details, *shown), line=line)
