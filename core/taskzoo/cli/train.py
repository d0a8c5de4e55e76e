"""`taskzoo train`."""

from typing import Any

import click

from taskzoo.cli import common
from taskzoo.cli.task_flags import TaskCommand, given, option_flags


def _flags(ctx: click.Context, values: dict[str, Any]) -> list[click.Option]:
    from taskzoo.host import Host

    return option_flags(Host().plugin(values["task"]).task.train_options)


@click.command(cls=TaskCommand, task_flags=_flags)
@click.argument("task")
@click.option("--base", metavar="MODEL", help="The model to start from. Each task has a default.")
@common.data_flag("Training data.", required=True)
@click.option("--eval-data", multiple=True, metavar="FILE", help="Scores the model before and after. May repeat.")
@click.option("--output", "-o", required=True, metavar="DIR", help="A new folder for the checkpoint.")
@common.columns_flag
@common.device_flag
@common.threads_flag
@common.max_length_flag
@common.json_flag
def train(
    task: str,
    base: str | None,
    data: tuple[str, ...],
    eval_data: tuple[str, ...],
    output: str,
    columns: dict[str, str],
    device: str,
    threads: int | None,
    max_length: int | None,
    as_json: bool,
    **rest: Any,
) -> None:
    """Train a checkpoint.

    `taskzoo train TASK --help` also lists the task's own options.
    """
    from taskzoo import training
    from taskzoo.data import Data

    checkpoint = training.train(
        task,
        Data.of(data, columns),
        output,
        base=base,
        eval_data=Data.of(eval_data, columns) if eval_data else None,
        device=device,
        threads=threads,
        max_length=max_length,
        **given(rest.items(), "option"),
    )
    before, after = checkpoint.before, checkpoint.after
    if as_json:
        common.show_json({"checkpoint": output, "loss": checkpoint.loss, "before": before, "after": after})
    elif after:
        earlier = before.metrics if before else {}
        rows = [(x, f"{earlier[x]:.4f}" if x in earlier else "", f"{value:.4f}") for x, value in after.metrics.items()]
        common.show_table(("Metric", "Before", "After"), rows)
    click.echo(f"Wrote {output} (mean training loss {checkpoint.loss:.4f}).", err=True)
    if not (before and after and before.main == after.main):
        return
    if after.value < before.value if after.higher_is_better else after.value > before.value:
        click.echo(
            f"Training made the model worse: {after.main} went from {before.value:.4f} to {after.value:.4f}.", err=True
        )
