"""A chat template, and what rendering small conversations with it reveals."""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from sgl_otel.diagnose import markup
from sgl_otel.diagnose.record import Message
from sgl_otel.diagnose.templates.sandbox import Runner

_QUESTION, _ANSWER, _RESULT, _NEXT = "QQQQ", "AAAA", "RRRR", "NNNN"
_CALL = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {"x": "y"}}}
_BEFORE_ANSWER: dict[str, list[Message]] = {
    "user": [{"role": "user", "content": _QUESTION}],
    "tool": [
        {"role": "user", "content": _QUESTION},
        {"role": "assistant", "content": "", "tool_calls": [_CALL]},
        {"role": "tool", "content": _RESULT, "tool_call_id": _CALL["id"], "name": "f"},
    ],
}
_ANSWERED: list[Message] = [*_BEFORE_ANSWER["user"], {"role": "assistant", "content": _ANSWER}]
_NOT_THE_HEADER = re.compile(
    rf"{markup.REASONING_START.pattern}|</(?:\w+:)?think>|\[/THINK\]|<\|channel| to="
    r"|<\|START_RESPONSE\|>|<\|content_"
)
"""An answer's own markup, which the model writes or the template adds by its arguments."""


class TemplateFailure(Exception):
    """The template raised, or could not be run."""


class Template:
    def __init__(self, source: str, tokens: Mapping[str, str], run: Runner) -> None:
        """`tokens` are the tokenizer's variables, such as `bos_token`."""
        self.source, self.tokens, self._run = source, tokens, run
        self._headers: dict[str, str | None] = {}

    def render(self, messages: list[Message], time: float, variables: Mapping[str, Any]) -> str:
        defaults = {"tools": None, "documents": None, "add_generation_prompt": False}
        given = {**self.tokens, **defaults, **variables, "messages": messages}
        result = self._run(self.source, given, time)
        if "error" in result:
            raise TemplateFailure(result["error"])
        return str(result["text"])

    def edited(self, source: str) -> "Template":
        return Template(source, self.tokens, self._run)

    @cached_property
    def variables(self) -> frozenset[str] | None:
        """The names that it reads, or None if it cannot be compiled here."""
        names = self._run(self.source, None, 0).get("names")
        return None if names is None else frozenset(names)

    @cached_property
    def problem(self) -> str | None:
        """Why it cannot render a question here, if it cannot."""
        try:
            self.render(_BEFORE_ANSWER["user"], 0, {})
        except TemplateFailure as failure:
            return None if self._try(_BEFORE_ANSWER["user"]) else str(failure)
        return None

    def header_after(self, role: str) -> str | None:
        """What stands between a message of this role and an answer, in a conversation's history.

        It does not depend on `add_generation_prompt`, so it shows what that should have added.
        """
        if role in _BEFORE_ANSWER and role not in self._headers:
            before = _BEFORE_ANSWER[role]
            after = [{"role": "assistant", "content": _ANSWER}, {"role": "user", "content": _NEXT}]
            found = re.search(
                f"{before[-1]['content']}(.*?){_ANSWER}", self._try(before + after), re.S
            )
            self._headers[role] = found and _without_answer_markup(found[1])
        return self._headers.get(role)

    @cached_property
    def sample(self) -> str:
        """A question and its answer as it renders them, or nothing if it cannot."""
        return self._try(_ANSWERED)

    @cached_property
    def end_of_turn(self) -> str | None:
        """The marker that closes an answer."""
        markers = markup.MARKER.findall(self.sample.partition(_ANSWER)[2])
        closers = (each for each in markers if not re.search("RESPONSE|answer|message", each))
        return next(closers, None)

    def _try(self, messages: list[Message]) -> str:
        for form in (messages, with_text_parts(messages)):
            try:
                text = self.render(form, 0, {})
            except TemplateFailure:
                continue
            if _QUESTION in text:
                return text
        return ""


def _without_answer_markup(header: str) -> str:
    found = _NOT_THE_HEADER.search(header)
    return header[: found.start()].rstrip() if found else header


def with_text_parts(messages: list[Message]) -> list[Message]:
    """For the templates that take a message's content only as a list."""
    return [
        {**each, "content": [{"type": "text", "text": each["content"]}]}
        if isinstance(each.get("content"), str)
        else each
        for each in messages
    ]
