"""The job: find what is left to do, have it done, and write each shard as its last part arrives."""

import json
import logging
import os
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from taskzoo import Data, DataError, InputError, plain
from taskzoo.model import Found, ModelName, find
from taskzoo.options import parse
from taskzoo.usage import truncation_notice
from taskzoo_serving.bulk.folder import Folder, Tally, fingerprint, open_folder
from taskzoo_serving.bulk.outputs import Output
from taskzoo_serving.bulk.shards import Cutter, Shard, check_columns, find_shards
from taskzoo_serving.bulk.worker import Recipe, Results, Worker

log = logging.getLogger("taskzoo")

_PART_ROWS = 1024
_STREAMED_PART_ROWS = 64
"""A task that streams runs its network for each token of a result, so its rows take far longer."""
_HOPELESS_ROWS = 100
"""If this many rows fail before any succeeds, the fault is the job's: a wrong option, model or column."""
_SHOWN_ERRORS = 20

Work = Sequence[tuple[Shard, frozenset[int]]]
"""Shards, with the numbers of their parts that have no results yet."""


@dataclass(frozen=True)
class Report:
    """Of the whole output folder, earlier runs included."""

    files: int
    rows: int
    bad_rows: int
    truncated: int
    resumed_rows: int
    """Rows that earlier runs had done."""


def run_job(
    model: ModelName | Found,
    data: Data | str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    output: str | os.PathLike[str],
    *,
    options: Mapping[str, Any] | None = None,
    task: str | None = None,
    device: str | None = None,
    threads: int | None = None,
    max_length: int | None = None,
    output_format: str | None = None,
    result_column: str = "result",
    allow_bad_rows: bool = False,
    part_rows: int | None = None,
    ray: str | None = None,
    ray_workers: int | None = None,
    progress: Callable[[int, int], object] = lambda done, total: None,
) -> Report:
    """Write one file of results in `output` for each file of `data`. Called again, it resumes.

    `ray` is "local", for a cluster that lasts as long as the job, or a running cluster's address.
    `progress` gets the rows done and the rows in all.
    Unless `allow_bad_rows`, bad rows raise DataError, but only once everything has been written.
    """
    for name, count in {"part_rows": part_rows, "ray_workers": ray_workers, "threads": threads}.items():
        if count is not None and count < 1:
            raise InputError(f"{name} must be at least 1, not {count}.")
    if ray_workers and not ray:
        raise InputError("--ray-workers is for a job on Ray. Add --ray, or leave it out.")
    if not result_column.strip():
        raise InputError("--result-column is empty. Give a name.")
    if ray:
        from taskzoo_serving.bulk.ray_data import run_on_ray
    found = model if isinstance(model, Found) else find(model, task)
    data, path, options = Data.of(data), Path(output).expanduser(), dict(options or {})
    recipe = Recipe.of(found, found.device(device), threads, max_length, options)
    part_rows = part_rows or (_STREAMED_PART_ROWS if "stream" in found.plugin.task.methods else _PART_ROWS)
    cutter = Cutter(found.plugin.task.inputs, part_rows)
    defaults, chosen = (plain(parse(found.plugin.task.options, each)) for each in ({}, options))
    identity = {
        "model": fingerprint(recipe.identity),
        "options": {key: value for key, value in chosen.items() if value != defaults[key]},
        "--max-length": max_length,
        "--columns": dict(data.columns),
        "--output-format": output_format,
        "--result-column": result_column,
    }
    shards = find_shards(data, path, output_format)
    with open_folder(path, json.loads(json.dumps(identity)), part_rows) as folder:
        job = _Job(folder, shards, cutter, (result_column, f"{result_column}_error"), allow_bad_rows, progress)
        if work := job.work():
            results = run_on_ray(work, cutter, recipe, ray, ray_workers) if ray else _run(work, cutter, recipe, found)
            with closing(results):
                for each in results:
                    job.receive(each)
        return job.end()


def _run(work: Work, cutter: Cutter, recipe: Recipe, found: Found) -> Generator[Results, None, None]:
    worker = Worker(recipe, found)
    for shard, numbers in work:
        yield from map(worker, cutter.parts(shard, numbers))


