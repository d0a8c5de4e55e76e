"""Precision for a decoder, whose step is one row for each sequence.

Such a step is bound by the bytes of weights that it reads and by its count of nodes, not by arithmetic. So choices
are priced in those terms, and smoothing is folded into the operator before wherever that is exact.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import onnx_ir as ir
from torch import Tensor, nn

from taskzoo import Floats
from taskzoo_export.graph import RUNTIME_DOMAIN, Builder, constant_of, input_of, producer, replace, tied_lookup
from taskzoo_export.lower import lower, quantise
from taskzoo_export.passes import PRODUCT, Product, tidy
from taskzoo_export.plan import GELU_FLOOR, Choice, Scheme, Schemes

_NODE_BYTES = 50_000
"""A small node takes about 2.5 us, in which this many bytes of weights could be read."""
_NORMS = ("LayerNormalization", "RMSNormalization")


@contextmanager
def weighing_by_kl(head: nn.Module) -> Iterator[None]:
    """Shapes calibration's random gradients by the Fisher information, so that importance measures KL."""

    def watch(_: nn.Module, __: object, logits: Tensor) -> Tensor:
        chances = logits.detach().softmax(-1)

        def shape(noise: Tensor) -> Tensor:
            weighted = chances.sqrt() * noise
            return weighted - chances * weighted.sum(-1, keepdim=True)

        logits = logits.view_as(logits)
        logits.register_hook(shape)
        return logits

    with head.register_forward_hook(watch):
        yield


def priced(template: ir.Model, products: Sequence[Product], options: Sequence[Sequence[Choice]]) -> list[list[Choice]]:
    """Each product's choices, with what they add to a step, in bytes."""
    inputs = {node.attributes["index"].as_int(): input_of(node) for node in template.graph if node.op_type == PRODUCT}

    def cost(index: int, scheme: Scheme | None) -> float:
        if scheme is None:
            return 3 * products[index].weight.size
        x, biased = inputs[index], products[index].bias is not None or scheme.shift is not None
        nodes = (scheme.shift is not None and not _takes_shift(x)) + (scheme.smoothing is not None and not _source(x))
        return _NODE_BYTES * (nodes + (0 if scheme.step else 4 + biased))

    return [[dataclasses.replace(x, cost=cost(n, x.scheme)) for x in each] for n, each in enumerate(options)]


def lower_decoder(
    template: ir.Model,
    products: Sequence[Product],
    precision: str,
    schemes: Schemes = (),
) -> ir.Model:
    """As `lower`. A head that shares its weights with the embedding table shares them here too."""
    model, products = template.clone(), list(products)
    # Last first, since a product's smoothing may be folded into the columns of an earlier one.
    for node in reversed([node for node in model.graph if node.op_type == PRODUCT]):
        index = node.attributes["index"].as_int()
        build, lookup = Builder(node), tied_lookup(model.graph, products[index].weight)
        if schemes and (scheme := schemes[index]):
            replace(node.outputs[0], _in_int8(build, input_of(node), products, index, *scheme, lookup))
        elif lookup is not None:
            replace(node.outputs[0], _tied_floats(build, input_of(node), products[index], lookup, precision))
    tidy(model)
    return lower(model, products, precision)


def _tied_floats(build: Builder, x: ir.Value, product: Product, lookup: ir.Node, precision: str) -> ir.Value:
    early = Builder(lookup)
    table = early.constant(product.weight.T.astype(np.float16 if precision == "fp16" else np.float32, copy=False))
    # With an axis named from the end, `lower` leaves this table as it is.
    replace(lookup.outputs[0], early("Cast", early("Gather", table, lookup.inputs[1], axis=-2), to=ir.DataType.FLOAT))
    return build(
        "Gemm", x, build("Cast", table, to=ir.DataType.FLOAT) if precision == "fp16" else table, product.bias, transB=1
    )


