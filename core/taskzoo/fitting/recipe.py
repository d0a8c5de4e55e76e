"""Recipes: TOML files that hold one stage of training, or a chain of them."""

import json
import os
import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from taskzoo import options as task_options
from taskzoo.data import Data
from taskzoo.data.arrow import HUB_PREFIX
from taskzoo.data.files import reading, split_sheet
from taskzoo.errors import InputError
from taskzoo.fitting.unfinished import MODEL_FILES
from taskzoo.host import Host
from taskzoo.options import Option

REFERENCE = "@"
_FIRST_BASE = "@base"
_NAME = re.compile(r"[A-Za-z0-9][\w-]*", re.ASCII)
_KEYS = {
    each.name: each
    for each in (
        Option("task", str, (), many=False, nullable=False, default=None),
        Option("base", str, (), many=False, nullable=True, default=None),
        Option("data", str, (), many=True, nullable=False, default=()),
        Option("eval_data", str, (), many=True, nullable=False, default=()),
        Option("max_length", int, (), many=False, nullable=True, default=None, minimum=1),
    )
}
_COLUMNS = {"data": "columns", "eval_data": "eval_columns"}
_OWN = {*_KEYS, *_COLUMNS.values()}
"""Any other key is an option."""


@dataclass(frozen=True, kw_only=True)
class Stage:
    """One training, with nothing left to decide."""

    task: str
    data: Data
    options: Any
    base: str | os.PathLike[str] | None = None
    """By default the task's."""
    eval_data: Data | None = None
    max_length: int | None = None
    name: str = ""

    @property
    def from_nothing(self) -> bool:
        return bool(getattr(self.options, "from_nothing", False))

    def following(self, earlier: Mapping[str, Path]) -> "Stage":
        """With each "@NAME" replaced by the folder of that earlier stage."""
        folders = {REFERENCE + name: str(folder) for name, folder in earlier.items()}
        changed = {key: folders[x] for key, x in asdict(self.options).items() if isinstance(x, str) and x in folders}
        return replace(self, base=folders.get(str(self.base), self.base), options=replace(self.options, **changed))

    def settings(self) -> dict[str, Any]:
        """As a recipe's keys, with paths that hold wherever it is read."""
        values: dict[str, Any] = {"task": self.task, "base": self.base and _absolute(os.fspath(self.base), Path.cwd())}
        for key, data in (("data", self.data), ("eval_data", self.eval_data)):
            values[key] = [_absolute(source, Path.cwd()) for source in data.sources] if data else []
            values[_COLUMNS[key]] = dict(data.columns) if data and data.columns else None
        values["max_length"] = self.max_length
        kind: type = type(self.options)
        described = task_options.describe(kind)
        for key, value in asdict(self.options).items():
            is_path = not described[key].choices and _names_a_file_or_model(value)
            values[key] = _absolute(value, Path.cwd()) if is_path else value
        return {key: value for key, value in values.items() if value is not None}


def shipped(task: str) -> dict[str, Path]:
    """The recipes in the `recipes` folder beside a task's plugin, by name."""
    module = getattr(Host().load("task", task), "__file__", None)
    return {path.stem: path for path in sorted(Path(module).parent.glob("recipes/*.toml"))} if module else {}


def read(task: str, recipe: str | os.PathLike[str]) -> dict[str, Any]:
    """A file, or a recipe that ships with the task. Paths in it are taken from its own folder."""
    known, path = shipped(task), Path(recipe).expanduser()
    if not path.is_file():
        if (name := os.fspath(recipe).removesuffix(".toml")) not in known:
            raise InputError(f"There is no recipe {recipe}. Name a TOML file, or one of: {', '.join(known) or 'none'}.")
        path = known[name]
    try:
        with reading(str(path)):
            values = tomllib.loads(path.read_text("utf-8-sig"))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}. Mend it there.") from None
    stages = values.pop("stage", [])
    if not isinstance(stages, list) or not all(isinstance(each, dict) for each in stages):
        raise InputError(f"{path}: stages are tables. Begin each with a line [[stage]].")
    top, *stages = (_located(each, path.parent.resolve()) for each in (values, *stages))
    return top | {"stage": stages}


