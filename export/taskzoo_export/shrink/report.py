"""A report as tables, a chart and a model card."""

import math
import re
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from taskzoo import Source
from taskzoo.bench.machine import machine_line
from taskzoo.fitting.card import table, write_card
from taskzoo.lineage import shown

CHART = "shrink.png"
HEADER = ("", "Original", "Shrunk", "Change")
CURVE_HEADER = ("Speed-up", "Layers", "Heads", "Units", "Recovery", "Agreement", "Metric lost", "Result")
DOMAIN = "A model shrunk on one kind of text may be worse on another: see the rows for another domain."
_ZEROS = (
    "The whole speed-up needs `taskzoo export`, which leaves out the heads and units that the checkpoint holds as "
    "zeros. For a checkpoint that is as fast in transformers, give --layers and --width."
)
_STAGES = {"cut": "quick refit", "distilled": "refit and distilled"}
_BLUE, _GREY, _RED = "#1f6feb", "#8a939e", "#cf222e"


def rows(report: Any) -> list[tuple[str, ...]]:
    speed, size = report["speed"], report["size"]
    found: list[tuple[str, ...]] = [
        (name, "1", f"{ratio:.2f}", f"{ratio - 1:+.0%}")
        for name, ratio in (("Speed as bundles, estimated", speed["speedup"]), ("Speed as checkpoints", speed["stock"]))
    ]
    for name, key, divisor in (
        ("Layers", "layers", 1),
        ("Attention heads in all", "heads", 1),
        ("Feed-forward units in all, thousands", "units", 1e3),
        ("Backbone parameters in a bundle, millions", "parameters", 1e6),
        ("The checkpoint's weights, MB", "bytes", 1e6),
    ):
        before, after = size[key]["before"], size[key]["after"]
        found.append((name, f"{before / divisor:.4g}", f"{after / divisor:.4g}", f"{after / before - 1:+.0%}"))
    other = report["other_domain"]
    for name, part in (("Held out", report["held_out"]), (f"Another domain ({other['text']} text)", other)):
        if metric := part["metric"]:
            change = (metric["after"] - metric["before"]) / max(abs(metric["before"]), 1e-12)
            title = f"{name}, {metric['examples']} labelled: {metric['name']}"
            found.append((title, shown(metric["before"]), shown(metric["after"]), f"{change:+.2%}"))
        compared = f"{name}, {part['inputs']} inputs against the original"
        found += [(f"{compared}: {x}", "", shown(y), "") for x, y in part["agreement"].items()]
    return found


def curve_rows(report: Any) -> list[tuple[str, ...]]:
    return [
        (
            f"{point['speedup']:.2f}",
            str(len(point["layers"])),
            str(sum(point["heads"])),
            str(sum(point["widths"])),
            _STAGES[point["stage"]],
            shown(point["agreement"]),
            "" if point["drop"] is None else f"{point['drop']:.2%}",
            {True: "passes", False: "fails", None: "not scored"}[point["passed"]],
        )
        for point in report["curve"]
    ]


def cautions(report: Any) -> list[str]:
    point, heads = report["curve"][-1], report["size"]["heads"]["before"] / report["size"]["layers"]["before"]
    filled = len(set(point["widths"])) > 1 or min(point["heads"]) < heads
    return [each for each in (report["caution"], DOMAIN, filled and _ZEROS) if each]


def advice(report: Any) -> str:
    """What a failed run could have had."""
    measured, estimated = (math.floor(100 * report["allowed"][key]) / 100 for key in ("measured", "estimated"))
    seen = f"{measured:.2f} was seen to pass" if measured > 1 else "no milder shape was seen to pass"
    return (
        f"This budget allows a speed-up of about {estimated:.2f}, by interpolation; {seen}. "
        "Ask for that with --overwrite, or go on with --resume and more --minutes. If the loss is one that you accept, "
        f"--resume with {'a higher --max-drop' if report['held_out']['metric'] else 'another --floor'} publishes it."
    )


def write_documents(folder: Path, report: Any, source: Source) -> None:
    figure = Figure((10, 3.8), layout="constrained")
    figure.suptitle(f"{report['source']}, shrunk\n{machine_line(report['machine'])}", parse_math=False)
    left, right = figure.subplots(1, 2, width_ratios=(3, 2))
    draw_curve(left, report)
    _draw_shares(right, report)
    figure.savefig(folder / CHART, dpi=110)
    minutes, recovery = report["minutes"], report["recovery"]
    summary = [report["verdict"], *([] if report["passed"] else ["**Do not use it in place of the original.**"])]
    made = (
        f"`taskzoo shrink` kept layers {', '.join(map(str, report['curve'][-1]['layers']))} of {report['source']}, "
        f"refitted them to its hidden states on {recovery['tokens']:,} tokens, and distilled for {recovery['steps']} "
        f"steps. It took {minutes['used']:.1f} minutes on the device {report['device']} "
        f"({machine_line(report['machine'])})."
    )
    sections = {
        "Result": "\n\n".join([" ".join(summary), table(HEADER, rows(report))]),
        "Before you use it": "\n\n".join(cautions(report)),
        "Speed and quality": f"![Agreement against speed-up]({CHART})\n\n{table(CURVE_HEADER, curve_rows(report))}",
        "How it was made": made,
    }
    origin = report["origin"]
    metadata = {"base_model": origin["name"] if origin["revision"] else None, "license": _licence(source)}
    write_card(
        folder, f"{report['source']}, shrunk", metadata | {"tags": ["taskzoo", report["task"], "distilled"]}, sections
    )


def _licence(source: Source) -> str | None:
    card = source.folder / "README.md"
    found = re.search(r"^license: *\"?([\w.-]+)", card.read_text("utf-8", "replace"), re.M) if card.is_file() else None
    return found[1] if found else None


def draw_curve(axes: Any, report: Any) -> None:
    limits = report["limits"]
    *cut, final = ((x["speedup"], math.nan if x["agreement"] is None else x["agreement"]) for x in report["curve"])
    axes.plot(*zip((1, limits["ideal"]), *cut, strict=True), "o-", color=_GREY, label=_STAGES["cut"])
    axes.plot(*final, "o", color=_BLUE, markersize=9, label=_STAGES["distilled"])
    if not report["held_out"]["metric"]:
        axes.axhline(limits["floor"], color=_RED, linestyle=":", label="floor")
    axes.set_xlabel("speed-up")
    axes.set_ylabel(next(iter(report["held_out"]["agreement"])), parse_math=False)
    axes.legend(frameon=False)
    axes.spines[["top", "right"]].set_visible(False)


def _draw_shares(axes: Any, report: Any) -> None:
    pairs = {"speed": report["speed"], "size": report["size"]["parameters"]}
    for name, part in (("", report["held_out"]), (", another domain", report["other_domain"])):
        if part["metric"] and part["metric"]["before"]:
            pairs[part["metric"]["name"] + name] = part["metric"]
    shares = [100 * each["after"] / each["before"] for each in pairs.values()]
    axes.bar_label(axes.barh(range(len(pairs)), shares, color=_BLUE), fmt="%.1f", padding=3)
    axes.set_yticks(range(len(pairs)), list(pairs), parse_math=False)
    axes.axvline(100, color=_GREY)
    axes.set(xlabel="per cent of the original's", xlim=(0, 1.2 * max(100, *shares)))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
