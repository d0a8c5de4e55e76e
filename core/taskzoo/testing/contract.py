"""What every task must do, as a pytest class. A plugin's tests subclass it and supply a `Kit`:

class TestContract(Contract):
    @pytest.fixture(scope="class")
    @classmethod
    def kit(cls, tmp_path_factory):
        return Kit("my-task", base=..., data=..., inputs=[...], goal=0.9)
"""

import io
import json
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pytest
import transformers
from rich.console import Console

import taskzoo
from taskzoo import Bundle, Checkpoint, DataError, InputError, Model, counting, plain
from taskzoo.agreement import to_rounding

_WITHOUT_TORCH = """
import json, sys
sys.modules.update(dict.fromkeys(["torch", "transformers", "sentence_transformers", "onnx"]))
import taskzoo
bundle, inputs, options = json.load(sys.stdin)
print(json.dumps(taskzoo.plain(taskzoo.load(bundle).predict(inputs, **options))))
"""


@dataclass(frozen=True)
class Kit:
    """A problem so small that a tiny model learns it in a second."""

    task: str
    base: Path
    """The checkpoint that training starts from; see `tiny_checkpoint`."""
    data: Path
    """Labelled data, to train on and then to score on."""
    inputs: Sequence[Any]
    """JSON values for `predict`: a few, some of equal length and some not."""
    goal: float
    """The main metric must reach this after training, and must be out of an untrained model's reach."""
    train_options: Mapping[str, Any] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)
    """Of `predict`. They must leave nothing to chance."""

    def results(self, model: Model, inputs: Sequence[Any] | None = None) -> list[Any]:
        with counting():  # long inputs may be cut
            return list(plain(model.predict(self.inputs if inputs is None else inputs, **self.options)))


def assert_same(expected: Sequence[Any], actual: Sequence[Any]) -> None:
    """Equal, but for the rounding of floats."""
    assert to_rounding(plain(expected), plain(actual)).passed, f"{expected} differs from {actual}"


class Contract:
    """Trains, scores, exports and reloads a task's model once, and checks each step."""

    @pytest.fixture(scope="class")
    @classmethod
    def checkpoint(cls, kit: Kit, tmp_path_factory: pytest.TempPathFactory) -> Checkpoint:
        output = tmp_path_factory.mktemp("checkpoint")
        return taskzoo.train(kit.task, kit.data, output, base=kit.base, eval_data=kit.data, **kit.train_options)

    @pytest.fixture(scope="class")
    @classmethod
    def bundle(cls, checkpoint: Checkpoint, tmp_path_factory: pytest.TempPathFactory) -> Bundle:
        return taskzoo.export(checkpoint, tmp_path_factory.mktemp("bundle"), precision="fp32")

    @pytest.fixture(scope="class")
    @classmethod
    def model(cls, bundle: Bundle) -> Model:
        return taskzoo.load(bundle)

    def test_training_learns(self, kit: Kit, checkpoint: Checkpoint) -> None:
        before, after = checkpoint.before, checkpoint.after
        assert after is not None
        sign = 1 if after.higher_is_better else -1
        assert sign * after.value >= sign * kit.goal, f"{after.main} is {after.value}, short of {kit.goal}"
        assert before is None or sign * before.value < sign * kit.goal, "the base meets the goal untrained"

    def test_checkpoint_opens_in_transformers(self, checkpoint: Checkpoint) -> None:
        (architecture,) = transformers.AutoConfig.from_pretrained(checkpoint.path).architectures
        _, report = getattr(transformers, architecture).from_pretrained(checkpoint.path, output_loading_info=True)
        assert not any(report.values()), report
        assert transformers.AutoTokenizer.from_pretrained(checkpoint.path)("a")["input_ids"]

    def test_task_is_found_from_the_checkpoint(self, kit: Kit, bundle: Bundle) -> None:
        assert bundle.manifest.task == kit.task

    def test_bundle_gives_its_recorded_answers(self, bundle: Bundle) -> None:
        measures = taskzoo.verify(bundle)
        assert measures and all(each.passed for each in measures), measures

    def test_bundle_equals_pytorch(self, kit: Kit, checkpoint: Checkpoint, model: Model) -> None:
        assert_same(kit.results(taskzoo.load(checkpoint)), kit.results(model))

    def test_bundle_scores_as_the_checkpoint(self, kit: Kit, checkpoint: Checkpoint, model: Model) -> None:
        assert checkpoint.after is not None
        assert_same([checkpoint.after], [taskzoo.evaluate(model, kit.data)])

    def test_batched_equals_single(self, kit: Kit, model: Model) -> None:
        alone = [kit.results(model, [item])[0] for item in kit.inputs]
        assert any(result != alone[0] for result in alone), "every input gives the same result, so nothing is shown"
        assert_same(alone, kit.results(model))
        assert_same(alone[::-1] * 2, kit.results(model, list(kit.inputs)[::-1] * 2))

    def test_threads_share_a_model(self, kit: Kit, model: Model) -> None:
        expected = kit.results(model)
        with ThreadPoolExecutor(4) as pool:
            assert_same([expected] * 8, list(pool.map(kit.results, [model] * 8)))

    def test_moved_bundle_runs_without_torch(self, kit: Kit, bundle: Bundle, model: Model, tmp_path: Path) -> None:
        request = json.dumps([str(shutil.copytree(bundle, tmp_path / "moved")), kit.inputs, dict(kit.options)])
        done = subprocess.run([sys.executable, "-c", _WITHOUT_TORCH], input=request, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert_same(kit.results(model), json.loads(done.stdout))

    def test_agreement_tells_answers_apart(self, kit: Kit, model: Model) -> None:
        """A measure that cannot fail would let any export through."""
        seen = model.observe(kit.inputs)
        assert all(each.passed for each in model.pipeline.agreement(seen, plain(seen)))
        engine = model.pipeline.engine
        model.pipeline.engine = _Negated(engine)
        try:
            wrong = model.observe(kit.inputs)
        finally:
            model.pipeline.engine = engine
        assert not all(each.passed for each in model.pipeline.agreement(seen, wrong))

    def test_results_render(self, kit: Kit, model: Model) -> None:
        console = Console(file=io.StringIO(), record=True)
        with counting():
            console.print(model.pipeline.render(kit.inputs, model.predict(kit.inputs, **kit.options)))
        assert console.export_text().strip()

    def test_no_inputs_give_no_results(self, kit: Kit, model: Model) -> None:
        assert kit.results(model, []) == []

    def test_bad_input_is_named(self, kit: Kit, model: Model) -> None:
        with pytest.raises(InputError, match="Input 1"):
            model.predict([kit.inputs[0], object()])

    def test_bad_data_is_named_before_training(self, kit: Kit, tmp_path: Path) -> None:
        data = tmp_path / "broken.jsonl"
        data.write_text('{"text": "cut sho\n')
        with pytest.raises(DataError, match=r"broken\.jsonl, line 1"):
            taskzoo.train(kit.task, data, tmp_path / "checkpoint", base=kit.base)
        assert not (tmp_path / "checkpoint").exists()


class _Negated:
    """An engine that prefers what the true one rejects."""

    def __init__(self, engine: taskzoo.Engine) -> None:
        self._engine = engine

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def run(self, rows: taskzoo.Rows) -> taskzoo.Floats:
        return -self._engine.run(rows)
