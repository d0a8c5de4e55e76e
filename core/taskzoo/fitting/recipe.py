"""Recipes: TOML files that hold one stage of training, or a chain of them."""

import os
import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from taskzoo import options as task_options
from taskzoo.data import Data, reading
from taskzoo.errors import InputError
from taskzoo.fitting.stage import COLUMNS, REFERENCE, Stage, absolute
from taskzoo.host import Host, Plugin
from taskzoo.options import Option

MOST_CHARS = 100_000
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
_OWN = {*_KEYS, *COLUMNS.values()}
"""Any other key is an option."""
_DISPLACES = {**COLUMNS, "warmup": "warmup_steps"}
"""Where a key is overridden, what stood beside it no longer holds: columns are those of their own data."""
_NOT_TOML = (ValueError, RecursionError)


def shipped(task: str) -> dict[str, Path]:
    """The recipes in the `recipes` folder beside a task's plugin, by name."""
    module = getattr(Host().load("task", task), "__file__", None)
    return {path.stem: path for path in sorted(Path(module).parent.glob("recipes/*.toml"))} if module else {}


def read(task: str, recipe: str | os.PathLike[str]) -> dict[str, Any]:
    """A file, or a recipe that ships with the task. Paths in it are taken from its own folder."""
    path = Path(absolute(os.fspath(recipe), Path.cwd()))
    if not os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on a long name)
        known = shipped(task)
        if (name := os.fspath(recipe).removesuffix(".toml")) not in known:
            raise InputError(f"There is no recipe {recipe}. Name a TOML file, or one of: {', '.join(known) or 'none'}.")
        path = known[name]
    with reading(str(path)), path.open(encoding="utf-8-sig") as file:
        text = file.read(MOST_CHARS + 1)
    if len(text) > MOST_CHARS:
        raise InputError(f"{path} has over {MOST_CHARS:,} characters, so it is no recipe. Data goes to --data.")
    try:
        values = tomllib.loads(text)
    except _NOT_TOML as error:
        remedy = "Write a path with / or in 'single quotes'." if "\\" in text else "Mend it there."
        raise InputError(f"{path} is not valid TOML: {error}. {remedy}") from None
    if not values:
        raise InputError(f"{path} holds no settings. Add some, or leave out --recipe.")
    stages = values.pop("stage", [])
    if not isinstance(stages, list) or not all(isinstance(each, dict) for each in stages):
        raise InputError(f"{path}: stages are tables. Begin each with a line [[stage]].")
    top, *stages = (_located(each, path) for each in (values, *stages))
    return top | {"stage": stages}


def plan(task: str, recipe: Mapping[str, Any], given: Mapping[str, Any], settings: Mapping[str, Any]) -> list[Stage]:
    """The stages of a recipe. `given` overrides its top level and every stage's options; `settings`, STAGE.KEY."""
    top = _overridden({"task": task} | _without(recipe, "stage", "description"), given)
    tables, host = _by_name(recipe.get("stage") or [{}]), Host()
    set_for = _by_stage(settings, list(tables))
    plugins = [host.plugin(_KEYS["task"].check(each.get("task", top["task"]))) for each in tables.values()]
    if plugins[-1].name != task:
        raise InputError(f"This recipe trains the task '{plugins[-1].name}'. Run it with `train {plugins[-1].name}`.")
    kinds: list[type] = [each.task.train_options for each in plugins]
    described = list(map(task_options.describe, kinds))
    if unknown := sorted(top.keys() - _OWN - {name for each in described for name in each}):
        raise InputError(f"Unknown option '{unknown[0]}'. This task takes: {', '.join(described[-1])}.")
    _check_heeded(given, tables)
    stages: list[Stage] = []
    for (name, table), plugin, options in zip(tables.items(), plugins, described, strict=True):
        own = _overridden(table, {key: x for key, x in given.items() if key in options})
        own = _overridden(own, {key: _typed(x, (_KEYS | options).get(key)) for key, x in set_for[name].items()})
        inherited = {key: x for key, x in top.items() if key in options or key in _OWN}
        try:
            stages.append(_stage(name, plugin, inherited, own, [each.name for each in stages], len(tables) > 1))
        except InputError as error:
            raise InputError(f"Stage '{name}': {error}" if len(tables) > 1 else str(error)) from None
    return stages


