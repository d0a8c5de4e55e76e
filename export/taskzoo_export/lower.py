"""Writes each product of a simplified graph, and its embedding tables, in a chosen precision."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
import torch
from numpy.typing import NDArray
from torch import Tensor

from taskzoo import Floats
from taskzoo_export.graph import RUNTIME_DOMAIN, Builder, constant_of, input_of, replace
from taskzoo_export.passes import PRODUCT, Product, tidy
from taskzoo_export.plan import GELU_FLOOR, Scheme, weight_steps

SMALLEST_TABLE_ROWS = 4096
"""Position and type tables are small, and add to every token, so they stay exact."""

_Shared = dict[tuple[object, int], ir.Value]
"""Zero points for every token, by shape and value. Layers share them, since each node costs a lone input 2 us."""


def lower(
    template: ir.Model,
    products: Sequence[Product],
    precision: str,
    schemes: Sequence[tuple[Scheme, Tensor] | None] = (),
) -> ir.Model:
    """A copy of `template` that runs. Each scheme comes with the mean of its product's input."""
    model = template.clone()
    shared: _Shared = {}
    for node in list(model.graph):
        build = Builder(node)
        if node.op_type == PRODUCT:
            index = node.attributes["index"].as_int()
            if schemes and (scheme := schemes[index]):
                output = _in_int8(build, input_of(node), products[index], *scheme, shared)
            else:
                output = _in_float(build, input_of(node), products[index], half=precision == "fp16")
            replace(node.outputs[0], output)
        elif node.op_type == "Gather" and precision != "fp32" and not node.attributes.get_int("axis"):
            table = constant_of(node.inputs[0])
            if (
                table is not None
                and table.dtype == np.float32
                and table.ndim == 2
                and len(table) >= SMALLEST_TABLE_ROWS
            ):
                replace(node.outputs[0], _small_table(build, table, input_of(node, 1), precision))
        elif node.op_type == "Gelu" and precision == "int8":
            # Within 0.0005 of the exact function, far inside one int8 step, and 40% faster.
            node.attributes["approximate"] = ir.AttrString("approximate", "tanh")
    tidy(model)
    return model


def _in_float(build: Builder, x: ir.Value, product: Product, half: bool) -> ir.Value:
    # On the CPU fp16 is only a way to store weights: the runtime widens them once, as it loads.
    weight = build("Cast", product.weight.astype(np.float16), to=ir.DataType.FLOAT) if half else product.weight
    output = build("MatMul", x, weight)
    return output if product.bias is None else build("Add", output, product.bias)


def _small_table(build: Builder, table: Floats, ids: ir.Value, precision: str) -> ir.Value:
    if precision == "fp16":
        return build("Cast", build("Gather", table.astype(np.float16), ids), to=ir.DataType.FLOAT)
    steps = np.maximum(np.abs(table).max(1, keepdims=True), 1e-20) / 127
    rows = build("Gather", np.rint(table / steps).astype(np.int8), ids)
    return build("Mul", build("Cast", rows, to=ir.DataType.FLOAT), build("Gather", steps, ids))


def quantise(product: Product, scheme: Scheme, mean: Tensor) -> tuple[NDArray[np.int8], Floats, Floats]:
    """The weight as integers (inputs, outputs), each column's scale, and the bias."""
    weight = torch.tensor(product.weight)
    shift = torch.zeros_like(mean) if scheme.shift is None else scheme.shift
    smoothing = torch.ones_like(mean) if scheme.smoothing is None else scheme.smoothing
    smoothed = weight * smoothing[:, None]
    steps = weight_steps(smoothed)
    integers = (smoothed / steps).round()
    # The bias restores the shift, and takes up the mean of the weights' rounding error.
    bias = mean @ weight - ((mean - shift) / smoothing) @ (integers * steps)
    if product.bias is not None:
        bias += torch.tensor(product.bias)
    return integers.to(torch.int8).numpy(), steps.numpy(), bias.numpy()


def _in_int8(build: Builder, x: ir.Value, product: Product, scheme: Scheme, mean: Tensor, shared: _Shared) -> ir.Value:
    weights, steps, bias = quantise(product, scheme, mean)
    key = (x if x.shape is None or x.shape.has_unknown_dim() else x.shape[:-1], scheme.zero_point)
    if scheme.shift is not None:
        x = build("Sub", x, scheme.shift.numpy())
    if scheme.smoothing is not None:
        x = build("Mul", x, (1 / scheme.smoothing).numpy())
    zero_point = np.uint8(scheme.zero_point)

    def multiply(quantised: ir.Value, step: float, *then_add: Floats) -> ir.Value:
        inputs = (quantised, weights, np.float32(step), steps, zero_point, None, *then_add)
        return build("MatMulIntegerToFloat", *inputs, domain=RUNTIME_DOMAIN)

    if scheme.step is not None:
        return multiply(build("QuantizeLinear", x, np.float32(scheme.step), zero_point), scheme.step, bias)

    last = np.array([-1])
    if product.fed_by == "Gelu":
        floor = GELU_FLOOR if scheme.smoothing is None else GELU_FLOOR / float(scheme.smoothing.min())
        top, least = build("ReduceMax", x, last), floor / scheme.zero_point
    else:
        top, least = build("ReduceMax", build("Abs", x), last), 1e-12
    token_steps = build("Clip", build("Mul", top, np.float32(1 / (255 - scheme.zero_point))), np.float32(least))
    if key not in shared:
        shared[key] = build("Expand", zero_point, build("Shape", token_steps))
    quantised = build("QuantizeLinear", x, token_steps, shared[key], axis=-1, block_size=len(weights))
    # Given a scale per row, MatMulIntegerToFloat (1.32) scales its bias too, so both are applied after it.
    return build("Add", build("Mul", multiply(quantised, 1.0), token_steps), bias)
