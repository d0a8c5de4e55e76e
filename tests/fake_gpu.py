"""Stand-ins for the CUDA runtime and for TensorRT's runtime, on host memory, with ONNX Runtime as their kernels.

They keep the rules that the real ones punish: work happens only when the stream is waited for, a copy must lie in
live memory, a recording replays the shapes and addresses that it saw, and shapes must fit the context's profile.
Each call must also exist in the installed bindings, and CUDA's must take the same arguments.
"""

import ctypes
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import tensorrt_rtx
from cuda.bindings import runtime

from taskzoo_serving.gpu.devices import Host
from taskzoo_serving.gpu.layout import Layout
from taskzoo_serving.gpu.onnxruntime_backend import OnnxRuntimeBackend

OK = runtime.cudaError_t.cudaSuccess
STREAM = runtime.cudaStream_t(8)


class FakeCuda:
    def __init__(self):
        self.name = b"Test card"
        self.blocks, self.queue, self.graphs, self.recording = {}, [], {}, None
        self.counts, self.threads = {}, set()

    def __getattr__(self, name):
        real, own = getattr(runtime, name), getattr(type(self), f"_{name}", None)
        if own is None:
            return real

        def call(*arguments):
            self.counts[name] = self.counts.get(name, 0) + 1
            if self.counts[name] == 1 and not DRIVER:
                self.counts[f"{name} gives"] = len(real(*arguments))
            self.threads.add(threading.current_thread().name)
            result = own(self, *arguments)
            answer = (OK,) if result is None else (OK, result)
            assert len(answer) == self.counts.get(f"{name} gives", len(answer))
            return answer

        return call

    def put(self, work, *spans):
        def checked():
            for address, size in spans:
                assert any(0 <= address - x <= len(y) - size for x, y in self.blocks.items()), "outside live memory"
            work()

        (self.queue if self.recording is None else self.recording).append(checked)

    def _cudaGetDeviceCount(self):
        return 1

    def _cudaGetDeviceProperties(self, number):
        assert all(hasattr(runtime.cudaDeviceProp(), each) for each in ("name", "major", "minor"))
        return SimpleNamespace(name=self.name, major=8, minor=9)

    def _cudaSetDevice(self, number):
        pass

    def _cudaStreamCreateWithFlags(self, flags):
        return STREAM

    def _cudaMalloc(self, size):
        assert self.recording is None
        block = np.full(size, 255, np.uint8)  # NaN, in any precision
        self.blocks[block.ctypes.data] = block
        return block.ctypes.data

    def _cudaHostAlloc(self, size, flags):
        return self._cudaMalloc(size)

    def _cudaFree(self, address):
        self._cudaStreamSynchronize(STREAM)
        del self.blocks[address]

    _cudaFreeHost = _cudaFree

    def _cudaMemcpyAsync(self, destination, source, size, kind, stream):
        self.put(lambda: ctypes.memmove(destination, source, size), (destination, size), (source, size))

    def _cudaMemsetAsync(self, address, value, size, stream):
        self.put(lambda: ctypes.memset(address, value, size), (address, size))

    def _cudaStreamSynchronize(self, stream):
        assert self.recording is None
        while self.queue:
            self.queue.pop(0)()

    def _cudaStreamBeginCapture(self, stream, mode):
        self.recording = []

    def _cudaStreamEndCapture(self, stream):
        number = self.counts["cudaStreamEndCapture"]
        self.graphs[number], self.recording = self.recording, None
        return runtime.cudaGraph_t(number)

    def _cudaGraphInstantiate(self, graph, flags):
        return runtime.cudaGraphExec_t(int(graph))

    def _cudaGraphDestroy(self, graph):
        pass

    def _cudaGraphLaunch(self, executable, stream):
        self.queue += self.graphs[int(executable)]

    def _cudaGraphExecDestroy(self, executable):
        del self.graphs[int(executable)]


def _has_driver():
    try:
        return runtime.cudaGetDeviceCount()[0] == OK
    except RuntimeError:
        return False


DRIVER = _has_driver()
"""With a driver, the real calls would act on the made-up addresses."""


