"""Finding the folder that a MODEL argument names."""

import json
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path
from typing import Any

from taskzoo.errors import ModelError, OutputError
from taskzoo.untrusted import fits, stays_inside
from taskzoo.zoo import ZooModel

log = logging.getLogger("taskzoo")

WEIGHT_FILES = ("*.safetensors", "pytorch_model*.bin")
"""Patterns, the better first."""
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "[0-9]*_*/pytorch_model.bin"]
_OTHER_RUNTIMES = ["onnx/*", "openvino/*", "coreml/*"]
_OPTIMUM_GRAPH = ["model.onnx*", "onnx/model.onnx*"]
_trusting = ContextVar("trusting", default=False)


@dataclass(frozen=True)
class Source:
    """A checkpoint on disk."""

    name: str
    """Its hub id, or its folder's name."""
    folder: Path
    revision: str | None = None
    task: str | None = field(default=None, compare=False)
    """The task in whose zoo it was named, if it was named by a short name."""
    supplied: Mapping[str, Any] = field(default_factory=dict, compare=False)
    """What its files lack and its entry in the zoo supplies, such as prompts."""
    trust_remote_code: bool = field(default=False, compare=False)
    """Whether the user lets the code that comes with it run."""

    def json(self, name: str) -> Any:
        """The content of one of its JSON files, or None if it has no such file."""
        path = self.folder / name
        try:
            return json.loads(path.read_bytes()) if path.is_file() else None
        except (OSError, ValueError, RecursionError) as error:
            raise self._damaged(name, f"cannot be read as JSON ({error})") from None

    def mapping(self, name: str) -> Mapping[str, Any]:
        """The object in one of its JSON files; empty if it has no such file."""
        content = self.json(name)
        if not isinstance(content, dict | None):
            raise self._damaged(name, "holds no JSON object")
        return content or {}

    @cached_property
    def config(self) -> Mapping[str, Any]:
        """Its config.json; empty if it has none."""
        return self.mapping("config.json")

    @cached_property
    def modules(self) -> Sequence[Mapping[str, Any]]:
        """What its modules.json lists for sentence-transformers: each one's `type`, and its `path` inside `folder`."""
        modules = self.json("modules.json") or []
        if not fits(modules, [{"type": str, "path": str}]):
            raise self._damaged("modules.json", "is not a list of modules, each with a type and a path")
        if outside := [each["path"] for each in modules if not stays_inside(each["path"])]:
            raise self._damaged("modules.json", f"names {outside[0]!r}, which is outside the model's folder")
        return list(modules)

    @property
    def architecture(self) -> str:
        """The transformers class that saved it, such as BertForMaskedLM; empty if it does not say."""
        names = self.config.get("architectures") or [""]
        if not fits(names, [str]):
            raise self._damaged("config.json", "has 'architectures' that are not a list of names")
        return str(names[0])

    def _damaged(self, name: str, fault: str) -> ModelError:
        return ModelError(f"{self.folder / name} {fault}. Download or save the model again.")


@contextmanager
def trust_remote_code() -> Iterator[None]:
    """Let the Python files that come with a checkpoint run, for the models opened inside this block."""
    token = _trusting.set(True)
    try:
        yield
    finally:
        _trusting.reset(token)


def find_source(model: str | os.PathLike[str]) -> Source:
    """A local folder as it is; a short name or a hub id from the Hugging Face Hub or its cache."""
    path = Path(model).expanduser()
    if path.is_dir():
        if not ((path / "config.json").is_file() or (path / "modules.json").is_file()):
            raise ModelError(
                f"{path} is not a model: it has no taskzoo.json, config.json or modules.json. "
                "Name the folder of a bundle or a checkpoint, or a hub id."
            )
        return Source(path.resolve().name, path, trust_remote_code=_trusting.get())
    if path.exists():
        raise ModelError(f"{path} is a file. Name the model's folder.")
    name = os.fspath(model)
    if not isinstance(model, str) or name.startswith((".", "/", "~")) or name.endswith("/") or name.count("/") > 1:
        raise ModelError(f"There is no folder {name}. Name a bundle's or a checkpoint's folder, or a hub id.")
    return _from_hub(name)


def hub_id_of(name: str) -> str:
    """What a short name stands for. Any other name is returned as it is."""
    return _look_up(name, _zoo())[0]


def _zoo() -> list[tuple[str, ZooModel]]:
    from taskzoo.host import Host  # which needs Source

    return Host().zoo()


def _look_up(name: str, zoo: list[tuple[str, ZooModel]]) -> tuple[str, list[tuple[str, ZooModel]]]:
    """The hub id, and each task that lists the model with its entry."""
    listed = [(task, each) for task, each in zoo if name.casefold() in (each.name, each.hub_id.casefold())]
    if len({each.hub_id for _, each in listed}) > 1:
        meanings = " and ".join(f"{each.hub_id} ({task})" for task, each in listed)
        raise ModelError(f"The short name '{name}' stands for both {meanings}. Use the hub id.")
    return listed[0][1].hub_id if listed else name, listed


def _from_hub(name: str) -> Source:
    zoo = _zoo()
    hub_id, listed = _look_up(name, zoo)
    if short := bool(listed) and "/" not in name:
        log.info("%s is the zoo's name for %s", name, hub_id)
    try:
        folder = _download(hub_id)
    except ModelError as error:
        if listed or "/" in name:
            raise
        close = get_close_matches(name.casefold(), [each.name for _, each in zoo], 1)
        hint = f"Did you mean {close[0]}? " if close else ""
        raise ModelError(f"{error} {hint}`taskzoo models` lists the short names.") from error
    return Source(
        hub_id,
        folder,
        folder.name,
        task=listed[0][0] if short and len(listed) == 1 else None,
        supplied={key: value for _, each in listed for key, value in each.supplies.items()},
        trust_remote_code=_trusting.get(),
    )


def _download(repo_id: str) -> Path:
    from huggingface_hub import snapshot_download

    small = [*_SMALL_FILES, *(["*.py"] if _trusting.get() else [])]
    try:
        for weights in WEIGHT_FILES:
            folder = Path(snapshot_download(repo_id, allow_patterns=[*small, weights], ignore_patterns=_OTHER_RUNTIMES))
            if any(folder.glob(weights)):
                return folder
        return Path(snapshot_download(repo_id, allow_patterns=_OPTIMUM_GRAPH))
    except Exception as error:  # the Hub's client raises its HTTP library's errors as they are
        if isinstance(error, OSError) and error.strerror and error.filename:
            raise OutputError(f"Cannot store {repo_id} at {error.filename}: {error.strerror}.") from error
        cause = str(error).strip().partition("\n")[0]
        raise ModelError(
            f"'{repo_id}' is not a folder here, and the Hugging Face Hub did not give it ({cause}). "
            "Check the name and the network; for a private model, set HF_TOKEN."
        ) from error
