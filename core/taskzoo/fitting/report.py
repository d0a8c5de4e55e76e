"""What a finished run leaves beside its weights: the recipe, the metrics, a plot and a model card."""

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from taskzoo.data import Data
from taskzoo.errors import MissingExtraError, needs_extra
from taskzoo.fitting.card import table, write_card, write_text
from taskzoo.fitting.run import Run, merit, scores_from
from taskzoo.fitting.stage import Stage, to_toml
from taskzoo.source import Source
from taskzoo.task import Scores

log = logging.getLogger("taskzoo")

RECIPE, METRICS, PLOT = "recipe.toml", "metrics.json", "loss.png"
_MOST_POINTS = 200


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    loss: float
    """The mean training loss."""
    before: Scores | None
    """The base model on the evaluation data, if there is any and the base can do the task."""
    after: Scores | None
    stages: Mapping[str, "Checkpoint"] = field(default_factory=dict)
    """Of a chain: every stage by name. The last is this one."""

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def worse(self) -> bool:
        """Whether the base scored better than the result."""
        before, after = self.before, self.after
        return bool(before and after and before.main == after.main and merit(after) < merit(before))

    @property
    def warning(self) -> str:
        if not (self.worse and self.before and self.after):
            return ""
        return (
            f"Training made the model worse: {self.after.main} went from {self.before.value:.4f} to "
            f"{self.after.value:.4f}. Use the base model, or check the labels and lower --learning-rate."
        )

    @classmethod
    def read(cls, folder: Path) -> "Checkpoint":
        stored = json.loads((folder / METRICS).read_bytes())
        return cls(folder, stored["loss"], scores_from(stored["before"]), scores_from(stored["after"]))


def comparison(checkpoint: Checkpoint) -> list[tuple[str, str, str]]:
    """Each metric's name, before and after."""
    earlier = checkpoint.before.metrics if checkpoint.before else {}
    later = checkpoint.after.metrics if checkpoint.after else {}
    return [(name, f"{earlier[name]:.4f}" if name in earlier else "", f"{x:.4f}") for name, x in later.items()]


def write_report(checkpoint: Checkpoint, stage: Stage, run: Run, base: Source, summary: str, scored_on: str) -> None:
    """`summary` says what the task does, and `scored_on` what the scores were taken on."""
    folder, history = checkpoint.path, run.history
    write_text(folder / RECIPE, to_toml([stage]))
    parts = np.array_split(np.arange(len(history.losses)), min(len(history.losses), _MOST_POINTS) or 1)
    losses = np.array(history.losses)
    metrics = {
        "task": stage.task,
        "base": base.name if stage.base else None,
        "revision": base.revision,
        "loss": checkpoint.loss,
        "before": checkpoint.before and asdict(checkpoint.before),
        "after": checkpoint.after and asdict(checkpoint.after),
        "worse": checkpoint.worse,
        "steps": len(history.losses) or None,
        "kept_step": run.kept.step if run.kept else len(history.losses) or None,
        "notes": run.notes,
        "training": [{"step": int(part[-1]) + 1, "loss": float(losses[part].mean())} for part in parts if len(part)],
        "validation": [
            {"step": x.step, "loss": x.validation_loss, "metrics": x.scores and dict(x.scores.metrics)}
            for x in history.checks
        ],
        "versions": {name: version(name) for name in ("taskzoo", "torch", "transformers")},
    }
    write_text(folder / METRICS, json.dumps(metrics, indent=1, ensure_ascii=False, default=float))
    if history.losses:
        try:
            _plot(folder / PLOT, metrics, checkpoint)
        except MissingExtraError as error:
            log.warning("%s is left out. %s", PLOT, error)
    if not (folder / "README.md").exists():  # a plugin may write a card of its own
        _card(checkpoint, stage, metrics, summary, scored_on)


def named(data: Data) -> str:
    """Without the folders above, which say nothing to a card's reader and may be private."""
    return ", ".join(f"`{Path(x).resolve().name if Data.of(x).path else x}`" for x in data.sources)


