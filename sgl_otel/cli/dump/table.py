"""Aligned columns that are never wrapped or cut, so that they can be searched and pasted."""

from collections.abc import Iterator, Sequence

from rich.text import Text


def table(rows: Sequence[tuple[Sequence[str], str]], left_aligned: int) -> Iterator[Text]:
    """Each row is its cells and its style. The first columns are text, and the rest numbers."""
    widths = [max(map(len, column)) for column in zip(*(cells for cells, _ in rows), strict=True)]
    for cells, style in rows:
        padded = (
            cell.ljust(width) if at < left_aligned else cell.rjust(width)
            for at, (cell, width) in enumerate(zip(cells, widths, strict=True))
        )
        yield Text("  ".join(padded).rstrip(), style)
