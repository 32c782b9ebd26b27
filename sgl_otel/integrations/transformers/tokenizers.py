"""Finds the tokenizer that made a prompt's ids, since `generate` is not told."""

import weakref
from collections.abc import Mapping
from typing import Any

from sgl_otel._core.guard import contained, ignoring

_first_rows: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()
"""Each tokenizer in use, with the first row of the ids that it last made."""
_by_model: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()


@contained
def note_encoding(tokenizer: Any, encoding: Any) -> None:
    ids = encoding.get("input_ids", []) if isinstance(encoding, Mapping) else encoding
    is_batch = isinstance(ids, list) and ids and not isinstance(ids[0], int)
    _first_rows[tokenizer] = ids[0] if is_batch else ids


def find_tokenizer(model: Any, given: Mapping[str, Any], first_row: list[int]) -> Any:
    """Returns None rather than guess: the wrong tokenizer would show text that was never sent."""
    for holder in (given.get("tokenizer"), getattr(given.get("streamer"), "tokenizer", None)):
        if hasattr(holder, "decode"):
            return holder
    in_use = list(_first_rows.items())
    for tokenizer, ids in in_use:
        if first_row and _first_row(ids) == first_row:
            _by_model[model] = tokenizer
            return tokenizer
    if _by_model.get(model) is None:
        name = getattr(model, "name_or_path", "")
        namesakes = [t for t, _ in in_use if name and t.name_or_path == name]
        if namesakes or model not in _by_model:
            _by_model[model] = namesakes[0] if namesakes else _load(name)
    return _by_model[model]


def _first_row(ids: Any) -> Any:
    if getattr(ids, "ndim", 1) == 2 and len(ids):
        ids = ids[0]
    return ids.tolist() if hasattr(ids, "tolist") else ids


def _load(name: str) -> Any:
    from transformers import AutoTokenizer

    if not name:
        return None
    with ignoring(Exception):
        tokenizer = AutoTokenizer.from_pretrained(
            name, local_files_only=True, trust_remote_code=False
        )
        # A folder with no tokenizer's files gives one that has special tokens and nothing else.
        if len(tokenizer) > len(tokenizer.all_special_ids) + 1:
            return tokenizer
    return None
