"""Puts an fp32 graph's products and attention, and the cheap operators between them, into fp16.

Everything else stays in fp32: sums of embeddings, a residual stream that no norm resets, pooling, and any softmax,
power or reduction outside a fused operator.
"""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from taskzoo_export.graph import Builder, constant_of, input_of, producer
from taskzoo_export.lower import SMALLEST_TABLE_ROWS
from taskzoo_export.passes import tidy

FLOAT, HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16
LARGEST = 65504 / 2
"""Half of what fp16 holds, which leaves room for text unlike the gate's."""

_SMALLEST_FACTOR = 1e-3
_NORMS = {"LayerNormalization", "RMSNormalization"}
# Worth fp16 only where their inputs already are.
_FOLLOWING = {
    *("Add", "Mul", "Gelu", "Relu", "Tanh", "Sigmoid", "Neg"),
    *("Reshape", "Transpose", "Split", "Slice", "Gather", "Concat", "Squeeze", "Unsqueeze"),
}
_TO_BOOL = {"And", "Greater", "Less", "LessOrEqual"}


@dataclass(frozen=True)
class Plan:
    nodes: list[ir.Node]
    """Those that compute in fp16."""

    @property
    def names(self) -> set[str]:
        """Of the values that fp16 then holds, constants aside."""
        return {name for node in self.nodes for name in _names(node)}


def scores_name(attention: ir.Node) -> str:
    """Stands for the scores inside an Attention, which no value of the graph holds."""
    return f"{attention.outputs[0].name}_scores"


def plan(graph: ir.Graph, half_norms: bool, too_large: frozenset[str] = frozenset()) -> Plan:
    """A node that reads or writes a value named in `too_large` stays in fp32."""
    following = _FOLLOWING | _NORMS if half_norms else _FOLLOWING
    nodes: list[ir.Node] = []
    rounded: set[ir.Value] = set()
    for node in graph:
        floats = _floats(node.inputs)
        constants = [array for each in floats if (array := constant_of(each)) is not None]
        computed = [each for each in floats if constant_of(each) is None]
        lookup = node.op_type == "Gather" and bool(constants) and len(constants[0]) >= SMALLEST_TABLE_ROWS
        heavy = node.op_type == "Attention" or (node.op_type in ("MatMul", "Gemm") and bool(constants))
        follows = node.op_type in following and bool(computed) and rounded.issuperset(computed)
        if (lookup or heavy or follows) and all(map(_fits, constants)) and too_large.isdisjoint(_names(node)):
            nodes.append(node)
            if not lookup:
                rounded.update(node.outputs)
        elif node.op_type in _NORMS or _ends_int8_product(node):
            rounded.update(node.outputs)
    return Plan(nodes)


def convert(model: ir.Model, plan: Plan) -> None:
    graph, nodes = model.graph, set(plan.nodes)
    twins: dict[ir.Value, ir.Value] = {}

    def twin(value: ir.Value, build: Builder) -> ir.Value:
        """The same numbers in the other precision."""
        if value not in twins:
            other = HALF if value.dtype == FLOAT else FLOAT
            array = constant_of(value)
            made = build("Cast", value, to=other) if array is None else build.constant(array.astype(np.float16))
            made.type, made.shape = ir.TensorType(other), value.shape
            twins[value] = made
        return twins[value]

    for node in list(graph):
        for index, value in enumerate(node.inputs):
            if value is not None and node.op_type != "Shape" and value.dtype == (FLOAT if node in nodes else HALF):
                node.replace_input_with(index, twin(value, Builder(node)))
        for value in _floats(node.outputs) if node in nodes else ():
            value.type = ir.TensorType(HALF)
    for index, value in enumerate(list(graph.outputs)):
        if value.dtype == HALF:
            graph.outputs[index] = wide = twin(value, Builder(graph))
            wide.name, value.name = value.name, f"{value.name}_half"
    tidy(model)


def fill_types(graph: ir.Graph) -> None:
    """The trace gives each of its values a type. This does the same for those that were added since."""
    for node in graph:
        for value in (each for each in node.outputs if each.dtype is None):
            if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
                dtype = input_of(node, 2 if node.op_type == "QuantizeLinear" else 1).dtype
            elif node.op_type == "Cast":
                dtype = ir.DataType(node.attributes["to"].as_int())
            elif node.op_type in _TO_BOOL:
                dtype = ir.DataType.BOOL
            else:
                dtype = ir.DataType.INT64 if node.op_type == "Shape" else input_of(node).dtype
            assert dtype is not None
            value.type = ir.TensorType(dtype)


def _floats(values: Collection[ir.Value | None]) -> list[ir.Value]:
    return [each for each in values if each is not None and each.dtype == FLOAT]


def _names(node: ir.Node) -> list[str]:
    """Of the floats that a node reads and writes. An attention mask's minus infinity is the same in fp16."""
    attention = node.op_type == "Attention"
    values = _floats([*(node.inputs[:3] if attention else node.inputs), *node.outputs])
    return [str(each.name) for each in values if constant_of(each) is None] + [scores_name(node)] * attention


def _fits(constant: np.ndarray) -> bool:
    """A tiny factor, or a term such as an epsilon, would lose its digits."""
    top = max(float(constant.max(initial=0)), -float(constant.min(initial=0)))
    return top <= LARGEST and (constant.size > 1 or not 0 < top < _SMALLEST_FACTOR)


def _ends_int8_product(node: ir.Node) -> bool:
    product = producer(node.inputs[0], "MatMul") if node.op_type == "Add" else None
    return product is not None and producer(product.inputs[0], "DequantizeLinear") is not None
