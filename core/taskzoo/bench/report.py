"""A bench report as the cells of a table."""

from collections.abc import Mapping
from typing import Any

from taskzoo.bench.machine import machine_line


def number(value: float) -> str:
    """About three digits, with no exponent."""
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2 if value >= 0.1 else 4}f}"


def megabytes(count: int | None) -> str:
    return "" if count is None else number(count / 1e6)


def setting_text(setting: Mapping[str, Any]) -> str:
    return ", ".join(f"{name.replace('_', ' ')} {value}" for name, value in setting.items())


def table(report: Mapping[str, Any]) -> tuple[list[str], list[list[str]]]:
    """The header and rows, with a column for each contestant."""
    columns = [_cells(each) for each in report["contestants"]]
    labels = dict.fromkeys(label for column in columns for label in column)
    rows = [[label, *(column.get(label, "") for column in columns)] for label in labels]
    return ["", *(each["name"] for each in report["contestants"])], [row for row in rows if any(row[1:])]


def caption(report: Mapping[str, Any]) -> str:
    inputs = report["inputs"]
    against = report["source"] or "the answers recorded at export"
    return (
        f"{machine_line(report['machine'])}. Inputs from {inputs['from']}: {inputs['throughput']:,} for throughput, "
        f"{inputs['latency']:,} for latency. Agreement with {against} on {inputs['agreement']:,}."
    )


def _cells(row: Mapping[str, Any]) -> dict[str, str]:
    cells = {
        "Precision": row["precision"],
        "Inputs a second": number(row["per_s"]),
        "Speed-up": f"{row['speedup']:.2f}x" if row["speedup"] else "",
        "Fastest with": setting_text(row["setting"]),
        "One input, p50 ms": number(row["p50_ms"]),
        "One input, p99 ms": number(row["p99_ms"]),
        "Start to first result, s": number(row["startup_s"]),
        "Memory at first result, MB": megabytes(row["startup_memory_bytes"]),
        "Peak memory, MB": megabytes(row["peak_memory_bytes"]),
        "Size, MB": megabytes(row["size_bytes"]),
    }
    for each in row["agreement"]:
        cells[each["name"]] = f"{each['value']:.4f}" + ("" if each["passed"] else f" (beyond {each['limit']:.4g})")
    if score := row["score"]:
        cells[f"{score['name']}, {score['examples']:,} examples"] = f"{score['value']:.4f}"
    return cells
