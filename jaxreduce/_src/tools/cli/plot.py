"""`bench --plot`. Only this needs matplotlib."""

import importlib.util
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

_FORMATS = (".png", ".svg", ".pdf")


def check(path: Path) -> None:
    if importlib.util.find_spec("matplotlib") is None:
        raise ValueError("--plot needs matplotlib. Install it, or jaxreduce's extra `plot`.")
    if path.suffix.lower() not in _FORMATS:
        raise ValueError(f"--plot takes a file that ends in one of {_FORMATS}, not {path.name}.")


def draw(results: Sequence[Any], title: str, path: Path) -> None:
    """A panel for each operation and size of group."""
    from matplotlib.figure import Figure

    panels: dict[str, dict[str, dict[int, float]]] = {}
    for result in results:
        lines = panels.setdefault(f"{result.operation}, {result.ranks} rank(s)", {})
        lines.setdefault(result.variant or "jaxreduce", {})[result.bytes] = result.microseconds
        if result.xla_microseconds:
            lines.setdefault("XLA", {})[result.bytes] = result.xla_microseconds
    columns = min(len(panels), 3)
    rows = math.ceil(len(panels) / columns)
    figure = Figure(figsize=(max(4 * columns, 7), 3 * rows + 0.4), layout="constrained")
    figure.suptitle(title)
    for number, (name, lines) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, number)
        for label, times in lines.items():
            style = "k--o" if label == "XLA" else "-o"
            axes.loglog(*zip(*sorted(times.items()), strict=True), style, label=label, markersize=3)
        axes.set(title=name, xlabel="bytes per rank", ylabel="microseconds per call")
        axes.legend(fontsize="small")
    figure.savefig(path)
