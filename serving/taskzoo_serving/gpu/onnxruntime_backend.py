"""ONNX Runtime bound to a runner's buffers: on its CUDA provider, or on the CPU in any GPU's place."""

import logging
from collections.abc import Mapping
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np

from taskzoo import DeviceError
from taskzoo.bundle import GRAPH
from taskzoo_serving.gpu.devices import Cuda, Device, Launch
from taskzoo_serving.gpu.layout import Layout, Sizes
from taskzoo_serving.onnxruntime_session import open_session, reporting, runtime

log = logging.getLogger("taskzoo")

_NO_GRAPH = -1


def library(device: str = "cuda") -> str:
    return f"ONNX Runtime {runtime(device).__version__}"


class OnnxRuntimeBackend:
    def __init__(self, folder: Path, layout: Layout, device: Device, threads: int = 1) -> None:
        self._layout, self._kind = layout, device.kind
        self._graph_ids = count(1)
        opening = partial(open_session, folder / GRAPH, device.kind, threads)
        if not isinstance(device, Cuda):
            self._session = opening(fuse=False)
            return
        # On our stream, its kernels follow our copies with no wait between.
        options = {"user_compute_stream": device.stream}
        try:
            self._session = opening(cuda_options={**options, "enable_cuda_graph": int(device.graphs)})
        except DeviceError as error:
            if "graph capture" not in str(error):
                raise
            log.warning(
                "The model runs without CUDA graphs, since ONNX Runtime gives some of its operators to the CPU."
            )
            self._session = opening(cuda_options=options)

    def bind(self, sizes: Sizes, addresses: Mapping[str, int], record: bool) -> Launch:
        session, binding = self._session, self._session.io_binding()
        for bind, tensors in ((binding.bind_input, self._layout.inputs), (binding.bind_output, self._layout.outputs)):
            for name, tensor in tensors.items():
                bind(name, self._kind, 0, np.dtype(tensor.dtype), tensor.sized(sizes), addresses[name])
        options, kind = runtime(self._kind).RunOptions(), self._kind
        # The first run under an id is repeated and recorded, and later ones replay it.
        options.add_run_config_entry("gpu_graph_id", str(next(self._graph_ids) if record else _NO_GRAPH))

        def launch() -> None:
            with reporting("run the graph", kind):
                session.run_with_iobinding(binding, options)

        return launch
