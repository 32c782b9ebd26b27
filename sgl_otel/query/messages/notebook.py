"""HTML tables for a notebook, with all recorded text escaped."""

from collections.abc import Iterable, Sequence
from html import escape

from sgl_otel.query.messages import RecordedCall, reply_parts
from sgl_otel.query.messages.conversation import Turn

MOST_ROWS = 200
_LONGEST_CELL = 2000
_STYLE = "text-align:left;vertical-align:top;white-space:pre-wrap"


def turn_rows(generation: RecordedCall, turn: Turn) -> list[tuple[str, str]]:
    """The messages that are new in it, and its reply."""
    prompt = (new for old, new in turn.pairs if new and new != old)
    replies = (part for choice in reply_parts(generation) for part in choice)
    return [(part.label, part.text) for part in (*prompt, *replies)]


def html_table(caption: str, rows: Iterable[Sequence[str]]) -> str:
    body = "".join(f"<tr>{''.join(map(_cell, row))}</tr>" for row in rows)
    # The class keeps MathJax from reading text between dollar signs as a formula.
    table = f"<table class='tex2jax_ignore'><caption>{escape(caption)}</caption>{body}</table>"
    return table.encode(errors="backslashreplace").decode()


def _cell(text: str) -> str:
    if (hidden := len(text) - _LONGEST_CELL) > 0:
        half = _LONGEST_CELL // 2
        text = f"{text[:half]}\n… {hidden:,} characters not shown …\n{text[-half:]}"
    return f"<td style='{_STYLE}'>{escape(text)}</td>"
