"""Finding the folder that a MODEL argument names."""

import json
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from taskzoo.errors import ModelError, OutputError

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "[0-9]*_*/pytorch_model.bin"]
_OTHER_RUNTIMES = ["onnx/*", "openvino/*", "coreml/*"]


@dataclass(frozen=True)
class Source:
    """A checkpoint on disk."""

    name: str
    """Its hub id, or its folder's name."""
    folder: Path
    revision: str | None = None

    def json(self, name: str) -> Any:
        """The content of one of its JSON files, or None if it has no such file."""
        path = self.folder / name
        try:
            return json.loads(path.read_bytes()) if path.is_file() else None
        except ValueError as error:
            raise ModelError(f"{path} is not valid JSON ({error}). Download or save the model again.") from None

    @cached_property
    def architecture(self) -> str:
        """The transformers class that saved it, such as BertForMaskedLM; empty if it does not say."""
        return str(((self.json("config.json") or {}).get("architectures") or [""])[0])


def find_source(model: str | os.PathLike[str]) -> Source:
    """A local folder as it is; anything else from the Hugging Face Hub or its cache."""
    path = Path(model).expanduser()
    if path.is_dir():
        if not ((path / "config.json").is_file() or (path / "modules.json").is_file()):
            raise ModelError(
                f"{path} is not a model: it has no taskzoo.json, config.json or modules.json. "
                "Name the folder of a bundle or a checkpoint, or a hub id."
            )
        return Source(path.resolve().name, path)
    if path.exists():
        raise ModelError(f"{path} is a file. Name the model's folder.")
    name = os.fspath(model)
    if not isinstance(model, str) or name.startswith((".", "/", "~")) or name.endswith("/") or name.count("/") > 1:
        raise ModelError(f"There is no folder {name}. Name a bundle's or a checkpoint's folder, or a hub id.")
    folder = _download(name)
    return Source(name, folder, folder.name)


def _download(repo_id: str) -> Path:
    from huggingface_hub import snapshot_download

    def fetch(weights: str) -> Path:
        wanted = [*_SMALL_FILES, weights]
        return Path(snapshot_download(repo_id, allow_patterns=wanted, ignore_patterns=_OTHER_RUNTIMES))

    try:
        folder = fetch("*.safetensors")
        return folder if any(folder.glob("*.safetensors")) else fetch("pytorch_model*.bin")
    except Exception as error:  # the Hub's client raises its HTTP library's errors as they are
        if isinstance(error, OSError) and error.strerror and error.filename:
            raise OutputError(f"Cannot store {repo_id} at {error.filename}: {error.strerror}.") from error
        cause = str(error).strip().partition("\n")[0]
        raise ModelError(
            f"'{repo_id}' is not a folder here, and the Hugging Face Hub did not give it ({cause}). "
            "Check the name and the network; for a private model, set HF_TOKEN."
        ) from error
