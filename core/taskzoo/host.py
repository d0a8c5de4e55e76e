"""Finds tasks, watchers, targets and engines by entry point, and loads each only when it is needed."""

import re
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points
from typing import Any

import pluggy

from taskzoo import hooks
from taskzoo.errors import ModelError, PluginError, TaskzooError
from taskzoo.source import Source
from taskzoo.task import Fit, Task

KINDS = ("task", "watcher", "target", "engine")


@dataclass(frozen=True)
class Plugin:
    """A loaded task plugin."""

    name: str
    package: str
    version: str
    task: Task
    manager: pluggy.PluginManager

    def call(self, hook: str, request: object) -> Any:
        answer = getattr(self.manager.hook, hook)(request=request)
        if answer is None:
            raise PluginError(
                f"The '{hook}' hook of the task '{self.name}' returned nothing. "
                "It must return its result, and so must any watcher that wraps it."
            )
        return answer


def package_of(entry: EntryPoint) -> tuple[str, str]:
    """The name and version of the distribution that declares an entry point."""
    return (entry.dist.name, entry.dist.version) if entry.dist else ("unknown", "0")


class Host:
    """What is installed now."""

    def __init__(self) -> None:
        self._entries = entry_points()

    def entries(self, kind: str) -> list[EntryPoint]:
        return sorted(self._entries.select(group=f"taskzoo.{kind}s"), key=lambda entry: entry.name)

    def names(self, kind: str) -> list[str]:
        return sorted({entry.name for entry in self.entries(kind)})

    def load(self, kind: str, name: str) -> Any:
        """The object behind an entry point."""
        entry = self._entry(kind, name)
        try:
            return entry.load()
        except TaskzooError:
            raise
        except Exception as error:
            raise PluginError(
                f"The {kind} '{name}' of the package {package_of(entry)[0]} failed to load "
                f"({type(error).__name__}: {error}). Repair or uninstall that package."
            ) from error

    def plugin(self, name: str) -> Plugin:
        # Each task has a manager of its own: no hook has to ask whose call it is, and a refused plugin
        # leaves nothing behind (pluggy does not roll back a failed `register`).
        manager = pluggy.PluginManager("taskzoo")
        manager.add_hookspecs(hooks)
        module = self._register(manager, "task", name)
        implemented = {caller.name for caller in manager.get_hookcallers(module) or []}
        if missing := [hook for hook in hooks.HOOKS if hook not in implemented]:
            raise PluginError(
                f"The task '{name}' lacks the hooks {', '.join(missing)}. Define each, marked with @taskzoo.hookimpl."
            )
        for watcher in self.names("watcher"):
            self._register(manager, "watcher", watcher)
        try:
            task = manager.hook.task()
        except Exception as error:
            raise PluginError(f"The 'task' hook of '{name}' failed ({type(error).__name__}: {error}).") from error
        if not isinstance(task, Task):
            raise PluginError(f"The 'task' hook of '{name}' must return a taskzoo.Task.")
        return Plugin(name, *package_of(self._entry("task", name)), task, manager)

    def plugin_for(self, source: Source, task: str | None = None) -> Plugin:
        """The plugin of a checkpoint: the one named, or else the one that suits it best."""
        named = None if task is None else self.plugin(task)
        if named and named.task.recognise(source):
            return named
        plugins, failures = [], []
        for name in self.names("task"):
            try:
                plugins.append(self.plugin(name))
            except PluginError as error:
                failures.append(f" {error}")
        fits = {plugin.name: plugin.task.recognise(source) for plugin in plugins}
        best = [plugin for plugin in plugins if Fit.NO < fits[plugin.name] == max(fits.values())]
        model = f"{source.name} ({source.architecture or 'of no stated architecture'})"
        names = " or ".join(plugin.name for plugin in best)
        if named:
            remedy = f"Use --task {names}." if best else "No installed task recognises it."
            raise ModelError(f"{model} is not a model for the task '{task}'. {remedy}")
        if not best:
            raise ModelError(f"No installed task recognises {model}. Tasks: {', '.join(fits)}.{''.join(failures)}")
        if len(best) > 1:
            raise ModelError(f"{model} suits several tasks. Choose with --task {names}.")
        return best[0]

    def _entry(self, kind: str, name: str) -> EntryPoint:
        found = [entry for entry in self.entries(kind) if entry.name == name]
        if not found:
            raise PluginError(f"No {kind} '{name}'. Installed: {', '.join(self.names(kind)) or 'none'}.")
        if len(found) > 1:
            packages = " and ".join(package_of(entry)[0] for entry in found)
            raise PluginError(f"The {kind} '{name}' is declared by both {packages}. Uninstall one of them.")
        return found[0]

    def _register(self, manager: pluggy.PluginManager, kind: str, name: str) -> object:
        module = self.load(kind, name)
        try:
            manager.register(module, f"{kind}:{name}")
            manager.check_pending()
        except pluggy.PluginValidationError as error:
            cause = re.sub(r"\s+", " ", str(error))
            raise PluginError(f"The {kind} '{name}' has a hook that does not fit: {cause}") from error
        return module
