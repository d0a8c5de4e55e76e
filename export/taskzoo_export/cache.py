"""Gives a causal network's simplified graph a KV cache, which ONNX Runtime's attention updates in place.

| Input | Shape | |
|---|---|---|
| `input_ids`, `position_ids` | (items, tokens) | The new tokens. More than one need a single item |
| `positions` | (rows,) | Which of them, flattened, give logits |
| `last_places` | (items,), int32 | Each item's last position id |
| `longest` | (), int32 | The most tokens that an item holds after this run |
| `past.N` | (items, heads, capacity, size) | Keys, then values, of each layer. Bind `present.N` to the same memory |
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from taskzoo import Floats, ModelError
from taskzoo_export.graph import (
    RUNTIME_DOMAIN,
    Builder,
    add_input,
    constant_of,
    input_of,
    only_consumer,
    producer,
    replace,
)
from taskzoo_export.passes import tidy
from taskzoo_export.trace import WINDOW

ATTENTION = "GroupQueryAttention"
_ROTARY_HEAD_MULTIPLE = 16
"""The operator turns only heads whose size is a multiple of this."""


def add_cache(model: ir.Model, max_length: int) -> None:
    graph = model.graph
    layers = cacheable_layers(graph)
    lengths = (
        add_input(graph, "last_places", ir.DataType.INT32, ["items"]),
        add_input(graph, "longest", ir.DataType.INT32, []),
    )
    tables: dict[bytes, tuple[ir.Value, ir.Value]] = {}
    for number, node in enumerate(layers):
        build, given = Builder(node), node.attributes
        heads, kv_heads = given["q_num_heads"].as_int(), given["kv_num_heads"].as_int()
        query, key, value = (input_of(node, index) for index in range(3))
        assert node.outputs[0].shape is not None
        size = int(str(node.outputs[0].shape[-1])) // heads
        attributes: dict[str, Any] = {name: given.get_float(name) for name in ("scale", "softcap")}
        if window := given.get_int(WINDOW):
            attributes["local_window_size"] = window

        waves: tuple[ir.Value, ...] = ()
        turned = _unturned(query, size), _unturned(key, size)
        if turned[0] and turned[1] and np.array_equal(frequencies := turned[0][1], turned[1][1]):
            query, key = (
                _joined(build, each[0], width * size)
                for each, width in zip(turned, (heads, kv_heads), strict=True)
                if each
            )
            if frequencies.tobytes() not in tables:
                # The runtime folds these into tables as it loads, so a long context adds nothing to the file.
                places = build("Range", *(np.float32(each) for each in (0, max_length, 1)))
                angles = build("Mul", build("Unsqueeze", places, np.array([1])), frequencies)
                tables[frequencies.tobytes()] = build("Cos", angles), build("Sin", angles)
            waves, attributes["do_rotary"] = tables[frequencies.tobytes()], 1

        split = producer(query, "Split")
        packed = split is not None and list(split.outputs) == [query, key, value]
        shape = ["items", kv_heads, "capacity", size]
        past = [add_input(graph, f"past.{2 * number + side}", ir.DataType.FLOAT, shape) for side in range(2)]
        cached = build.node(
            ATTENTION,
            *((input_of(split), None, None) if split and packed else (query, key, value)),
            *past,
            *lengths,
            *waves,
            domain=RUNTIME_DOMAIN,
            outputs=3,
            num_heads=heads,
            kv_num_heads=kv_heads,
            **attributes,
        )
        replace(node.outputs[0], cached.outputs[0])
        for side, present in enumerate(cached.outputs[1:]):
            present.name, present.type = f"present.{2 * number + side}", ir.TensorType(ir.DataType.FLOAT)
            graph.outputs.append(present)
    _fuse_silu(graph)
    tidy(model)


def cacheable_layers(graph: ir.Graph) -> list[ir.Node]:
    layers = [node for node in graph if node.op_type == "Attention"]
    if not layers or any(len(node.inputs) > 3 or not node.attributes.get_int("is_causal") for node in layers):
        raise ModelError("This model's attention cannot be given a cache in ONNX. The checkpoint itself still runs.")
    return layers


def _back(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """Follow first inputs through exactly these operators, to the last of them."""
    node = None
    for op_type in op_types:
        if (node := producer(value, op_type)) is None:
            return None
        value = node.inputs[0]
    return node


def _unturned(value: ir.Value, size: int) -> tuple[ir.Value, Floats] | None:
    """If `value` is heads turned by position times frequency: those heads, (items, tokens, heads, size), and the
    frequencies. Any other kind of position stays in the graph as it is."""
    rotary = _back(value, "Reshape", "Transpose", "RotaryEmbedding")
    if rotary is None or rotary.attributes.get_int("interleaved") or size % _ROTARY_HEAD_MULTIPLE:
        return None
    heads, angles = _back(rotary.inputs[0], "Transpose"), _back(rotary.inputs[1], "Expand", "Cos", "Mul")
    places = angles and _back(angles.inputs[0], "Cast", "Unsqueeze")
    if heads is None or angles is None or places is None or input_of(places).name != "position_ids":
        return None
    frequencies = constant_of(angles.inputs[1])
    return None if frequencies is None or 2 * frequencies.size != size else (input_of(heads), frequencies.ravel())


def _joined(build: Builder, heads: ir.Value, width: int) -> ir.Value:
    """(items, tokens, heads, size) to (items, tokens, width)."""
    if (reshape := producer(heads, "Reshape")) and (shape := input_of(reshape).shape) and shape[2:] == (width,):
        return input_of(reshape)
    return build("Reshape", heads, np.array([0, 0, width]))


def _fuse_silu(graph: ir.Graph) -> None:
    for node in graph:
        gate = only_consumer(node.outputs[0], "Mul") if node.op_type == "Sigmoid" else None
        if gate and node.inputs[0] in gate.inputs:
            replace(gate.outputs[0], Builder(gate)("QuickGelu", node.inputs[0], domain=RUNTIME_DOMAIN, alpha=1.0))
