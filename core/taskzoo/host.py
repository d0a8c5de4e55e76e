"""Finds tasks, watchers, targets and engines by entry point, and loads each only when it is needed."""

import logging
from dataclasses import dataclass
from importlib.metadata import EntryPoint
from typing import Any

import pluggy

from taskzoo import hooks, mistakes
from taskzoo.errors import ModelError, PluginError, TaskzooError
from taskzoo.installed import entry_points
from taskzoo.source import Source
from taskzoo.task import Fit, Task
from taskzoo.zoo import ZooModel

log = logging.getLogger("taskzoo")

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
        answer = getattr(self.manager.hook, hook)(request=request, task=self.name)
        if answer is None:
            raise PluginError(
                f"The '{hook}' hook of the task '{self.name}' returned nothing. "
                "It must return its result, and so must any watcher that wraps it."
            )
        return answer

    def models(self) -> list[ZooModel]:
        """The task's part of the zoo, with its default model first."""
        try:
            # pluggy calls the plugin that was registered first, which is the task, last.
            listed = [each for part in reversed(self.manager.hook.models(task=self.name)) for each in part]
        except Exception as error:
            raise PluginError(
                f"The 'models' hook of '{self.name}' failed ({type(error).__name__}: {error})."
            ) from error
        if not all(isinstance(each, ZooModel) for each in listed):
            raise PluginError(f"The 'models' hook of '{self.name}' must return a list of taskzoo.ZooModel.")
        return listed


def package_of(entry: EntryPoint) -> tuple[str, str]:
    """The name and version of the distribution that declares an entry point."""
    return (entry.dist.name, entry.dist.version) if entry.dist else ("unknown", "0")


class Host:
    """What is installed now."""

    def entries(self, kind: str) -> list[EntryPoint]:
        return sorted(entry_points(f"taskzoo.{kind}s"), key=lambda entry: entry.name)

    def names(self, kind: str) -> list[str]:
        return sorted({entry.name for entry in self.entries(kind)})

    def load(self, kind: str, name: str) -> Any:
        """The object behind an entry point."""
        entry = self.entry(kind, name)
        try:
            return entry.load()
        except TaskzooError:
            raise
        except Exception as error:
            if isinstance(error.__cause__, KeyboardInterrupt):  # an extension module wraps whatever stops its import
                raise error.__cause__ from None
            raise PluginError(
                f"The {kind} '{name}' of the package {package_of(entry)[0]} failed to load "
                f"({type(error).__name__}: {error}). {mistakes.import_remedy(error)}"
            ) from error

    def plugin(self, name: str) -> Plugin:
        # Each task has a manager of its own: no hook has to ask whose call it is, and a refused plugin
        # leaves nothing behind (pluggy does not roll back a failed `register`).
        manager = pluggy.PluginManager("taskzoo")
        manager.add_hookspecs(hooks)
        self._register(manager, "task", name)
        for watcher in self.names("watcher"):
            self._register(manager, "watcher", watcher)
        try:
            task = manager.hook.task()
        except Exception as error:
            raise PluginError(f"The 'task' hook of '{name}' failed ({type(error).__name__}: {error}).") from error
        if not isinstance(task, Task):
            raise PluginError(f"The 'task' hook of '{name}' must return a taskzoo.Task.")
        return Plugin(name, *package_of(self.entry("task", name)), task, manager)

    def zoo(self) -> list[tuple[str, ZooModel]]:
        """Each task's name with each of its models. A broken task has none here; `taskzoo plugins` reports it."""
        listed = []
        for name in self.names("task"):
            try:
                listed += [(name, each) for each in self.plugin(name).models()]
            except PluginError as error:
                log.debug("%s", error)
        return listed

    def default_model(self, task: str | None) -> str:
        """The hub id of the model that a task alone stands for. A local folder could shadow its short name."""
        if task is None:
            raise ModelError(f"Name a model, or a task for its default model. Tasks: {', '.join(self.names('task'))}.")
        if not (listed := self.plugin(task).models()):
            raise ModelError(f"The task '{task}' has no default model. Name a bundle, a checkpoint or a hub id.")
        log.info("Using the default model of the task '%s', %s", task, listed[0].hub_id)
        return listed[0].hub_id

    def plugin_for(self, source: Source, task: str | None = None) -> Plugin:
        """The plugin of a checkpoint: the one named, or whose zoo named it, or else the one that suits it best."""
        task = source.task if task is None else task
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

    def entry(self, kind: str, name: str) -> EntryPoint:
        found = [entry for entry in self.entries(kind) if entry.name == name]
        if not found:
            raise PluginError(f"No {kind} '{name}'. Installed: {', '.join(self.names(kind)) or 'none'}.")
        if len(found) > 1:
            packages = " and ".join(package_of(entry)[0] for entry in found)
            raise PluginError(f"The {kind} '{name}' is declared by both {packages}. Uninstall one of them.")
        return found[0]

    def _register(self, manager: pluggy.PluginManager, kind: str, name: str) -> None:
        module = self.load(kind, name)
        if found := mistakes.api_version(module) or mistakes.hook_names(kind, module) + mistakes.hook_arguments(module):
            raise PluginError(f"The {kind} '{name}' cannot be used. {' '.join(found)}")
        try:
            manager.register(module, f"{kind}:{name}")
        except pluggy.PluginValidationError as error:
            cause = " ".join(str(error).split())
            raise PluginError(f"The {kind} '{name}' has a hook that does not fit: {cause}") from error
