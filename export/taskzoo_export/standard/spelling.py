"""The forms of attention that runtimes take, and recent operators spelt out in older ones."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from taskzoo_export.graph import Builder, input_of, replace
from taskzoo_export.passes import tidy
from taskzoo_export.standard.half import FLOAT

_MASKED = np.float32(-1e30)
"""Finite, so that a row that sees nothing is still a number."""


def width_of(value: ir.Value) -> int:
    assert value.shape is not None
    return int(str(value.shape[-1]))


def cast(build: Builder, value: ir.Value, dtype: ir.DataType | None) -> ir.Value:
    if value.dtype == dtype or dtype is None:
        return value
    made = build("Cast", value, to=dtype)
    made.type, made.shape = ir.TensorType(dtype), value.shape
    return made


def split_heads(graph: ir.Graph) -> None:
    """Attention on (items, heads, tokens, size), in place of (items, tokens, width)."""
    for node in [node for node in graph if node.op_type == "Attention"]:
        build, attributes = Builder(node), dict[str, Any](node.attributes)
        heads, shared = attributes.pop("q_num_heads").as_int(), attributes.pop("kv_num_heads").as_int()
        inputs = []
        for index, count in enumerate((heads, shared, shared)):
            flat = input_of(node, index)
            size = width_of(flat) // count
            split = build("Transpose", build("Reshape", flat, np.array([0, 0, count, size])), perm=[0, 2, 1, 3])
            split.type, split.shape = flat.type, ir.Shape([None, count, None, size])
            inputs.append(split)
        output = build("Attention", *inputs, *node.inputs[3:], **attributes)
        output.type = node.outputs[0].type
        joined = build("Transpose", output, perm=[0, 2, 1, 3])
        replace(node.outputs[0], build("Reshape", joined, np.array([0, 0, width_of(node.outputs[0])])))
        graph.remove(node, safe=True)


def spell_out(graph: ir.Graph, wanted: Callable[[ir.Node], bool]) -> None:
    """Attention must have been split into heads. Each is computed in fp32, but for the product with the values."""
    for node in [node for node in graph if node.op_type in _SPELLINGS and wanted(node)]:
        build = Builder(node)
        output = _SPELLINGS[node.op_type](build, node)
        output.type = output.type or ir.TensorType(FLOAT)
        replace(node.outputs[0], cast(build, output, node.outputs[0].dtype))
        graph.remove(node, safe=True)


def finish(model: ir.Model, names: dict[str, str] | None = None) -> None:
    """Drop what is not read, and name the inputs' axes; `names` renames those of `past.py`'s kind.

    The names of inner values' axes go too, since a runtime would trust them after they had stopped being true.
    """
    tidy(model)
    graph = model.graph
    for value in [each for each in graph.inputs if not each.uses()]:
        graph.inputs.remove(value)
    causal = any(each.name == "position_ids" for each in graph.inputs)
    for value in graph.inputs:
        assert value.shape is not None
        if value.dtype == ir.DataType.INT64 and value.name != "past" and not value.is_initializer():
            second = "total" if causal and value.name == "attention_mask" else "tokens"
            value.shape = ir.Shape(["positions"] if value.name == "positions" else ["items", second])
    for value in (each for node in graph for each in node.outputs if not each.is_graph_output()):
        value.shape = value.shape and ir.Shape([each if isinstance(each, int) else None for each in value.shape])
    for value in (*graph.inputs, *graph.outputs):
        assert value.shape is not None
        value.shape = ir.Shape([x if isinstance(x, int) else (names or {}).get(str(x), x) for x in value.shape])


def _attention(build: Builder, node: ir.Node) -> ir.Value:
    query, key, value, mask = (input_of(node, index) for index in range(4))
    assert query.shape is not None
    heads = int(str(query.shape[1]))

    def repeated(shared: ir.Value) -> ir.Value:
        assert shared.shape is not None
        if (group := heads // int(str(shared.shape[1]))) == 1:
            return shared
        spread = build("Expand", build("Unsqueeze", shared, np.array([2])), np.array([1, 1, group, 1, 1]))
        made = build("Reshape", spread, np.array([0, heads, -1, width_of(shared)]))
        made.type = shared.type
        return made

    scaled = build("Mul", cast(build, query, FLOAT), np.float32(node.attributes.get_float("scale")))
    scores = build("MatMul", scaled, build("Transpose", cast(build, repeated(key), FLOAT), perm=[0, 1, 3, 2]))
    if cap := np.float32(node.attributes.get_float("softcap", 0)):
        scores = build("Mul", build("Tanh", build("Div", scores, cap)), cap)
    if mask.dtype == ir.DataType.BOOL:
        scores = build("Where", mask, scores, _MASKED)
    else:
        scores = build("Add", scores, cast(build, mask, FLOAT))
    weights = build("Softmax", scores, axis=-1)
    weights.type = ir.TensorType(FLOAT)
    output = build("MatMul", cast(build, weights, value.dtype), repeated(value))
    output.type = value.type
    return output


def _gelu(build: Builder, node: ir.Node) -> ir.Value:
    x = cast(build, input_of(node), FLOAT)
    if node.attributes.get_string("approximate") == "tanh":
        inner = build("Add", x, build("Mul", build("Pow", x, np.float32(3)), np.float32(0.044715)))
        curve = build("Tanh", build("Mul", inner, np.float32(np.sqrt(2 / np.pi))))
    else:
        curve = build("Erf", build("Div", x, np.float32(np.sqrt(2))))
    return build("Mul", build("Mul", x, build("Add", curve, np.float32(1))), np.float32(0.5))


def _rms_norm(build: Builder, node: ir.Node) -> ir.Value:
    x, scale = (cast(build, input_of(node, index), FLOAT) for index in range(2))
    axes = np.arange(node.attributes.get_int("axis", -1), 0 if node.attributes.get_int("axis", -1) < 0 else _rank(x))
    mean = build("ReduceMean", build("Pow", x, np.float32(2)), axes)
    root = build("Sqrt", build("Add", mean, np.float32(node.attributes.get_float("epsilon", 1e-5))))
    return build("Mul", build("Div", x, root), scale)


def _rotary(build: Builder, node: ir.Node) -> ir.Value:
    """As the exporter writes it: (items, heads, tokens, size), with cosines and sines of (items, tokens, half)."""
    x = cast(build, input_of(node), FLOAT)
    cos, sin = (build("Unsqueeze", cast(build, input_of(node, index), FLOAT), np.array([1])) for index in (1, 2))
    size = width_of(input_of(node))
    turned = node.attributes.get_int("rotary_embedding_dim") or size
    sizes = [turned // 2, turned // 2, size - turned][: 2 + (size > turned)]
    a, b, *rest = build.node("Split", x, np.array(sizes), outputs=len(sizes), axis=-1).outputs
    first = build("Sub", build("Mul", a, cos), build("Mul", b, sin))
    second = build("Add", build("Mul", b, cos), build("Mul", a, sin))
    return build("Concat", first, second, *rest, axis=-1)


def _rank(value: ir.Value) -> int:
    assert value.shape is not None
    return len(value.shape)


_SPELLINGS = {"Attention": _attention, "Gelu": _gelu, "RMSNormalization": _rms_norm, "RotaryEmbedding": _rotary}