def _in_int8(
    build: Builder,
    x: ir.Value,
    products: list[Product],
    index: int,
    scheme: Scheme,
    mean: Tensor,
    lookup: ir.Node | None,
) -> ir.Value:
    product = products[index]
    # With a scale per token a bias is a node of its own, which correcting the weights' mean error does not earn.
    biased = scheme.step is not None or product.bias is not None or scheme.shift is not None
    integers, steps, bias = quantise(product, scheme, mean)
    factors = None if scheme.smoothing is None else (1 / scheme.smoothing).numpy()
    if lookup is None:
        weights = build.constant(integers)
    else:
        early, ids = Builder(lookup), lookup.inputs[1]
        table = early.constant(integers.T)
        rows = early("Cast", early("Gather", table, ids), to=ir.DataType.FLOAT)
        rows = early("Mul", rows, early("Gather", steps[:, None], ids))
        replace(lookup.outputs[0], rows if factors is None else early("Mul", rows, factors))
        weights = build("Transpose", table)  # done once, as the runtime loads

    if factors is not None:
        x = _scaled(build, x, factors, products)
    if scheme.shift is not None:
        shift = scheme.shift.numpy() * (1 if factors is None else factors)
        if norm := _takes_shift(x):
            norm.replace_input_with(2, build.constant(_constant(norm, 2) - shift))
        else:
            x = build("Sub", x, shift)

    def multiply(y: ir.Value, step: float, scale: ir.Value | np.float32, columns: Floats, *then: Floats) -> ir.Value:
        zero = np.uint8(scheme.zero_point)
        inputs = (build("QuantizeLinear", y, np.float32(step), zero), weights, scale, columns, zero, None, *then)
        return build("MatMulIntegerToFloat", *inputs, domain=RUNTIME_DOMAIN)

    if scheme.step is not None:
        return multiply(x, scheme.step, np.float32(scheme.step), steps, bias)
    last, levels = np.array([-1]), 255 - scheme.zero_point
    if product.fed_by == "Gelu":
        least = GELU_FLOOR * (1 if factors is None else float(factors.max())) / scheme.zero_point * levels
        top = build("Clip", build("ReduceMax", x, last), np.float32(least))
    else:
        # A row of zeros divides to NaN, which becomes some integer and is then multiplied by 0.
        top = build("ReduceMax", build("Abs", x), last)
    output = multiply(build("Div", x, top), 1 / levels, top, steps / np.float32(levels))
    return build("Add", output, bias) if biased else output


def _takes_shift(x: ir.Value) -> ir.Node | None:
    """The norm that makes `x` for one reader, if it has a bias."""
    norm = producer(x, "LayerNormalization")
    return norm if norm and len(norm.inputs) > 2 and constant_of(norm.inputs[2]) is not None and _source(x) else None


def _source(x: ir.Value) -> ir.Value | None:
    """The output of a norm, or part of a product's, whose columns scale those of `x` and nothing else."""
    node = x.producer()
    if node is None or len(x.uses()) > 1:
        return None
    if node.op_type == "Mul":
        sides = (each for each in node.inputs if each is not None and each.shape == x.shape)
        return next(filter(None, map(_source, sides)), None)
    if node.op_type in _NORMS:
        return x if all(constant_of(each) is not None for each in node.inputs[1:]) else None
    whole = node.inputs[0] if node.op_type == "Split" and node.attributes.get_int("axis") == -1 else None
    return x if whole is not None and producer(whole, PRODUCT) and len(whole.uses()) == 1 else None


def _scaled(build: Builder, x: ir.Value, factors: Floats, products: list[Product]) -> ir.Value:
    source = _source(x)
    if source is None or (node := source.producer()) is None:
        return build("Mul", x, factors)
    if node.op_type in _NORMS:
        for index in range(1, len(node.inputs)):
            node.replace_input_with(index, build.constant(_constant(node, index) * factors))
        return x
    earlier = producer(node.inputs[0], PRODUCT)
    assert earlier is not None
    number = earlier.attributes["index"].as_int()
    widths, product = _constant(node, 1), products[number]
    columns = np.concatenate(
        [factors if each is source else np.ones(n, np.float32) for each, n in zip(node.outputs, widths, strict=True)]
    )
    bias = None if product.bias is None else product.bias * columns
    products[number] = dataclasses.replace(product, weight=product.weight * columns, bias=bias)
    return x


def _constant(node: ir.Node, index: int) -> Floats:
    array = constant_of(node.inputs[index])
    assert array is not None
    return array
