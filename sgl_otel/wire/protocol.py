"""What each protocol defines, and a request in one of them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote

from sgl_otel._core.guard import reraise_interruption
from sgl_otel._core.names import genai
from sgl_otel.wire.documents import WRONG_SHAPE, Fields, as_list, at, first
from sgl_otel.wire.messages import USER, Part, read_parts
from sgl_otel.wire.reply import Reply

RequestBody = Mapping[str, Any]

ANY_OBJECT = {"type": "object"}
"""The schema of JSON mode."""
SEVERAL_SCHEMAS = object()
"""Stands for the schemas of a batch whose prompts ask for different ones."""

_SCHEMA_FIELDS = frozenset(
    {"response_format", "text", "output_config", "output_format", "sampling_params"}
    | {"json_schema", "guided_json", "structured_outputs"}
)
_STREAMED_ROUTES = ("-stream", ":streamGenerateContent", ":streamRawPredict")


class Assembler:
    """Adds a stream's events up to the body that a request with no stream would have got."""

    is_done = False
    """The protocol's last event has arrived."""

    def condense(self, data: bytes) -> bytes:
        """Fewer events that add up to the same. Parsing each is most of what a stream costs."""
        return data

    def add(self, event: Fields) -> None:
        """It may keep and change the event."""
        raise NotImplementedError

    def body(self) -> Any:
        """Of the events so far."""
        raise NotImplementedError


class _LastEvent(Assembler):
    _last: Fields | None = None

    def add(self, event: Fields) -> None:
        self._last = event

    def body(self) -> Any:
        return self._last


class Protocol:
    """The defaults are OpenAI's, whose request fields most servers have borrowed."""

    name: str
    route: str
    """The standard path below a server's root."""
    operation = genai.CHAT
    provider = "openai"
    prompt_fields: tuple[str, ...] = ("messages",)
    """The first of these that a body has is its prompt."""
    message_fields: tuple[str, ...] = ("messages",)
    """Those in which a list is a conversation. In the others it is a batch, or token ids."""
    system_fields: tuple[str, ...] = ("instructions", "system")
    tool_fields: tuple[str, ...] = ("tools", "functions")
    streams_json_lines = False
    """Its streams are JSON lines, not server-sent events, and it streams unless told not to."""
    names_events = False
    """Each server-sent event has an `event:` line."""
    has_end_marker = False
    """A stream ends with `data: [DONE]`."""

    def __init__(self, assembler: type[Assembler] = _LastEvent) -> None:
        self.assembler = assembler

    def accepts(self, path: str, body: RequestBody) -> bool:
        """Tells a model call from another API's use of the path, by the body's keys alone."""
        raise NotImplementedError

    def parameters(self, body: RequestBody) -> RequestBody:
        """SGLang nests them, and a batch can have one set for each prompt."""
        nested = body.get("sampling_params")
        if isinstance(nested, list) and nested:
            head, *rest = (each if isinstance(each, dict) else {} for each in nested)
            nested = {k: v for k, v in head.items() if all(each.get(k) == v for each in rest)}
        return {**body, **nested} if isinstance(nested, dict) else body

    def schema(self, body: RequestBody) -> object:
        if _SCHEMA_FIELDS.isdisjoint(body):
            return None
        fields = self.parameters(body)
        formats = [fields.get("response_format"), fields.get("output_format")]
        formats += [at(fields, "text", "format"), at(fields, "output_config", "format")]
        wanted = next(filter(None, formats), None)
        schemas = [at(at(wanted, "json_schema") or wanted, "schema"), fields.get("json_schema")]
        schemas += [at(fields, "structured_outputs", "json"), fields.get("guided_json")]
        if (schema := next((each for each in schemas if each is not None), None)) is not None:
            return schema
        if at(wanted, "type") == "json_object" or at(fields, "structured_outputs", "json_object"):
            return ANY_OBJECT
        batch = body.get("sampling_params")
        differ = isinstance(batch, list) and any(at(each, "json_schema") for each in batch)
        return SEVERAL_SCHEMAS if differ else None

    def tools(self, body: RequestBody) -> list[Any]:
        return [_definition(tool) for tool in as_list(first(body, *self.tool_fields))]

    def read(self, body: Any, request: Request) -> Reply:
        """It may raise any of WRONG_SHAPE."""
        raise NotImplementedError

    def events(self, body: Any, request: Request, is_whole: bool) -> Iterator[Fields]:
        """A stream that adds up to the body, without its closing events unless it `is_whole`."""
        yield body

    def without_vectors(self, body: Any) -> Any:
        """The reply as it is recorded: embeddings are large, and can be turned back into text."""
        return body


