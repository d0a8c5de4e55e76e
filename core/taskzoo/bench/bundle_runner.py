"""A bundle as a contestant; see worker.py."""

from collections.abc import Sequence
from typing import Any

import taskzoo
from taskzoo import probes


class Runner:
    def __init__(self, config: dict[str, Any]) -> None:
        self._device = config["device"]
        self._model = taskzoo.load(config["bundle"], device=self._device, threads=config["threads"])

    def predict(self, inputs: Sequence[Any], **options: Any) -> Any:
        return self._model.predict(inputs, **options)

    def warm_up(self) -> None:
        self._model.warm_up()

    def results(self, returned: Any) -> Any:
        return taskzoo.plain(returned)

    def check(self, inputs: Sequence[Any]) -> None:
        for item in inputs:
            try:
                self._model.pipeline.check(item)
            except taskzoo.InputError as error:
                raise taskzoo.InputError(f"the input {item!r:.60} is not valid. {error}") from None

    def agreement(self, inputs: Sequence[Any], expected: Sequence[Any]) -> list[taskzoo.Measure]:
        return self._model.pipeline.agreement(expected, self._model.observe(inputs))

    def agreement_with_probes(self, bundle: taskzoo.Bundle) -> list[taskzoo.Measure]:
        return probes.compare(bundle, self._model, self._device)

    def evaluate(self, data: taskzoo.Data) -> taskzoo.Scores:
        return taskzoo.evaluate(self._model, data)
