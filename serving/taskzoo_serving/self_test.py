"""A graph of one product, by which an engine shows that it really computes on a device."""

import json
import tempfile
from collections.abc import Callable
from pathlib import Path

from taskzoo import DeviceError, Engine, EngineRequest, Rows

_INT64, _FLOAT, _INT_ATTRIBUTE = 7, 1, 2
_IDS = {"dtype": "int64", "shape": ["items", "tokens"]}
_LAYOUT = {
    "inputs": {"input_ids": _IDS, "attention_mask": _IDS},
    "outputs": {"output": {"dtype": "float32", "shape": ["outputs", 1]}},
    "max_length": 16,
    "max_batch": 1,
    "table_sizes": {},
}


def self_test(open_engine: Callable[[EngineRequest], Engine], device: str) -> None:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        folder = Path(name)
        (folder / "model.onnx").write_bytes(_graph())
        (folder / "layout.json").write_text(json.dumps(_LAYOUT))
        output = open_engine(EngineRequest(folder, "item", 16, device, 1)).run(Rows.of([[3, 4, 5]]))
    if output.tolist() != [[12]]:
        raise DeviceError(f"The sum of 3, 4 and 5 came out as {output.tolist()} on {device}. Reinstall the driver.")


def _graph() -> bytes:
    """The sum of one row's ids. Written as protobuf, since a machine that only runs bundles has no ONNX library."""

    def node(op_type: str, inputs: list[str], output: str, attribute: str) -> bytes:
        one = _field(5, _field(1, attribute), _number(3, 1), _number(20, _INT_ATTRIBUTE))
        return _field(1, *(_field(1, each) for each in inputs), _field(2, output), _field(4, op_type), one)

    def tensor(number: int, name: str, dtype: int, *axes: str) -> bytes:
        shape = _field(2, *(_field(1, _field(2, axis)) for axis in axes))
        return _field(number, _field(1, name), _field(2, _field(1, _number(1, dtype), shape)))

    graph = _field(
        7,
        *(node("Cast", [name], f"{name}_float", "to") for name in ("input_ids", "attention_mask")),
        node("Gemm", ["input_ids_float", "attention_mask_float"], "output", "transB"),
        _field(2, "self_test"),
        *(tensor(11, name, _INT64, "items", "tokens") for name in ("input_ids", "attention_mask")),
        tensor(12, "output", _FLOAT, "items", "items"),
    )
    return _number(1, 8) + graph + _field(8, _number(2, 18))


def _field(number: int, *parts: bytes | str) -> bytes:
    content = b"".join(each.encode() if isinstance(each, str) else each for each in parts)
    return _varint(number << 3 | 2) + _varint(len(content)) + content


def _number(number: int, value: int) -> bytes:
    return _varint(number << 3) + _varint(value)


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)
