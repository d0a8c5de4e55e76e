"""Lets a causal network's attention see earlier tokens.

`attention_mask` is (items, past + tokens). A row's past is padded on the left and its new tokens on the right, so
one causal pattern, and one sliding window, serve every row.
"""

import numpy as np
import onnx_ir as ir

from taskzoo import ModelError
from taskzoo_export.cache import cacheable_layers
from taskzoo_export.graph import Builder, add_input, input_of
from taskzoo_export.standard.half import FLOAT, HALF
from taskzoo_export.standard.spelling import cast, width_of
from taskzoo_export.trace import WINDOW


def mask_causally(graph: ir.Graph) -> None:
    """`is_causal` would align a decoding step's one query with the first key, so the pattern goes into a mask."""
    layers = cacheable_layers(graph)
    build, given = Builder(layers[0]), add_input(graph, "attention_mask", ir.DataType.INT64, ["items", "total"])
    total, tokens = (build("Gather", build("Shape", each), np.int64(1)) for each in (given, graph.inputs[0]))
    keys = build("Range", np.int64(0), total, np.int64(1))
    queries = build("Unsqueeze", build("Range", build("Sub", total, tokens), total, np.int64(1)), np.array([1]))
    real = build("Unsqueeze", build("Cast", given, to=ir.DataType.BOOL), np.array([1, 2]))
    masks = {0: build("And", real, build("LessOrEqual", keys, queries))}
    for node in layers:
        if (window := node.attributes.pop(WINDOW).as_int()) not in masks:
            near = build("Less", build("Sub", queries, keys), np.int64(window))
            masks[window] = build("And", masks[0], near)
        node.attributes["is_causal"] = ir.AttrInt64("is_causal", 0)
        node.resize_inputs(4)
        node.replace_input_with(3, masks[window])


def read_from_pool(graph: ir.Graph) -> None:
    """The past lies in one pool that stays on the device. The graph only reads it, so a run may be repeated.

    | Name | Shape | |
    |---|---|---|
    | `cache` | (places * arrays, width) | For each place, a token's keys and then values of each layer |
    | `past` | (items, past) | The place of each earlier token |
    | `added`, an output | (items, tokens, arrays * width) | What the runner copies to the new tokens' places |
    """
    reads = [(node, side) for node in graph if node.op_type == "Attention" for side in (1, 2)]
    new = [input_of(node, side) for node, side in reads]
    if len(widths := set(map(width_of, new))) > 1:
        raise ModelError("This model's keys and values differ in size, which a GPU target's cache cannot hold.")
    (width,), dtype = widths, HALF if all(each.dtype == HALF for each in new) else FLOAT
    cache = add_input(graph, "cache", dtype, ["cache_rows", width])
    past = add_input(graph, "past", ir.DataType.INT64, ["items", "past"])
    first_rows = Builder(reads[0][0])("Mul", past, np.int64(len(reads)))
    for number, ((node, side), value) in enumerate(zip(reads, new, strict=True)):
        build = Builder(node)
        earlier = build("Gather", cache, build("Add", first_rows, np.int64(number)))
        _prepend(build, node, side, earlier, dtype, axis=1).shape = ir.Shape(["items", "total", width])
        new[number] = cast(build, value, dtype)
    added = Builder(graph)("Concat", *new, axis=-1)
    added.name, added.type, added.shape = "added", ir.TensorType(dtype), ir.Shape(["items", "tokens", len(new) * width])
    graph.outputs.append(added)


def pass_past_through(graph: ir.Graph) -> None:
    """Optimum's layout, for attention that is split into heads: `past_key_values.N.key` in, `present.N.key` out."""
    for layer, node in enumerate([node for node in graph if node.op_type == "Attention"]):
        for side, kind in ((1, "key"), (2, "value")):
            build, shape = Builder(node), input_of(node, side).shape
            assert shape is not None
            earlier = add_input(graph, f"past_key_values.{layer}.{kind}", FLOAT, ["items", shape[1], "past", shape[3]])
            whole = _prepend(build, node, side, earlier, FLOAT, axis=2)
            whole.shape = ir.Shape(["items", shape[1], "total", shape[3]])
            present = cast(build, whole, FLOAT)
            present.name = f"present.{layer}.{kind}"
            graph.outputs.append(present)


def _prepend(build: Builder, node: ir.Node, side: int, earlier: ir.Value, dtype: ir.DataType, axis: int) -> ir.Value:
    new = input_of(node, side)
    earlier.type = ir.TensorType(dtype)
    whole = build("Concat", cast(build, earlier, new.dtype), new, axis=axis)
    whole.type = new.type
    node.replace_input_with(side, whole)
    return whole
