"""One interleaved run: contestants take turns on the same inputs, so a slow spell of the machine hits all alike."""

import logging
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from taskzoo.bench.process import Contestant, Process
from taskzoo.errors import ModelError

log = logging.getLogger("taskzoo")

_STARTS = 3
_RESTART_BELOW_S = 2.0
_NOISE = 1.05
"""The search for a setting goes on past a value that is slower by less than this."""


@dataclass(frozen=True)
class Workload:
    name: str
    rounds: Sequence[Sequence[Any]]
    """The inputs of each turn."""
    warm_up: Sequence[Any]
    """Untimed inputs, on which each contestant's settings are chosen too. There may be none."""
    per_call: int | None = None
    """The inputs of one call, which gives latency. By default a round is one call."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """Keywords of every contestant's `predict`."""
    count: Callable[[Any], int] | None = None
    """The units of work in one result, such as new tokens. By default an input is one unit."""


@dataclass(frozen=True)
class Timing:
    per_s: float
    rounds_per_s: list[float]
    p50_ms: float
    p99_ms: float
    """Of one call."""
    calls: int
    setting: dict[str, Any]


class Entrant:
    """A started contestant, with what has been measured of it."""

    def __init__(
        self, stack: ExitStack, contestant: Contestant, first: Any, options: Mapping[str, Any], *, once: bool = False
    ) -> None:
        """Start it and wait for its result for `first`. `stack` ends its process.

        A quick start is timed several times, unless `once`.
        """
        log.info("Starting %s", contestant.name)
        self.contestant = contestant
        self.timings: dict[str, Timing] = {}
        self.results: dict[str, list[Any]] = {}
        keywords = {**options, **{name: values[0] for name, values in contestant.settings.items()}}
        starts: list[float] = []
        own = stack.enter_context(ExitStack())
        while not starts or (not once and len(starts) < _STARTS and starts[0] < _RESTART_BELOW_S):
            own.close()
            begun = time.perf_counter()
            self.call = own.enter_context(Process(contestant)).call
            self.call("start", dict(contestant.config), first, keywords)
            starts.append(time.perf_counter() - begun)
        self.startup_s = statistics.median(starts)
        self.startup_memory_bytes: int | None = self.call("peak_memory")
        self.peak_memory_bytes = self.startup_memory_bytes

    def seconds(self, inputs: Sequence[Any], keywords: Mapping[str, Any], per_call: int | None = None) -> float:
        return float(sum(self.call("time", _calls(inputs, per_call), dict(keywords), False)[0]))

    def figures(self) -> dict[str, Any]:
        return {
            "name": self.contestant.name,
            "startup_s": self.startup_s,
            "startup_memory_bytes": self.startup_memory_bytes,
            "peak_memory_bytes": self.peak_memory_bytes,
            "size_bytes": self.contestant.size_bytes,
        }


def race(entrants: Sequence[Entrant], workload: Workload, keep: bool = False) -> None:
    """Fill in each entrant's timing of a workload, and with `keep` its results."""
    log.info("Timing %s", workload.name)
    keep = keep or workload.count is not None
    settings = [_tune(entrant, workload) for entrant in entrants]
    turns: list[list[tuple[list[float], list[Any]]]] = [[] for _ in entrants]
    for entrant in entrants:
        entrant.call("peak_memory")  # forgets the peaks of the settings that lost
    for number, inputs in enumerate(workload.rounds):
        for index in range(len(entrants))[:: -1 if number % 2 else 1]:
            entrant, keywords = entrants[index], {**workload.options, **settings[index]}
            seconds, results = entrant.call("time", _calls(inputs, workload.per_call), keywords, keep)
            if keep and len(results) != len(inputs):
                raise ModelError(f"{entrant.contestant.name} gave {len(results)} results for {len(inputs)} inputs.")
            turns[index].append((seconds, results))
    for entrant, setting, own in zip(entrants, settings, turns, strict=True):
        units = [
            sum(map(workload.count, results)) if workload.count else len(inputs)
            for inputs, (_, results) in zip(workload.rounds, own, strict=True)
        ]
        calls = sorted(each for seconds, _ in own for each in seconds)
        entrant.timings[workload.name] = Timing(
            per_s=sum(units) / sum(calls),
            rounds_per_s=[count / sum(seconds) for count, (seconds, _) in zip(units, own, strict=True)],
            p50_ms=1000 * statistics.median(calls),
            p99_ms=1000 * calls[math.ceil(0.99 * len(calls)) - 1],
            calls=len(calls),
            setting=setting,
        )
        entrant.results[workload.name] = [each for _, results in own for each in results]
        if entrant.peak_memory_bytes is not None:
            entrant.peak_memory_bytes = max(entrant.peak_memory_bytes, entrant.call("peak_memory"))


def split(inputs: Sequence[Any], rounds: int) -> list[Sequence[Any]]:
    """Consecutive parts of nearly equal size, none empty."""
    rounds = min(rounds, len(inputs))
    return [inputs[len(inputs) * part // rounds : len(inputs) * (part + 1) // rounds] for part in range(rounds)]


def best_setting(choices: Mapping[str, Sequence[Any]], cost: Callable[[dict[str, Any]], float]) -> dict[str, Any]:
    """Climb along one keyword after another, from the middle of its values."""
    best = {name: values[(len(values) - 1) // 2] for name, values in choices.items()}
    lowest = cost(best)
    for name, values in choices.items():
        middle = values.index(best[name])
        for onward in (values[middle + 1 :], values[:middle][::-1]):
            for value in onward:
                seconds = cost(trial := {**best, name: value})
                if seconds > lowest * _NOISE:
                    break
                if seconds < lowest:
                    best, lowest = trial, seconds
    return best


def _tune(entrant: Entrant, workload: Workload) -> dict[str, Any]:
    choices = dict(entrant.contestant.settings)
    if sizes := choices.get("batch_size"):
        # Sizes beyond that of a call all do the same.
        largest = workload.per_call or len(workload.warm_up)
        choices["batch_size"] = sizes[: 1 + sum(size < largest for size in sizes)]
    if all(len(values) == 1 for values in choices.values()):
        only = {name: values[0] for name, values in choices.items()}
        entrant.seconds(workload.warm_up, {**workload.options, **only}, workload.per_call)
        return only

    def cost(setting: dict[str, Any]) -> float:
        keywords = {**workload.options, **setting}
        entrant.seconds(workload.warm_up[:1], keywords)  # a runner may build something for a new setting
        return entrant.seconds(workload.warm_up, keywords, workload.per_call)

    best = best_setting(choices, cost)
    entrant.seconds(workload.warm_up[:1], {**workload.options, **best})  # the last one tried may have replaced it
    return best


def _calls(inputs: Sequence[Any], size: int | None) -> list[list[Any]]:
    size = size or max(1, len(inputs))
    return [list(inputs[first : first + size]) for first in range(0, len(inputs), size)]
