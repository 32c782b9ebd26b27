"""Does the prompt end where the assistant begins, or in the message that is to be continued?"""

import re

from sgl_otel.diagnose import markup
from sgl_otel.diagnose.case import Case
from sgl_otel.diagnose.findings import Finding, fault
from sgl_otel.diagnose.record import Message
from sgl_otel.diagnose.templates import presence
from sgl_otel.diagnose.templates.presence import Layout, MessagePiece
from sgl_otel.diagnose.wording import quote

_HEADER_PIECES = re.compile(rf"{markup.MARKER.pattern}|\w+")
_LONGEST_THINK_PREFIX = 40


def wrong_ending(case: Case, layout: Layout, messages: list[Message]) -> Finding | None:
    parameters, prompt = case.record.parameters, layout.prompt
    last = layout.pieces[-1] if layout.pieces else None
    if last is None or last.message != len(messages) - 1:
        last = None
    ending = f"it ends in {quote(prompt, from_end=True)}"
    role = messages[-1].get("role") if messages else None
    if parameters.get("continue_final_message") and role == "assistant":
        if last is None or presence.spaced(prompt).endswith(presence.spaced(last.text)):
            return None
        return fault("prefill closed", f"The last message was to be continued, but {ending}.")
    if role not in ("user", "tool"):
        return None
    missing = f"The prompt does not end where the assistant begins: {ending}."
    header = case.template and case.template.header_after(str(role))
    if not header:
        ends = tuple(case.special[each] for each in case.record.end_ids if each in case.special)
        is_closed = case.template is None and prompt.rstrip().endswith(ends)
        return _no_header(case, missing) if is_closed else None
    if last and prompt.endswith(last.text + header):
        return None
    expected = _HEADER_PIECES.findall(header)
    tail = _after_last_message(prompt, last, header)
    pieces = _HEADER_PIECES.findall(tail)
    remaining = iter(pieces)
    elsewhere = f"elsewhere the template opens an answer with {quote(header, from_end=True)}"
    lacks_line_end = header.endswith("\n") and tail.endswith(header.rstrip("\n"))
    if lacks_line_end or not all(each in remaining for each in expected):
        return _no_header(case, missing, elsewhere)
    opener = markup.MARKER.split(header, 1)[-1].strip() or header.strip()
    if opener and last and last.at >= 0 and tail.count(opener) > 1:
        summary = f"The prompt opens the assistant's turn twice: {ending}."
        return fault("assistant header doubled", summary, elsewhere)
    return None


def _no_header(case: Case, summary: str, elsewhere: str | None = None) -> Finding:
    record, switch = case.record, "add_generation_prompt"
    is_off = record.parameters.get(switch) is False
    is_sent = switch in record.requested or switch in record.template_arguments or not record.route
    reason = f"the {'caller' if is_sent else 'server'} turned {switch} off" if is_off else elsewhere
    return fault("assistant header missing", summary, reason, by_caller=is_off and is_sent)


def _after_last_message(prompt: str, last: MessagePiece | None, header: str) -> str:
    if last is None or last.at < 0:
        return prompt[-2 * len(header) - _LONGEST_THINK_PREFIX :]
    end = prompt.rindex(last.text) + len(last.text)
    if len(last.text) < presence.UNIQUE_LENGTH:  # The header itself may hold so short a text.
        closed = re.compile(rf"{re.escape(last.text)}(?=\s*{re.escape(header.strip()[:5])})")
        start = len(prompt) - len(last.text) - len(header) - _LONGEST_THINK_PREFIX
        end = max((each.end() for each in closed.finditer(prompt, max(start, 0))), default=end)
    return prompt[end:]