def _stage(
    name: str, plugin: Plugin, top: Mapping[str, Any], own: Mapping[str, Any], earlier: Sequence[str], chained: bool
) -> Stage:
    values = _overridden(top, own) | {"task": plugin.name}
    if earlier and "base" not in own:
        values["base"] = REFERENCE + earlier[-1]
    elif own.get("base") == _FIRST_BASE:
        values["base"] = top.get("base")
    checked = {key: option.check(values.get(key, option.default)) for key, option in _KEYS.items()}
    if not checked["data"]:
        flag = f"--set {name}.data=FILE" if chained else "--data FILE"
        raise InputError(f"No data was given. Name it with {flag}.")
    for key, columns_key in COLUMNS.items():
        columns = values.get(columns_key, {})
        if not (isinstance(columns, Mapping) and all(isinstance(x, str | int) for x in columns.values())):
            raise InputError(f'{columns_key} must be a table, such as {{ text = "review" }}, not {columns!r}.')
        checked[key] = Data.of(checked[key], {k: str(x) for k, x in columns.items()}) if checked[key] else None
    options: Any = task_options.parse(plugin.task.train_options, _without(values, *_OWN))
    base, from_nothing = checked.pop("base"), getattr(options, "from_nothing", False)
    if from_nothing and base and (not earlier or "base" in own):
        raise InputError(f"A model from nothing has no base, but {base} is given. Leave out one of the two.")
    for value in (base, *asdict(options).values()):
        refers = isinstance(value, str) and value[:1] == REFERENCE and _NAME.fullmatch(value[1:])
        if refers and value[1:] not in earlier:
            raise InputError(f"{value} names no earlier stage. Those are: {', '.join(earlier) or 'none'}.")
    return Stage(**checked, name=name, base=None if from_nothing else base or plugin.task.default_base, options=options)


def _by_name(tables: Sequence[Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
    found, taken = {}, {"base"}
    for number, table in enumerate(tables, 1):
        name = table.get("name", f"stage-{number}")
        # A name is a folder's, and some file systems ignore letter case.
        if not (isinstance(name, str) and _NAME.fullmatch(name)) or name.lower() in taken:
            raise InputError(f"A stage cannot be named {name!r}. Give each its own name of letters, digits, - and _.")
        taken.add(name.lower())
        found[name] = _without(table, "name", "description")
    return found


def _by_stage(settings: Mapping[str, Any], names: Sequence[str]) -> dict[str, dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {name: {} for name in names}
    for setting, value in settings.items():
        name, _, key = setting.rpartition(".")
        if name not in found:
            raise InputError(f"--set {setting} names no stage. Write STAGE.KEY, with one of: {', '.join(names)}.")
        if key in ("name", "task"):
            raise InputError(f"--set {setting}: a stage's name and task cannot be set. Change the recipe itself.")
        found[name][key.replace("-", "_")] = value
    return found


def _check_heeded(given: Mapping[str, Any], tables: Mapping[str, Mapping[str, Any]]) -> None:
    """Refuse an override of the top level that no stage would inherit."""
    stages = list(tables.values())
    for key in sorted(given.keys() & _OWN):
        hiding = {key, *(data for data, columns in COLUMNS.items() if columns == key)}
        heirs = stages[:1] if key == "base" else stages
        if all(hiding & each.keys() for each in heirs) and not any(each.get(key) == _FIRST_BASE for each in stages):
            raise InputError(f"Every stage has its own {key}. Change one with --set {list(tables)[-1]}.{key}=VALUE.")


def _overridden(values: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    return _without(values, *(_DISPLACES[key] for key in changes.keys() & _DISPLACES.keys())) | dict(changes)


def _without(values: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key not in keys}


def _located(table: Mapping[str, Any], recipe: Path) -> dict[str, Any]:
    def place(key: str, value: Any) -> Any:
        if isinstance(value, list):
            return [place(key, each) for each in value]
        if not isinstance(value, str) or not value:
            return value
        if "\0" in value:
            raise InputError(f"{recipe}: {key} holds the character NUL. Remove it.")
        # Any other text may be a hub id or a mere word, so it is a path only if it is written as one.
        if (key in COLUMNS and Data.of(value).path) or value.startswith(("./", "../")):
            return absolute(str(recipe.parent / os.path.expanduser(value)), recipe.parent)  # noqa: PTH111
        return absolute(value, recipe.parent) if key == "base" else value

    values = {}
    for written, value in table.items():
        if (key := written.replace("-", "_")) in values:
            raise InputError(f"{recipe} gives {key} twice, with - and with _. Keep one.")
        values[key] = place(key, value)
    return values


def _typed(value: Any, option: Option | None) -> Any:
    """A value from the command line is text, whatever its key takes."""
    if isinstance(value, list):
        return [_typed(each, option) for each in value]
    if not isinstance(value, str) or (option and option.kind is str):
        return value
    try:
        return tomllib.loads(f"value = {value}")["value"]
    except _NOT_TOML:
        return value
