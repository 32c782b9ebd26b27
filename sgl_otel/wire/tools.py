"""Checks a reply's tool calls against the request."""

from sgl_otel._core.names import clients
from sgl_otel.wire.documents import at
from sgl_otel.wire.messages import Part
from sgl_otel.wire.protocol import Request, has_any
from sgl_otel.wire.reply import Reply

_FUNCTION_TYPES = (None, "function", "function_call", "tool_use", "incomplete_tool_use")
_TOOLS_ELSEWHERE = ("prompt", "cachedContent", "cached_content", "thread", "mcp_servers", "agent")
"""With one of these, the server holds tools that the request does not list."""


def tool_call_problems(request: Request, reply: Reply) -> list[str]:
    """Which of UNKNOWN_TOOL and BROKEN_ARGUMENTS apply to a finished choice."""
    calls = [
        call
        for choice in reply.choices
        if choice.finish_reason or reply.is_done
        for call in choice.tool_calls
        if at(call.source, "type") in _FUNCTION_TYPES  # The others take free text, or are built in.
    ]
    if not calls:
        return []
    offered = [at(tool, "name") for tool in request.tools]
    # A tool with no name, or with tools inside it, can stand for others.
    is_listed = offered and all(offered) and not any(at(each, "tools") for each in request.tools)
    is_listed = is_listed and not has_any(request.body, *_TOOLS_ELSEWHERE)
    found = {
        clients.UNKNOWN_TOOL: is_listed and any(call.name not in offered for call in calls),
        clients.BROKEN_ARGUMENTS: any(map(_is_broken, calls)),
    }
    return [problem for problem, applies in found.items() if applies]


def _is_broken(call: Part) -> bool:
    """Some servers send no text for a call that has no arguments."""
    return bool(call.text.strip()) and not isinstance(call.value, dict)
