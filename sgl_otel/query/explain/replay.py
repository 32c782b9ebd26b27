"""Sends a recorded call again, to a server that the user names."""

from __future__ import annotations

import copy
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import requests

from sgl_otel._core.errors import Error, SettingError
from sgl_otel._core.names import genai
from sgl_otel._core.names.replay import REGION, REPLAY_OF
from sgl_otel._core.settings import env
from sgl_otel.query.calls import Call
from sgl_otel.query.messages import parsed, tool_parts
from sgl_otel.query.request import sent_request
from sgl_otel.spans.regions import region

API_KEY_VARIABLE = "SGL_OTEL_REPLAY_API_KEY"

_ANTHROPIC_ROUTE = "/v1/messages"
_CONNECT_SECONDS = 10
_OPENAI_NAMES = {"stop_sequences": "stop", "choice.count": "n"}


@dataclass(frozen=True)
class Replay:
    call: Call
    route: str
    body: dict[str, Any]
    missing: list[str]
    """One sentence for each way in which the record is not what was first sent."""

    def send(self, root: str, timeout: float) -> str:
        """Sends it in a region of its own, which records it. Returns that region's trace id."""
        target = root.removesuffix(self.route) + self.route  # Users also paste the whole URL.
        with region(REGION, {REPLAY_OF: self.call.span.span_id}) as span:
            if not span.wants_content:
                raise SettingError(
                    "nothing was sent: replay compares what it records, and content capture is "
                    "off or OTEL_TRACES_SAMPLER dropped its trace"
                )
            try:
                requests.post(
                    target,
                    data=json.dumps(self.body).encode(),
                    headers=self._headers(),
                    timeout=(_CONNECT_SECONDS, timeout),
                    allow_redirects=False,  # They would take the prompt to a host not named.
                )
            except requests.ReadTimeout:
                raise Error(f"the server gave no answer in {timeout:g} s: see --timeout") from None
            except requests.RequestException as error:
                host = urlsplit(target).netloc.rpartition("@")[2]
                raise Error(
                    f"the request to {host} failed ({type(error).__name__}): check --url, and "
                    "that the server is up"
                ) from None
        return span.trace_id

    def _headers(self) -> dict[str, str]:
        headers, key = {"Content-Type": "application/json"}, env(API_KEY_VARIABLE)
        if self.route == _ANTHROPIC_ROUTE:
            headers |= {"anthropic-version": "2023-06-01"} | ({"x-api-key": key} if key else {})
        return headers | ({"Authorization": f"Bearer {key}"} if key else {})


def prepare(call: Call, changes: Mapping[str, Any]) -> Replay:
    """`changes` maps dotted field names to new values. None removes a field."""
    if (request := sent_request(call.span)) is not None:
        route, body, missing = request.route, request.sendable(), request.missing
    else:
        route, body = _rebuilt(call)
        missing = ["Its body was not recorded, so it was rebuilt from the prompt and attributes."]
        missing += [call.span.incomplete] if call.span.incomplete else []
    body = copy.deepcopy(body)
    body.pop("external_trace_header", None)  # It would put the server's spans in the old trace.
    for name, value in changes.items():
        _change(body, name, value)
    return Replay(call, route, body, missing)


def server_root(url: str) -> str:
    try:
        parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or parts.query or parts.fragment:
        raise SettingError("--url must be a server's root, such as http://localhost:30000")
    return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/v1')}"


def _rebuilt(call: Call) -> tuple[str, dict[str, Any]]:
    """An OpenAI request for a call that used no HTTP, or that an earlier release recorded."""
    span = call.span
    if span.prompt is None:
        raise Error(f"the prompt of {span.name!r} was not recorded, so it cannot be sent again")
    body = {
        _OPENAI_NAMES.get(key, key): value for key, value in call.attribute_parameters().items()
    }
    if genai.REQUEST_TOP_K in span.attributes:
        body["top_k"] = int(body["top_k"])
    if (schema := body.pop("json_schema", None)) is not None:
        wanted = {"name": "output", "schema": schema}
        body["response_format"] = {"type": "json_schema", "json_schema": wanted}
    if not isinstance(span.prompt, list):
        return "/v1/completions", {**body, "prompt": span.prompt}
    if tools := [parsed(tool.text) for tool in tool_parts(span)]:
        body["tools"] = [{"type": tool.pop("type", "function"), "function": tool} for tool in tools]
    return "/v1/chat/completions", {**body, "messages": span.prompt}


def _change(body: dict[str, Any], name: str, value: Any) -> None:
    *path, last = name.split(".")
    owner: Any = body
    try:
        for key in path:
            owner = owner[int(key)] if isinstance(owner, list) else owner.setdefault(key, {})
        place = int(last) if isinstance(owner, list) else last
        owner[place] = value
        if value is None:
            del owner[place]
    except (AttributeError, IndexError, TypeError, ValueError):
        raise SettingError(
            f"the request has no place {name!r}: see --dry-run for its body"
        ) from None
