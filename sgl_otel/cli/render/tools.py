"""The input and output of tool and retrieval spans, in each instrumentor's attribute names."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from sgl_otel.cli.render.rows import DATA, MESSAGE, Row
from sgl_otel.query.calls import STEP_KINDS
from sgl_otel.query.messages import parsed

# The GenAI conventions and @traced, then Pydantic AI.
_LABELS = {
    "gen_ai.tool.call.arguments": "arguments",
    "gen_ai.tool.call.result": "returned",
    "gen_ai.retrieval.query.text": "query",
    "tool_arguments": "arguments",
    "tool_response": "returned",
}
_DOCUMENTS = "gen_ai.retrieval.documents"
# OpenInference and OpenLLMetry give every span an input and an output, so its kind decides.
_LABELS_BY_KIND = {
    "tool": ("arguments", "returned"),
    "retriever": ("query", "returned"),
    "reranker": ("query", "returned"),
}
_VALUES = (("input.value", "traceloop.entity.input"), ("output.value", "traceloop.entity.output"))
_DOCUMENT_FIELD = re.compile(
    r"(?:retrieval\.|reranker\.output_)documents\.(\d{1,9})\.document\.(\w+)"
)


def label_of(key: str) -> str:
    return _LABELS.get(key, key)


def tool_rows(attributes: Mapping[str, Any]) -> Iterator[Row]:
    rows = {label: attributes[key] for key, label in _LABELS.items() if key in attributes}
    kind = next((str(attributes[key]).lower() for key in STEP_KINDS if key in attributes), "")
    for label, keys in zip(_LABELS_BY_KIND.get(kind, ()), _VALUES, strict=False):
        rows.update((label, attributes[key]) for key in keys if key in attributes)
    documents = _documents(attributes)
    for label, value in rows.items():
        if label != "returned" or not documents:
            yield Row(label, str(value), DATA)
    for number, document in enumerate(documents, 1):
        facts = [f"{key} {document[key]}" for key in ("id", "score") if key in document]
        lines = [", ".join(facts), str(document.get("content", ""))]
        yield Row(f"document {number}", "\n".join(filter(None, lines)), MESSAGE)


def _documents(attributes: Mapping[str, Any]) -> list[dict[str, Any]]:
    if isinstance(listed := parsed(attributes.get(_DOCUMENTS)), list):
        return [each if isinstance(each, dict) else {"content": each} for each in listed]
    found: dict[int, dict[str, Any]] = {}
    for key, value in attributes.items():
        if field := _DOCUMENT_FIELD.fullmatch(key):
            found.setdefault(int(field[1]), {})[field[2]] = value
    return [found[number] for number in sorted(found)]
