"""The error that a schema, a tokenizer or a compile can raise."""

from __future__ import annotations

import re

from sgl_otel._core.errors import Error

_WORD_AT_START = re.compile(r"""^[^\s"',:{}\[\]]*""")


class GrammarError(Error):
    """A schema could not be compiled or applied.

    `pointer` is the JSON pointer of the part of the schema at fault ("" is the whole schema).
    `kind` is one of: invalid, unsatisfiable, remote_ref, limit, unenforced, tokenizer, timeout,
    memory, engine, usage.
    """

    def __init__(self, message: str, pointer: str = "", kind: str = "invalid") -> None:
        super().__init__(message)
        self.pointer = pointer
        self.kind = kind


def excerpt(text: str, length: int) -> str:
    """The start of a text, or with a negative length its end, for a message.

    It holds no part of a word, since `redact` could not recognise half of a secret.
    """
    if len(text) <= abs(length):
        return text
    if length < 0:
        return "..." + _WORD_AT_START.sub("", text[length - 1 :])
    return _WORD_AT_START.sub("", text[length::-1])[::-1] + "..."
