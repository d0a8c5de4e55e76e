"""The usual mistakes in a plugin's module. Each comes with its remedy.

pluggy lets most of these pass in silence, and the plugin then fails far from the cause.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from difflib import get_close_matches
from typing import Any

import pluggy

from taskzoo import hooks


def import_remedy(error: Exception) -> str:
    """A plugin for another API version tends to fail at its imports, before its version can be read."""
    module = error.name if isinstance(error, ImportError) else getattr(getattr(error, "obj", None), "__name__", "")
    if str(module).partition(".")[0] == "taskzoo":
        return (
            f"This taskzoo, with plugin API version {hooks.API_VERSION}, has no such name. "
            "Check its spelling, or upgrade taskzoo."
        )
    return "Repair or uninstall that package."


def api_version(module: object) -> list[str]:
    """A module that states no version is taken to be written for the first."""
    stated = getattr(module, "TASKZOO_API", 1)
    if type(stated) is not int:
        return [f"TASKZOO_API must be a whole number, not {stated!r}. This taskzoo has version {hooks.API_VERSION}."]
    if stated == hooks.API_VERSION:
        return []
    remedy = "Upgrade taskzoo" if stated > hooks.API_VERSION else "Upgrade the plugin"
    return [f"It is written for plugin API version {stated}, and this taskzoo has {hooks.API_VERSION}. {remedy}."]


def hook_names(kind: str, module: object) -> list[str]:
    """Marked functions that are no hook, and hooks that a task must have and lacks."""
    marked = {name: options for name, _, options in _marked(module)}
    found = []
    for name, options in marked.items():
        if name not in hooks.HOOKS and not options.get("optionalhook"):
            close = get_close_matches(name, hooks.HOOKS, 1)
            remedy = f"Rename it to '{close[0]}'" if close else f"The hooks are {', '.join(hooks.HOOKS)}"
            found.append(f"'{name}' is marked with @taskzoo.hookimpl, but is no hook's name. {remedy}.")
    if kind == "task" and (missing := [name for name in hooks.REQUIRED_HOOKS if name not in marked]):
        found.append(f"It lacks the hooks {', '.join(missing)}.")
        unmarked = list(_unmarked(module))
        for name in missing:
            if close := get_close_matches(name, unmarked, 1, 0.85):
                rename = "" if close[0] == name else f", and rename it to '{name}'"
                found.append(f"Put @taskzoo.hookimpl above the function '{close[0]}'{rename}.")
            else:
                found.append(f"Define '{name}', marked with @taskzoo.hookimpl.")
    return found


def unmarked_hooks(kind: str, module: object) -> list[str]:
    """Functions that look like optional hooks and are never called. The host lets these be: they may be helpers."""
    names = set(hooks.HOOKS) - {name for name, _, _ in _marked(module)}
    names -= set(hooks.REQUIRED_HOOKS if kind == "task" else ())
    return [
        f"The function '{name}' has a hook's name but is never called. Put @taskzoo.hookimpl above it, or rename it."
        for name, function in _unmarked(module).items()
        if name in names and function is not _public(name)
    ]


def hook_arguments(module: object) -> list[str]:
    found = []
    for name, function, _ in _marked(module):
        if name not in hooks.HOOKS:
            continue
        offered = list(inspect.signature(getattr(hooks, name)).parameters)
        for each in inspect.signature(function).parameters.values():
            if each.name in offered and (each.default is not each.empty or each.kind is each.KEYWORD_ONLY):
                fault = "is keyword-only" if each.default is each.empty else "has a default"
                found.append(
                    f"The argument '{each.name}' of the hook '{name}' {fault}, so pluggy would never pass it. "
                    f"Write it plainly: `def {name}({each.name}):`."
                )
            elif each.name not in (*offered, "self") and each.default is each.empty and not _variadic(each):
                found.append(
                    f"The hook '{name}' has no argument '{each.name}'. It can take: {', '.join(offered) or 'none'}."
                )
    return found


def _variadic(parameter: inspect.Parameter) -> bool:
    return parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)


def _public(name: str) -> object:
    """taskzoo's own function of that name, such as `taskzoo.train`, which a watcher may well import."""
    import taskzoo

    return getattr(taskzoo, name, None)


def _routines(module: object) -> Iterator[tuple[str, Callable[..., Any], Mapping[str, Any] | None]]:
    """Each function's name, itself, and the options of its mark if it has one."""
    manager = pluggy.PluginManager("taskzoo")
    for name, value in inspect.getmembers_static(module):
        if inspect.isroutine(value) or isinstance(value, classmethod):
            yield name, getattr(module, name), manager.parse_hookimpl_opts(module, name)


def _unmarked(module: object) -> dict[str, Callable[..., Any]]:
    return {name: function for name, function, options in _routines(module) if options is None}


def _marked(module: object) -> list[tuple[str, Callable[..., Any], Mapping[str, Any]]]:
    """Under the names of the hooks that they stand for."""
    found = _routines(module)
    return [(options.get("specname") or name, function, options) for name, function, options in found if options]
