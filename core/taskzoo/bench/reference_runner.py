"""The source model in its own library as a contestant; see worker.py."""

from collections.abc import Sequence
from typing import Any

import taskzoo
from taskzoo.host import Host


class Runner:
    def __init__(self, config: dict[str, Any]) -> None:
        host = Host()
        plugin = host.plugin_for(config["source"], config["task"])
        export: taskzoo.Export = plugin.call("export", taskzoo.ExportRequest(config["source"], config["max_length"]))
        # The engine sets PyTorch's threads, and moves the modules that it shares with the reference to the device.
        # Given no encoder, it leaves them in eager fp32.
        engine = host.load("engine", "torch")(
            taskzoo.EngineRequest(
                export.network, export.network.axis, export.max_length, config["device"], config["threads"]
            )
        )
        encoder = taskzoo.TextEncoder(export.tokenizer_json, export.max_length)
        self._export, self._model = export, taskzoo.Model(plugin, engine, encoder, export.settings)

    def predict(self, inputs: Sequence[Any], batch_size: int) -> object:
        return self._export.reference.predict(self._checked(inputs), batch_size)

    def describe(self) -> tuple[str, list[Any]]:
        """The library's name, and the task's own sample inputs."""
        return self._export.reference.name, list(self._export.samples)

    def uses_gpu(self, item: Any) -> bool:
        import torch

        before = torch.cuda.memory_stats()["allocation.all.allocated"]
        self.predict([item], 1)
        return bool(torch.cuda.memory_stats()["allocation.all.allocated"] > before)

    def observe(self, inputs: Sequence[Any]) -> list[Any]:
        return list(self._export.reference.observe(self._checked(inputs)))

    def evaluate(self, data: taskzoo.Data) -> taskzoo.Scores:
        return taskzoo.evaluate(self._model, data)

    def _checked(self, inputs: Sequence[Any]) -> list[Any]:
        return [self._model.pipeline.check(item) for item in inputs]