def _setting(value: object) -> str:
    if isinstance(value, list | tuple):
        return ", ".join(map(_setting, value))
    return Path(value).name if isinstance(value, str) and Path(value).is_absolute() else str(value)


def _plot(path: Path, metrics: Mapping[str, Any], checkpoint: Checkpoint) -> None:
    with needs_extra("train", "The plot"):
        from matplotlib.figure import Figure

    def draw(axes: Any, points: Sequence[tuple[int, float | None]], **style: Any) -> None:
        if known := [(step, value) for step, value in points if value is not None]:
            axes.plot(*zip(*known, strict=True), **style)

    after, before = checkpoint.after, checkpoint.before
    figure = Figure(figsize=(10 if after else 5.5, 3.6), layout="constrained")
    panels = figure.subplots(1, 2 if after else 1, squeeze=False, sharex=True)[0]
    draw(panels[0], [(x["step"], x["loss"]) for x in metrics["training"]], label="training")
    draw(panels[0], [(x["step"], x["loss"]) for x in metrics["validation"]], label="validation", marker="o")
    panels[0].set(xlabel="step", ylabel="loss")
    if after:
        points = [(x["step"], (x["metrics"] or {}).get(after.main)) for x in metrics["validation"]]
        draw(panels[1], points, label="validation", marker="o", color="C1")
        draw(panels[1], [(metrics["kept_step"], after.value)], label="kept", marker="*", ms=14, ls="", color="C2")
        if before and before.main == after.main and metrics["base"]:
            panels[1].axhline(before.value, label="base model", color="grey", linestyle="--")
        panels[1].set(xlabel="step", ylabel=after.main)
    for axes in panels:
        axes.legend()
    figure.savefig(path, dpi=100)


def _card(checkpoint: Checkpoint, stage: Stage, metrics: Mapping[str, Any], summary: str, scored_on: str) -> None:
    folder, base = checkpoint.path, metrics["base"]
    settings = {**stage.settings(), **metrics["notes"]}
    shown = [(key, _setting(x)) for key, x in settings.items() if key not in ("task", "base", "data", "eval_data")]
    results = [f"**{checkpoint.warning}**"] if checkpoint.worse else []
    limits = "It has learnt from the data above" + (" and from its base model's" if base else " alone")
    limits += ", and may repeat their errors and biases. Nothing is known of it on other kinds of text or languages."
    if checkpoint.after:
        results += [
            f"On {scored_on} ({checkpoint.after.examples:,} examples). The main metric is `{checkpoint.after.main}`.",
            table(("Metric", "Before", "After"), comparison(checkpoint)),
        ]
        if stage.options.keep == "best" and len(metrics["validation"]) > 1:
            limits += " The scored data also chose the checkpoint, so new data will score a little lower."
    else:
        results.append("The model has not been scored.")
    results.append(f"The mean training loss was {checkpoint.loss:.4f}.")
    if metrics["steps"]:
        results[-1] += f" The weights are those of step {metrics['kept_step']:,} of {metrics['steps']:,}."
    if (folder / PLOT).exists():
        results.append(f"![Training and validation loss]({PLOT})")
    write_card(
        folder,
        f"{stage.task} model, {f'fine-tuned from {base}' if base else 'trained from nothing'}",
        {
            "library_name": "sentence-transformers" if (folder / "modules.json").exists() else "transformers",
            "base_model": base if metrics["revision"] else None,
            "tags": ["taskzoo", stage.task],
        },
        {
            "Intended use": f"{summary}, on text like the training data.\n\n"
            "    taskzoo run MODEL --input FILE\n    taskzoo export MODEL -o bundle/",
            "Data": f"Trained on {named(stage.data)}.",
            "Settings": f"{table(('Setting', 'Value'), shown)}\n\n`{RECIPE}` repeats the run, with `--recipe`.",
            "Results": "\n\n".join(results),
            "Limits": f"{limits} The licences of the data{' and of the base model' if base else ''} apply.",
        },
    )
