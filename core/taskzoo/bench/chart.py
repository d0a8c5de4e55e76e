"""Bar charts of benchmark figures."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from taskzoo.bench.machine import machine_line
from taskzoo.bench.report import number
from taskzoo.errors import OutputError, needs_extra
from taskzoo.publish import staged_file

_SUFFIXES = (".png", ".svg", ".pdf")
_OURS, _OTHERS = "#1f6feb", "#a8b0ba"
_COLUMNS = 3
_LABEL_CHARS = 36


@dataclass(frozen=True)
class Panel:
    title: str
    unit: str
    values: Mapping[str, float]
    highlighted: Collection[str]
    higher_is_better: bool = False


def check_chart_path(path: Path) -> None:
    """Raise now what `draw` would raise after the timing."""
    if path.suffix.lower() not in _SUFFIXES or path.is_dir():
        raise OutputError(f"A chart cannot be written to {path}. Name a file that ends in {', '.join(_SUFFIXES)}.")
    with needs_extra("export", "A chart"):
        import_module("matplotlib")


def draw_report(path: Path, report: Mapping[str, Any]) -> None:
    rows = report["contestants"]
    ours = [row["name"] for row in rows if not row["reference"]]
    panels = [
        Panel(title, unit, {row["name"]: row[key] / divisor for row in rows}, ours, key == "per_s")
        for title, unit, key, divisor in (
            ("Throughput", "inputs a second", "per_s", 1),
            ("One input, p50", "ms", "p50_ms", 1),
            ("One input, p99", "ms", "p99_ms", 1),
            ("Start to first result", "s", "startup_s", 1),
            ("Peak memory", "MB", "peak_memory_bytes", 1e6),
            ("Size", "MB", "size_bytes", 1e6),
        )
        if rows[0][key] is not None
    ]
    draw(path, report["source"] or report["task"], machine_line(report["machine"]), panels)


def draw(path: Path, title: str, subtitle: str, panels: Sequence[Panel]) -> None:
    from matplotlib.figure import Figure

    columns, lines = min(_COLUMNS, len(panels)), math.ceil(len(panels) / _COLUMNS)
    bars = max(len(panel.values) for panel in panels)
    figure = Figure((2 + 3.2 * columns, 0.7 + lines * (1.0 + 0.32 * bars)), layout="constrained")
    figure.suptitle(f"{title}\n{subtitle}", parse_math=False)
    for index, panel in enumerate(panels):
        axes = figure.add_subplot(lines, columns, index + 1)
        names, values = list(panel.values), list(panel.values.values())
        colours = [_OURS if name in panel.highlighted else _OTHERS for name in names]
        axes.bar_label(axes.barh(range(len(names)), values, color=colours), list(map(number, values)), padding=3)
        repeated = index % columns and names == list(panels[index - 1].values)
        labels = [
            "" if repeated else name if len(name) <= _LABEL_CHARS else f"…{name[-_LABEL_CHARS:]}" for name in names
        ]
        axes.set_yticks(range(len(names)), labels, parse_math=False)
        axes.set_title(panel.title, loc="left", fontsize="medium", fontweight="bold")
        axes.set_xlabel(f"{panel.unit} ({'higher' if panel.higher_is_better else 'lower'} is better)", loc="left")
        axes.set(xlim=(0, 1.2 * max(values)), xticks=[])
        axes.invert_yaxis()
        axes.tick_params(length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    with staged_file(path) as staged:
        figure.savefig(staged, dpi=110)
