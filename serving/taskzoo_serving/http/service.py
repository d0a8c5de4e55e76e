"""The models of one server, and their health."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from taskzoo import Axis, Decoder, InputError, Model, counting
from taskzoo.bundle import Bundle
from taskzoo.model import find
from taskzoo.options import describe
from taskzoo.wire import Wire, WireRequest, flag
from taskzoo_serving.http.batching import BatchingEngine, DecoderLock
from taskzoo_serving.http.caller import Caller, current
from taskzoo_serving.http.cores import Cores
from taskzoo_serving.http.errors import HungUp, Refusal
from taskzoo_serving.http.limits import Limits
from taskzoo_serving.http.metrics import Metrics
from taskzoo_serving.http.threads import RequestThreads, Work


@dataclass(frozen=True)
class Loaded:
    """A model, and what its bundle says of it."""

    model: Model
    axis: Axis
    probes: Sequence[Any]
    """Inputs that are known to work, shortest first."""
    device: str = "cpu"
    about: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, path: Path, device: str | None, threads: int, max_length: int | None) -> "Loaded":
        found = find(path)
        assert isinstance(found.stored, Bundle)
        device = found.device(device)
        model, manifest = found.load(device, threads, max_length), found.stored.manifest
        model.warm_up()
        # A source that was a folder is named without its path, which is no business of clients.
        source = manifest.source["name"] if manifest.source["revision"] else Path(manifest.source["name"]).name
        about = {"source": source, "revision": manifest.source["revision"], "precision": manifest.precision}
        return cls(model, manifest.axis, found.stored.probes().inputs, device, {**about, "target": manifest.target})


class Served:
    """One model behind the shared cores. It is warm once this is made."""

    def __init__(self, name: str, loaded: Loaded, cores: Cores, limits: Limits, metrics: Metrics) -> None:
        self.name, self.limits, self._loaded = name, limits, loaded
        pipeline, plugin = loaded.model.pipeline, loaded.model.plugin
        self.lane: BatchingEngine | DecoderLock
        if isinstance(pipeline.engine, Decoder):
            self.lane = pipeline.engine.lock = DecoderLock(cores)  # type: ignore[assignment]
            self.model = loaded.model
        else:
            on_batch = metrics.batch_rows.labels(name).observe
            self.lane = BatchingEngine(cores, pipeline.engine, loaded.axis, loaded.device, on_batch)
            self.model = Model(plugin, self.lane, pipeline.encoder, pipeline.settings)
        self.wire: Wire = plugin.task.wire(self.model)
        self.facts = self.wire.facts()
        self.options = describe(plugin.task.options)
        self.fault: str | None = None
        self._probing = threading.Lock()
        self._held_bytes = 0
        self._threads = RequestThreads(f"taskzoo-{name}")
        self._tokens, self._truncated = metrics.tokens.labels(name), metrics.truncated.labels(name)
        metrics.in_flight.labels(name).set_function(lambda: self.lane.requests)
        self.model.observe(loaded.probes[:2])

    def description(self) -> dict[str, Any]:
        task = self.model.plugin.task
        return {
            "name": self.name,
            "task": self.model.task,
            "summary": task.summary,
            "shape": self.wire.shape,
            "max_length": self.model.max_length,
            "device": self._loaded.device,
            **self._loaded.about,
            **self.facts,
            "examples": self.wire.examples or [[x] if isinstance(x, list) else x for x in self._loaded.probes[:2]],
        }

    def start(self, size: int, work: Work) -> None:
        """Accept a request whose body has `size` bytes, or refuse it. The event loop calls this, and later `end`."""
        self.lane.cores.check()
        self.limits.admit(self.lane.requests, self._held_bytes, size)
        self.lane.requests += 1
        self._held_bytes += size
        try:
            self._threads.submit(work)
        except RuntimeError:  # a container may limit threads
            self.end(size)
            raise Refusal(429, "overloaded", "The server can start no more threads. Try again in a moment.") from None

    def end(self, size: int) -> None:
        self.lane.requests -= 1
        self._held_bytes -= size

    def close(self) -> None:
        self._threads.close()

    @contextmanager
    def working_for(self, caller: Caller) -> Iterator[None]:
        token = current.set(caller)
        try:
            with counting() as caller.usage:
                yield
            caller.check()
            if caller.usage.tokens:
                self.fault = None
        except (InputError, Refusal, HungUp):
            raise
        except BaseException:
            caller.check()
            self._probe()
            raise
        finally:
            current.reset(token)
            caller.finish()
            if isinstance(self.lane, DecoderLock):
                self.lane.forget(caller)
            self._tokens.inc(caller.usage.tokens)
            if caller.usage.truncated:
                self._truncated.inc(caller.usage.truncated)

    def request(self, caller: Caller, inputs: Any, parameters: Mapping[str, Any]) -> WireRequest:
        """Takes out the parameters that are the server's own, unless the task has a use for their names."""
        rest = dict(parameters)
        if "truncate" not in self.options and "truncate" not in self.wire.fixed:
            caller.truncate = flag(rest, "truncate", caller.truncate)
            if rest.pop("truncation_direction", "right") not in ("right", "Right"):
                raise InputError("'truncation_direction' is not supported, except as \"right\". Leave it out.")
        return WireRequest(inputs, rest, caller.on_hang_up)

    def _probe(self) -> None:
        """A failure may be one input's. The model is unhealthy only if a good input fails too."""
        with self._probing:
            try:
                self.model.observe(self._loaded.probes[:1])
            except HungUp:
                pass
            except BaseException:
                self.fault = f"The model '{self.name}' fails on an input that worked before."


class Service:
    def __init__(self, limits: Limits, threads: int) -> None:
        self.limits, self.cores, self.metrics = limits, Cores(threads), Metrics()
        self.models: dict[str, Served] = {}
        """Empty until all are warm."""

    def load(self, models: Mapping[str, Loaded]) -> None:
        self.models = {name: Served(name, x, self.cores, self.limits, self.metrics) for name, x in models.items()}

    def close(self) -> None:
        for served in self.models.values():
            served.close()
        self.cores.close()

    def loaded(self) -> Mapping[str, Served]:
        if not self.models:
            raise Refusal(503, "unhealthy", "The models are still loading. Wait until /ready answers.")
        return self.models

    def named(self, name: object) -> Served:
        """A name is only ever looked up here. It is never a path."""
        if not isinstance(name, str) or name not in self.loaded():
            raise Refusal(404, "model_not_found", f"No model has that name. Served: {', '.join(self.loaded())}.")
        return self.models[name]

    def check_health(self, models: Sequence[Served]) -> None:
        if fault := self.cores.fault() or next((each.fault for each in models if each.fault), None):
            raise Refusal(503, "unhealthy", fault)
