"""Turns parts into results, and finds the rows that the model refuses."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from taskzoo import Floats, InputError, Model, ModelError, Source, Usage, counting
from taskzoo.bundle import file_hash
from taskzoo.errors import placed
from taskzoo.model import Found, find
from taskzoo.source import trust_remote_code
from taskzoo.writers import is_vectors, json_text
from taskzoo_serving.bulk.shards import Part


@dataclass(frozen=True)
class Recipe:
    """What any process needs to load the model and call it."""

    model: str
    task: str
    trusted: bool
    identity: Mapping[str, Any]
    device: str
    threads: int | None
    max_length: int | None
    options: Mapping[str, Any]

    @classmethod
    def of(
        cls, found: Found, device: str, threads: int | None, max_length: int | None, options: Mapping[str, Any]
    ) -> "Recipe":
        stored = found.stored
        if isinstance(stored, Source):
            model, trusted = stored.name if stored.revision else str(stored.folder.resolve()), stored.trust_remote_code
        else:
            model, trusted = str(stored.path.resolve()), False
        return cls(model, found.plugin.name, trusted, _identity(found), device, threads, max_length, options)

    def find(self) -> Found:
        with trust_remote_code() if self.trusted else nullcontext():
            found = find(self.model, self.task)
        if _identity(found) != self.identity:
            raise ModelError(f"{self.model} is not the same model on every node. Copy it to each again.")
        return found


@dataclass(frozen=True)
class Results:
    shard: str
    number: int
    values: Floats | list[str]
    """Of the good rows, in order: (rows, dimensions) for vectors, else JSON text."""
    errors: dict[int, str]
    truncated: int
    max_length: int

    def __len__(self) -> int:
        return len(self.values) + len(self.errors)

    def __iter__(self) -> Iterator[tuple[Any, str | None]]:
        """The value and the error of each row. One of the two is None."""
        values = iter(self.values)
        return ((None, self.errors[at]) if at in self.errors else (next(values), None) for at in range(len(self)))


def _identity(found: Found) -> dict[str, Any]:
    """All that decides a model's answers, and nothing of where it lies."""
    stored = found.stored
    if not isinstance(stored, Source):
        return {"task": found.plugin.name, "files": stored.manifest.files, "settings": stored.manifest.settings}
    if stored.revision:
        return {"task": found.plugin.name, "name": stored.name, "revision": stored.revision}
    paths = (path.relative_to(stored.folder) for path in stored.folder.rglob("*") if path.is_file())
    visible = (path for path in paths if not any(part.startswith(".") for part in path.parts))
    return {"task": found.plugin.name, "files": {path.as_posix(): file_hash(stored.folder / path) for path in visible}}


class Worker:
    def __init__(self, recipe: Recipe, found: Found) -> None:
        self._model: Model = found.load(recipe.device, recipe.threads, recipe.max_length)
        self._options = recipe.options

    def __call__(self, part: Part) -> Results:
        errors, checked, usage = dict(part.errors), [], Usage()
        for at, (place, item) in part.inputs.items():
            try:
                self._model.pipeline.check(item)
                checked.append(at)
            except InputError as error:
                errors[at] = f"{place}: {error}"
        runs = list(self._predict(part, checked, errors, usage)) if checked else []
        values: Floats | list[str]
        if runs and is_vectors(runs[0]):
            values = np.concatenate(runs)
        else:
            values = [json_text(result) for run in runs for result in run]
        return Results(part.shard, part.number, values, errors, usage.truncated, self._model.max_length)

    def _predict(self, part: Part, rows: Sequence[int], errors: dict[int, str], usage: Usage) -> Iterator[Any]:
        """A call that is refused is halved until the rows at fault stand alone."""
        try:
            with counting() as used:
                results = self._model.predict([part.inputs[at][1] for at in rows], **self._options)
        except (InputError, ModelError) as error:
            if len(rows) == 1:
                place, _ = part.inputs[rows[0]]
                errors[rows[0]] = placed(error, [place]) or f"{place}: {error}"
                return
        else:
            usage.truncated += used.truncated
            yield results
            return
        yield from self._predict(part, rows[: len(rows) // 2], errors, usage)
        yield from self._predict(part, rows[len(rows) // 2 :], errors, usage)
