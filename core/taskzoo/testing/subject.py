"""A task's tiny model on its way from training to a loaded bundle, for the contract suite to look at."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import taskzoo
from taskzoo import Bundle, Checkpoint, Export, ExportRequest, Model, PluginError
from taskzoo.host import Host, Plugin
from taskzoo.source import find_source
from taskzoo.testing.kit import Kit

T = TypeVar("T")


def kit_of(plugin: Plugin, folder: Path) -> Kit:
    folder.mkdir(exist_ok=True)
    kit = plugin.manager.hook.kit(folder=folder)
    if not isinstance(kit, Kit):
        raise PluginError(
            f"The task '{plugin.name}' gives the contract suite no problem to solve. Add a hook `kit(folder)` that "
            "returns a taskzoo.testing.Kit, as the package from `taskzoo plugins new` does."
        )
    if kit.task != plugin.name:
        raise PluginError(f"The kit of the task '{plugin.name}' names the task '{kit.task}'. Give it its own name.")
    return kit


class Subject:
    """Each step is taken once, when it is first needed. One that failed raises the same error again."""

    def __init__(self, kit: Kit, folder: Path) -> None:
        self.kit, self.folder = kit, folder
        self._steps: dict[str, Any] = {}

    @property
    def checkpoint(self) -> Checkpoint:
        kit, output = self.kit, self.folder / "checkpoint"
        return self._once(
            "train",
            lambda: taskzoo.train(kit.task, kit.data, output, base=kit.base, eval_data=kit.data, **kit.train_options),
        )

    @property
    def described(self) -> Export:
        plugin = Host().plugin(self.kit.task)
        export: Export = self._once(
            "describe", lambda: plugin.call("export", ExportRequest(find_source(self.checkpoint)))
        )
        return export

    @property
    def bundle(self) -> Bundle:
        return self._once("export", lambda: taskzoo.export(self.checkpoint, self.folder / "bundle", precision="fp32"))

    @property
    def model(self) -> Model:
        return self._once("load", lambda: taskzoo.load(self.bundle))

    @property
    def results(self) -> list[Any]:
        """The bundle's, for the kit's inputs."""
        return self._once("predict", lambda: self.kit.results(self.model))

    @property
    def expected(self) -> list[Any]:
        """The checkpoint's in PyTorch, for the kit's inputs."""
        return self._once("expect", lambda: self.kit.results(taskzoo.load(self.checkpoint)))

    def _once(self, name: str, step: Callable[[], T]) -> T:
        if name not in self._steps:
            try:
                self._steps[name] = step()
            except Exception as error:
                self._steps[name] = error
        if isinstance(self._steps[name], Exception):
            raise self._steps[name]
        made: T = self._steps[name]
        return made
