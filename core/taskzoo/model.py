"""A loaded model: any task, on any engine."""

import json
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from taskzoo import options as task_options
from taskzoo.adopting import adopt, graph_of
from taskzoo.bundle import TOKENIZER, Bundle, is_bundle, read_manifest
from taskzoo.cpu import thread_count
from taskzoo.engine import DEVICES, Engine, EngineRequest
from taskzoo.errors import InputError, ModelError, PluginError, TaskzooError, placed
from taskzoo.host import Host, Plugin
from taskzoo.probes import admit
from taskzoo.source import Source, find_source
from taskzoo.task import Export, ExportRequest, Pipeline, PipelineRequest
from taskzoo.text import TextEncoder
from taskzoo.usage import TruncationWarning, Usage, counting, record, truncation_notice

ModelName = str | os.PathLike[str]

CHUNK_ITEMS = 4096
"""Inputs given to a pipeline at once: enough to fill batches of equal length, and few enough to bound memory."""
_SMALLEST_OVERLAPPED = 128
_CHUNKS_FOR_A_THREAD = 4


class Model:
    """Made by `taskzoo.load`. Safe to call from many threads."""

    def __init__(self, plugin: Plugin, engine: Engine, encoder: TextEncoder, settings: Mapping[str, Any]) -> None:
        self.plugin = plugin
        self.task = plugin.name
        self.max_length = encoder.max_length
        # Through JSON, so that a checkpoint's pipeline sees exactly what a bundle's will.
        request = PipelineRequest(engine, encoder, json.loads(json.dumps(settings)))
        self.pipeline: Pipeline = plugin.call("pipeline", request)
        self._engine = engine
        # An engine that computes off the CPU says how many chunks to work on at once, to keep its device fed.
        self._overlap: int = getattr(engine, "overlap", 1)
        self._workers = ThreadPoolExecutor(self._overlap, "taskzoo-chunk")

    def predict(self, inputs: Iterable[Any], **options: Any) -> Any:
        """One result for each input, in order."""
        parsed: Any = task_options.parse(self.plugin.task.options, options)
        with counting() as usage:
            results = self.pipeline.join(list(self._each_chunk(self.pipeline.predict, inputs, parsed)), parsed)
        if not record(usage.tokens, usage.truncated) and usage.truncated:
            warnings.warn(truncation_notice(usage.truncated, self.max_length), TruncationWarning, stacklevel=2)
        return results

    def warm_up(self) -> None:
        """Spend time now to be faster later, where the engine can: on a GPU it compiles a checkpoint's layers."""
        if hasattr(self._engine, "warm_up"):
            self._engine.warm_up()

    def __getattr__(self, name: str) -> Any:
        """The task's further calls; see `Task.methods`."""
        if name == "plugin" or name not in self.plugin.task.methods:
            raise AttributeError(f"This model has no attribute '{name}'.")
        return partial(self.plugin.task.methods[name], self)

    def observe(self, inputs: Iterable[Any]) -> list[Any]:
        """What the gate and `verify` compare."""
        with counting():
            parts = self._each_chunk(self.pipeline.observe, inputs, self.plugin.task.options())
            return [observation for part in parts for observation in part]

    def _each_chunk(
        self, call: Callable[[Sequence[Any], Any], Any], inputs: Iterable[Any], options: Any
    ) -> Iterator[Any]:
        if isinstance(inputs, str | bytes | Mapping) or not isinstance(inputs, Iterable):
            raise InputError(f"Inputs come as a list, not as one {type(inputs).__name__}. For one input, pass [input].")
        checked = []
        for index, item in enumerate(inputs):
            try:
                checked.append(self.pipeline.check(item))
            except InputError as error:
                raise InputError(f"Input {index}: {error}") from None

        def run(first: int, stop: int) -> Any:
            try:
                return call(checked[first:stop], options)
            except InputError as error:  # a pipeline counts from the start of its chunk
                if first and (message := placed(error, [f"Input {index}" for index in range(first, stop)])):
                    raise InputError(message) from None
                raise

        if self._overlap == 1 or len(checked) < 2 * _SMALLEST_OVERLAPPED:
            for first in range(0, len(checked), CHUNK_ITEMS):
                yield run(first, first + CHUNK_ITEMS)
            return
        size = min(max(len(checked) // (_CHUNKS_FOR_A_THREAD * self._overlap), _SMALLEST_OVERLAPPED), CHUNK_ITEMS)

        # The first chunks are small, so that the device starts early and the threads fall out of step.
        bounds = [0, size // 8, size // 3, *range(size, len(checked), size), len(checked)]

        def work(first: int, stop: int) -> tuple[Any, Usage]:
            with counting() as usage:
                return run(first, stop), usage

        # Closing map's iterator cancels the chunks not yet begun, so Ctrl-C and errors end the work at once.
        for results, usage in self._workers.map(work, bounds, bounds[1:]):
            record(usage.tokens, usage.truncated)
            yield results


@dataclass(frozen=True)
class Found:
    """A model and its plugin, before any weights are loaded."""

    host: Host
    plugin: Plugin
    stored: Bundle | Source

    def device(self, asked: str | None) -> str:
        """The device that was asked for, or else the one that a bundle is made for."""
        device = asked or (self.stored.manifest.device if isinstance(self.stored, Bundle) else "cpu")
        check_device(device)
        return device

    def load(self, device: str | None = None, threads: int | None = None, max_length: int | None = None) -> Model:
        """On a GPU, a bundle must first give its recorded answers."""
        model = self.open(device, threads, max_length)
        if isinstance(self.stored, Bundle):
            admit(self.stored, model, self.device(device))
        return model

    def open(self, device: str | None = None, threads: int | None = None, max_length: int | None = None) -> Model:
        device, threads = self.device(device), thread_count(threads)
        if isinstance(self.stored, Source) and graph_of(self.stored):
            parts = adopt(self.host, self.plugin, self.stored, device, threads, max_length)
            return Model(self.plugin, *parts)
        if isinstance(self.stored, Source):
            export: Export = self.plugin.call("export", ExportRequest(self.stored, max_length))
            encoder = TextEncoder(export.tokenizer_json, export.max_length)
            request = EngineRequest(export.network, export.network.axis, export.max_length, device, threads, encoder)
            return Model(self.plugin, self.host.load("engine", "torch")(request), encoder, export.settings)
        path, manifest = self.stored.path, self.stored.manifest
        limit = length_limit(max_length, manifest.max_length)
        encoder = TextEncoder((path / TOKENIZER).read_text("utf-8"), limit)
        request = EngineRequest(path, manifest.axis, limit, device, threads, encoder)
        return Model(self.plugin, self.host.load("engine", manifest.engine)(request), encoder, manifest.settings)


def find(model: ModelName | None, task: str | None = None) -> Found:
    host = Host()
    model = host.default_model(task) if model is None else model
    path = Path(model).expanduser()
    if not is_bundle(path):
        source = find_source(model)
        if not is_bundle(path := source.folder):
            return Found(host, host.plugin_for(source, task), source)
    manifest = read_manifest(path)
    if task not in (None, manifest.task):
        raise ModelError(f"{path} is a bundle for the task '{manifest.task}', not '{task}'. Leave out --task.")
    if manifest.task not in host.names("task"):
        raise PluginError(
            f"{path} needs the task '{manifest.task}', which is not installed. "
            f"Install the package {manifest.plugin['package']} (it was exported with {manifest.plugin['version']})."
        )
    # Hashing the weights takes about as long as the imports, so the two share the time.
    with ThreadPoolExecutor(1, "taskzoo-hash") as pool:
        opening = pool.submit(Bundle.open, path)
        plugin = host.plugin(manifest.task)
        with suppress(TaskzooError):  # reported when the model is loaded, if it is
            host.load("engine", manifest.engine)
        return Found(host, plugin, opening.result())


def load(
    model: ModelName | None = None,
    *,
    task: str | None = None,
    device: str | None = None,
    threads: int | None = None,
    max_length: int | None = None,
) -> Model:
    """Load a bundle, a checkpoint, a zoo name, a hub id, or the default of `task`. A checkpoint needs PyTorch."""
    return find(model, task).load(device, threads, max_length)


def check_device(device: str) -> None:
    if device not in DEVICES:
        raise InputError(f"No device '{device}'. Use {' or '.join(DEVICES)}.")


def length_limit(requested: int | None, limit: int) -> int:
    """The user's `max_length` if the model can take it, else the model's own."""
    if requested is not None and not (isinstance(requested, int) and 0 < requested <= limit):
        raise InputError(f"--max-length must be between 1 and this model's limit of {limit}, not {requested!r}.")
    return requested or limit
