"""The train workflow."""

import json
import logging
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from taskzoo.cpu import thread_count
from taskzoo.data import Data
from taskzoo.errors import DataError, InputError, ModelError, needs_extra
from taskzoo.evaluating import DataName, evaluate
from taskzoo.fitting import processes
from taskzoo.fitting import recipe as recipes
from taskzoo.fitting.card import write_text
from taskzoo.fitting.holdout import FEWEST, Census
from taskzoo.fitting.report import RECIPE, named, write_report
from taskzoo.fitting.report import Checkpoint as Checkpoint
from taskzoo.fitting.run import Run
from taskzoo.fitting.stage import REFERENCE, Stage, to_toml
from taskzoo.fitting.unfinished import (
    RESULT,
    SCRATCH,
    check_data,
    check_destination,
    check_unchanged,
    fingerprint,
    folder_digest,
    unfinished,
)
from taskzoo.host import Host, Plugin
from taskzoo.model import ModelName, check_device
from taskzoo.source import Source, find_source
from taskzoo.task import Fit, Scores
from taskzoo.train_request import TrainRequest
from taskzoo.usage import counting

log = logging.getLogger("taskzoo")

STAGES = "stages"
_FREE_TO_CHANGE = ("save_every", "tensorboard")
"""On a resume, as they do not change the weights."""


def train(
    task: str,
    data: DataName | None,
    output: str | os.PathLike[str],
    *,
    base: ModelName | None = None,
    eval_data: DataName | None = None,
    recipe: str | os.PathLike[str] | None = None,
    settings: Mapping[str, Any] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    device: str = "cpu",
    threads: int | None = None,
    max_length: int | None = None,
    **options: Any,
) -> Checkpoint:
    """Train a checkpoint. `output` must not exist, or be empty, unless `overwrite` is set.

    `recipe` is a TOML file or the name of one that ships with the task, and the other arguments override it; `data`
    may then be None. `settings` maps "STAGE.KEY" to a value for one stage of a chain. `options` are the task's, or any
    other key of a recipe, such as `columns`.
    """
    if isinstance(base, os.PathLike):  # which, unlike text, is never a hub id
        base = str(Path(base).expanduser().absolute())
    given: dict[str, Any] = {"base": base, "max_length": max_length}
    given = {key: value for key, value in given.items() if value is not None} | options
    for key, columns, value in (("data", "columns", data), ("eval_data", "eval_columns", eval_data)):
        if value is not None:
            found = Data.of(value)
            given |= {key: found.sources} | ({columns: found.columns} if found.columns else {})
    stages = recipes.plan(task, {} if recipe is None else recipes.read(task, recipe), given, settings or {})
    destination = Path(output).expanduser()
    how: dict[str, Any] = {"resume": resume, "overwrite": overwrite, "device": device, "threads": threads}
    with _first_process_speaks(), _memory_explained():
        return _run(stages[0], destination, {}, **how) if len(stages) == 1 else _run_chain(stages, destination, **how)


