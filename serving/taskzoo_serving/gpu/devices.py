"""Memory and one ordered stream of work: on a CUDA device, or on the host in its place."""

import ctypes
import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future
from functools import cache, partial
from queue import SimpleQueue
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from taskzoo import DeviceError, needs_extra

T = TypeVar("T")
Launch = Callable[[], object]

_SMALLER = "Export with a lower --max-batch or --max-length."


class Memory:
    """It is freed with this object."""

    def __init__(self, address: int, size_bytes: int, free: Callable[[], object]) -> None:
        self.address, self.size_bytes = address, size_bytes
        weakref.finalize(self, free).atexit = False

    def on_host(self) -> NDArray[np.uint8]:
        """Its bytes, if it is the host's. The array does not keep it alive."""
        return np.ctypeslib.as_array((ctypes.c_uint8 * self.size_bytes).from_address(self.address))


class Device(ABC):
    """All calls but `do` and `discard` are made inside `do`. Copies are done only after `wait`."""

    kind: str
    graphs = False
    """Whether runs should be recorded as CUDA graphs."""

    @abstractmethod
    def do(self, work: Callable[[], T]) -> T:
        """Do `work`, with no other at the same time."""

    def discard(self, things: dict[str, Any]) -> None:
        """Let go of what holds this device's resources. A finaliser may call it."""
        things.clear()

    @abstractmethod
    def allocate(self, size_bytes: int, on_host: bool = False) -> Memory: ...

    @abstractmethod
    def copy(self, destination: int, source: int, size_bytes: int) -> None: ...

    @abstractmethod
    def zero(self, address: int, size_bytes: int) -> None: ...

    @abstractmethod
    def wait(self) -> None: ...


class Host(Device):
    kind = "cpu"

    def __init__(self) -> None:
        self._turn = threading.Lock()

    def do(self, work: Callable[[], T]) -> T:
        with self._turn:
            return work()

    def allocate(self, size_bytes: int, on_host: bool = False) -> Memory:
        try:
            array = np.empty(size_bytes, np.uint8)
        except (MemoryError, ValueError):  # the second is for a size that no machine has
            raise DeviceError(f"There is no room for a buffer of {size_bytes:,} bytes. {_SMALLER}") from None
        return Memory(array.ctypes.data, size_bytes, [array].clear)

    def copy(self, destination: int, source: int, size_bytes: int) -> None:
        ctypes.memmove(destination, source, size_bytes)

    def zero(self, address: int, size_bytes: int) -> None:
        ctypes.memset(address, 0, size_bytes)

    def wait(self) -> None:
        """The host's work is done as it is given."""


class Cuda(Device):
    """The current CUDA device. One thread makes all its calls, for every model of the process.

    ONNX Runtime keeps its CUDA graphs by thread, and while it records one, no other thread may allocate or free.
    """

    kind = "cuda"

    def __init__(self, api: Any) -> None:
        """`api` is cuda.bindings.runtime."""
        self._api = api
        try:
            problem = None if self._call("cudaGetDeviceCount") else "there is none"
        except (DeviceError, RuntimeError) as error:  # the bindings raise the second if they find no library
            problem = str(error).partition(". ")[0]
        if problem:
            raise DeviceError(
                f"No CUDA device can be used ({problem}). Install an NVIDIA driver for CUDA 13 and check "
                "CUDA_VISIBLE_DEVICES, or use --device cpu."
            )
        properties = self._call("cudaGetDeviceProperties", 0)
        self.name = f"{properties.name.decode()} (compute capability {properties.major}.{properties.minor})"
        self._stream = self._call("cudaStreamCreateWithFlags", api.cudaStreamNonBlocking)
        self.stream = int(self._stream)
        self.graphs = os.environ.get("TASKZOO_CUDA_GRAPHS") != "0"
        self._jobs: SimpleQueue[Launch] = SimpleQueue()
        threading.Thread(target=self._serve, name="taskzoo-cuda", daemon=True).start()

    def do(self, work: Callable[[], T]) -> T:
        future: Future[T] = Future()
        self._jobs.put(partial(_settle, future, work))
        return future.result()

    def discard(self, things: dict[str, Any]) -> None:
        self._jobs.put(things.clear)

    def allocate(self, size_bytes: int, on_host: bool = False) -> Memory:
        size_bytes = max(size_bytes, 1)
        if on_host:  # pinned, so that copies do not block
            address = int(self._call("cudaHostAlloc", size_bytes, self._api.cudaHostAllocDefault))
        else:
            address = int(self._call("cudaMalloc", size_bytes))
        return Memory(address, size_bytes, partial(self._api.cudaFreeHost if on_host else self._api.cudaFree, address))

    def copy(self, destination: int, source: int, size_bytes: int) -> None:
        kind = self._api.cudaMemcpyKind.cudaMemcpyDefault
        self._call("cudaMemcpyAsync", destination, source, size_bytes, kind, self._stream)

    def zero(self, address: int, size_bytes: int) -> None:
        self._call("cudaMemsetAsync", address, 0, size_bytes, self._stream)

    def wait(self) -> None:
        self._call("cudaStreamSynchronize", self._stream)

    def capture(self, launch: Launch) -> Launch:
        """Record what `launch` puts on the stream. The result replays it, and keeps `launch` alive."""
        mode = self._api.cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal
        self._call("cudaStreamBeginCapture", self._stream, mode)
        try:
            launch()
        finally:
            graph = self._call("cudaStreamEndCapture", self._stream)
        try:
            executable = self._call("cudaGraphInstantiate", graph, 0)
        finally:
            self._api.cudaGraphDestroy(graph)

        def replay(_recorded: Launch = launch) -> None:
            self._call("cudaGraphLaunch", executable, self._stream)

        weakref.finalize(replay, self._api.cudaGraphExecDestroy, executable).atexit = False
        return replay

    def _serve(self) -> None:
        self._api.cudaSetDevice(0)
        while True:
            self._jobs.get()()

    def _call(self, name: str, *arguments: Any) -> Any:
        status, *results = getattr(self._api, name)(*arguments)
        if status != self._api.cudaError_t.cudaSuccess:
            self._api.cudaGetLastError()  # so that the next caller is not blamed
            full = status == self._api.cudaError_t.cudaErrorMemoryAllocation
            remedy = _SMALLER if full else "Run `taskzoo doctor`."
            raise DeviceError(f"{name} gave {status.name}. {remedy}")
        return results[0] if results else None


def _settle(future: Future[T], work: Callable[[], T]) -> None:
    try:
        future.set_result(work())
    except BaseException as error:
        future.set_exception(error)


def cuda(extra: str) -> Cuda:
    """The process's one `Cuda`. `extra` is what to install if the bindings are missing."""
    with needs_extra(extra, "Running on a GPU, rather than with --device cpu,"):
        from cuda.bindings import runtime

    return _only(runtime)


@cache
def _only(api: Any) -> Cuda:
    return Cuda(api)
