"""`--grammar-backend sgl_otel`: SGLang's server compiles JSON schemas with `compile_schema`.

Every SGLang process imports this, whichever backend it uses, so the real imports come later.
"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sgl_otel.spans.span import LiveSpan

NAME = "sgl_otel"


def register() -> None:
    """Offer the flag's new choice, and in a scheduler, the backend behind it."""
    try:
        from sglang.srt.arg_groups.choices import GRAMMAR_BACKEND_CHOICES
    except ImportError:
        return  # Another release of SGLang. It refuses the flag itself, and lists its choices.
    if NAME not in GRAMMAR_BACKEND_CHOICES:
        GRAMMAR_BACKEND_CHOICES.append(NAME)
    # A scheduler has imported this module before it loads plugins.
    if backends := sys.modules.get("sglang.srt.constrained.base_grammar_backend"):
        backends.register_grammar_backend(NAME, _create)


def record_unenforced(span: LiveSpan, schema: str, tokenizer: Any) -> None:
    """In the API process, list on a request's span what the scheduler's grammar left out."""
    from sgl_otel.integrations.sglang_server.grammar_backend import schemas

    schemas.record_unenforced(span, schema, tokenizer)


def _create(_: Any, tokenizer: Any, vocab_size: int, eos_token_ids: Any) -> Any:
    from sgl_otel.integrations.sglang_server.grammar_backend.backend import create

    return create(tokenizer, vocab_size, sorted(eos_token_ids or ()))