class Request(NamedTuple):
    protocol: Protocol
    body: RequestBody
    path: str
    """As it was sent, without the query."""

    @property
    def model(self) -> str | None:
        """Bedrock and Google name it in the path."""
        if self._is_bedrock:
            return unquote(self.path.partition("/model/")[2].rpartition("/")[0])
        if isinstance(model := self.body.get("model"), str):
            return model.removeprefix("models/") if ":" in self.path else model
        name, colon, _ = self.path.rpartition("/")[2].rpartition(":")
        return unquote(name) if colon else None

    @property
    def _is_bedrock(self) -> bool:
        return "/model/" in self.path and self.path.endswith(("/converse", "/invoke", "-stream"))

    @property
    def is_streamed(self) -> bool:
        if (asked := self.body.get("stream")) is not None:
            return bool(asked)
        return self.protocol.streams_json_lines or self.path.endswith(_STREAMED_ROUTES)

    def provider(self, host: str | None) -> str:
        if self._is_bedrock:
            return "aws.bedrock"
        if "/publishers/" in self.path or "/locations/" in self.path:
            return "gcp.vertex_ai"
        is_azure = (host or "").endswith(".openai.azure.com")
        return "azure.ai.openai" if is_azure else self.protocol.provider

    @property
    def prompt_field(self) -> str | None:
        for field in self.protocol.prompt_fields:
            prompt = self.body.get(field)
            if isinstance(prompt, str) or (prompt and isinstance(prompt, list | tuple)):
                return field
        return None

    @property
    def prompt(self) -> str | list[Any] | None:
        """Text, or messages as they were sent. A batch is a user's message for each prompt.

        None if there is a `prompt_field` too means that it holds token ids.
        """
        if (field := self.prompt_field) is None:
            # One object: Gemini's single `Content`, or a stored template with its variables.
            single = first(self.body, "prompt", *self.protocol.prompt_fields)
            if not isinstance(single, Mapping):
                return None
            return [single if "parts" in single else {"role": USER, "content": [single]}]
        prompt = self.body[field]
        if isinstance(prompt, str):
            return prompt
        if field in self.protocol.message_fields:
            return list(prompt)
        if all(isinstance(each, str | Mapping) for each in prompt):
            return [{"role": USER, "content": each} for each in prompt]
        return None

    @property
    def system(self) -> list[Part]:
        """The instructions that are sent apart from the messages."""
        return read_parts(first(self.body, *self.protocol.system_fields) or None)

    @property
    def tools(self) -> list[Any]:
        """Those on offer, in the shape of the GenAI conventions."""
        return self.protocol.tools(self.body)

    @property
    def parameters(self) -> RequestBody:
        """The body's fields, with the nested ones at the top under OpenAI's names."""
        return self.protocol.parameters(self.body)

    @property
    def schema(self) -> object:
        """The JSON schema that the answer should match, under any server's field for it."""
        return self.protocol.schema(self.body)

    def read_reply(self, body: Any) -> Reply:
        """Only token counts and an embedding's length depend on the request's own body."""
        if body is None:
            return Reply()
        try:
            return self.protocol.read(body, self)
        except WRONG_SHAPE as error:
            reraise_interruption(error)
            return Reply(is_malformed=True)


def has_any(body: RequestBody, *fields: str) -> bool:
    return not body.keys().isdisjoint(fields)


def _definition(tool: Any) -> object:
    if not isinstance(tool, Mapping):
        return tool
    kind = tool.get("type") or "function"
    inner = tool.get(kind) if isinstance(kind, str) else None
    fields = {"type": kind, **(inner if inner and isinstance(inner, Mapping) else tool)}
    if "input_schema" in fields:
        fields["parameters"] = fields.pop("input_schema")
    return fields
