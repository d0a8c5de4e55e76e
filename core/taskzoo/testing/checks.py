"""The contract suite: what every task must do. `taskzoo plugins check` and `contract.Contract` both run these.

A check's docstring is its claim. It raises AssertionError with the remedy, or `Skipped` with the reason.
"""

import io
import reprlib
import shutil
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any

import transformers
from rich.console import Console

import taskzoo
from taskzoo import Data, DataError, InputError, counting, plain
from taskzoo.agreement import to_rounding
from taskzoo.host import Host
from taskzoo.source import find_source
from taskzoo.testing.served import ask_server
from taskzoo.testing.subject import Subject
from taskzoo.torchless import without_torch

_FEWEST_TO_SHRINK = 10

_brief = reprlib.Repr()
_brief.maxlist, _brief.maxdict, _brief.maxstring = 4, 8, 60


class Skipped(Exception):
    """The check cannot be made on this machine, or does not apply to this task."""


@dataclass(frozen=True)
class Check:
    name: str
    claim: str
    run: Callable[[Subject], None]


_CHECKS: list[Check] = []


def all_checks(*, targets: bool = True) -> list[Check]:
    """In the order in which they are best read, and with `targets`, one for each installed target."""
    default = "onnx"  # the one that the other checks look at
    return _CHECKS + [
        Check(f"target_{name}", f"Exported to {name}, it gives PyTorch's results", partial(_target, name=name))
        for name in Host().names("target")
        if targets and name != default
    ]


def _check(run: Callable[[Subject], None]) -> Callable[[Subject], None]:
    _CHECKS.append(Check(run.__name__, (run.__doc__ or run.__name__).rstrip("."), run))
    return run


def _require(condition: object, remedy: str) -> None:
    if not condition:
        raise AssertionError(remedy)


def assert_same(expected: Sequence[Any], actual: Sequence[Any], remedy: str = "") -> None:
    """Equal, but for the rounding of floats."""
    _require(len(expected) == len(actual), f"{len(expected)} results were expected, not {len(actual)}. {remedy}")
    for index, (a, b) in enumerate(zip(plain(expected), plain(actual), strict=True)):
        _require(to_rounding([a], [b]).passed, f"Result {index} is {_brief.repr(b)}, not {_brief.repr(a)}. {remedy}")


@_check
def training_learns(subject: Subject) -> None:
    """Training learns the kit's problem."""
    goal, before, after = subject.kit.goal, subject.checkpoint.before, subject.checkpoint.after
    assert after is not None
    sign = 1 if after.higher_is_better else -1
    _require(
        sign * after.value >= sign * goal,
        f"{after.main} is {after.value:.4g}, short of {goal}. Check the labels, the loss and the train_options.",
    )
    _require(before is None or sign * before.value < sign * goal, "The base meets the goal untrained. Raise the goal.")


@_check
def checkpoint_opens_in_transformers(subject: Subject) -> None:
    """The checkpoint opens in plain transformers."""
    path = subject.checkpoint.path
    (architecture,) = transformers.AutoConfig.from_pretrained(path).architectures
    _, report = getattr(transformers, architecture).from_pretrained(path, output_loading_info=True)
    _require(not any(report.values()), f"{architecture} does not fit its weights: {report}. Use save_pretrained.")
    _require(transformers.AutoTokenizer.from_pretrained(path)("a")["input_ids"], "Save the tokenizer with the model.")


@_check
def task_is_found_from_the_checkpoint(subject: Subject) -> None:
    """The task is found from the checkpoint."""
    remedy = "Have `train` mark the checkpoint, and `recognise` give Fit.DECLARED for that mark."
    source = find_source(subject.checkpoint)
    try:
        found = Host().plugin_for(source).name
    except taskzoo.ModelError as error:
        raise AssertionError(f"{error} {remedy}") from error
    _require(found == subject.kit.task, f"The checkpoint is taken for one of the task '{found}'. {remedy}")


@_check
def bundle_gives_its_recorded_answers(subject: Subject) -> None:
    """It exports, and the bundle gives its recorded answers."""
    measures = taskzoo.verify(subject.bundle)
    _require(
        measures and all(each.passed for each in measures),
        f"verify found: {'; '.join(map(str, measures))}. `agreement` must also take what `condense` gives, from JSON.",
    )


@_check
def bundle_equals_pytorch(subject: Subject) -> None:
    """The bundle gives PyTorch's results."""
    assert_same(subject.expected, subject.results, "The pipeline may depend only on its inputs, options and settings.")


@_check
def bundle_scores_as_the_checkpoint(subject: Subject) -> None:
    """The bundle scores as the checkpoint does."""
    with counting():
        scores = taskzoo.evaluate(subject.model, subject.kit.data)
    assert_same([subject.checkpoint.after], [scores], "`evaluate` must leave nothing to chance.")


@_check
def batched_equals_single(subject: Subject) -> None:
    """An input's result is the same alone and in a batch."""
    kit, model, remedy = subject.kit, subject.model, "`predict` must keep inputs apart and in order."
    alone = [kit.results(model, [item])[0] for item in kit.inputs]
    _require(any(each != alone[0] for each in alone), "Every input gives the same result. Vary the kit's inputs.")
    assert_same(alone, subject.results, remedy)
    assert_same(alone[::-1] * 2, kit.results(model, list(kit.inputs)[::-1] * 2), remedy)


@_check
def threads_share_a_model(subject: Subject) -> None:
    """Threads can share a model."""
    expected = subject.results
    with ThreadPoolExecutor(4) as pool:
        for results in pool.map(subject.kit.results, [subject.model] * 8):
            assert_same(expected, results, "Keep a call's state in local variables, not on the pipeline.")


