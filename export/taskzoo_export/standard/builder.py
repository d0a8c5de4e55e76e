"""One trace of a network, and its graph in each precision."""

import dataclasses
import logging
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import onnx_ir as ir
from torch import Tensor

from taskzoo import Floats, InputError, Measure, TargetRequest
from taskzoo_export.calibrate import measure_products
from taskzoo_export.graph import Builder, input_of, replace, tied_lookup
from taskzoo_export.lower import quantise
from taskzoo_export.passes import PRODUCT, Product, simplify, tidy
from taskzoo_export.plan import Scheme, Schemes, int8_plans, symmetric_choices
from taskzoo_export.shrink.compact import compacted
from taskzoo_export.standard import half, overflow
from taskzoo_export.standard.past import mask_causally
from taskzoo_export.trace import trace

log = logging.getLogger("taskzoo")


@dataclasses.dataclass(frozen=True)
class Variant:
    model: ir.Model
    """It takes what `trace` does, and `attention_mask`. Its inputs and outputs are never in fp16."""
    detail: str = ""
    measures: Sequence[Measure] = ()


class StandardGraph:
    def __init__(self, request: TargetRequest, half_norms: bool = False) -> None:
        """With `half_norms`, a norm may read and write fp16. Its statistics are in fp32 either way."""
        if request.precision == "int8" and request.network.causal:
            raise InputError("This target has no int8 for a decoder. Use --precision fp16, or --target onnx.")
        request = dataclasses.replace(request, network=compacted(request.network))
        self._request, self._half_norms = request, half_norms
        self._template = trace(request.network, request.max_length, padded=True)
        self._products = simplify(self._template)
        if request.network.causal:
            mask_causally(self._template.graph)
        tidy(self._template)

    def variants(self, precision: str) -> Iterator[Variant]:
        """Fastest first. Each is a copy, which the caller may change."""
        if precision == "fp32":
            yield Variant(self._lowered())
        elif precision == "fp16":
            yield from self._in_half()
        else:
            yield from self._in_int8()

    def _in_half(self) -> Iterator[Variant]:
        first = self._halved(self._lowered(), spare=False)
        yield first
        if not first.measures[0].passed:
            yield self._halved(self._lowered(), spare=True)

    def _in_int8(self) -> Iterator[Variant]:
        """What is not in int8 is in fp16."""
        log.info("Calibrating")
        found = measure_products(self._request, self._products)
        options = list(map(symmetric_choices, self._products, found))
        for schemes in int8_plans(self._products, found, options):
            variant = self._halved(self._lowered(schemes), spare=True)
            count = sum(each is not None for each in schemes)
            yield Variant(variant.model, f"({count} of {len(schemes)} products)", variant.measures)

    @cached_property
    def _peaks(self) -> dict[str, float]:
        """A value has the same name in every precision, so the exact graph's serve for all."""
        log.info("Looking for values too large for fp16")
        request = self._request
        return overflow.peaks(self._lowered(), request.network.axis, request.rehearse or request.calibrate)

    def _halved(self, model: ir.Model, spare: bool) -> Variant:
        """With `spare`, what would overflow stays in fp32."""
        plan, detail = half.plan(model.graph, self._half_norms), ""
        if spare and (too_large := overflow.too_large(self._peaks, plan)):
            plan = half.plan(model.graph, self._half_norms, too_large)
            detail = f"(large values in fp32: {len(too_large)})"
        measure = overflow.largest(self._peaks, plan)
        half.convert(model, plan)
        return Variant(model, detail, [measure])

    def _lowered(self, schemes: Schemes = ()) -> ir.Model:
        model = self._template.clone()
        for node in [node for node in model.graph if node.op_type == PRODUCT]:
            index, build = node.attributes["index"].as_int(), Builder(node)
            if schemes and (scheme := schemes[index]):
                output, bias = _quantised(build, input_of(node), self._products[index], *scheme)
            else:
                output, bias = _exact(build, input_of(node), self._products[index])
            if bias is not None:
                output.name = f"product_{index}_unbiased"
                output = build("Add", output, bias)
            output.name = f"product_{index}"
            replace(node.outputs[0], output)
        tidy(model)
        half.fill_types(model.graph)
        return model


def _exact(build: Builder, x: ir.Value, product: Product) -> tuple[ir.Value, Floats | None]:
    """`x @ weight`, and the bias. A head that shares its weights with the embedding table shares them here too."""
    assert x.graph is not None
    if x.shape is not None and len(x.shape) == 2 and (lookup := tied_lookup(x.graph, product.weight)):
        return build("Gemm", x, lookup.inputs[0], transB=1), product.bias
    return build("MatMul", x, product.weight), product.bias


def _quantised(
    build: Builder, x: ir.Value, product: Product, scheme: Scheme, mean: Tensor
) -> tuple[ir.Value, Floats | None]:
    """The Q/DQ pairs that a runtime fuses into one int8 product. Their scales stay in fp32."""
    weights, steps, bias = quantise(product, scheme, mean)
    if scheme.shift is not None:
        x = build("Sub", x, scheme.shift.numpy())
    if scheme.smoothing is not None:
        x = build("Mul", x, (1 / scheme.smoothing).numpy())
    scale = (build.constant(np.float32(scheme.step)), build.constant(np.int8(0)))
    x = build("DequantizeLinear", build("QuantizeLinear", x, *scale), *scale)
    weight = build("DequantizeLinear", weights, steps, np.zeros(len(steps), np.int8), axis=1)
    return build("MatMul", x, weight), bias
