"""A case's results, for people."""

from typing import Any

from taskzoo.bench.report import megabytes, number, setting_text
from taskzoo.cli.common import show_table


def show_case(result: dict[str, Any]) -> None:
    contestants = result["contestants"]
    for name, workload in result["workloads"].items():
        timings = [each["workloads"][name] for each in contestants]
        scores = list(dict.fromkeys(score for timing in timings for score in timing["quality"]))
        header = ("p50 ms", "p99 ms") if workload["alone"] else ("Per second", "Slowest to fastest round")
        rows = [
            (
                each["name"],
                *_speed(timing, workload["alone"]),
                setting_text(timing["setting"]),
                *(f"{timing['quality'][score]:.4f}" if score in timing["quality"] else "" for score in scores),
            )
            for each, timing in zip(contestants, timings, strict=True)
        ]
        show_table(("", *header, "Setting", *scores), rows, f"{result['case']}, {name}: {workload['inputs']:,} inputs")
    sizes = ("startup_memory_bytes", "peak_memory_bytes", "size_bytes")
    show_table(
        ("", "Start-up s", "MB at first result", "Peak MB", "MB on disk"),
        [(each["name"], number(each["startup_s"]), *(megabytes(each[key]) for key in sizes)) for each in contestants],
    )
    show_table(
        ("Target", "Against", "Best peer", "Wanted", "Measured", "Result"),
        [
            (x["figure"], x["against"], x["best"] or "", f"{x['wanted']:g}x", _ratio(x["ratio"]), x["result"])
            for x in result["targets"]
        ],
    )


def _ratio(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.2f}x"


def _speed(timing: dict[str, Any], alone: bool) -> tuple[str, str]:
    if alone:
        return number(timing["p50_ms"]), number(timing["p99_ms"])
    return number(timing["per_s"]), f"{number(min(timing['rounds_per_s']))} to {number(max(timing['rounds_per_s']))}"