@_check
def moved_bundle_runs_without_torch(subject: Subject) -> None:
    """A moved bundle runs, and is scored, without PyTorch."""
    kit, expected, after = subject.kit, subject.results, subject.checkpoint.after
    assert after is not None
    moved = shutil.copytree(subject.bundle, subject.folder / "moved", dirs_exist_ok=True)
    results, score = without_torch(
        kit.task, bundle=str(moved), inputs=kit.inputs, options=dict(kit.options), data=str(kit.data)
    )
    assert_same([*expected, after.value], [*results, score], "Whatever the pipeline needs goes in Export.settings.")


@_check
def agreement_tells_answers_apart(subject: Subject) -> None:
    """The gate's measures tell right answers from wrong ones."""
    model, inputs = subject.model, subject.kit.inputs
    seen = model.observe(inputs)
    _require(all(x.passed for x in model.pipeline.agreement(seen, plain(seen))), "`agreement` fails equal answers.")
    engine = model.pipeline.engine
    model.pipeline.engine = _Negated(engine)
    try:
        wrong = model.observe(inputs)
    finally:
        model.pipeline.engine = engine
    _require(
        not all(each.passed for each in model.pipeline.agreement(seen, wrong)),
        "`agreement` passes a network with its output negated, so it would let any export through. Tighten it.",
    )


@_check
def results_render(subject: Subject) -> None:
    """Results can be shown at a terminal."""
    kit, model, console = subject.kit, subject.model, Console(file=io.StringIO(), record=True)
    with counting():
        console.print(model.pipeline.render(kit.inputs, model.predict(kit.inputs, **kit.options)))
    _require(console.export_text().strip(), "`render` shows nothing.")


@_check
def no_inputs_give_no_results(subject: Subject) -> None:
    """No inputs give no results."""
    _require(subject.kit.results(subject.model, []) == [], "`join` must give no results for no parts.")


@_check
def bad_input_is_named(subject: Subject) -> None:
    """A bad input is refused by its number."""
    model = subject.model
    try:
        model.predict([subject.kit.inputs[0], object()])
    except InputError as error:
        if "Input 1" in str(error):
            return
    raise AssertionError("The pipeline's `check` must raise taskzoo.InputError for what `predict` cannot take.")


@_check
def bad_data_is_named_before_training(subject: Subject) -> None:
    """Bad data is refused by its line, before training."""
    data, output = subject.folder / "broken.jsonl", subject.folder / "untrained"
    data.write_text('{"text": "cut sho\n')
    try:
        taskzoo.train(subject.kit.task, data, output, base=subject.kit.base)
    except DataError as error:
        if "broken.jsonl, line 1" in str(error) and not output.exists():
            return
    raise AssertionError("`Task.samples` must read all of the data through `Data`, whose errors name the line.")


@_check
def reference_can_be_timed(subject: Subject) -> None:
    """The reference makes the call that `bench` times."""
    model, export = subject.model, subject.described
    returned = export.reference.predict([model.pipeline.check(each) for each in export.samples[:3]], batch_size=2)
    _require(returned is not None, "The reference's `predict` returned nothing. It must run the model on its inputs.")


@_check
def server_gives_the_same_results(subject: Subject) -> None:
    """The server gives the same results."""
    if missing := [name for name in ("starlette", "uvicorn") if find_spec(name) is None]:
        raise Skipped(f"{missing[0]} is not installed. Install taskzoo's 'serve' extra.")
    kit, expected = subject.kit, subject.results
    status, answer = ask_server(
        subject.bundle.path, "/results", {"inputs": kit.inputs, "parameters": dict(kit.options)}
    )
    _require(status == 200, f"The server answered {status}: {answer}")
    assert_same(expected, answer, "Results must be dataclasses, lists, dicts, arrays and JSON values.")


@_check
def shrunk_model_runs(subject: Subject) -> None:
    """A shrunk model is still one of this task, and runs."""
    kit, output = subject.kit, subject.folder / "shrunk"
    if subject.described.network.causal:
        raise Skipped("Only encoders can be shrunk.")
    if len({repr(each) for each in subject.model.plugin.task.samples(Data.of(kit.data)).inputs}) < _FEWEST_TO_SHRINK:
        raise Skipped(f"The kit's data has fewer than {_FEWEST_TO_SHRINK} different inputs.")
    try:
        path = taskzoo.shrink(subject.checkpoint, output, data=kit.data, layers=1, minutes=0.02, device="cpu").path
    except taskzoo.ShrinkError as error:  # a second's work on a tiny model may miss the floor of quality
        path = error.result.path
    model = taskzoo.load(path)
    _require(model.task == kit.task, f"It is taken for a model of the task '{model.task}'. Mark the model's config.")
    _require(len(kit.results(model)) == len(kit.inputs), "It does not give a result for each input.")


def _target(subject: Subject, name: str) -> None:
    # Beside the default target's bundle, so that a fault which every export has is reported once.
    checkpoint, output = subject.checkpoint, subject.bundle.path.with_name(f"target-{name}")
    try:
        model = taskzoo.load(taskzoo.export(checkpoint, output, target=name, precision="fp32"), device="cpu")
    except (taskzoo.DeviceError, taskzoo.MissingExtraError) as error:
        raise Skipped(str(error)) from error
    assert_same(subject.expected, subject.kit.results(model))


class _Negated:
    """An engine that prefers what the true one rejects."""

    def __init__(self, engine: taskzoo.Engine) -> None:
        self._engine = engine

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def run(self, rows: taskzoo.Rows) -> taskzoo.Floats:
        return -self._engine.run(rows)
