"""Sessions of ONNX Runtime on the device that was asked for. Left to itself it would fall back to the CPU."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from functools import cache
from pathlib import Path
from typing import Any

from taskzoo import DeviceError, ModelError, needs_extra

_CUDA = "CUDAExecutionProvider"


def runtime(device: str) -> Any:
    """The onnxruntime module, if it has the device's provider."""
    with needs_extra("cpu" if device == "cpu" else "gpu", f"Running this graph on {device}"):
        import onnxruntime as ort

    if device != "cpu":
        if _CUDA not in ort.get_available_providers():
            raise DeviceError(
                f"ONNX Runtime {ort.__version__} is a build for the CPU only. Run `pip uninstall onnxruntime`, then "
                "install taskzoo's 'gpu' extra; or use --device cpu."
            )
        _load_cuda_libraries(ort)
    return ort


@cache
def _load_cuda_libraries(ort: Any) -> None:
    """Those that pip installed are not on the system's search path. What is missing is printed."""
    with redirect_stdout(sys.stderr):
        ort.preload_dlls()


def session_options(ort: Any, threads: int) -> Any:
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    # A memory plan is kept for every shape seen, and shapes rarely repeat.
    options.enable_mem_pattern = False
    # Long enough to be awake for a caller's next input, and too short to take a core from other work.
    options.add_session_config_entry("session.intra_op.spin_duration_us", "2000")
    return options


def open_session(
    graph: Path, device: str, threads: int, *, fuse: bool = True, cuda_options: Mapping[str, object] | None = None
) -> Any:
    ort = runtime(device)
    options = session_options(ort, threads)
    if not fuse:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    # TF32 would give an fp32 graph a half's digits.
    providers = [] if device == "cpu" else [(_CUDA, {"use_tf32": 0, **(cuda_options or {})})]
    with reporting(f"load {graph}", device):
        session = ort.InferenceSession(
            graph,
            options,
            [*providers, "CPUExecutionProvider"],
            # That operator is slow on the CPU, and on CUDA some of its versions sum squares in fp16.
            disabled_optimizers=["SkipLayerNormFusion"],
            enable_fallback=False,
        )
    if providers and session.get_providers()[0] != _CUDA:
        raise DeviceError(
            f"ONNX Runtime {ort.__version__} could not start its CUDA provider; its log above says why. Install "
            "taskzoo's 'gpu' extra and an NVIDIA driver for CUDA 13, or use --device cpu."
        )
    return session


@contextmanager
def reporting(action: str, device: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # ONNX Runtime's errors share no base class
        kind = ModelError if device == "cpu" else DeviceError
        cause = " ".join(str(error).split())
        raise kind(f"ONNX Runtime cannot {action} on {device} ({cause}). Run `taskzoo doctor`.") from error
