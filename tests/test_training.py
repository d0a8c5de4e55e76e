"""What every task's training shares, shown on a tiny classifier."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from itertools import product

import pytest
import torch
from safetensors.torch import load_file
from torch.optim.optimizer import register_optimizer_step_post_hook

import taskzoo
from taskzoo import DataError, InputError, ModelError, OutputError
from taskzoo.testing import tiny_checkpoint

FAST = {"batch_size": 8, "learning_rate": 3e-3}
THINGS = ("river", "stone", "cloud", "market", "window", "garden", "letter", "engine")


def reviews(path, labels=("up", "down")):
    moods = zip(("fine", "awful"), labels, strict=True)
    rows = [f"{word} {a} {b},{label}" for (word, label), a, b in product(moods, THINGS, THINGS)]
    path.write_text("\n".join(["text,label", *rows]))
    return path


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return reviews(tmp_path_factory.mktemp("data") / "reviews.csv")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("base") / "tiny")


@pytest.fixture(scope="module")
def train(data, base):
    def run(output, **options):
        return taskzoo.train("classification", options.pop("data", data), output, **{"base": base, **FAST, **options})

    return run


RUN = {"max_steps": 20, "eval_every": 8, "accumulate": 2}
"""Its epochs have 8 steps."""


@pytest.fixture(scope="module")
def finished(train, tmp_path_factory):
    return train(tmp_path_factory.mktemp("run") / "out", **RUN)


def metrics(folder):
    return json.loads((folder / "metrics.json").read_text())


def same_weights(a, b):
    first, second = (load_file(os.path.join(each, "model.safetensors")) for each in (a, b))  # noqa: PTH118
    return first.keys() == second.keys() and all(first[name].equal(second[name]) for name in first)


def at_step(step, action):
    """A hook, for `with`, that acts once the optimiser has made so many steps."""
    made = iter(range(1, 1000))
    return register_optimizer_step_post_hook(lambda *_: action() if next(made) == step else None)


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


def terminate():
    assert signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL
    signal.raise_signal(signal.SIGTERM)


@contextmanager
def files_of_at_most(size):
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, usual[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


def test_a_run_holds_data_out_and_leaves_its_record(finished):
    record = metrics(finished.path)
    assert finished.after.value == 1 and finished.after.examples == 13
    assert record["notes"]["training_rows"] == 128 - 13
    assert [each["step"] for each in record["validation"]] == [8, 16, 20]
    assert record["validation"][-1]["loss"] < record["validation"][0]["loss"]
    assert (finished.path / "loss.png").read_bytes().startswith(b"\x89PNG")
    card = (finished.path / "README.md").read_text()
    assert all(f"## {x}" in card for x in ("Data", "Settings", "Results", "Intended use", "Limits"))
    assert "`reviews.csv`" in card and "| accuracy |  | 1.0000 |" in card
    assert str(finished.path.parent.parent) not in card
    assert [each.name for each in finished.path.parent.iterdir()] == ["out"]
    assert not (finished.path / "runs").exists()


def test_the_resolved_recipe_repeats_a_run_and_another_seed_does_not(finished, tmp_path):
    recipe = finished.path / "recipe.toml"
    assert same_weights(finished, taskzoo.train("classification", None, tmp_path / "a", recipe=recipe))
    assert not same_weights(finished, taskzoo.train("classification", None, tmp_path / "b", recipe=recipe, seed=1))


@pytest.mark.parametrize(("step", "stop"), [(8, ctrl_c), (11, terminate)], ids=["between epochs", "within one"])
def test_ctrl_c_loses_nothing_and_resume_reaches_the_same_weights(train, finished, tmp_path, step, stop):
    with at_step(step, stop), pytest.raises(KeyboardInterrupt):
        train(tmp_path / "out", **RUN)
    assert not (tmp_path / "out").exists()
    with pytest.raises(OutputError, match="unfinished run"):
        train(tmp_path / "out", **RUN)
    with pytest.raises(OutputError, match=r"another learning_rate \(0.003, not 0.1\)"):
        train(tmp_path / "out", **RUN, learning_rate=0.1, resume=True)
    with at_step(20 - step + 1, pytest.fail):
        resumed = train(tmp_path / "out", **RUN, resume=True)
    assert same_weights(finished, resumed) and resumed.loss == finished.loss
    assert metrics(resumed.path)["validation"] == metrics(finished.path)["validation"]


def test_a_kill_loses_only_the_steps_since_the_last_save(train, finished, tmp_path):
    # A kill leaves the folder as it is at that moment, here with the next save half written.
    def kill():
        state = shutil.copytree(tmp_path / "live.partial", tmp_path / "out.partial") / "state"
        (state / "checkpoint-14").mkdir()
        (state / "checkpoint-14" / "optimizer.pt").write_bytes(b"cut sho")
        raise SystemExit

    with at_step(14, kill), pytest.raises(SystemExit):
        train(tmp_path / "live", **RUN, save_every=6)
    with at_step(20 - 12 + 1, pytest.fail):
        assert same_weights(finished, train(tmp_path / "out", **RUN, resume=True))


@pytest.mark.parametrize("share", [0.5, 1.5], ids=["for the weights", "for the optimiser"])
def test_a_full_disk_is_told_and_the_run_resumes(train, finished, tmp_path, share):
    size = int(share * (finished.path / "model.safetensors").stat().st_size)
    with at_step(3, ctrl_c), pytest.raises(KeyboardInterrupt):
        train(tmp_path / "out", **RUN)
    with files_of_at_most(size), pytest.raises(OutputError, match=r"Free some space.*--resume"):
        train(tmp_path / "out", **RUN, resume=True)
    with at_step(20 - 3 + 1, pytest.fail):
        assert same_weights(finished, train(tmp_path / "out", **RUN, resume=True))


def test_a_result_outlives_the_loss_of_its_place(train, tmp_path):
    with at_step(1, lambda: (tmp_path / "out").write_text("mine")), pytest.raises(OutputError, match="kept in"):
        train(tmp_path / "out", max_steps=1, holdout=0)
    assert (tmp_path / "out").read_text() == "mine"
    assert taskzoo.load(tmp_path / "out.partial/finished").predict(["fine"])


def test_running_out_of_memory_has_a_remedy(train, tmp_path):
    with at_step(1, lambda: torch.empty(2**60, dtype=torch.uint8)), pytest.raises(ModelError, match="--batch-size"):
        train(tmp_path / "out", holdout=0)


def test_a_warm_up_longer_than_the_run_is_told(train, tmp_path, caplog):
    train(tmp_path / "out", max_steps=2, warmup_steps=100, holdout=0)
    assert "has 2 steps, so its rate never ends its warm-up of 100" in caplog.text


def test_changed_data_is_not_resumed(train, tmp_path):
    data = reviews(tmp_path / "reviews.csv")
    with at_step(1, ctrl_c), pytest.raises(KeyboardInterrupt):
        train(tmp_path / "out", data=data, max_steps=2)
    reviews(data, ("down", "up"))
    with pytest.raises(OutputError, match="other data"):
        train(tmp_path / "out", data=data, max_steps=2, resume=True)
    assert train(tmp_path / "out", data=data, max_steps=2, overwrite=True).path.exists()


def test_the_best_checkpoint_is_kept_training_stops_early_and_harm_is_told(finished, data, tmp_path, command):
    backwards = reviews(tmp_path / "backwards.csv", ("down", "up"))
    flags = ["--base", finished.path, "--data", backwards, "--eval-data", data, "--learning-rate", "4e-3"]
    flags += ["--batch-size", 8, "--max-steps", 50, "--warmup", 0, "--eval-every", 4, "--patience", 2, "--json"]
    last = command("train", "classification", *flags, "-o", tmp_path / "last", "--keep", "last")
    assert "Training made the model worse: accuracy went from 1.0000 to 0." in last.stderr
    assert json.loads(last.stdout)["worse"] and "made the model worse" in (tmp_path / "last/README.md").read_text()
    best = json.loads(command("train", "classification", *flags, "-o", tmp_path / "best").stdout)
    record = metrics(tmp_path / "best")
    scores = [each["metrics"]["accuracy"] for each in record["validation"]]
    assert record["kept_step"] < record["steps"] < 50 and record["notes"]["stopped_early"]
    assert best["after"]["metrics"]["accuracy"] == max(scores) > scores[-1]
    assert taskzoo.evaluate(tmp_path / "best", data).value == max(scores)


def test_a_finished_run_is_replaced_only_on_request_and_other_folders_never(train, finished, tmp_path):
    out = shutil.copytree(finished.path, tmp_path / "out")
    for how in ({}, {"resume": True}):
        with pytest.raises(OutputError, match="--overwrite"):
            train(out, **how)
    with pytest.raises(OutputError, match="would be replaced"):
        train(out, data=reviews(out / "reviews.csv"), overwrite=True)
    assert same_weights(finished, out)
    assert not same_weights(finished, train(out, max_steps=1, holdout=0, overwrite=True))
    for name in ("notes", "other.partial"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text("{}")
        with pytest.raises(OutputError, match=r"not an empty folder|in the way"):
            train(tmp_path / name.partition(".")[0], overwrite=True)
        assert (tmp_path / name / "config.json").exists()


def test_two_runs_cannot_write_one_folder(train, tmp_path):
    def second():
        with pytest.raises(OutputError, match="Another run"):
            train(tmp_path / "out", overwrite=True)

    with at_step(1, second):
        assert train(tmp_path / "out", max_steps=2, holdout=0).path.exists()


def test_accumulated_batches_make_the_step_of_one_large_batch(train, tmp_path):
    still = tiny_checkpoint(tmp_path / "still", hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    how = {"base": still, "max_steps": 3, "holdout": 0, "warmup": 0}
    large = train(tmp_path / "a", **how, batch_size=16)
    assert train(tmp_path / "b", **how, batch_size=4, accumulate=4).loss == pytest.approx(large.loss, rel=1e-4)


def test_bf16_and_tensorboard(train, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    seen = set()
    with torch.nn.modules.module.register_module_forward_hook(
        lambda module, _, output: (
            seen.add(output.dtype) if module.training and type(module) is torch.nn.Linear else None
        )
    ):
        out = train(tmp_path / "out", max_steps=2, precision="bf16", tensorboard=True).path
    assert seen == {torch.bfloat16} and load_file(out / "model.safetensors")["classifier.bias"].dtype == torch.float32
    board = events.EventAccumulator(str(out / "runs")).Reload()
    assert [each.step for each in board.Scalars("train/loss")] == [1, 2] and board.Scalars("validation/accuracy")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"learning_rate": 1e30, "max_steps": 5, "holdout": 0}, ModelError, "diverged"),
        ({"precision": "fp16"}, InputError, "needs --device cuda"),
        ({"patience": 1, "holdout": 0}, InputError, "--patience needs scores"),
        ({"data": "-"}, DataError, "standard input"),
        ({"data": os.devnull}, DataError, "more than once"),
        ({"batch_size": 10**30}, InputError, "at most"),
        ({"epochs": 1e308}, InputError, "at most"),
    ],
)
def test_a_failed_run_leaves_nothing(train, tmp_path, options, error, message):
    with pytest.raises(error, match=message):
        train(tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


def test_a_plugin_with_its_own_loop_gets_the_split_the_scores_and_the_card(install, tmp_path):
    plugin = """
