"""How the common model families mark turns, reasoning and tool calls in text."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

MARKER = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z][A-Z_]{2,30}\]|◁/?think▷")
"""What a control token looks like."""

REASONING_START = re.compile(
    r"<(?:\w+:)?think(?:ing)?>|\[THINK\]|◁think▷|<\|START_THINKING\|>"
    r"|<\|channel\|>analysis|<\|channel>thought"
)
REASONING_END = re.compile(
    r"</(?:\w+:)?think(?:ing)?>|\[/THINK\]|◁/think▷|<\|END_THINKING\|>|<channel\|>"
    r"|<\|end\|>(?=<\|start\|>assistant)"
)
CALL_START = re.compile(
    r"<(?:\w+[:_])?tool_calls?>|<\|tool_calls?\|?>|<\|tool_call_(?:begin|start)\|>|\[TOOL_CALLS\]"
    r"|<\|python_tag\|>|<\|python_start\|>|<｜tool▁call▁begin｜>|<\|START_ACTION\|>"
    r"|<function=|<function_calls?>|<[^<>\s]*invoke name=|\bto=functions\."
)
_JSON_CALL = re.compile(r'\{\s*"name"\s*:\s*"([^"\n]+)"\s*,\s*"(?:arguments|parameters)"\s*:')
_DECODER = json.JSONDecoder(strict=False)
_ESCAPES = re.compile(r'(?:\\u[0-9a-fA-F]{4})+|\\["\\/bfnrt]')


def after_reasoning(text: str) -> str:
    end = REASONING_END.search(text)
    return text[end.end() :] if end else text


def opens_reasoning(text: str) -> bool:
    """Whether the text ends inside reasoning."""
    starts = list(REASONING_START.finditer(text))
    return bool(starts) and not REASONING_END.search(text, starts[-1].end())


def find_call(text: str, tools: Iterable[str]) -> int | None:
    """Where the first tool call begins. Without markup, only an offered tool's name counts."""
    if found := CALL_START.search(text):
        return found.start()
    names = set(tools)
    start = len(text) - len(text.lstrip().removeprefix("```json").lstrip().lstrip("[ \n"))
    bare = _JSON_CALL.match(text, start)
    pythonic = "[" in text[:start] and text[start:].partition("(")[0] in names
    return 0 if (bare and bare[1] in names) or pythonic else None


def count_calls(text: str) -> int:
    """At least so many. Some formats have several openers to a call, and some one for all."""
    openers = CALL_START.findall(text)
    return max([len(_JSON_CALL.findall(text)), *map(openers.count, set(openers))])


def json_calls(text: str) -> list[tuple[str, Any]]:
    """The name and the arguments of each call that is written as whole JSON."""
    calls, at = [], 0
    while found := _JSON_CALL.search(text, at):
        try:
            call, at = _DECODER.raw_decode(text, found.start())
        except (ValueError, RecursionError):
            break
        calls.append((call["name"], parsed(call.get("arguments", call.get("parameters")))))
    return calls


def unescaped(text: str) -> str:
    """Without JSON's escapes, wherever they stand."""
    return _ESCAPES.sub(lambda found: json.loads(f'"{found[0]}"'), text) if "\\" in text else text


def functions(tools: Sequence[Mapping[str, Any]]) -> dict[str, Mapping[str, Any]]:
    """The definitions of the function tools among these, by name."""
    inner = (tool.get("function") or tool for tool in tools if isinstance(tool, Mapping))
    return {
        each["name"]: each
        for each in inner
        if isinstance(each, Mapping) and isinstance(each.get("name"), str)
    }


def parsed(value: Any) -> Any:
    """The value of JSON text, or else the value as it is."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value
