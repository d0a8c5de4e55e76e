"""Small helpers for reading and rewriting an ONNX graph."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from taskzoo.bundle import GRAPH, WEIGHTS

RUNTIME_DOMAIN = "com.microsoft"


def constant_of(value: ir.Value | None) -> NDArray[Any] | None:
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def producer(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """The node that makes `value`, if it is one of these."""
    node = None if value is None else value.producer()
    return node if node is not None and node.op_type in op_types else None


def only_consumer(value: ir.Value, op_type: str) -> ir.Node | None:
    """The one node that reads `value`, if there is just one and it is of this type."""
    nodes = value.consumers()
    return nodes[0] if len(nodes) == 1 and nodes[0].op_type == op_type and not value.is_graph_output() else None


def input_of(node: ir.Node, index: int = 0) -> ir.Value:
    value = node.inputs[index]
    assert value is not None
    return value


def tied_lookup(graph: ir.Graph, weight: NDArray[Any]) -> ir.Node | None:
    """The lookup of word embeddings, if its table is a product's `weight`, transposed."""
    for node in graph.inputs[0].consumers():
        table = constant_of(node.inputs[0]) if node.op_type == "Gather" else None
        if table is not None and np.array_equal(table.T, weight):
            return node
    return None


def replace(old: ir.Value, new: ir.Value) -> None:
    """Make every reader of `old` read `new`."""
    new.shape, new.type = new.shape or old.shape, new.type or old.type
    if old.is_graph_output():
        name, old.name = old.name, f"{old.name}_replaced"
        new.name = name
    old.replace_all_uses_with(new, replace_graph_outputs=True)


def add_input(graph: ir.Graph, name: str, dtype: ir.DataType, shape: list[Any]) -> ir.Value:
    graph.inputs.append(ir.Value(name=name, shape=ir.Shape(shape), type=ir.TensorType(dtype)))
    return graph.inputs[-1]


def save(model: ir.Model, folder: Path) -> None:
    # Weights always go to a file of their own: protobuf stops at 2 GB, and the runtime can map the file.
    ir.save(model, folder / GRAPH, external_data=WEIGHTS)


class Builder:
    """Adds nodes in front of one node, or at the end of a graph. Arrays among their inputs become initialisers."""

    def __init__(self, before: ir.Node | ir.Graph) -> None:
        graph = before.graph if isinstance(before, ir.Node) else before
        assert graph is not None
        self._before, self._graph = before, graph

    def __call__(self, op_type: str, *inputs: Any, domain: str = "", **attributes: Any) -> ir.Value:
        return self.node(op_type, *inputs, domain=domain, **attributes).outputs[0]

    def node(self, op_type: str, *inputs: Any, domain: str = "", outputs: int = 1, **attributes: Any) -> ir.Node:
        values = [each if each is None or isinstance(each, ir.Value) else self.constant(each) for each in inputs]
        node = ir.node(op_type, values, attributes, domain=domain, num_outputs=outputs)
        if isinstance(self._before, ir.Node):
            self._graph.insert_before(self._before, node)
        else:
            self._graph.append(node)
        self._graph.opset_imports.setdefault(domain, 1)
        return node

    def constant(self, array: Any) -> ir.Value:
        number = len(self._graph.initializers)
        while (name := f"constant_{number}") in self._graph.initializers:
            number += 1
        tensor = ir.tensor(np.asarray(array, order="C"), name=name)
        value = ir.Value(
            name=name, shape=ir.Shape(np.shape(array)), type=ir.TensorType(tensor.dtype), const_value=tensor
        )
        self._graph.register_initializer(value)
        return value
