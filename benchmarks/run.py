"""taskzoo against other tools, side by side: `python benchmarks/run.py SUITE --data DIR`."""

import runpy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from frame import Case, cache
from frame.running import prepare_bundle, prepare_peer, reporting, run_case
from frame.tables import show_case
from taskzoo.bench.chart import Panel, check_chart_path, draw
from taskzoo.bench.machine import describe_machine, machine_line
from taskzoo.cli import common
from taskzoo.cpu import thread_count
from taskzoo.writers import json_bytes

SUITES = {path.stem: path for path in sorted((cache.ROOT / "suites").glob("[!_]*.py"))}
FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)


@click.command()
@click.argument("suite", type=click.Choice(list(SUITES)))
@click.option("--data", required=True, type=FOLDER, help="The folder of data sets; the suite's file says which.")
@click.option("--case", "case_names", multiple=True, help="Only this case. May repeat.")
@click.option("--peer", "peer_names", multiple=True, help="Only this peer. May repeat.")
@click.option("--workload", "workload_names", multiple=True, help="Only this workload. May repeat.")
@click.option("--scale", type=click.FloatRange(0, min_open=True), default=1.0, help="Multiplies the numbers of inputs.")
@click.option("--bundle", type=FOLDER, help="Time this bundle instead of the case's first export.")
@click.option("--export", "export_again", is_flag=True, help="Export again, and time that.")
@click.option("--prepare", is_flag=True, help="Make environments, converted models and bundles, and stop.")
@click.option("--chart", type=click.Path(path_type=Path), help="Draw the speeds into this .png or .svg file.")
@common.threads_flag
def main(suite: str, data: Path, case_names: Sequence[str], scale: float, chart: Path | None, **flags: Any) -> None:
    """Time a suite's contestants in turn, and judge its targets."""
    flags["threads"] = thread_count(flags["threads"])
    machine = describe_machine(flags["threads"])
    with reporting():
        if chart:
            check_chart_path(chart)
        cases = _chosen(runpy.run_path(str(SUITES[suite]))["cases"](data.resolve(), scale), case_names, "--case")
        if flags["bundle"] and len(cases) > 1:
            raise click.UsageError("--bundle stands for one case. Choose it with --case.")
        results = [result for case in cases if (result := _run(case, machine, **flags))]
        if results and chart:
            draw(chart, suite, machine_line(machine), [panel for result in results for panel in _panels(result)])


def _run(
    case: Case,
    machine: dict[str, Any],
    *,
    peer_names: Sequence[str],
    workload_names: Sequence[str],
    bundle: Path | None,
    export_again: bool,
    prepare: bool,
    threads: int,
) -> dict[str, Any] | None:
    peers, workloads = _chosen(case.peers, peer_names, "--peer"), _chosen(case.workloads, workload_names, "--workload")
    contestants, export_s = [], {}
    for index, (name, export_flags) in enumerate(case.bundles.items()):
        folder = bundle if index == 0 else None
        if folder is None:
            folder, export_s[name] = cache.bundle(case.model, name, export_flags, export_again)
        contestants.append(prepare_bundle(case, name, folder, threads))
    contestants += [prepare_peer(case, peer, threads) for peer in peers]
    if prepare:
        return None
    result = {"machine": machine, "export_s": export_s, **run_case(case, contestants, workloads)}
    click.echo(f"{case.model} on {machine_line(machine)}")
    show_case(result)
    for name, seconds in export_s.items():
        if seconds:
            click.echo(f"The export of {name} took {seconds:.0f} s.")
    path = cache.WORK / "results" / f"{case.name}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(json_bytes(result))
    click.echo(f"Wrote {path}", err=True)
    return result


def _chosen(known: Sequence[Any], names: Sequence[str], flag: str) -> list[Any]:
    if unknown := set(names) - {each.name for each in known}:
        choices = ", ".join(each.name for each in known)
        raise click.BadParameter(f"no '{min(unknown)}'. Choose from {choices}.", param_hint=flag)
    return [each for each in known if not names or each.name in names]


def _panels(result: dict[str, Any]) -> list[Panel]:
    panels = []
    for name, workload in result["workloads"].items():
        key, unit = ("p50_ms", "median ms") if workload["alone"] else ("per_s", "per second")
        values = {each["name"]: each["workloads"][name][key] for each in result["contestants"]}
        ours = [each for each in values if each.startswith("taskzoo")]
        panels.append(Panel(f"{result['case']}, {name}", unit, values, ours, not workload["alone"]))
    return panels


if __name__ == "__main__":
    main()
