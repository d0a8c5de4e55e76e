"""A graph of one product, by which an engine shows that it really computes on a device.

It is stored in this folder, since a machine that only runs bundles has no ONNX library. Its text is in
tests/test_gpu_runner.py.
"""

from collections.abc import Callable
from pathlib import Path

from taskzoo import DeviceError, Engine, EngineRequest, Rows

FOLDER = Path(__file__).parent


def self_test(open_engine: Callable[[EngineRequest], Engine], device: str) -> None:
    output = open_engine(EngineRequest(FOLDER, "item", 16, device, 1)).run(Rows.of([[3, 4, 5]]))
    if output.tolist() != [[12]]:
        raise DeviceError(f"The sum of 3, 4 and 5 came out as {output.tolist()} on {device}. Reinstall the driver.")
