"""Finds the values that would overflow in fp16.

Running the fp16 graph on a CPU does not show them, since ONNX Runtime keeps its intermediates in fp32 there. So the
fp32 graph is run with a watch on every value that fp16 would hold, attention's scores included.
"""

import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch

from taskzoo import (
    Axis,
    Batch,
    Engine,
    Floats,
    Ints,
    Measure,
    OutputError,
    Rows,
    assemble,
    equal_length_batches,
    needs_extra,
)
from taskzoo.bundle import GRAPH
from taskzoo_export.graph import Builder, save
from taskzoo_export.standard.half import FLOAT, LARGEST, Plan, scores_name
from taskzoo_export.standard.spelling import finish

_MAX_BATCH_TOKENS = 256


def peaks(model: ir.Model, axis: Axis, rehearse: Callable[[Engine], object]) -> dict[str, float]:
    """By name, the largest magnitude of each float that an fp32 graph computes. The watches are added to `model`."""
    graph, tops = model.graph, {}
    nodes = list(graph)
    for node, following in zip(nodes, [*nodes[1:], None], strict=True):
        build = Builder(following or graph)
        watched = {str(each.name): each for each in node.outputs if each.dtype == FLOAT and node.op_type != "Constant"}
        if node.op_type == "Attention":
            node.resize_outputs(4)
            node.outputs[3].name = scores_name(node)
            # Some kernels scale the scores only after they have summed them.
            watched[scores_name(node)] = build("Div", node.outputs[3], np.float32(node.attributes.get_float("scale")))
        for name, value in watched.items():
            tops[name] = build("Reshape", build("ReduceMax", build("Abs", value)), np.array([1]))
    joined = Builder(graph)("Concat", *tops.values(), axis=0)
    joined.name, joined.type, joined.shape = "peaks", ir.TensorType(FLOAT), ir.Shape([len(tops)])
    graph.outputs.append(joined)
    finish(model)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        try:
            save(model, Path(folder))
        except OSError as error:
            raise OutputError(
                f"Cannot write a copy of the graph into {folder}: {error.strerror or error}. Free some space there, "
                "or name another folder in TMPDIR."
            ) from error
        watcher = _Watcher(Path(folder), axis, len(tops))
        rehearse(watcher)
    return dict(zip(tops, watcher.peaks.tolist(), strict=True))


def too_large(found: dict[str, float], plan: Plan) -> frozenset[str]:
    return frozenset(name for name in plan.names if not found[name] <= LARGEST)


def largest(found: dict[str, float], plan: Plan) -> Measure:
    peak = float(np.max([0, *(found[name] for name in plan.names)]))
    return Measure("largest value in fp16", peak, LARGEST, ideal=0.0)


class _Watcher:
    def __init__(self, folder: Path, axis: Axis, count: int) -> None:
        with needs_extra("cpu", "Checking a graph for overflow"):
            import onnxruntime as ort

        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
        # The export has given PyTorch the user's --threads.
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
        # This is the graph's own order, in which each watch follows its value, so that no value is kept for long.
        options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
        self._session = ort.InferenceSession(folder / GRAPH, options, ["CPUExecutionProvider"])
        self._axis = axis
        self.peaks = np.zeros(count, np.float32)

    def run(self, rows: Rows) -> Floats:
        return assemble(rows, self._axis, map(self._run, equal_length_batches(rows, self._axis, _MAX_BATCH_TOKENS)))

    def _run(self, batch: Batch) -> tuple[Ints, Floats]:
        ones = np.ones_like(batch.feed["input_ids"])
        feed = {**batch.feed, "attention_mask": ones, "position_ids": ones.cumsum(1) - 1}
        output, found = self._session.run(
            ["output", "peaks"], {x.name: feed[x.name] for x in self._session.get_inputs()}
        )
        self.peaks = np.maximum(self.peaks, found)
        return batch.destination, output
