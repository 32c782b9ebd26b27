"""Sends `gen(json_schema=...)` to the backends for which SGLang drops it."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from sgl_otel._core import patcher
from sgl_otel._core.errors import Error, SettingError
from sgl_otel._core.guard import reraise_interruption, warn_once
from sgl_otel._core.patcher import Integration, Wrap
from sgl_otel.integrations.sglang_frontend import backends
from sgl_otel.schema.parse import read_schema

_NAME = "sglang json_schema forwarding"
_SCHEMA_NAME = "output"
_is_llama_cpp: "weakref.WeakKeyDictionary[Any, bool]" = weakref.WeakKeyDictionary()


def forward_json_schema(enabled: bool = True) -> None:
    """Send `sgl.gen(json_schema=...)` to every backend, with tracing on or off.

    The schema can then be JSON text, a dict or a Pydantic class. This changes requests, so it is
    apart from `configure()`, and lasts until it is called with False.
    """
    if not isinstance(enabled, bool):
        raise SettingError(f"forward_json_schema takes True or False, not {enabled!r}")
    if not enabled:
        patcher.undo(_NAME)
    elif not patcher.apply(_FORWARDING):
        [reason] = [status.reason for status in patcher.statuses() if status.name == _NAME]
        raise Error(f"schemas cannot be forwarded ({reason}): install sglang 0.5.2 or later")


def is_sent(parameters: Any) -> bool:
    return getattr(parameters, "sends_schema", False)


def warn_of_speculation() -> None:
    warn_once(
        "json_schema dropped in speculation",
        "gen(json_schema=...) is dropped under speculative execution, where one request answers "
        "several generations: remove num_api_spec_tokens, and call sgl_otel.forward_json_schema()",
    )


def _new_gen(original: Callable[..., Any], gen: Any, *args: Any, **kwargs: Any) -> None:
    """Check the schema when `gen` is built, so that the error points at the user's line."""
    original(gen, *args, **kwargs)
    _to_text(gen.sampling_params)


def _to_text(parameters: Any) -> None:
    if parameters.json_schema is not None:
        text = read_schema(parameters.json_schema).text
        if not isinstance(parameters.json_schema, str):  # Text is sent as it was written.
            parameters.json_schema = text


def _resolve(original: Callable[..., Any], executor: Any, *args: Any, **kwargs: Any) -> Any:
    parameters = original(executor, *args, **kwargs)
    backend = executor.backend
    _to_text(parameters)  # For a `gen` that was built before forwarding was turned on.
    if parameters.json_schema is None or not backends.kind_of(backend).drops_schema:
        return parameters
    if executor.num_api_spec_tokens is not None:
        warn_of_speculation()
        return parameters
    parameters.__class__ = _with_schema(parameters.__class__)
    parameters.backend = backend
    return parameters


@functools.cache
def _with_schema(base: Any) -> type:
    class Parameters(base):  # type: ignore[misc]
        sends_schema = True

        def to_openai_kwargs(self) -> dict[str, Any]:
            # In the extra body, since the client has no such argument for completions.
            body = {"response_format": _response_format(self.json_schema)}
            if not self.backend.is_chat_model and _serves_llama_cpp(self.backend):
                body["json_schema"] = read_schema(self.json_schema).parse()
            return {**super().to_openai_kwargs(), "extra_body": body}

        def to_litellm_kwargs(self) -> dict[str, Any]:
            wanted = _response_format(self.json_schema)
            return {**super().to_litellm_kwargs(), "response_format": wanted}

        def to_anthropic_kwargs(self) -> dict[str, Any]:
            wanted = {"type": "json_schema", "schema": read_schema(self.json_schema).parse()}
            body = {"output_config": {"format": wanted}}
            return {**super().to_anthropic_kwargs(), "extra_body": body}

        def to_vertexai_kwargs(self) -> dict[str, Any]:
            return {
                **super().to_vertexai_kwargs(),
                "response_mime_type": "application/json",
                "response_schema": read_schema(self.json_schema).parse(),
            }

    return Parameters


def _response_format(schema: str) -> dict[str, Any]:
    wanted = {"name": _SCHEMA_NAME, "schema": read_schema(schema).parse()}
    return {"type": "json_schema", "json_schema": wanted}


def _serves_llama_cpp(backend: Any) -> bool:
    """Its completions ignore `response_format` and want `json_schema` as an object, which SGLang's
    server refuses. No one body suits both, so the server is asked once what it is."""
    import openai

    if backend not in _is_llama_cpp:
        try:
            models = backend.client.with_options(max_retries=0, timeout=10).models.list().data
            _is_llama_cpp[backend] = any(model.owned_by == "llamacpp" for model in models)
        except openai.APIConnectionError:
            return False  # The request that follows reports the connection error.
        except Exception as error:
            reraise_interruption(error)
            _is_llama_cpp[backend] = False
    return _is_llama_cpp[backend]


_FORWARDING = Integration(
    _NAME,
    [
        Wrap("sglang.lang.ir", "SglGen.__init__", _new_gen),
        Wrap("sglang.lang.interpreter", "StreamExecutor._resolve_sampling_params", _resolve),
    ],
)
