"""The `onnx-cuda` and `tensorrt` targets: one padded graph, with attention in the form that each runtime fuses."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from taskzoo import Candidate, InputError, Network, TargetRequest, needs_extra
from taskzoo.bundle import LAYOUT

with needs_extra("export", "Exporting"):
    import onnx_ir as ir

    from taskzoo_export.graph import input_of, save
    from taskzoo_export.standard.builder import StandardGraph
    from taskzoo_export.standard.half import HALF
    from taskzoo_export.standard.past import read_from_pool
    from taskzoo_export.standard.spelling import finish, spell_out, split_heads, width_of


class _GpuTarget(ABC):
    device = "cuda"
    automatic = ("fp16",)
    half_norms = False

    def __init__(self, request: TargetRequest) -> None:
        self._request = request
        self._graph = StandardGraph(request, self.half_norms)

    @abstractmethod
    def _shape_attention(self, graph: ir.Graph) -> None: ...

    def candidates(self, precision: str) -> Iterator[Candidate]:
        for variant in self._graph.variants(precision):
            graph = variant.model.graph
            while len(graph.outputs) > 1:
                graph.outputs.pop()
            assert graph.outputs[0].shape is not None
            graph.outputs[0].shape = ir.Shape(["outputs", *graph.outputs[0].shape[1:]])
            if self._request.network.causal:
                read_from_pool(graph)
            self._shape_attention(graph)
            finish(variant.model)
            yield Candidate(precision, variant.detail, partial(self._write, variant.model), variant.measures)

    def _write(self, model: ir.Model, folder: Path) -> None:
        def described(values: Sequence[ir.Value]) -> dict[str | None, object]:
            return {
                x.name: {
                    "dtype": x.dtype.numpy().name,
                    "shape": [y if isinstance(y, int) else y.value for y in x.shape],
                }
                for x in values
                if x.dtype is not None and x.shape is not None
            }

        layout = {
            "inputs": described(model.graph.inputs),
            "outputs": described(model.graph.outputs),
            "max_length": self._request.max_length,
            "max_batch": self._request.max_batch,
            "table_sizes": _table_sizes(self._request.network),
        }
        save(model, folder)
        (folder / LAYOUT).write_text(json.dumps(layout, indent=1), "utf-8")


class CudaTarget(_GpuTarget):
    engine = "onnxruntime-cuda"
    half_norms = True
    """Each cast is a kernel of its own here, and the norms' kernels sum in fp32 whatever they read."""

    def __init__(self, request: TargetRequest) -> None:
        if request.precision == "int8":
            raise InputError("ONNX Runtime has no fast int8 on CUDA. Use --precision fp16, or --target tensorrt.")
        super().__init__(request)

    def _shape_attention(self, graph: ir.Graph) -> None:
        """The CUDA provider's fused kernels take it as it is traced, with no transposes."""


class TensorRtTarget(_GpuTarget):
    engine = "tensorrt"
    usual_length = 2048
    """An engine reserves memory for its longest input."""

    def _shape_attention(self, graph: ir.Graph) -> None:
        split_heads(graph)
        spell_out(graph, lambda node: node.op_type == "Attention" and not _fusable(node))


def _fusable(attention: ir.Node) -> bool:
    sizes = {width_of(input_of(attention, index)) for index in range(3)}
    plain = not attention.attributes.get_float("softcap") and len(sizes) == 1
    return plain and input_of(attention).dtype == HALF and 16 <= max(sizes) <= 256 and max(sizes) % 8 == 0


def _table_sizes(network: Network) -> dict[str, int]:
    """A GPU reads zeros, or worse, past a table's end, so the runner checks ids against these."""
    types = getattr(network.backbone.config, "type_vocab_size", 0) if network.token_types else 0
    words = network.backbone.get_input_embeddings().weight.shape[0]
    return {"input_ids": words, **({"token_type_ids": types} if types else {})}