def _run(
    stage: Stage,
    destination: Path,
    earlier: Mapping[str, Path],
    *,
    resume: bool,
    overwrite: bool,
    device: str,
    threads: int | None,
) -> Checkpoint:
    """Split, score, train, score and report. `earlier` holds the folders of the stages that this one may refer to."""
    plugin = Host().plugin(stage.task)
    _check(stage, destination, overwrite, device)
    stage, data, eval_data, eval_examples = _divide(plugin, stage)
    linked = stage.following(earlier)
    source = None if linked.base is None else find_source(linked.base)
    where = {"device": device, "threads": _set_up(device, threads), "max_length": stage.max_length}
    quick = stage.options.quick_scoring
    full = {} if stage.eval_data else quick

    def score(model: ModelName, options: Mapping[str, Any] = quick, *, is_base: bool = False) -> Scores | None:
        """Once training has begun, a failure to score must not cost its result."""
        assert eval_data is not None
        try:
            with counting():  # the hook tells of texts that are cut
                return evaluate(model, eval_data, task=stage.task, **{**where, **options})
        except (DataError, ModelError) as error:  # it lacks the data's labels, say
            if is_base and stage.eval_data and isinstance(error, DataError):
                raise
            log.warning("The %s cannot be scored: %s", "base" if is_base else "model", error)
            return None

    with unfinished(destination, _identity(stage), resume=resume, overwrite=overwrite) as folder:
        run = Run(folder / SCRATCH, folder / "state", score if eval_data else None, eval_examples)
        base = source or processes.on_first(lambda: _untrained(linked, data, run.folder / "untrained"))
        before = None
        if eval_data and plugin.task.recognise(base) > Fit.NO:
            log.info("Scoring %s", base.name)
            before = processes.on_first(lambda: score(linked.base or base.folder, full, is_base=True))
        # Every process runs the hook, and only what the first one writes is kept.
        result = Path(tempfile.mkdtemp(dir=run.folder)) if processes.rank() else folder / RESULT
        request = TrainRequest(base, data, result, linked.options, device, stage.max_length, eval_data, run=run)
        loss = float(plugin.call("train", request))
        processes.any_of(False)

        def conclude() -> Checkpoint:
            if quick == full and run.kept and run.kept.scores and run.kept.digest == folder_digest(result):
                after: Scores | None = run.kept.scores
            else:
                after = score(result, full) if eval_data else None
            if (run.folder / "runs").is_dir():
                (run.folder / "runs").rename(result / "runs")
            checkpoint = Checkpoint(result, loss, before, after)
            scored_on = named(stage.eval_data) if stage.eval_data else "a part held out of the training data"
            write_report(checkpoint, stage, run, base, plugin.task.summary, scored_on)
            return replace(checkpoint, path=destination)

        return processes.on_first(conclude)


def _run_chain(
    stages: Sequence[Stage], destination: Path, *, resume: bool, overwrite: bool, device: str, threads: int | None
) -> Checkpoint:
    host = Host()
    for stage in stages:  # a fault in the last stage's data or base should not show only after the first has run
        _check(stage, destination, overwrite, device)
        _survey(host.plugin(stage.task), stage)
        if stage.base and not stage.base.startswith(REFERENCE):
            find_source(stage.base)
    _set_up(device, threads)
    identity = {"chain": [stage.name for stage in stages]}
    done: dict[str, Checkpoint] = {}
    with unfinished(destination, identity, resume=resume, overwrite=overwrite) as folder:
        for number, stage in enumerate(stages, 1):
            place, earlier = folder / STAGES / stage.name, {name: each.path for name, each in done.items()}
            finished = processes.on_first(partial(_is_finished, stage, place, folder / SCRATCH))
            log.info("Stage %d of %d: %s%s", number, len(stages), stage.name, ", already done" * finished)
            done[stage.name] = (
                Checkpoint.read(place)
                if finished
                else _run(stage, place, earlier, resume=True, overwrite=False, device=device, threads=threads)
            )
        last = done[stages[-1].name]

        def gather() -> None:
            write_text(last.path / RECIPE, to_toml(stages))
            (folder / RESULT).rmdir()
            last.path.rename(folder / RESULT)
            (folder / STAGES).rename(folder / RESULT / STAGES)

        processes.any_of(False)
        processes.on_first(gather)
    moved = {
        x: replace(each, path=destination if each is last else destination / STAGES / x) for x, each in done.items()
    }
    return replace(last, path=destination, stages=moved)


def _is_finished(stage: Stage, place: Path, records: Path) -> bool:
    """A stage is bound to its settings only once it has begun, so one that failed can be mended and resumed."""
    record = records / f"{stage.name}.json"
    if place.exists():
        check_unchanged(record, _identity(stage), f"The stage '{stage.name}'")
    else:
        record.write_text(json.dumps(_identity(stage)), "utf-8")
    return place.exists()


