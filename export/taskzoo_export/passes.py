"""Rewrites of a traced graph that leave its answers as they are."""

import ast
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common
from onnxscript.rewriter import RewriteRule, RewriteRuleSet

from taskzoo import Floats
from taskzoo_export.graph import Builder, constant_of, input_of, only_consumer, producer, replace

PRODUCT = "Product"
"""Stands for `x @ weight + bias` until a precision is chosen. Its `index` attribute finds its `Product`."""

# Operators that treat each token by itself.
_ROW_WISE = {
    *("Add", "Sub", "Mul", "Div", "Gelu", "Relu", "Tanh", "Sigmoid", "Erf", "Split"),
    *("LayerNormalization", "RMSNormalization", PRODUCT),
}


@dataclass(frozen=True)
class Product:
    weight: Floats
    """(inputs, outputs)"""
    bias: Floats | None
    modules: tuple[str, ...]
    """The torch modules that it came from, in the order of its columns."""
    fed_by: str
    """The operator that makes its input."""


def simplify(model: ir.Model) -> list[Product]:
    """Rewrite a traced graph in place, and return the products that its `PRODUCT` nodes stand for."""
    _drop_round_trips(model.graph)
    RewriteRuleSet([RewriteRule(_spelt_out_gelu, _gelu)], commute=True).apply_to_model(model)
    tidy(model)
    products = _gather_products(model.graph)
    tidy(model)
    _drop_flattening(model.graph)
    _share_rotary_angles(model.graph)
    tidy(model)
    while _choose_rows_earlier(model.graph):
        tidy(model)
    # The exporter's notes hold stack traces, with this machine's paths.
    common.ClearMetadataAndDocStringPass()(model)
    for value in (*model.graph.inputs, *model.graph.outputs, *model.graph.initializers.values()):
        value.metadata_props.clear()
    for node in model.graph:
        for value in node.outputs:
            value.metadata_props.clear()
    return products


def tidy(model: ir.Model) -> None:
    common.RemoveUnusedNodesPass()(model)
    common.NameFixPass()(model)


def _drop_round_trips(graph: ir.Graph) -> None:
    """Reshapes that end at the shape they began with, such as into heads and back."""
    for node in graph:
        if node.op_type == "Reshape" and not node.outputs[0].is_graph_output():
            shape, earlier = node.outputs[0].shape, node.outputs[0]
            while reshape := producer(earlier, "Reshape"):
                earlier = input_of(reshape)
                # `positions` is flat already, but the exporter loses its length.
                if earlier.name == "positions" or (
                    shape is not None and not shape.has_unknown_dim() and earlier.shape == shape
                ):
                    replace(node.outputs[0], earlier)
                    break


def _spelt_out_gelu(op: Any, x: Any) -> Any:
    """As GPT-2 writes it."""
    inner = op.Mul(op.Add(x, op.Mul(op.Pow(x, 3.0), 0.044715)), math.sqrt(2 / math.pi))
    return op.Mul(op.Mul(x, 0.5), op.Add(op.Tanh(inner), 1.0))


def _gelu(op: Any, x: Any) -> Any:
    return op.Gelu(x, approximate="tanh")


def _drop_flattening(graph: ir.Graph) -> None:
    """A product takes any number of leading axes, so it needs no reshape to two and back."""
    for node in graph:
        flatten = producer(node.inputs[0], "Reshape") if node.op_type == PRODUCT else None
        if flatten and (back := only_consumer(node.outputs[0], "Reshape")):
            before, after = input_of(flatten).shape, back.outputs[0].shape
            if before is not None and after is not None and not after.has_unknown_dim() and before[:-1] == after[:-1]:
                node.replace_input_with(0, input_of(flatten))
                node.outputs[0].shape = after
                replace(back.outputs[0], node.outputs[0])


def _share_rotary_angles(graph: ir.Graph) -> None:
    """The exporter gives each RotaryEmbedding its own cosines and sines, of one item where it needs them of all."""
    shared: dict[tuple[str, ir.Value], ir.Value] = {}
    for node in graph:
        for index in (1, 2) if node.op_type == "RotaryEmbedding" else ():
            if wave := producer(node.inputs[index], "Cos", "Sin"):
                if (key := (wave.op_type, input_of(wave))) not in shared:
                    build = Builder(node)
                    shape = build("Concat", build("Shape", input_of(node), end=1), np.array([1, 1]), axis=0)
                    shared[key] = build("Expand", wave.outputs[0], shape)
                node.replace_input_with(index, shared[key])