class _Job:
    """Only this writes to the folder, so a worker that dies, or does a part twice, cannot harm it."""

    def __init__(
        self,
        folder: Folder,
        shards: Sequence[Shard],
        cutter: Cutter,
        added: tuple[str, str],
        allow_bad_rows: bool,
        progress: Callable[[int, int], object],
    ) -> None:
        self._folder, self._shapes, self._added = folder, cutter.shapes, added
        self._allow_bad_rows, self._progress = allow_bad_rows, progress
        self._shards = {shard.name: shard for shard in shards}
        self._tallies = folder.finished(shards)
        self._surveys = {shard.name: cutter.survey(shard) for shard in shards if shard.name not in self._tallies}
        self._missing: dict[str, set[int]] = {}
        self._total = self._resumed = sum(tally.rows for tally in self._tallies.values())
        for name, survey in self._surveys.items():
            shard = self._shards[name]
            check_columns(shard, survey, added)
            if survey.unreadable and not allow_bad_rows:
                raise DataError(f"No row of {shard.source} can be read. {survey.unreadable}")
            # Parts without one good row among them may have failed for a reason that has since been mended.
            missing = {n for n in range(len(survey.sizes)) if not (folder.traits and folder.has(shard, n))}
            self._missing[name] = missing
            self._total += sum(survey.sizes)
            self._resumed += sum(size for n, size in enumerate(survey.sizes) if n not in missing)
        if not self._total:
            raise DataError("The input holds no rows. Name the folder that holds the data.")
        self._complete = [name for name, missing in self._missing.items() if not missing]
        self._fresh = Tally()
        if self._resumed:
            log.info("Resuming: %s of %s rows are done.", f"{self._resumed:,}", f"{self._total:,}")
        progress(self._resumed, self._total)

    def work(self) -> Work:
        return [(self._shards[name], frozenset(missing)) for name, missing in self._missing.items() if missing]

    def receive(self, results: Results) -> None:
        missing = self._missing[results.shard]
        if results.number not in missing:
            return
        self._folder.save(self._shards[results.shard], results)
        missing.remove(results.number)
        if not missing:
            self._complete.append(results.shard)
        shown = self._fresh.bad_rows
        self._fresh.add(Tally.of(results))
        if not self._folder.traits and self._fresh.rows >= _HOPELESS_ROWS and not self._allow_bad_rows:
            raise self._hopeless()
        for at in sorted(results.errors)[: max(0, _SHOWN_ERRORS - shown)]:
            log.warning("%s", results.errors[at])
        self._progress(self._resumed + self._fresh.rows, self._total)
        if self._folder.traits:
            self._publish()

    def end(self) -> Report:
        if not self._folder.traits:
            raise self._hopeless()
        self._publish()
        if unfinished := [self._shards[name].source for name, missing in self._missing.items() if missing]:
            raise _changed(unfinished[0])
        self._folder.drop_all_parts()
        tally = Tally()
        for name in self._shards:
            tally.add(self._tallies[name])
        if tally.truncated:
            log.warning("%s", truncation_notice(tally.truncated, self._folder.traits["max_length"]))
        if tally.bad_rows:
            message = (
                f"{tally.bad_rows:,} of the {tally.rows:,} rows in {self._folder.path} "
                f"{'has' if tally.bad_rows == 1 else 'have'} no result, and a reason in the column '{self._added[1]}'."
            )
            if not self._allow_bad_rows:
                raise DataError(
                    f"{message} The first: {tally.first_error}\n"
                    "Mend them and run the same command, which redoes only the files that changed, "
                    "or accept them with --allow-bad-rows."
                )
            log.warning("%s", message)
        files = sum(each.rows > 0 for each in self._tallies.values())
        return Report(files, tally.rows, tally.bad_rows, tally.truncated, self._resumed)

    def _hopeless(self) -> DataError:
        return DataError(f"None of the first {self._fresh.rows:,} rows could be run. {self._fresh.first_error}")

    def _publish(self) -> None:
        while self._complete:
            shard = self._shards[self._complete.pop()]
            self._tallies[shard.name] = tally = Tally()
            survey = self._surveys[shard.name]
            if not survey.sizes:
                log.info("%s holds no rows, so it has no output.", shard.source)
                self._folder.record(shard, tally)
                continue
            output = Output(shard.data, self._shapes, survey.columns, self._added, self._folder.traits["vectors"])
            with self._folder.publishing(shard, tally) as file:
                try:
                    output.write(self._answers(shard, tally), Path(shard.name).suffix, file)
                finally:
                    # Or results could stand beside rows that they are not of. This also explains any other failure.
                    if shard.data.digest() != shard.digest:
                        raise _changed(shard.source)
            self._folder.drop_parts(shard, len(survey.sizes))

    def _answers(self, shard: Shard, tally: Tally) -> Iterator[tuple[Any, str | None]]:
        for number in range(len(self._surveys[shard.name].sizes)):
            results = self._folder.load(shard, number)
            tally.add(Tally.of(results))
            yield from results


def _changed(source: str) -> DataError:
    return DataError(f"{source} changed while the job ran. Run the same command again once it is complete.")
