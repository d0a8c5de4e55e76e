"""Draws the README's table of speeds as docs/headline.png: `python benchmarks/headline.py`."""

import re
from pathlib import Path

from matplotlib.figure import Figure

ROOT = Path(__file__).parent.parent


def speeds() -> tuple[list[str], dict[str, list[float]]]:
    """The titles of the table's columns of ratios, and each row's name with its ratios."""
    section = (ROOT / "README.md").read_text("utf-8").partition("\n## Speed\n")[2].partition("\n## ")[0]
    lines = [re.sub(r"\[(.*?)\]\(.*?\)", r"\1", line) for line in section.splitlines() if line.startswith("| ")]
    (_, *titles), *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    return titles, {name: [float(cell.removesuffix("x")) for cell in cells] for name, *cells in rows}


def main() -> None:
    titles, rows = speeds()
    figure = Figure((8.5, 0.6 + 0.3 * len(rows)), layout="constrained")
    columns = list(zip(*rows.values(), strict=True))
    room = [max(max(column) + 1, 5.5) for column in columns]  # one scale for all, and room for a title
    panels = figure.subplots(1, len(titles), sharey=True, width_ratios=room)
    for axes, title, column, width in zip(panels, titles, columns, room, strict=True):
        axes.bar_label(axes.barh(list(rows), column, color="#1f6feb"), [f"{each}x" for each in column], padding=3)
        axes.axvline(1, color="#24292f", linewidth=1, linestyle=":")
        axes.set_title(title, loc="left", fontsize="medium", fontweight="bold")
        axes.set(xlim=(0, width), ylim=(len(rows) - 0.4, -0.6))
        axes.set_xticks([1], ["as fast"])
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    figure.savefig(ROOT / "docs/headline.png", dpi=100)


if __name__ == "__main__":
    main()
