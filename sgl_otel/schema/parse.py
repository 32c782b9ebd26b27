"""Normalises a schema given as a dict, JSON text or a Pydantic class, and checks its limits."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from sgl_otel._core.guard import reraise_interruption
from sgl_otel.schema.errors import GrammarError, excerpt
from sgl_otel.schema.nodes import APPLIES_TO

MAX_BYTES = 1 << 20
MAX_DEPTH = 128

# The keys under which API requests hold a schema, with what such a holder is.
_WRAPPERS = {
    **dict.fromkeys(("response_format", "format", "json_schema", "schema"), "a response_format"),
    **dict.fromkeys(("function", "parameters", "input_schema", "inputSchema"), "a tool definition"),
    **dict.fromkeys(("structured_outputs", "guided_json", "json"), "vLLM's structured_outputs"),
}
_WRAPPER_TYPES = (None, "json_schema", "function", "custom")


@dataclass(frozen=True)
class Schema:
    """Compact JSON text. Keys keep their order, since it is the order of the model's output.

    `model` is the Pydantic class that it was made from, if any.
    """

    text: str
    model: Any = None

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.text.encode()).hexdigest()

    def parse(self) -> Any:
        """A fresh copy of the document. Raises for an API wrapper, or past the depth limit."""
        document = json.loads(self.text)
        if self.text.count("{") + self.text.count("[") >= MAX_DEPTH:
            _check_depth(document)
        _refuse_wrapper(document)
        return document


def read_schema(given: object) -> Schema:
    """Normalise a dict, a boolean, JSON text or bytes, or a Pydantic class."""
    if isinstance(given, Schema):
        return given
    if isinstance(given, str | bytes):
        return _from_text(given)
    if isinstance(given, Mapping | bool):
        return _from_document(given)
    if isinstance(given, type) and hasattr(given, "model_json_schema"):
        return _from_model(given)
    raise GrammarError(
        f"A schema is a dict, JSON text or a Pydantic class, not {type(given).__name__}."
    )


def join(pointer: str, *steps: str | int) -> str:
    for step in steps:
        pointer += "/" + str(step).replace("~", "~0").replace("/", "~1")
    return pointer


def pointer_to(steps: Iterable[str | int]) -> str:
    return join("", *steps)


def place(pointer: str) -> str:
    """A pointer as messages show it."""
    return pointer or "the root"


def refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not a JSON value")


@lru_cache(maxsize=256)
def _from_model(model: Any) -> Schema:
    try:
        document = model.model_json_schema()
    except Exception as error:
        reraise_interruption(error)
        raise GrammarError(f"Pydantic has no JSON schema for {model.__name__}: {error}") from error
    is_class = hasattr(model, "model_validate_json")
    return Schema(_from_document(document).text, model if is_class else None)


@lru_cache(maxsize=256)
def _from_text(text: str | bytes) -> Schema:
    try:
        if isinstance(text, bytes):
            text = text.decode(json.detect_encoding(text))
        document = json.loads(text.strip().lstrip("\ufeff").strip(), parse_constant=refuse_constant)
    except RecursionError:
        raise _too_deep("") from None
    except json.JSONDecodeError as error:
        rest = excerpt(error.doc[error.pos :], 20)
        found = repr(rest) if rest else "the end of the text"
        raise GrammarError(f"The schema is not JSON: {error}, at {found}.") from None
    except ValueError as error:
        raise GrammarError(f"The schema is not JSON: {error}.") from None
    if not isinstance(document, dict | bool):
        found = excerpt(json.dumps(document), 40)
        raise GrammarError(f"A schema is a JSON object or a boolean, but this one is {found}.")
    return _from_document(document)


def _as_dict(value: object) -> dict[Any, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"it holds a {type(value).__name__}")


_encode = json.JSONEncoder(
    ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=_as_dict
).encode


def _from_document(document: object) -> Schema:
    try:
        text = _encode(document)
        size = len(text.encode())
    except RecursionError:
        _check_depth(document)
        raise _too_deep("") from None
    except (TypeError, ValueError) as error:
        raise GrammarError(f"The schema cannot be written as JSON: {error}.") from None
    if size > MAX_BYTES:
        raise GrammarError(
            f"The schema is {size:,} bytes of compact JSON and the limit is {MAX_BYTES:,}. "
            "Remove unused definitions and descriptions.",
            kind="limit",
        )
    return Schema(text)


def _refuse_wrapper(document: Any) -> None:
    """A wrapper has no keyword that constrains anything, so as a schema it would allow any JSON."""
    if isinstance(document, dict) and document.get("type") == "json_object":
        raise GrammarError('This is a response_format, not a schema. Pass {"type": "object"}.')
    path: list[str] = []
    while _has_no_keyword(document):
        key = next((key for key in _WRAPPERS if _may_be_schema(document.get(key))), None)
        if key is None:
            break
        path.append(key)
        document = document[key]
    if path:
        inner = "".join(f'["{key}"]' for key in path)
        empty = _has_no_keyword(document) and "name" in document
        advice = "It holds no schema" if empty else f"Pass the schema in it: {inner}"
        raise GrammarError(f"This is {_WRAPPERS[path[0]]}, not a schema. {advice}.")
    if isinstance(document, dict) and document.get("type") == "function":
        raise GrammarError("This is a tool definition, not a schema. It holds no schema.")


def _has_no_keyword(value: Any) -> bool:
    if not isinstance(value, dict) or value.get("type") not in _WRAPPER_TYPES:
        return False
    return not value.keys() & {*APPLIES_TO, "const", "$schema"} - {"format"}


def _may_be_schema(value: Any) -> bool:
    return isinstance(value, dict) or (isinstance(value, str) and value.startswith("{"))


def _check_depth(document: object) -> None:
    pending: list[tuple[Any, tuple[str | int, ...]]] = [(document, ())]
    while pending:
        value, path = pending.pop()
        if len(path) >= MAX_DEPTH:
            raise _too_deep(pointer_to(path))
        if isinstance(value, dict | list):
            members = value.items() if isinstance(value, dict) else enumerate(value)
            pending += [(v, (*path, k)) for k, v in members if isinstance(v, dict | list)]


def _too_deep(pointer: str) -> GrammarError:
    shown = "/".join(pointer.split("/")[:10]) + "/..." if pointer else ""
    return GrammarError(
        f"The schema nests deeper than the limit of {MAX_DEPTH} levels of JSON, at {place(shown)}. "
        "Move the inner parts to $defs.",
        pointer,
        "limit",
    )
