"""Encoders that Optimum exported: an ONNX graph beside a transformers config, with no weights for PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from taskzoo.errors import ModelError
from taskzoo.rows import Axis, Floats, Rows
from taskzoo.source import WEIGHT_FILES, Source
from taskzoo.untrusted import WRONG_FORM

if TYPE_CHECKING:
    from taskzoo.engine import Engine
    from taskzoo.host import Host, Plugin
    from taskzoo.text import TextEncoder

ENGINE = "onnxruntime-portable"
_GRAPHS = ("model.onnx", "onnx/model.onnx")
_COUNTING_FROM_PADDING = ("roberta", "xlm-roberta", "camembert", "mpnet")
"""Their position ids begin after the padding id, which only their code says."""


@dataclass(frozen=True)
class Adoption:
    """What a task makes of such a model's files. `Task.adopt` gives it, without PyTorch."""

    axis: Axis
    """Of the graph's `logits`, or else of its hidden states."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """As `Export.settings`."""
    usual_length: int | None = None
    head: Callable[[Floats, Rows], Floats] | None = None
    """The rest of the network, where the graph stops short of it: from its output to the pipeline's."""


def graph_of(source: Source) -> Path | None:
    """The ONNX graph of a model that has nothing else to run."""
    if any(any(source.folder.glob(weights)) for weights in WEIGHT_FILES):
        return None
    usual = next((path for name in _GRAPHS if (path := source.folder / name).is_file()), None)
    graphs = [usual] if usual else sorted(path for path in source.folder.glob("*.onnx") if path.is_file())
    if len(graphs) > 1:
        names = ", ".join(path.name for path in graphs)
        raise ModelError(f"{source.name} has several graphs ({names}). Rename the one to run to {_GRAPHS[0]}.")
    return graphs[0] if graphs else None


def labels_in(config: Mapping[str, Any]) -> list[str]:
    """The name of each of a classifier's outputs. transformers leaves its default two out of a config.json."""
    names = config.get("id2label") or {0: "LABEL_0", 1: "LABEL_1"}
    return [str(names[key]) for key in sorted(names, key=int)]


def adopt(
    host: Host, plugin: Plugin, source: Source, device: str, threads: int, max_length: int | None
) -> tuple[Engine, TextEncoder, Mapping[str, Any]]:
    """The engine, encoder and settings of a source that has a `graph_of`."""
    from taskzoo.engine import EngineRequest
    from taskzoo.model import length_limit
    from taskzoo.text import TextEncoder

    graph, tokenizer = graph_of(source), source.folder / "tokenizer.json"
    assert graph is not None
    if plugin.task.adopt is None:
        raise ModelError(
            f"{source.name} has only ONNX files, and the task '{plugin.name}' does not run another exporter's. "
            "Name the checkpoint that it was made from."
        )
    if not tokenizer.is_file():
        raise ModelError(f"{source.name} has no {tokenizer.name}. Save its fast tokenizer into the same folder.")
    try:
        adoption: Adoption = plugin.task.adopt(source)
        most, tokenizer_json = _position_limit(source), tokenizer.read_text("utf-8-sig")
    except (OSError, *WRONG_FORM) as error:
        raise ModelError(
            f"The JSON files of {source.name} are not as transformers writes them ({type(error).__name__}: {error}). "
            "Download or export it again."
        ) from error
    limit = length_limit(max_length, most) if max_length else min(most, adoption.usual_length or most)
    engine: Engine = host.load("engine", ENGINE)(EngineRequest(graph, adoption.axis, limit, device, threads))
    if adoption.head is not None:
        engine = _Headed(engine, adoption.head)
    return engine, TextEncoder(tokenizer_json, limit), adoption.settings


def _position_limit(source: Source) -> int:
    config = source.config
    offset = (config.get("pad_token_id") or 1) + 1 if config.get("model_type") in _COUNTING_FROM_PADDING else 0
    return int(config.get("max_position_embeddings") or 512) - offset


@dataclass(frozen=True)
class _Headed:
    engine: Engine
    head: Callable[[Floats, Rows], Floats]

    def run(self, rows: Rows) -> Floats:
        return self.head(self.engine.run(rows), rows)
