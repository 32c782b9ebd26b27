"""Finds the fields of a request that make a server run code, read its own files or call out.

Someone else's trace can hold them, and `replay` would send them with the user's key.
"""

import re
from collections.abc import Iterator
from typing import Any

from sgl_otel import wire
from sgl_otel.wire.documents import as_text, snake_case

_ACTING_FIELD = re.compile(
    r"processor|^custom_params|template$|mcp|plugin|container|search|data_sources|connector|skills"
    r"|embeds$|transfer|bootstrap|disagg|callback|webhook|fallbacks|provider$|headers$|xargs"
    r"|(^|_)(url|uri|host|endpoint|base|path|dir|file)s?$|^(image|audio|video)_data$"
)
_ADDRESS = re.compile(r"\s*[a-z][a-z0-9+.-]*://", re.IGNORECASE)
_MEDIA_ADDRESS = re.compile(r"(^|_)(url|uri|embeds)$|^(image|audio|video)s?$")
_PLAIN_TOOL_TYPES = ("function", "custom")
_PLAIN_TOOL_KEYS = {"name", "function", "function_declarations", "tool_spec", "cache_point"}
# These hold a schema, text or labels, and the server acts on none of it.
_INERT = frozenset(
    {"response_format", "text", "output_config", "output_format", "json_schema", "guided_json"}
    | {"structured_outputs", "response_schema", "response_json_schema", "format", "metadata"}
    | {"stop", "stop_sequences", "regex", "ebnf", "grammar", "prediction", "use_beam_search"}
    | {"arguments", "args", "input", "json", "response", "annotations", "citations"}
)
_LONGEST_SHOWN = 80


def acting_fields(request: wire.Request) -> list[str]:
    """Each by its dotted name, with the start of its value."""
    protocol, found = request.protocol, list[tuple[str, Any]]()
    for name, value in request.body.items():
        if name in protocol.tool_fields:
            found += _server_tools(name, value)
        elif name in (*protocol.prompt_fields, *protocol.system_fields):
            found += _below(name, value, _MEDIA_ADDRESS, in_prompt=True)
        else:
            found += _in_field(name, name, value, _ACTING_FIELD, in_prompt=False)
    return [f"{name}={as_text(value)[:_LONGEST_SHOWN]}" for name, value in found]


def _server_tools(name: str, tools: Any) -> Iterator[tuple[str, Any]]:
    """A function is run by the caller. Any other tool may be run by the server."""
    if isinstance(tools, dict):
        name, tools = f"{name}.tools", tools.get("tools", [tools])
    for number, tool in enumerate(tools if isinstance(tools, list) else ()):
        if not isinstance(tool, dict):
            continue
        if "type" in tool:
            is_plain = tool["type"] in _PLAIN_TOOL_TYPES
        else:
            is_plain = "name" in tool or set(map(snake_case, tool)) <= _PLAIN_TOOL_KEYS
        if not is_plain:
            yield f"{name}.{number}", tool


def _in_field(
    path: str, key: str, value: Any, acts: re.Pattern[str], *, in_prompt: bool
) -> Iterator[tuple[str, Any]]:
    if not value or (key := snake_case(key)) in _INERT:
        return
    if isinstance(value, str) and value.startswith("data:"):
        return
    is_address = isinstance(value, str) and not in_prompt and _ADDRESS.match(value)
    if is_address or (acts.search(key) and (isinstance(value, str) or not in_prompt)):
        yield path, value
    else:
        yield from _below(path, value, acts, in_prompt=in_prompt)


def _below(
    path: str, value: Any, acts: re.Pattern[str], *, in_prompt: bool
) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list):
        for key, member in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _in_field(f"{path}.{key}", str(key), member, acts, in_prompt=in_prompt)
