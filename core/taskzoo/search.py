"""Tries a target's candidates against the gate, and picks the one to publish."""

import logging
import reprlib
import shutil
import statistics
from dataclasses import dataclass, replace
from pathlib import Path

from taskzoo.agreement import furthest_apart, to_rounding
from taskzoo.bundle import files_in
from taskzoo.engine import Candidate, Engine, EngineRequest, Target
from taskzoo.errors import GateError, TaskzooError
from taskzoo.gate import Gate, Verdict, timed
from taskzoo.model import Found, Model
from taskzoo.task import Export
from taskzoo.text import TextEncoder

log = logging.getLogger("taskzoo")

_CLEAR_LEAD = 1.4
"""A lower precision that seems less far ahead of fp32 than this is timed again: the load may have changed."""
_RACE_ROUNDS = 3
_RACE_SAMPLES = 48


@dataclass(frozen=True)
class Trial:
    candidate: Candidate
    verdict: Verdict
    folder: Path
    size_bytes: int


class Search:
    """Runs one described checkpoint's pipeline on the engines that the export needs."""

    def __init__(self, found: Found, described: Export, threads: int, scratch: Path) -> None:
        self._found, self._described, self._threads, self._scratch = found, described, threads, scratch
        self._encoder = TextEncoder(described.tokenizer_json, described.max_length)
        self.device = "cpu"
        """Where candidates run."""

    def use_gpu(self, target: Target, required: bool) -> str | None:
        """Run candidates on the GPU from now on, if the target's engine works there, and say what will run them."""
        engine = self._found.host.load("engine", target.engine)
        try:
            found = str(engine.check("cuda")) if hasattr(engine, "check") else target.engine
        except TaskzooError as error:
            if required:
                raise
            log.info("The gate runs the graph on the CPU, since the engine cannot run here: %s", error)
            return None
        self.device = "cuda"
        return found

    def run(self, target: Target, gate: Gate, precision: str, by_speed: bool = True) -> tuple[list[Trial], Trial]:
        """Every candidate tried, and the one to publish: the fastest, or without `by_speed` the lowest precision."""
        exact = self._try(target, next(target.candidates("fp32")), gate, 0)
        if not exact.verdict.passed:
            raise self._mismatch(gate, exact.verdict)
        trials = [exact]
        for lower in target.automatic if precision == "auto" else {precision} - {"fp32"}:
            for candidate in target.candidates(lower):
                trials.append(self._try(target, candidate, gate, len(trials)))
                if trials[-1].verdict.passed:
                    break
        if by_speed and precision == "auto" and len(trials) > 1 and trials[-1].verdict.passed:
            trials[0], trials[-1] = self._race(target, gate, exact, trials[-1])
        eligible = [each for each in trials if each.verdict.passed and precision in ("auto", each.candidate.precision)]
        if not eligible:
            raise GateError(
                f"No {precision} export passed the gate; the last had {trials[-1].verdict.failures}. "
                "Nothing was published. Use --precision auto."
            )
        return trials, max(eligible, key=lambda trial: trial.verdict.items_per_s) if by_speed else eligible[-1]

    def _mismatch(self, gate: Gate, verdict: Verdict) -> GateError:
        reference, example = self._described.reference.name, ""
        if verdict.observations and not to_rounding(gate.expected, verdict.observations).passed:
            index, expected, actual = furthest_apart(gate.expected, verdict.observations)
            example = f"For {reprlib.repr(gate.samples[index])}, {reference} gives {expected} and the export {actual}. "
        return GateError(
            f"The fp32 export does not match {reference}: {verdict.failures}. {example}"
            "Nothing was published. The model does something that its trace or its task's pipeline does not."
        )

    def _race(self, target: Target, gate: Gate, exact: Trial, lower: Trial) -> tuple[Trial, Trial]:
        """Settle a close result by timing the two in turns. One round is enough if it bears the gate's order out."""
        if lower.verdict.items_per_s > _CLEAR_LEAD * exact.verdict.items_per_s:
            return exact, lower
        samples = gate.samples[:: max(1, len(gate.samples) // _RACE_SAMPLES)]
        models = [self.model(self.engine(target.engine, trial.folder)) for trial in (exact, lower)]
        ratios: list[float] = []
        for _ in range(_RACE_ROUNDS):
            first, second = (timed(model, samples)[1] for model in models)
            ratios.append(second / first)
            if (ratios[0] > 1) == (lower.verdict.items_per_s > exact.verdict.items_per_s):
                break
        ratio = statistics.median(ratios)
        base = max(exact.verdict.items_per_s, lower.verdict.items_per_s / ratio)
        return (
            replace(exact, verdict=replace(exact.verdict, items_per_s=base)),
            replace(lower, verdict=replace(lower.verdict, items_per_s=base * ratio)),
        )

    def _try(self, target: Target, candidate: Candidate, gate: Gate, number: int) -> Trial:
        log.info("Checking %s", f"{candidate.precision} {candidate.detail}".strip())
        folder = self._scratch / str(number)
        folder.mkdir()
        candidate.write(folder)
        size_bytes = sum(path.stat().st_size for path in files_in(folder))
        verdict = Verdict(list(candidate.measures), 0.0, [])
        if verdict.passed:
            judged = gate.judge(self.model(self.engine(target.engine, folder)), exact=candidate.precision == "fp32")
            verdict = replace(judged, measures=[*judged.measures, *verdict.measures])
        if not verdict.passed:
            log.info("  refused: %s", verdict.failures)
            shutil.rmtree(folder, ignore_errors=True)
        return Trial(candidate, verdict, folder, size_bytes)

    def engine(self, name: str, folder: Path | None) -> Engine:
        network, device = self._described.network, self.device if folder else "cpu"
        request = EngineRequest(folder or network, network.axis, self._described.max_length, device, self._threads)
        engine: Engine = self._found.host.load("engine", name)(request)
        return engine

    def model(self, engine: Engine) -> Model:
        return Model(self._found.plugin, engine, self._encoder, self._described.settings)