def _check(stage: Stage, destination: Path, overwrite: bool, device: str) -> None:
    check_device(device)
    check_destination(destination, overwrite)
    for data in filter(None, (stage.data, stage.eval_data)):
        check_data(data, destination)


def _survey(plugin: Plugin, stage: Stage) -> tuple[Stage, Census | None, int]:
    """Read the data, so that bad data is refused before any work is spent.

    Returns the stage with its evaluation data's columns settled, a census if the training data could be scored on,
    and the number of evaluation examples.
    """
    census = Census(stage.data, stage.options.seed)
    labelled = plugin.task.samples(census.data).labelled
    if not (eval_data := stage.eval_data):
        return stage, census if labelled else None, 0
    # It may have another shape than the training data, so it gets that data's columns only if they fit.
    tries = [Data.of(eval_data, stage.data.columns)] if stage.data.columns and not eval_data.columns else []
    for each in (*tries, eval_data):
        try:
            samples = plugin.task.samples(each)
        except DataError:
            if each is eval_data:
                raise
        else:
            if samples.labelled:
                return replace(stage, eval_data=each), None, len(samples.inputs)
    raise DataError(f"{', '.join(eval_data.sources)} has no labels, so it cannot score a model. Give labelled data.")


def _divide(plugin: Plugin, stage: Stage) -> tuple[Stage, Data, Data | None, int]:
    """The stage, what to train on, what to score on, and the size of the latter."""
    stage, census, size = _survey(plugin, stage)
    if stage.eval_data:
        return stage, stage.data, stage.eval_data, size
    if census and (sides := census.split(stage.options.holdout)):
        log.info("Holding out %s of %s examples to score on", f"{sides[2]:,}", f"{census.examples:,}")
        return stage, *sides
    if stage.options.patience:
        raise InputError("--patience needs scores, and there is no data to score on. Give --eval-data.")
    if stage.options.holdout:
        cause = (
            f"would be fewer than {FEWEST} examples" if census and census.examples else "cannot be made of this data"
        )
        log.warning("The model will not be scored: a held-out part %s. Give --eval-data.", cause)
    return stage, stage.data, None, 0


def _identity(stage: Stage) -> dict[str, Any]:
    values = {key: value for key, value in stage.settings().items() if key not in _FREE_TO_CHANGE}
    contents = {"data": fingerprint(stage.data), "eval_data": stage.eval_data and fingerprint(stage.eval_data)}
    return values | contents | {"number of processes": processes.count()}


def _set_up(device: str, threads: int | None) -> int:
    """Returns the threads of this process. By default, those on one machine share its cores."""
    with needs_extra("train", "Training"):
        import accelerate  # noqa: F401
    from taskzoo.pretrained import set_up_torch

    processes.join(device)
    sharing = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    own = max(thread_count() // sharing, 1) if threads is None else thread_count(threads)
    set_up_torch(device, own)
    return own


def _untrained(stage: Stage, data: Data, folder: Path) -> Source:
    """Made once, so that a resumed run has the tokenizer that it began with."""
    if not folder.exists():
        made = Path(tempfile.mkdtemp(dir=folder.parent))
        stage.options.write_untrained(data, made, stage.max_length)
        made.rename(folder)
    return Source("the untrained model", folder)


@contextmanager
def _memory_explained() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:  # PyTorch has no class for it on a CPU
        if isinstance(error, RuntimeError) and not any(x in str(error) for x in ("allocate memory", "out of memory")):
            raise
        raise ModelError(
            "Training ran out of memory. Lower --batch-size (and raise --accumulate to keep the step's size) or "
            "--max-length, or use a smaller model."
        ) from error


@contextmanager
def _first_process_speaks() -> Iterator[None]:
    disabled, log.disabled = log.disabled, log.disabled or bool(processes.rank())
    try:
        yield
    finally:
        log.disabled = disabled
