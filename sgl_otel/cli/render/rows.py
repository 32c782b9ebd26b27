"""The labelled rows below a span's heading, folded and wrapped for the terminal."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rich.cells import cell_len, chop_cells
from rich.text import Text

from sgl_otel.cli.render.terminal import console, mark_whitespace, one_line, safe
from sgl_otel.query.messages.json_lines import readable

MESSAGE, DATA, LINK = "message", "data", "link"
"""DATA is a tool's text, in which long JSON is laid out unless whitespace is asked for."""

_LABEL_WIDTH = 11
_MOST_LINES = 30
_MOST_CHARACTERS = 3000


@dataclass(frozen=True)
class View:
    whitespace: bool = False
    full: bool = False
    """Fold nothing, shorten nothing, and list every attribute."""
    one_call: bool = False
    """Show messages, tools and parameters whole."""

    @property
    def whole_text(self) -> bool:
        return self.full or self.one_call


class Row(NamedTuple):
    label: str
    text: str
    style: str = ""
    """A style of rich's, or MESSAGE, DATA or LINK."""
    lead: str = ""
    """Goes before the text."""


def row_lines(rows: Sequence[Row], view: View, guide: str) -> Iterator[Text]:
    column = max([_LABEL_WIDTH, *(len(row.label) for row in rows if len(row.label) < 40)]) + 1
    terminal = console()
    width = max(terminal.width - cell_len(guide) - column, 30) if terminal.is_terminal else None
    for row in rows:
        label = one_line(row.label)
        for line, style in _folded(row, view):
            for piece in _wrapped(line, width) if width and row.style != LINK else [line]:
                yield Text.assemble((f"{guide}{label:{column - 1}} ", "dim"), (piece, style))
                label = ""


def _folded(row: Row, view: View) -> Iterator[tuple[str, str]]:
    """Safe lines, each with its style."""
    text, style = row.text, {LINK: "blue", MESSAGE: "", DATA: ""}.get(row.style, row.style)
    if row.style == DATA and not view.whitespace:
        text = readable(text)
    text = row.lead + text
    if not text:
        yield "(empty)", "dim"
        return
    head, tail = (text, "") if view.whole_text or row.style == LINK else _ends(text)
    whitespace = view.whitespace and row.style in (MESSAGE, DATA)
    yield from ((line, style) for line in _lines(head, whitespace))
    if tail:
        yield f"… {len(text) - len(head) - len(tail):,} characters not shown: use --full …", "dim"
        yield from ((line, style) for line in _lines(tail, whitespace))


def _lines(text: str, whitespace: bool) -> list[str]:
    marked = mark_whitespace(text) if whitespace else text
    return safe(marked).expandtabs(4).removesuffix("\n").split("\n")


def _ends(text: str) -> tuple[str, str]:
    """The text and "", or its head and tail where it is long."""
    if len(text) <= _MOST_CHARACTERS and text.count("\n") <= _MOST_LINES:
        return text, ""
    size, lines = min(_MOST_CHARACTERS, len(text) - 1) // 2, _MOST_LINES // 2
    head = "\n".join(text[:size].split("\n")[:lines])
    return head, "\n".join(text[-size:].split("\n")[-lines:])


def _wrapped(line: str, width: int) -> list[str]:
    """Breaks after a space where it can, and drops nothing."""
    pieces = re.findall(rf".{{1,{width}}}(?:(?<= )|$)|.{{{width}}}", line)
    return [part for piece in pieces for part in chop_cells(piece, width)] or [""]
