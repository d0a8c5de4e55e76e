"""Runs one case of a suite and judges its targets."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import click

from frame import cache
from frame.suite import MEMORY, STARTUP, Case, Peer, Target, Workload
from taskzoo import Bundle, TaskzooError
from taskzoo.bench.compare import bundle_contestant
from taskzoo.bench.process import Contestant
from taskzoo.bench.race import Entrant, race
from taskzoo.source import find_source


@contextmanager
def reporting() -> Iterator[None]:
    """For a script's `main`: shows progress, and a TaskzooError without its traceback."""
    log = logging.getLogger("taskzoo")
    log.handlers = [logging.StreamHandler()]
    log.setLevel(logging.INFO)
    try:
        yield
    except TaskzooError as error:
        raise click.ClickException(f"{error}\n{error.__cause__ or ''}".strip()) from error


def prepare_bundle(case: Case, name: str, folder: Path, threads: int) -> Contestant:
    contestant = bundle_contestant(name, Bundle.open(folder), "cpu", threads)
    script = cache.ROOT / "peers" / f"{case.bundle_script}.py" if case.bundle_script else contestant.script
    return replace(contestant, script=script, config={**contestant.config, **case.bundle_config})


def prepare_peer(case: Case, peer: Peer, threads: int) -> Contestant:
    folder = find_source(case.model).folder
    contestant = Contestant(
        peer.name,
        cache.ROOT / "peers" / f"{peer.script}.py",
        {**peer.config, "model": str(folder), "threads": threads},
        peer.settings,
        python=cache.environment(peer.environment),
    )
    if peer.converts:
        folder = cache.converted(case.model, contestant)
        contestant = replace(contestant, config={**contestant.config, "folder": str(folder)})
    return replace(contestant, size_bytes=_size(folder))


def run_case(case: Case, contestants: Sequence[Contestant], workloads: Sequence[Workload]) -> dict[str, Any]:
    with ExitStack() as stack:
        first = workloads[0]
        entrants = [Entrant(stack, each, first.warm_up[0], first.options) for each in contestants]
        for workload in workloads:
            race(entrants, workload, keep=bool(workload.quality or workload.agreement))
    baseline = next((each for each in entrants if each.contestant.name == case.peers[0].name), None)
    figures = [
        {**entrant.figures(), "workloads": {each.name: _timed(entrant, each, baseline) for each in workloads}}
        for entrant in entrants
    ]
    return {
        "case": case.name,
        "model": case.model,
        "workloads": {each.name: {"inputs": sum(map(len, each.rounds)), "alone": each.alone} for each in workloads},
        "contestants": figures,
        "targets": [judge(target, figures, workloads) for target in case.targets],
    }


def judge(target: Target, figures: Sequence[Mapping[str, Any]], workloads: Sequence[Workload]) -> dict[str, Any]:
    """The ratio to the best of the target's peers. A target is met only if all of them ran."""
    costs = {each["name"]: cost for each in figures if (cost := _cost(each, target.figure, workloads))}
    ran = [name for name in target.peers if name in costs]
    verdict = {"figure": target.figure, "against": target.label or ", ".join(target.peers), "wanted": target.ratio}
    if not ran or target.bundle not in costs:
        return {**verdict, "best": None, "ratio": None, "result": "not run"}
    best = min(ran, key=costs.__getitem__)
    ratio = costs[best] / costs[target.bundle]
    result = "missed" if ratio < target.ratio else "met" if len(ran) == len(target.peers) else "peers left out"
    return {**verdict, "best": best, "ratio": ratio, "result": result}


def _cost(figures: Mapping[str, Any], figure: str, workloads: Sequence[Workload]) -> Any:
    if figure in (STARTUP, MEMORY):
        return figures["startup_s" if figure == STARTUP else "startup_memory_bytes"]
    for workload in workloads:
        if workload.name == figure:
            timing = figures["workloads"][figure]
            return timing["p50_ms"] if workload.per_call else 1 / timing["per_s"]
    return None


def _timed(entrant: Entrant, workload: Workload, baseline: Entrant | None) -> dict[str, Any]:
    inputs, results = [item for part in workload.rounds for item in part], entrant.results[workload.name]
    quality = dict(workload.quality(inputs, results)) if workload.quality else {}
    if workload.agreement and baseline:
        quality |= workload.agreement(results, baseline.results[workload.name])
    return {**asdict(entrant.timings[workload.name]), "quality": quality}


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