def plan(task: str, recipe: Mapping[str, Any], given: Mapping[str, Any], settings: Mapping[str, Any]) -> list[Stage]:
    """The stages of a recipe. `given` overrides its top level and every stage's options; `settings`, STAGE.KEY."""
    top = {"task": task, **{key: x for key, x in recipe.items() if key not in ("stage", "description")}, **given}
    for key, columns in _COLUMNS.items():
        if key in given and columns not in given:  # a recipe's columns are those of its own data
            top.pop(columns, None)
    tables = [{"name": f"stage-{number}", **each} for number, each in enumerate(recipe.get("stage") or [{}], 1)]
    names = [each["name"] for each in tables]
    for name in names:
        if not (isinstance(name, str) and _NAME.fullmatch(name)) or names.count(name) > 1 or name == "base":
            raise InputError(f"A stage cannot be named {name!r}. Give each its own name of letters, digits, - and _.")
    for setting in settings:
        if setting.rpartition(".")[0] not in names:
            raise InputError(f"--set {setting} names no stage. Write STAGE.KEY, with one of: {', '.join(names)}.")
        if setting.rpartition(".")[2] in ("name", "task"):
            raise InputError(f"--set {setting}: a stage's name and task cannot be set. Change the recipe itself.")
    host = Host()
    tasks = [host.plugin(_KEYS["task"].check(each.get("task", top["task"]))) for each in tables]
    if tasks[-1].name != task:
        raise InputError(f"This recipe trains the task '{tasks[-1].name}'. Run it with `train {tasks[-1].name}`.")
    kinds: list[type] = [each.task.train_options for each in tasks]
    described = list(map(task_options.describe, kinds))
    if unknown := sorted(top.keys() - _OWN - {name for each in described for name in each}):
        raise InputError(f"Unknown option '{unknown[0]}'. This task takes: {', '.join(described[-1])}.")
    for key in given.keys() & _KEYS.keys():
        heirs = tables[:1] if key == "base" else tables
        if all(key in each for each in heirs) and not any(each.get(key) == _FIRST_BASE for each in tables):
            raise InputError(f"Every stage has its own {key}. Change one with --set {names[-1]}.{key}=VALUE.")
    stages: list[Stage] = []
    for name, table, plugin, options in zip(names, tables, tasks, described, strict=True):
        own = {key: x for key, x in table.items() if key not in ("name", "description")}
        own |= {key: x for key, x in given.items() if key in options}
        for setting, value in settings.items():
            if setting.rpartition(".")[0] == name:
                key = setting.rpartition(".")[2].replace("-", "_")
                own[key] = _typed(value, (_KEYS | options).get(key))
        inherited = {key: x for key, x in top.items() if key in options or key in _OWN}
        for key, columns in _COLUMNS.items():
            if key in own:
                inherited.pop(columns, None)
        try:
            stage = _stage(name, inherited | own | {"task": plugin.name}, plugin.task.train_options, len(tables) > 1)
            base = own.get("base", REFERENCE + stages[-1].name if stages else _FIRST_BASE)
            base = top.get("base") if base == _FIRST_BASE else base
            if stage.from_nothing and base and (not stages or "base" in own):
                raise InputError(f"A model from nothing has no base, but {base} is given. Leave out one of the two.")
            stage = replace(stage, base=None if stage.from_nothing else base or plugin.task.default_base)
            _check_references(stage, [each.name for each in stages])
        except InputError as error:
            raise InputError(f"Stage '{name}': {error}" if len(tables) > 1 else str(error)) from None
        stages.append(stage)
    return stages


def to_toml(stages: Sequence[Stage]) -> str:
    """A recipe that gives the same stages."""

    def lines(values: Mapping[str, Any]) -> str:
        return "".join(f"{key} = {_toml(value)}\n" for key, value in values.items())

    if len(stages) == 1:
        return lines(stages[0].settings())
    return "\n".join("[[stage]]\n" + lines({"name": each.name, **each.settings()}) for each in stages)


def _stage(name: str, values: Mapping[str, Any], options: type, chained: bool) -> Stage:
    checked = {key: option.check(values.get(key, option.default)) for key, option in _KEYS.items()}
    if not checked["data"]:
        flag = f"--set {name}.data=FILE" if chained else "--data FILE"
        raise InputError(f"No data was given. Name it with {flag}.")
    for key, columns_key in _COLUMNS.items():
        if not isinstance(columns := values.get(columns_key, {}), Mapping):
            raise InputError(f'{columns_key} must be a table, such as {{ text = "review" }}, not {columns!r}.')
        checked[key] = Data.of(checked[key], {k: str(x) for k, x in columns.items()}) if checked[key] else None
    parsed: Any = task_options.parse(options, {key: x for key, x in values.items() if key not in _OWN})
    return Stage(**checked, options=parsed, name=name)


def _check_references(stage: Stage, earlier: Sequence[str]) -> None:
    for value in (stage.base, *asdict(stage.options).values()):
        if (
            isinstance(value, str)
            and value[:1] == REFERENCE
            and _NAME.fullmatch(value[1:])
            and value[1:] not in earlier
        ):
            raise InputError(f"{value} names no earlier stage. Those are: {', '.join(earlier) or 'none'}.")


def _located(table: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    values = {key.replace("-", "_"): value for key, value in table.items()}
    for key in values.keys() & _COLUMNS.keys():
        sources = _KEYS[key].check(values[key])
        values[key] = [x if x.startswith(HUB_PREFIX) else str(folder / Path(x).expanduser()) for x in sources]
    # Any other text may be a hub id or a mere word, so it is a path only if it is written as one.
    for key, value in values.items():
        if isinstance(value, str) and (key == "base" or value.startswith(("./", "../"))):
            values[key] = _absolute(value, folder)
    return values


def _names_a_file_or_model(value: Any) -> bool:
    if not isinstance(value, str) or not value.strip("./"):
        return False
    return any(map(os.path.isfile, [Path(value, name) for name in ("", *MODEL_FILES)]))


def _absolute(name: str, folder: Path) -> str:
    path = folder / Path(name).expanduser()
    return str(path.resolve()) if os.path.exists(split_sheet(str(path))[0]) else name  # noqa: PTH110 (Path.exists raises on a long name)


def _typed(value: Any, option: Option | None) -> Any:
    """A value from the command line is text, whatever its key takes."""
    if isinstance(value, list):
        return [_typed(each, option) for each in value]
    if not isinstance(value, str) or (option and option.kind is str):
        return value
    try:
        return tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return value


def _toml(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{ " + ", ".join(f"{_toml(key)} = {_toml(each)}" for key, each in value.items()) + " }"
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
