"""Runs any transformers Trainer with progress, scoring, early stopping and saves that survive a kill. Imports torch."""

import logging
import math
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from taskzoo.errors import ModelError, needs_extra
from taskzoo.fitting import processes
from taskzoo.fitting.quick import quickened
from taskzoo.fitting.run import Check, History
from taskzoo.fitting.unfinished import folder_digest
from taskzoo.progress import Progress
from taskzoo.train_request import TrainRequest

log = logging.getLogger("taskzoo")

Save = Callable[[Path], object]
"""Writes a whole checkpoint of the model, as it is now, into an empty folder."""

SAVE_EVERY_S = 300
MOST_CHECKS = 10
_TRAINED_FOR_EACH_SCORED = 3
"""Examples. Scoring one costs about a third of training on one, so scoring takes about a tenth of the time."""
_LOSSES_SHOWN = 20
_WEIGHTS, _HISTORY = "weights.pt", "history.json"
_DIVERGED = "Training diverged: the loss or some weights are NaN or infinite. Lower --learning-rate."


def fit(request: TrainRequest, trainer: Any, save: Save) -> float:
    """Train, write the best checkpoint into `request.output`, and return the mean loss.

    The trainer's arguments come from `training_arguments`. Its `eval_dataset`, if any, gives the validation loss.
    """
    loss = fit_in_place(request, trainer, save)
    if not processes.rank():
        save(request.output)
    return loss


def fit_in_place(request: TrainRequest, trainer: Any, save: Save) -> float:
    """The same, but the best weights are only left in the model."""
    with ExitStack() as stack:
        watch = _Watch(request, trainer, save, stack)
        stack.enter_context(redirect_stdout(sys.stderr))
        stack.enter_context(quickened(trainer.model))
        stack.enter_context(_deferred_stop(watch.ask_to_stop))
        trainer.train(resume_from_checkpoint=watch.resumed and str(watch.resumed))
        watch.finish()
    return float(np.mean(request.run.history.losses))