import shutil, taskzoo
from taskzoo_classification.plugin import evaluate, export, pipeline, task
from taskzoo_classification.data import read_examples
seen = []
@taskzoo.hookimpl
def train(request):
    seen.extend(read_examples(each).inputs for each in (request.data, request.eval_data))
    shutil.copytree(request.base.folder, request.output, dirs_exist_ok=True)
    return 0.5
"""
    install("taskzoo-own", "[taskzoo.tasks]\nown = own_loop", own_loop=plugin)
    base = tiny_checkpoint(
        tmp_path / "base", "bert", "AutoModelForSequenceClassification", id2label={0: "up", 1: "down"}
    )
    checkpoint = taskzoo.train("own", reviews(tmp_path / "a.csv"), tmp_path / "out", base=base)
    trained, held = sys.modules["own_loop"].seen
    assert (len(trained), len(held), len({*trained, *held})) == (115, 13, 128)
    assert checkpoint.before == checkpoint.after and checkpoint.after.examples == 13
    assert {"README.md", "recipe.toml", "metrics.json"} <= {each.name for each in checkpoint.path.iterdir()}


def test_two_processes_make_the_steps_of_one_with_twice_the_batch(train, data, tmp_path):
    still = tiny_checkpoint(tmp_path / "still", hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    flags = ["--base", still, "--data", data, "-o", tmp_path / "two", "--json"]
    flags += ["--batch-size", "4", "--learning-rate", "3e-3", "--max-steps", "6", "--eval-every", "3"]
    done = subprocess.run(
        [*launcher, "--nproc-per-node", "2", "-m", "taskzoo", "train", "classification", *flags],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("Holding out") == 1
    one = train(tmp_path / "one", base=still, max_steps=6, eval_every=3)
    assert json.loads(done.stdout)["loss"] == pytest.approx(one.loss, rel=1e-3)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["one", "still", "two"]