def like(real):
    def check(fake):
        assert not [name for name in vars(fake) if not name.startswith("_") and not hasattr(real, name)]
        return fake

    return check


class FakeTensorRt:
    """A built engine is the path of its bundle."""

    def __init__(self, cuda):
        self.cuda, self.builds, self.loads, self.restored = cuda, [], True, []
        self.spoil = lambda output: None

    def __getattr__(self, name):
        return getattr(tensorrt_rtx, name)

    def build(self, library, folder, layout, timings):
        self.builds.append(timings)
        return bytes(folder), None if library.rtx else b"timings"

    def Runtime(self, logger):
        return _Runtime(self)


@like(tensorrt_rtx.Runtime)
class _Runtime:
    def __init__(self, trt):
        self._trt = trt

    def deserialize_cuda_engine(self, plan):
        return _Engine(self._trt, Path(bytes(plan).decode())) if self._trt.loads else None


@like(tensorrt_rtx.ICudaEngine)
class _Engine:
    device_memory_size_v2 = 64

    def __init__(self, trt, folder):
        self._trt, self._layout = trt, Layout.read(folder)
        self._kernels = OnnxRuntimeBackend(folder, self._layout, Host())

    @property
    def num_io_tensors(self):
        return len(self._layout.inputs) + len(self._layout.outputs)

    def get_tensor_name(self, index):
        return [*self._layout.inputs, *self._layout.outputs][index]

    def create_runtime_config(self):
        return _Config(self._trt)

    def create_execution_context(self, config):
        return _Context(self._trt, self._layout, self._kernels)


@like(tensorrt_rtx.IRuntimeConfig)
class _Config:
    __slots__ = ("_trt", "cuda_graph_strategy")

    def __init__(self, trt):
        self._trt = trt

    def set_execution_context_allocation_strategy(self, strategy):
        assert strategy == tensorrt_rtx.ExecutionContextAllocationStrategy.USER_MANAGED

    def create_runtime_cache(self):
        return SimpleNamespace(serialize=lambda: b"kernels", deserialize=lambda x: not self._trt.restored.append(x))

    def set_runtime_cache(self, cache):
        return True


@like(tensorrt_rtx.IExecutionContext)
class _Context:
    def __init__(self, trt, layout, kernels):
        self._trt, self._layout, self._kernels = trt, layout, kernels
        self._sizes, self._addresses, self._seen, self._recorded = {}, {}, None, False

    def set_optimization_profile_async(self, number, stream):
        self._profile = self._layout.profiles[number]
        return True

    def set_device_memory(self, address, size):
        self._memory = (address, size)

    def set_input_shape(self, name, shape):
        assert not self._recorded, "this invalidates the context's recording"
        tensor = self._layout.inputs[name]
        self._sizes |= dict(zip(tensor.shape, shape, strict=True))
        least, most = tensor.sized(self._profile.least), tensor.sized(self._profile.most)
        return all(low <= size <= high for low, size, high in zip(least, shape, most, strict=True))

    def set_tensor_address(self, name, address):
        self._addresses[name] = address
        return True

    def execute_async_v3(self, stream):
        assert stream == int(STREAM)
        cuda, sizes, addresses = self._trt.cuda, dict(self._sizes), dict(self._addresses)
        self._recorded = cuda.recording is not None
        assert not self._recorded or self._seen == sizes, "a shape's first run cannot be recorded"
        self._seen, tensors = dict(sizes), self._layout.inputs | self._layout.outputs
        per_token = "token_type_ids" in tensors  # of the networks that run here, the tagger's alone
        sizes["outputs"] = sizes.get("positions") or sizes["items"] * (sizes["tokens"] if per_token else 1)
        launch, output = self._kernels.bind(sizes, addresses, False), tensors["output"].sized(sizes)
        spans = [(addresses[name], tensor.size_bytes(sizes)) for name, tensor in tensors.items()]
        cuda.put(launch, self._memory, *spans)
        pointer = ctypes.cast(addresses["output"], ctypes.POINTER(ctypes.c_float))
        cuda.put(lambda: self._trt.spoil(np.ctypeslib.as_array(pointer, output)))
        return True