def _gather_products(graph: ir.Graph) -> list[Product]:
    """One product for all the dense layers that read one value, such as a layer's query, key and value."""
    readers: dict[ir.Value, list[tuple[ir.Node, Product, ir.Value]]] = {}
    for node in graph:
        if found := _dense_layer(node):
            readers.setdefault(input_of(node), []).append((node, *found))
    products: list[Product] = []
    for x, layers in readers.items():
        nodes, parts, outputs = zip(*layers, strict=True)
        widths = [part.weight.shape[1] for part in parts]
        biases = [np.zeros(n, np.float32) if p.bias is None else p.bias for p, n in zip(parts, widths, strict=True)]
        build = Builder(nodes[0])
        merged = build(PRODUCT, x, index=len(products))
        products.append(
            Product(
                np.concatenate([part.weight for part in parts], 1) if len(parts) > 1 else parts[0].weight,
                np.concatenate(biases) if any(part.bias is not None for part in parts) else None,
                tuple(module for part in parts for module in part.modules),
                parts[0].fed_by,
            )
        )
        pieces = [merged]
        if len(parts) > 1:
            pieces = list(build.node("Split", merged, np.array(widths), outputs=len(parts), axis=-1).outputs)
        for old, new in zip(outputs, pieces, strict=True):
            replace(old, new)
    return products


def _dense_layer(node: ir.Node) -> tuple[Product, ir.Value] | None:
    """The product that `node` begins, if its weight is a constant, and the value that it ends in."""
    if node.op_type not in ("MatMul", "Gemm"):
        return None
    transpose = producer(node.inputs[1], "Transpose")
    weight = constant_of(transpose.inputs[0] if transpose else node.inputs[1])
    attributes = node.attributes
    plain = attributes.get_float("alpha", 1) == attributes.get_float("beta", 1) == 1 and not attributes.get_int(
        "transA"
    )
    if weight is None or weight.ndim != 2 or weight.dtype != np.float32 or not plain:
        return None
    if bool(transpose) != bool(attributes.get_int("transB")):
        weight = weight.T
    output, bias = node.outputs[0], None
    if len(node.inputs) > 2:
        bias = constant_of(node.inputs[2])
        if bias is None or bias.shape != weight.shape[1:]:
            return None
    elif add := only_consumer(output, "Add"):
        addend = constant_of(add.inputs[add.inputs[0] is output])
        if addend is not None and addend.shape == weight.shape[1:]:
            output, bias = add.outputs[0], addend
    scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "['', '']"))
    origin = input_of(node)
    while reshape := producer(origin, "Reshape", "Flatten"):
        origin = input_of(reshape)
    maker = origin.producer()
    return Product(weight, bias, (scopes[-2],), maker.op_type if maker else ""), output


def _choose_rows_earlier(graph: ir.Graph) -> bool:
    """Move the choice of positions up to the last attention, so that the rest runs on the chosen tokens only."""
    positions = next((value for value in graph.inputs if value.name == "positions"), None)
    for choice in positions.consumers() if positions is not None else ():
        flatten = producer(choice.inputs[0], "Reshape") if choice.op_type == "Gather" else None
        node = flatten and input_of(flatten).producer()
        if flatten is None or node is None or node.op_type not in _ROW_WISE or len(node.outputs) > 1:
            continue
        shape = node.outputs[0].shape
        per_token = [each for each in node.inputs if each is not None and constant_of(each) is None]
        shared = [constant for each in node.inputs if (constant := constant_of(each)) is not None]
        if (
            shape is None
            or len(shape) != 3
            or node.attributes.get_int("axis", -1) != -1
            or any(constant.ndim > 1 for constant in shared)
            or any(each.shape is None or each.shape[:-1] != shape[:-1] for each in per_token)
            or not _read_only_by_choices(node.outputs[0], positions)
        ):
            continue
        build = Builder(choice)
        inputs = [_chosen(build, each, positions) if each in per_token else each for each in node.inputs]
        attributes: dict[str, Any] = dict(node.attributes)
        moved = build(node.op_type, *inputs, **attributes)
        for reshape in node.outputs[0].consumers():
            for twin in reshape.outputs[0].consumers():
                replace(twin.outputs[0], moved)
        graph.sort()
        return True
    return False


def _read_only_by_choices(value: ir.Value, positions: ir.Value | None) -> bool:
    return all(
        reshape.op_type == "Reshape" and all(positions in node.inputs for node in reshape.outputs[0].consumers())
        for reshape in value.consumers()
    )


def _chosen(build: Builder, value: ir.Value, positions: ir.Value | None) -> ir.Value:
    assert value.shape is not None
    for reshape in (node for node in value.consumers() if node.op_type == "Reshape"):
        for node in reshape.outputs[0].consumers():
            if node.op_type == "Gather" and node.inputs[1] is positions:
                return node.outputs[0]
    return build("Gather", build("Reshape", value, np.array([-1, value.shape[-1]])), positions, axis=0)
