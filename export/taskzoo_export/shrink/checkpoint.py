"""Writes the original's folder again with other layers. Tokenizer, head and pooling stay as they are."""

import json
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from taskzoo import ModelError, Source
from taskzoo.pretrained import loading
from taskzoo_export.shrink.anatomy import Anatomy
from taskzoo_export.shrink.student import Student

_COPIED = re.compile(
    r".*(config|tokenizer|vocab|merges|tokens|modules).*\.(json|txt)|.*\.(model|jinja|py)|LICEN.*|NOTICE.*"
)
_WEIGHTS = ("model.safetensors", "model-*-of-*.safetensors", "pytorch_model.bin", "pytorch_model-*-of-*.bin")


class Rewriter:
    def __init__(self, source: Source, anatomy: Anatomy) -> None:
        self._source, self._anatomy = source, anatomy
        # sentence-transformers keeps each module in a folder, the transformer's first.
        self._inner, *self._modules = [each["path"] for each in source.modules or [{"path": ""}]]
        folder = source.folder / self._inner
        files = next((paths for pattern in _WEIGHTS if (paths := sorted(folder.glob(pattern)))), [])
        stored: dict[str, Tensor] = {}
        for path in files:
            stored |= load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
        layer = re.compile(rf"((?:.+\.)?{re.escape(anatomy.path)})\.\d+\.")
        prefixes = {found[1]: each.dtype for name, each in stored.items() if (found := layer.match(name))}
        if len(prefixes) != 1 or (folder / "adapter_config.json").exists():
            raise ModelError(
                f"The files of {source.name} do not hold its layers as {anatomy.path}.N, so they cannot be replaced. "
                "Merge any adapter, and save the model again with transformers."
            )
        ((self._prefix, self._dtype),) = prefixes.items()
        # Copies, since safetensors refuses tensors that are tied to one another.
        self._others = {name: x.contiguous().clone() for name, x in stored.items() if not layer.match(name)}
        self.original_bytes = sum(path.stat().st_size for path in files)

    def write(self, folder: Path, student: Student, entries: Mapping[str, Mapping[str, Any]]) -> int:
        """Returns the size of the weights. `entries` are set in JSON files, by name."""
        for part in dict.fromkeys(["", self._inner, *self._modules]):
            (folder / part).mkdir(parents=True, exist_ok=True)
            for path in (self._source.folder / part).glob("*"):
                if path.is_file() and (part not in ("", self._inner) or _COPIED.fullmatch(path.name)):
                    shutil.copyfile(path, folder / part / path.name)
        for name, changes in {f"./{self._inner}/config.json": self._anatomy.changes(student.shape), **entries}.items():
            content = {**self._source.mapping(name), **changes}
            (folder / name).write_text(json.dumps(content, indent=2), "utf-8")
        stored = self._anatomy.stored(student.shape, list(student.layers))
        layers = {f"{self._prefix}.{name}": each.to("cpu", self._dtype) for name, each in stored.items()}
        weights: Path = folder / self._inner / _WEIGHTS[0]
        with loading(self._source, saving=True):
            save_file(self._others | layers, weights, {"format": "pt"})
        return weights.stat().st_size
