"""The `onnx` target: a graph tuned for ONNX Runtime on the CPU."""

import logging
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

from taskzoo import Candidate, TargetRequest, needs_extra

with needs_extra("export", "Exporting"):
    import onnx_ir as ir

    from taskzoo_export.cache import add_cache
    from taskzoo_export.calibrate import measure_products
    from taskzoo_export.graph import save
    from taskzoo_export.lower import lower
    from taskzoo_export.passes import simplify
    from taskzoo_export.plan import choices, int8_plans
    from taskzoo_export.shrink.compact import compacted
    from taskzoo_export.stepwise import lower_decoder, priced, weighing_by_kl
    from taskzoo_export.trace import trace

log = logging.getLogger("taskzoo")


class OnnxTarget:
    engine = "onnxruntime"
    automatic = ("int8",)

    def __init__(self, request: TargetRequest) -> None:
        self._request = request = replace(request, network=compacted(request.network))
        self._template = trace(request.network, request.max_length)
        self._products = simplify(self._template)
        self._causal, self._lower = request.network.causal, lower
        if self._causal:
            add_cache(self._template, request.max_length)
            self.engine, self._lower = "onnxruntime-decoder", lower_decoder

    def candidates(self, precision: str) -> Iterator[Candidate]:
        if precision == "int8":
            yield from self._int8_candidates()
        else:
            yield _candidate(precision, "", self._lower(self._template, self._products, precision))

    def _int8_candidates(self) -> Iterator[Candidate]:
        log.info("Calibrating")
        products = self._products
        with weighing_by_kl(self._request.network.head) if self._causal else nullcontext():
            found = measure_products(self._request, products)
        options = list(map(choices, products, found))
        if self._causal:
            options = priced(self._template, products, options)
        for schemes in int8_plans(products, found, options):
            kinds = ["fp32" if not each else "fixed" if each[0].step else "per token" for each in schemes]
            detail = ", ".join(
                f"{kinds.count(kind)} {kind}" for kind in ("fixed", "per token", "fp32") if kind in kinds
            )
            yield _candidate("int8", f"(products: {detail})", self._lower(self._template, products, "int8", schemes))


def _candidate(precision: str, detail: str, model: ir.Model) -> Candidate:
    return Candidate(precision, detail, partial(save, model))
