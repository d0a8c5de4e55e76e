"""The cells of table.py, and their figures as the Markdown of docs/performance.md."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from frame.suite import OURS
from taskzoo.bench.report import number

MANY = 10_000
WAYS = {"python": "Python", "cli": "CLI", "http": "HTTP"}
SIZES = [(length, count) for length in ("short", "long") for count in (1, 10, MANY)]
GROWTHS = {"growth inputs": "Short inputs in a call", "growth document": "Words of one document"}
COMMANDS = ("evaluate", "export", "train")
CELLS = [*(f"{way} {length} {count}" for length, count in SIZES for way in WAYS), *GROWTHS, *COMMANDS]

Figures = Mapping[str, Any]


def markdown(table: Mapping[str, Mapping[str, Figures]]) -> str:
    """`table` has each task's cells."""

    def cells(task: str, names: Sequence[str], text: Callable[[Figures], str]) -> list[str]:
        return [text(table[task][name]) if name in table[task] else "not run" for name in names]

    sizes = ["", "", *(f"{f'{count:,}' if count < MANY else 'Many'} {length}" for length, count in SIZES)]
    predicting = [
        [task * (way == "python"), title, *cells(task, [f"{way} {length} {count}" for length, count in SIZES], _call)]
        for task in table
        for way, title in WAYS.items()
    ]
    many = [f"python {length} {MANY}" for length in ("short", "long")]
    return "\n\n".join(
        (
            _table(sizes, predicting),
            _table(["", "Agreement, short", "Long"], [[task, *cells(task, many, _agreement)] for task in table]),
            _table(["", *GROWTHS.values()], [[task, *cells(task, list(GROWTHS), _growth)] for task in table]),
            _table(["", *(f"`{x}`" for x in COMMANDS)], [[task, *cells(task, COMMANDS, _command)] for task in table]),
        )
    )


def _ratio(figures: Figures) -> str:
    """In bold if a peer is faster."""
    seconds = dict(figures["seconds"])
    ours = seconds.pop(OURS)
    ratio = round(min(seconds.values()) / ours, 2)
    return f"{ratio:.2f}x" if ratio >= 1 else f"**{ratio:.2f}x**"


def _call(figures: Figures) -> str:
    seconds, inputs = figures["seconds"][OURS], figures["inputs"]
    return f"{_ratio(figures)}, " + (
        f"{inputs:,} in {number(seconds)} s" if inputs > 10 else f"{number(1000 * seconds)} ms"
    )


def _agreement(figures: Figures) -> str:
    name, value = next(iter(figures["agreement"].items()))
    return f"{name} {value:.3f}"


def _growth(figures: Figures) -> str:
    once, more = figures["seconds"].values()
    return (
        f"{more / once:.1f}x: {figures['inputs']:,} in {number(once)} s, {10 * figures['inputs']:,} in {number(more)} s"
    )


def _command(figures: Figures) -> str:
    examples = f"{figures['inputs']:,} in " if figures["inputs"] > 1 else ""
    return f"{_ratio(figures)}, {examples}{number(figures['seconds'][OURS])} s"


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
