"""A bundle's graph to a TensorRT engine. `tensorrt` and `tensorrt_rtx` have the same calls for it."""

import logging
import os
import shutil
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from taskzoo import DeviceError, InputError, ModelError, needs_extra
from taskzoo.bundle import GRAPH, WEIGHTS
from taskzoo.publish import unwritable
from taskzoo_serving.gpu.layout import Layout

log = logging.getLogger("taskzoo")

MODULES = ("tensorrt", "tensorrt_rtx")


class Library:
    """One of `MODULES`, and the one logger that it allows a process."""

    def __init__(self, module: Any, rtx: bool) -> None:
        self.api, self.rtx = module, rtx
        self.name = f"{'TensorRT-RTX' if rtx else 'TensorRT'} {module.__version__}"
        errors: deque[str] = deque(maxlen=3)

        class Logger(module.ILogger):  # type: ignore[misc]
            def log(self, severity: Any, message: str) -> None:
                log.debug("TensorRT: %s", message)
                if int(severity) <= int(module.ILogger.Severity.ERROR):
                    errors.append(message)

        self._errors, self.logger = errors, Logger()

    def cause(self) -> str:
        """The errors that it has logged since this was last asked."""
        cause = " ".join(" ".join(self._errors).split()) or "it gave no reason"
        self._errors.clear()
        return cause

    def failure(self, action: str, remedy: str = "Run `taskzoo doctor`.") -> DeviceError:
        return DeviceError(f"{self.name} cannot {action} ({self.cause()}). {remedy}")


def find_library() -> Library:
    """The one named by TASKZOO_TENSORRT, or else the first that is installed."""
    name = os.environ.get("TASKZOO_TENSORRT", "").replace("-", "_") or next(filter(find_spec, MODULES), MODULES[0])
    if name not in MODULES:
        raise InputError(f"TASKZOO_TENSORRT is '{name}'. Set it to tensorrt or tensorrt-rtx.")
    return _library(name)


@cache
def _library(name: str) -> Library:
    try:
        with needs_extra(name.replace("_", "-"), "Running a TensorRT bundle"):
            module = import_module(name)
    except (ImportError, OSError) as error:
        raise DeviceError(f"{name} is installed, but its libraries do not load ({error}). Install it again.") from error
    return Library(module, rtx=name != "tensorrt")


def build(library: Library, folder: Path, layout: Layout, timings: bytes = b"", on_gpu: bool = True) -> tuple[Any, Any]:
    """The engine and the timing cache, as buffers.

    TensorRT-RTX times nothing, so it gives no such cache. It can also build without a GPU, and then for any card.
    """
    trt = library.api
    builder = trt.Builder(library.logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, library.logger)
    with _graph_without_links(folder) as graph:
        if not parser.parse_from_file(str(graph)):
            raise library.failure(f"read {folder / GRAPH}", "Upgrade it, or export with --target onnx-cuda.")
    _check_inputs(library, network, layout)
    _allow_unfused_attention(trt, network)

    config = builder.create_builder_config()
    config.clear_flag(trt.BuilderFlag.TF32)  # which would give fp32 a half's digits
    config.max_aux_streams = 0
    if library.rtx and on_gpu:
        config.num_compute_capabilities = 1
        config.set_compute_capability(trt.ComputeCapability.CURRENT, 0)
    for ranges in layout.profiles:
        profile = builder.create_optimization_profile()
        for name, tensor in layout.inputs.items():
            profile.set_shape(name, *map(tensor.sized, ranges))
        config.add_optimization_profile(profile)
    known = None if library.rtx else _attach_timings(library, config, timings)
    engine = builder.build_serialized_network(network, config)
    if engine is None:
        raise library.failure("build the engine", "If memory ran out, export with a lower --max-batch or --max-length.")
    return engine, None if known is None else known.serialize()


@contextmanager
def _graph_without_links(folder: Path) -> Iterator[Path]:
    """The parser keeps to the graph's folder, but would read any file behind a link that the graph names there."""
    if not any(path.is_symlink() for path in folder.rglob("*")):
        yield folder / GRAPH
        return
    with TemporaryDirectory(ignore_cleanup_errors=True) as apart:
        for name in (GRAPH, WEIGHTS):
            try:
                shutil.copyfile(folder / name, Path(apart, name))
            except OSError as error:
                raise unwritable(Path(apart, name), error) from error
        yield Path(apart, GRAPH)


def _attach_timings(library: Library, config: Any, timings: bytes) -> Any:
    known = config.create_timing_cache(timings)
    attached = known is not None and config.set_timing_cache(known, False)
    if timings and not attached:
        log.info("The timing cache is not for this machine (%s), so a new one is begun.", library.cause())
        return _attach_timings(library, config, b"")
    return known


def _check_inputs(library: Library, network: Any, layout: Layout) -> None:
    """The parser drops some operators' inputs without a word, and the engine would then give wrong answers."""
    layers = [layer for layer in network if layer.type != library.api.LayerType.SHAPE]
    read = {x.name for layer in layers for x in map(layer.get_input, range(layer.num_inputs)) if x is not None}
    if unused := [name for name in layout.inputs if name not in read]:
        raise ModelError(f"{library.name} ignores the graph's input {unused[0]}. Export with --target onnx-cuda.")


def _allow_unfused_attention(trt: Any, network: Any) -> None:
    """Otherwise the build fails on a card that has no fused kernel for the head size."""
    for layer in network:
        if layer.type == trt.LayerType.ATTENTION_INPUT:
            layer.__class__ = trt.IAttentionInputLayer
            layer.attention.decomposable = True
