"""A TensorRT engine bound to a runner's buffers. It has never run on a GPU; see docs/targets.md."""

import logging
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from taskzoo import DeviceError
from taskzoo_serving.gpu.devices import Cuda, Launch
from taskzoo_serving.gpu.engine_cache import EngineCache, graph_key
from taskzoo_serving.gpu.layout import Layout, Sizes
from taskzoo_serving.gpu.tensorrt_builder import build, find_library

log = logging.getLogger("taskzoo")

_TIMINGS = "timing.cache"


def library() -> str:
    return find_library().name


class TensorRtBackend:
    """All its contexts share one block for activations, since they run one after another on one stream."""

    def __init__(self, folder: Path, layout: Layout, device: Cuda) -> None:
        self._layout, self._device, self._library = layout, device, find_library()
        trt, cache, key = self._library.api, EngineCache(device.name, self._library.name), graph_key(folder, layout)
        self._runtime = trt.Runtime(self._library.logger)
        self._engine = self._load(folder, cache, f"{key}.engine")
        names = set(map(self._engine.get_tensor_name, range(self._engine.num_io_tensors)))
        if differing := names ^ {*layout.inputs, *layout.outputs}:
            raise DeviceError(f"The engine and its graph differ in {min(differing)}. Export with --target onnx-cuda.")
        self._activations = device.allocate(self._engine.device_memory_size_v2)
        self._config = self._engine.create_runtime_config()
        self._config.set_execution_context_allocation_strategy(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        # TensorRT-RTX compiles its kernels as a context is made, and again for each new shape while it runs. So
        # its kernels are cached too, and it records its own CUDA graphs: ours would keep the first, slow kernels.
        self._records = not self._library.rtx
        if self._library.rtx:
            self._kernels = self._config.create_runtime_cache()
            known = cache.read(f"{key}.kernels")
            restored = known is not None and self._kernels.deserialize(known)
            self._config.set_runtime_cache(self._kernels)
            if device.graphs:
                self._config.cuda_graph_strategy = trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
        self._contexts = [self._context(number) for number in range(len(layout.profiles))]
        if self._library.rtx and not restored:
            cache.write(f"{key}.kernels", memoryview(self._kernels.serialize()))

    def __del__(self) -> None:
        # TensorRT's objects point to those that were made before them.
        for name in reversed(list(vars(self))):
            delattr(self, name)

    def bind(self, sizes: Sizes, addresses: Mapping[str, int], record: bool) -> Launch:
        profile = self._layout.profile_of(sizes)
        if record and self._records:
            # A recording is valid only while its context's shapes stay as they were, so it has one of its own.
            context = self._context(profile)
            self._launch(context, sizes, addresses)  # a new shape's first run does work that cannot be recorded
            try:
                return self._device.capture(partial(self._enqueue, context))
            except DeviceError as error:
                log.warning("The model runs without CUDA graphs, since recording one failed: %s", error)
                self._records = False
        return partial(self._launch, self._contexts[profile], sizes, addresses)

    def _load(self, folder: Path, cache: EngineCache, name: str) -> Any:
        if (stored := cache.read(name)) is not None:
            if (engine := self._runtime.deserialize_cuda_engine(stored)) is not None:
                return engine
            log.warning("%s does not load (%s), so it is built again.", cache.folder / name, self._library.cause())
        log.info("Building a TensorRT engine for %s into %s. It may take minutes.", self._device.name, cache.folder)
        built, timings = build(self._library, folder, self._layout, bytes(cache.read(_TIMINGS) or b""))
        if (engine := self._runtime.deserialize_cuda_engine(built)) is None:
            remedy = "It does not support data-centre cards: install the 'tensorrt' extra." * self._library.rtx
            raise self._library.failure(f"run on {self._device.name}", remedy or "Free some of its memory.")
        cache.write(name, memoryview(built))
        if timings is not None:
            cache.write(_TIMINGS, memoryview(timings))
        return engine

    def _context(self, profile: int) -> Any:
        context = self._engine.create_execution_context(self._config)
        if context is None or not context.set_optimization_profile_async(profile, self._device.stream):
            raise self._library.failure("prepare the engine", "Free some of the GPU's memory.")
        context.set_device_memory(self._activations.address, self._activations.size_bytes)
        return context

    def _launch(self, context: Any, sizes: Sizes, addresses: Mapping[str, int]) -> None:
        shaped = all(context.set_input_shape(name, x.sized(sizes)) for name, x in self._layout.inputs.items())
        if not (shaped and all(context.set_tensor_address(*each) for each in addresses.items())):
            raise self._library.failure(f"take the sizes {dict(sizes)}")
        self._enqueue(context)

    def _enqueue(self, context: Any) -> None:
        if not context.execute_async_v3(self._device.stream):
            raise self._library.failure("run the engine")
