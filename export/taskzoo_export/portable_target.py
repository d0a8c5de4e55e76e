"""The `onnx-portable` target: standard operators only, with the inputs, outputs and files that Optimum expects."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from taskzoo import Candidate, TargetRequest, needs_extra
from taskzoo.bundle import GRAPH

with needs_extra("export", "Exporting"):
    import numpy as np
    import onnx
    import onnx_ir as ir

    from taskzoo.heads import Head
    from taskzoo_export.graph import Builder, save
    from taskzoo_export.optimum_files import write_optimum_files
    from taskzoo_export.standard.builder import StandardGraph
    from taskzoo_export.standard.past import pass_past_through
    from taskzoo_export.standard.spelling import finish, spell_out, split_heads

OPSET = 18
"""Old enough for most runtimes. A model with an operator that cannot be spelt in it keeps the trace's."""
_IR_VERSION = 8
_AXES = {
    "items": "batch_size",
    "tokens": "sequence_length",
    "past": "past_sequence_length",
    "total": "past_sequence_length + sequence_length",
}


class PortableTarget:
    engine = "onnxruntime-portable"
    automatic = ()
    """Which precision is faster depends on the runtime that the graph is carried to."""

    def __init__(self, request: TargetRequest) -> None:
        self._request, self._graph = request, StandardGraph(request)
        head = request.network.head
        self._stock_class = type(head.model).__name__ if isinstance(head, Head) else ""

    def candidates(self, precision: str) -> Iterator[Candidate]:
        for variant in self._graph.variants(precision):
            model = variant.model
            split_heads(model.graph)
            if self._request.network.causal:
                pass_past_through(model.graph)
            spell_out(model.graph, lambda node: True)
            self._lay_out(model.graph)
            finish(model, _AXES)
            yield Candidate(precision, variant.detail, partial(self._write, model), variant.measures)

    def _lay_out(self, graph: ir.Graph) -> None:
        """Optimum gives no positions, so a head that reads chosen tokens reads all, or a classifier's the first."""
        network, first, last = self._request.network, Builder(graph[0]), Builder(graph)
        inputs, output = {each.name: each for each in graph.inputs}, graph.outputs[0]
        per_item = network.axis == "item" or self._stock_class.endswith("ForSequenceClassification")
        size = first("Shape", inputs["input_ids"])
        if network.axis == "position":
            items, tokens = (first("Gather", size, np.int64(axis)) for axis in range(2))
            chosen = first("Range", np.int64(0), first("Mul", items, tokens), tokens if per_item else np.int64(1))
            inputs["positions"].replace_all_uses_with(chosen)
        for name in network.extras:
            _make_optional(inputs[name], size, first)

        assert output.shape is not None
        rest, named = list(output.shape[1:]), {"output": output}
        output.name = "head_output"
        if not per_item:
            named["output"] = last("Reshape", output, last("Concat", size, np.array(rest, np.int64), axis=0))
        if self._stock_class.endswith("ForQuestionAnswering"):
            both, rest = named.pop("output"), []
            named = {f"{x}_logits": last("Gather", both, np.int64(n), axis=-1) for n, x in enumerate(("start", "end"))}
        elif self._stock_class or network.causal:
            named = {"logits": named["output"]}
        others = [] if network.axis == "item" and self._stock_class else list(graph.outputs[1:])
        for hidden in others if network.axis == "item" else ():
            assert hidden.shape is not None
            hidden.shape = ir.Shape(["items", "tokens", hidden.shape[-1]])
        for name, value in named.items():
            value.name, value.type = name, output.type
            value.shape = ir.Shape(["items", *([] if per_item else ["tokens"]), *rest])
        graph.outputs.clear()
        # Other tools take an encoder's first output for its hidden states.
        graph.outputs.extend([*others, *named.values()] if network.axis == "item" else [*named.values(), *others])

    def _write(self, model: ir.Model, folder: Path) -> None:
        traced = model.opset_imports[""], model.ir_version
        try:
            _save_checked(model, folder, OPSET, _IR_VERSION)
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
            _save_checked(model, folder, *traced)
        if source := self._request.source:
            write_optimum_files(source, self._request.max_length, folder)


def _save_checked(model: ir.Model, folder: Path, opset: int, ir_version: int) -> None:
    model.opset_imports.clear()
    model.opset_imports[""], model.ir_version = opset, ir_version
    save(model, folder)
    onnx.checker.check_model(folder / GRAPH, full_check=True)


def _make_optional(extra: ir.Value, size: ir.Value, build: Builder) -> None:
    """Optimum cannot give a head's further input, so it is 1 for every token unless it is given."""
    readers = list(extra.uses())
    whole = build("Expand", extra, size)
    for node, index in readers:
        node.replace_input_with(index, whole)
    extra.shape = ir.Shape([f"{extra.name}_items", f"{extra.name}_tokens"])
    extra.const_value = ir.tensor(np.ones((1, 1), np.int64), name=extra.name)
    assert extra.graph is not None
    extra.graph.register_initializer(extra)
