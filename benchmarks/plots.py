"""Draws the figure in docs/reference/benchmarks.md from that page's tables, so the two agree."""

import itertools
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs" / "reference"


def table(section: str) -> list[dict[str, str]]:
    """The section's first table. An empty first cell repeats the one above it."""
    text = (DOCS / "benchmarks.md").read_text().split(f"## {section}\n")[1]
    lines = text[text.index("\n|") + 1 :].split("\n\n")[0].splitlines()
    header, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    for above, row in itertools.pairwise(rows):
        row[0] = row[0] or above[0]
    return [dict(zip(header, row, strict=True)) for row in rows if row[2]]


def draw(axes: Axes, rows: list[dict[str, str]], column: str, label: str, by: str = "Size") -> None:
    speedups = [float(row[column].removesuffix("x")) for row in rows]
    axes.plot([row[by] for row in rows], speedups, "-o", label=label)


def main() -> None:
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    figure.suptitle("All ranks share one GPU; bfloat16")
    left, right = figure.subplots(1, 2)
    for ranks in "248":
        rows = [row for row in table("All-reduce") if row["Ranks"] == ranks]
        draw(left, rows, "Over all peers", f"{ranks} ranks")
    left.set(title="All-reduce", ylabel="speedup over the best peer")
    rows = [row for row in table("Through host memory") if row["Size"] == "64 MiB"]
    for codec in ("Q4", "Q4x", "Q6", "Q8", "FP8"):
        draw(right, [row for row in rows if row[codec]], codec, codec, by="Ranks")
    right.set(
        title="64 MiB through host memory",
        xlabel="ranks",
        ylabel="speedup over uncompressed",
    )
    for axes in (left, right):
        axes.axhline(1, color="gray", linewidth=0.8)
    left.legend()
    right.legend(ncols=3)
    figure.savefig(DOCS / "benchmarks.png", dpi=90)


if __name__ == "__main__":
    main()
