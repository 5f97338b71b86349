"""Plain-text tables."""

from collections.abc import Iterable, Sequence
from typing import Any


def format_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """Numbers are aligned to the right, and None is left blank."""
    cells = [header, *rows]
    columns = []
    for column in zip(*cells, strict=True):
        texts = [_text(cell) for cell in column]
        align = str.rjust if any(isinstance(cell, int | float) for cell in column) else str.ljust
        columns.append([align(text, max(map(len, texts))) for text in texts])
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))


def _text(cell: Any) -> str:
    if isinstance(cell, float):
        return f"{cell:,.2f}"
    return "" if cell is None else f"{cell:,}" if isinstance(cell, int) else str(cell)
