"""What counts when two requests are compared, and how their difference is shown."""

import difflib
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from sgl_otel import wire
from sgl_otel._core.errors import SettingError

Lines = tuple[str, ...]
"""A request's content, with a line for each field and each line of text."""

_REQUEST_IDS = ("rid", "request_id", "external_trace_header")
_RANDOM_IN_MESSAGES = frozenset(
    {"id", "tool_call_id", "call_id", "tool_use_id", "toolUseId"}
    | {"encrypted_content", "signature", "thoughtSignature", "thought_signature", "redactedContent"}
)
_TOOL_VALUES = frozenset({"arguments", "args", "input", "response", "json", "output"})
"""What is below these is the program's own, where an `id` is content."""
_MOST_LINES_SHOWN = 60


class RequestMatcher:
    def __init__(
        self, ignore: Iterable[str | re.Pattern[str]], ignore_fields: Iterable[str]
    ) -> None:
        ignore = [ignore] if isinstance(ignore, str | re.Pattern) else ignore
        fields = [ignore_fields] if isinstance(ignore_fields, str) else ignore_fields
        try:
            self._patterns = [re.compile(pattern) for pattern in ignore]
        except (re.error, TypeError) as error:
            raise SettingError(f"ignore must be a list of regular expressions: {error}") from None
        self._ignored_fields = {*_REQUEST_IDS, *fields}

    def lines(self, request: wire.Request) -> Lines:
        body = {"protocol": request.protocol.name, **request.body}
        body |= {"model": request.model, "stream": request.is_streamed}  # They may be in the path.
        for field in request.protocol.prompt_fields:
            body[field] = _without_random(body.get(field))
        return tuple(self._lines(body, "", ""))

    def _lines(self, value: Any, path: str, label: str) -> Iterator[str]:
        """`label` starts the value's first line, and its length is the indent of the others."""
        indent = " " * (len(label) - len(label.lstrip(" -"))) + "  " * bool(label.strip(" -"))
        if isinstance(value, str):
            for pattern in self._patterns:
                value = pattern.sub("<ignored>", value)
            if "\n" in value:
                yield f"{label}|"
                yield from (indent + line for line in value.split("\n"))
            else:
                yield f"{label}{value}" if _is_plain(value) else label + json.dumps(value)
        elif isinstance(value, dict | list) and value:
            if label:
                yield label.rstrip()
            if isinstance(value, list):
                for item in value:
                    yield from self._lines(item, path, f"{indent}- ")
                return
            # A schema's properties are generated in the order in which they are listed.
            for key in value if path.endswith("properties") else sorted(value, key=_labels_first):
                below = f"{path}.{key}" if path else key
                if below not in self._ignored_fields and (path or value[key] is not None):
                    yield from self._lines(value[key], below, f"{indent}{key}: ")
        else:
            yield label + json.dumps(value)


def nearest(lines: Lines, recorded: Sequence[Lines]) -> int:
    """The index of the first recorded request that differs in the fewest lines."""
    wanted = Counter(lines)
    distances = [
        ((c := Counter(each)) - wanted).total() + (wanted - c).total() for each in recorded
    ]
    return distances.index(min(distances))


def difference(recorded: Lines, sent: Lines) -> str:
    shown = list(difflib.unified_diff(recorded, sent, lineterm="", n=2))[3:]
    shown = ["..." if line[0] == "@" else f"{line[0]} {line[1:]}" for line in shown]
    if len(shown) > _MOST_LINES_SHOWN:
        shown[_MOST_LINES_SHOWN:] = [f"... and {len(shown) - _MOST_LINES_SHOWN:,} more lines"]
    return "\n".join(shown)


def _labels_first(key: str) -> tuple[bool, str]:
    return key not in ("role", "type"), key


def _is_plain(text: str) -> bool:
    """Whether it can be shown with no quotes, and still be told from a number or another text."""
    return text == text.strip() and text[:1].isalpha() and text not in ("true", "false", "null")


def _without_random(value: Any) -> Any:
    """Also without empty fields, which a client fills in by how a stream was cut into events."""
    if isinstance(value, list):
        return [_without_random(item) for item in value]
    if not isinstance(value, dict) or value.get("type") == "item_reference":
        return value
    kept = {}
    for key, item in value.items():
        if key == "arguments" and isinstance(item, str):
            item = item if (parsed := wire.parse_json(item)) is None else parsed
        if key not in _RANDOM_IN_MESSAGES and item not in (None, "", []):
            kept[key] = item if key in _TOOL_VALUES else _without_random(item)
    return kept
