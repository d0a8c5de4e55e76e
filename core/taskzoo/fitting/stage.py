"""One training with nothing left to decide, and its settings as a recipe that repeats it."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from taskzoo.data import Data
from taskzoo.fitting.unfinished import MODEL_FILES
from taskzoo.options import describe

REFERENCE = "@"
COLUMNS = {"data": "columns", "eval_data": "eval_columns"}
"""The key that holds the columns of each kind of data."""


@dataclass(frozen=True, kw_only=True)
class Stage:
    name: str
    task: str
    base: str | None
    """None for a model from nothing."""
    data: Data
    eval_data: Data | None
    max_length: int | None
    options: Any

    def following(self, earlier: Mapping[str, Path]) -> "Stage":
        """With each "@NAME" replaced by the folder of that earlier stage."""
        folders = {REFERENCE + name: str(folder) for name, folder in earlier.items()}
        changed = {key: folders[x] for key, x in asdict(self.options).items() if isinstance(x, str) and x in folders}
        return replace(self, base=folders.get(str(self.base), self.base), options=replace(self.options, **changed))

    def settings(self) -> dict[str, Any]:
        """As a recipe's keys, with paths that hold wherever it is read."""
        values: dict[str, Any] = {"task": self.task, "base": self.base and absolute(self.base, Path.cwd())}
        for key, data in (("data", self.data), ("eval_data", self.eval_data)):
            values[key] = [absolute(source, Path.cwd()) for source in data.sources] if data else []
            values[COLUMNS[key]] = dict(data.columns) if data and data.columns else None
        values["max_length"] = self.max_length
        kind: type = type(self.options)
        for key, value in asdict(self.options).items():
            values[key] = value if describe(kind)[key].choices else _anchored(key, value)
        return {key: value for key, value in values.items() if value is not None}


def to_toml(stages: Sequence[Stage]) -> str:
    """A recipe that gives the same stages."""

    def lines(values: Mapping[str, Any]) -> str:
        return "".join(f"{key} = {_toml(value)}\n" for key, value in values.items())

    if len(stages) == 1:
        return lines(stages[0].settings())
    return "\n".join("[[stage]]\n" + lines({"name": each.name, **each.settings()}) for each in stages)


def absolute(name: str, folder: Path) -> str:
    """The full path of what lies in `folder` by that name. If nothing does, the name, which may be a hub id."""
    path = Path(folder, os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises on an unknown user)
    return str(path.resolve()) if name and os.path.exists(Data.of(path).path or path) else name  # noqa: PTH110 (Path.exists raises on a long name)


def _anchored(key: str, value: Any) -> Any:
    """An option's text may be a mere word, so it is a path only if it names a file, a model or a folder of data."""
    if isinstance(value, tuple):
        return [_anchored(key, each) for each in value]
    if not isinstance(value, str) or not value.strip("./"):
        return value
    is_path = key.endswith("data") or any(map(os.path.isfile, [Path(value, name) for name in ("", *MODEL_FILES)]))
    return absolute(value, Path.cwd()) if is_path else value


def _toml(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{ " + ", ".join(f"{_toml(key)} = {_toml(each)}" for key, each in value.items()) + " }"
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
