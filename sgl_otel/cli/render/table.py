"""Aligned columns that are never wrapped or cut, so that they can be searched and pasted."""

from collections.abc import Iterator, Sequence

from rich.cells import cell_len
from rich.text import Text


def table(rows: Sequence[tuple[Sequence[str], str]], left_aligned: int) -> Iterator[Text]:
    """Each row is its cells and its style. The first columns are text, and the rest numbers."""
    columns = zip(*(cells for cells, _ in rows), strict=True)
    widths = [max(map(cell_len, column)) for column in columns]
    widths[left_aligned:] = [-width for width in widths[left_aligned:]]
    for cells, style in rows:
        yield Text(aligned(cells, widths), style)


def aligned(cells: Sequence[str], widths: Sequence[int]) -> str:
    """One row. A negative width aligns its cell to the right."""
    padded = (
        cell.rjust(-width) if width < 0 else cell + " " * (width - cell_len(cell))
        for cell, width in zip(cells, widths, strict=True)
    )
    return "  ".join(padded).rstrip()