class _Watch(transformers.TrainerCallback):  # type: ignore[misc]
    def __init__(self, request: TrainRequest, trainer: Any, save: Save, stack: ExitStack) -> None:
        self._options, self._run = request.options, request.run
        self._trainer, self._save, self._stack = trainer, save, stack
        self._asked_to_stop = self._interrupted = False
        self._board: Any = None
        # The history is written last, so a save that a kill cut short has none.
        saves = [path.parent for path in self._run.state.glob(f"checkpoint-*/{_HISTORY}")]
        self.resumed = max(saves, key=lambda path: int(path.name.partition("-")[2]), default=None)
        trainer.args.output_dir = str(self._run.state)
        for callback in (transformers.PrinterCallback, transformers.ProgressCallback):
            trainer.remove_callback(callback)
        trainer.add_callback(self)
        # The trainer's own saves leave out a loss's weights, and hold frozen ones. These hold what the optimiser has.
        trainer.save_model = lambda folder, **_: Path(folder).mkdir(parents=True, exist_ok=True)
        trainer._load_from_checkpoint = lambda *_: None
        trainer._save_checkpoint = _writing()(trainer._save_checkpoint)

    def ask_to_stop(self) -> None:
        self._asked_to_stop = True

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.resumed:
            self._load(self.resumed / _WEIGHTS)
            self._run.history = History.read(self.resumed / _HISTORY)
            log.info("Resuming after step %d", state.global_step)
        elif (self._options.warmup_steps or 0) >= state.max_steps:
            log.warning(
                "The run has %d steps, so its rate never ends its warm-up of %d. Give --warmup 0.1, or more --epochs.",
                state.max_steps,
                self._options.warmup_steps,
            )
        self._step_examples = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
        affordable = state.max_steps * self._step_examples // (_TRAINED_FOR_EACH_SCORED * self._run.eval_examples or 1)
        checks = MOST_CHECKS if self._options.patience else min(max(affordable, 1), MOST_CHECKS)
        self._eval_every = self._options.eval_every or math.ceil(state.max_steps / checks)
        if self._options.tensorboard and not processes.rank():
            with needs_extra("tensorboard", "--tensorboard"):
                from torch.utils.tensorboard import SummaryWriter
            writer = SummaryWriter(str(self._run.folder / "runs"), purge_step=state.global_step + 1)
            self._board = self._stack.enter_context(writer)
            log.info("Watch with: tensorboard --logdir %s", self._run.folder / "runs")
        self._progress = self._stack.enter_context(Progress("Step"))
        self._show(state)
        self._saved_at = self._step_began = time.monotonic()

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._seed(state.global_step + 1)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_log = True
        # The trainer clears only the model's gradients, so those of a loss's own weights would add up.
        self._trainer.optimizer.zero_grad()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        state.log_history.clear()
        if "loss" not in logs:
            return
        step, loss, history = state.global_step, float(logs["loss"]), self._run.history
        if not math.isfinite(loss):
            raise ModelError(_DIVERGED)
        history.losses.append(loss)
        history.seconds += time.monotonic() - self._step_began
        self._show(state)
        self._plot(step, {"train/loss": loss, "train/learning_rate": logs.get("learning_rate")})
        last = step >= state.max_steps
        checked = (last or step % self._eval_every == 0) and self._check(step)
        if not last and self._options.patience and history.checks_without_gain >= self._options.patience:
            log.info("Stopping early: the last %d scores were no better.", self._options.patience)
            self._run.note("stopped_early", True)
            last = True
        every = self._options.save_every
        due = step % every == 0 if every else time.monotonic() - self._saved_at > SAVE_EVERY_S
        if not last and processes.any_of(checked or due or self._asked_to_stop):
            control.should_save = True
            self._interrupted = processes.any_of(self._asked_to_stop)
        control.should_training_stop |= last or self._interrupted
        self._step_began = time.monotonic()

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        processes.any_of(False)  # each process writes a part
        processes.on_first(lambda: self._seal(self._run.state / f"checkpoint-{state.global_step}"))
        self._saved_at = self._step_began = time.monotonic()

    def finish(self) -> None:
        run, steps = self._run, len(self._run.history.losses)
        if self._interrupted:
            log.warning("Saved after step %d. To go on, give the same command with --resume.", steps)
            raise KeyboardInterrupt
        best = run.history.best if self._options.keep == "best" else None
        run.kept = best or (run.history.checks[-1] if run.history.checks else None)
        if best and best.step < steps:
            log.info("Keeping the checkpoint of step %d, which scored best.", best.step)
            self._load(self._best_path(best.step))
        if not all(each.isfinite().all() for each in self._trainer.model.parameters()):
            raise ModelError(_DIVERGED)
        run.note("examples_per_second", round(steps * self._step_examples / run.history.seconds, 1))

    def _show(self, state: Any) -> None:
        if not processes.rank():
            losses = self._run.history.losses[-_LOSSES_SHOWN:]
            self._progress.update(state.global_step, state.max_steps, f"loss {np.mean(losses):.4f}" if losses else "")

    def _check(self, step: int) -> bool:
        """Score the model, if there is anything to score it on."""
        if self._trainer.eval_dataset is None and self._run.score is None:
            return False
        self._seed(0)  # the same masks or noise each time
        loss = None if self._trainer.eval_dataset is None else self._trainer.evaluate().get("eval_loss")
        check = processes.on_first(lambda: self._scored(step, loss))
        self._run.history.checks.append(check)
        if self._run.history.best is check and self._options.keep == "best" and step < self._trainer.state.max_steps:
            processes.on_first(lambda: self._store(self._best_path(step)))
        shown = {"validation loss": check.validation_loss}
        if check.scores and check.scores.main != "loss":
            shown[check.scores.main] = check.scores.value
        log.info("Step %d: %s", step, ", ".join(f"{name} {x:.4f}" for name, x in shown.items() if x is not None))
        self._plot(step, {f"validation/{name.removeprefix('validation ')}": x for name, x in shown.items()})
        return True

    def _scored(self, step: int, loss: float | None) -> Check:
        if self._run.score is None:
            return Check(step, loss, None)
        with tempfile.TemporaryDirectory(dir=self._run.folder) as name:
            self._save(Path(name))
            scores = self._run.score(Path(name))
            loss = scores.metrics.get("loss") if loss is None and scores else loss
            return Check(step, loss, scores, folder_digest(Path(name)))

    def _seal(self, folder: Path) -> None:
        """Complete the trainer's save, and only then remove what it replaces."""
        self._store(folder / _WEIGHTS)
        self._run.history.write(folder / "history.tmp")
        (folder / "history.tmp").replace(folder / _HISTORY)
        best = self._run.history.best
        for path in self._run.state.glob("checkpoint-*"):
            if path != folder:
                (path / _HISTORY).unlink(missing_ok=True)
                shutil.rmtree(path)
        for path in self._run.state.glob("best-*"):
            if not best or path != self._best_path(best.step):
                path.unlink()

    def _best_path(self, step: int) -> Path:
        return self._run.state / f"best-{step}.pt"

    def _tensors(self) -> list[Tensor]:
        trained = [each for group in self._trainer.optimizer.param_groups for each in group["params"]]
        return [each.detach() for each in (*trained, *self._trainer.model.buffers())]

    def _store(self, path: Path) -> None:
        path.parent.mkdir(exist_ok=True)
        with _writing():
            torch.save(self._tensors(), path)

    def _load(self, path: Path) -> None:
        for own, stored in zip(self._tensors(), torch.load(path, "cpu", weights_only=True, mmap=True), strict=True):
            if not own.equal(stored.to(own.device)):  # a constant buffer may be a view that cannot be written
                own.copy_(stored)

    def _seed(self, step: int) -> None:
        """Each step's chance is its own, so neither scoring nor a resume can shift it."""
        sequence = np.random.SeedSequence([self._options.seed, step, processes.rank()])
        transformers.set_seed(int(sequence.generate_state(1)[0]))

    def _plot(self, step: int, values: dict[str, float | None]) -> None:
        for name, value in values.items():
            if self._board and value is not None:
                self._board.add_scalar(name, value, step)


@contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:  # how PyTorch reports a full disk
        raise OSError("its state could not be saved in full") from error


@contextmanager
def _deferred_stop(ask: Callable[[], None]) -> Iterator[None]:
    """The first Ctrl-C or SIGTERM lets the step end and be saved. A second acts as it always does."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    # A signal that the program ignores or handles in a way of its own is left alone.
    usual = {
        number: handler
        for number in (signal.SIGINT, signal.SIGTERM)
        if (handler := signal.getsignal(number)) in (signal.default_int_handler, signal.SIG_DFL)
    }

    def restore() -> None:
        for number, handler in usual.items():
            signal.signal(number, handler)

    def handle(*_: object) -> None:
        restore()
        ask()
        log.warning("Stopping after this step. Press Ctrl-C again to stop at once.")

    for number in usual:
        signal.signal(number, handle)
    try:
        yield
    finally:
        restore()
