"""`taskzoo train`."""

from typing import TYPE_CHECKING, Any

import click

from taskzoo.cli import common
from taskzoo.cli.task_flags import TaskCommand, given, option_flags

if TYPE_CHECKING:
    from taskzoo.training import Checkpoint


def _flags(ctx: click.Context, values: dict[str, Any]) -> list[click.Option]:
    from taskzoo.host import Host

    return option_flags(Host().plugin(values["task"]).task.train_options)


def _list_recipes(ctx: click.Context, param: click.Parameter, asked: bool) -> None:
    if not asked or ctx.resilient_parsing:
        return
    from taskzoo.errors import PluginError
    from taskzoo.fitting import recipe
    from taskzoo.host import Host

    rows = []
    for task in Host().names("task"):
        try:
            rows += [
                (task, name, str(recipe.read(task, x).get("description", "")))
                for name, x in recipe.shipped(task).items()
            ]
        except PluginError as error:
            click.echo(error, err=True)
    common.show_table(("Task", "Recipe", "What it trains"), rows, whole=2)
    ctx.exit()


def _parse_settings(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> dict[str, Any]:
    """A key that repeats has a list."""
    found: dict[str, list[str]] = {}
    for key, equals, value in (each.partition("=") for each in values):
        if not equals:
            raise click.BadParameter("write STAGE.KEY=VALUE, such as mlm.data=corpus.txt.")
        found.setdefault(key, []).append(value)
    return {key: each if len(each) > 1 else each[0] for key, each in found.items()}


@click.command(cls=TaskCommand, task_flags=_flags)
@click.argument("task")
@click.option("--base", metavar="MODEL", help="The model to start from. Each task has a default.")
@common.data_flag("Training data, unless the recipe names it.", required=False)
@click.option("--eval-data", multiple=True, metavar="FILE", help="To score on; else part of --data. May repeat.")
@click.option("--output", "-o", required=True, metavar="DIR", help="A new folder for the checkpoint.")
@click.option("--recipe", metavar="FILE.toml", help="Settings, from a file or by name. Flags override them.")
@click.option(
    "--set", "settings", multiple=True, callback=_parse_settings, metavar="STAGE.KEY=VALUE", help="For one stage."
)
@click.option(
    "--list-recipes",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_list_recipes,
    help="List those shipped.",
)
@click.option("--resume", is_flag=True, help="Go on from the last save, if the run was stopped.")
@click.option("--overwrite", is_flag=True, help="Replace a finished run, or start a stopped one again.")
@common.columns_flag
@common.columns_option("--eval-columns", "The same for --eval-data. By default --columns, if they fit.")
@common.device_flag
@common.threads_flag
@common.max_length_flag
@common.trust_flag
@common.json_flag
def train(
    task: str, data: tuple[str, ...], eval_data: tuple[str, ...], output: str, as_json: bool, **rest: Any
) -> None:
    """Train a checkpoint.

    `taskzoo train TASK --help` also lists the task's own options.
    """
    from taskzoo import training
    from taskzoo.fitting import processes

    if not data and not rest["recipe"]:
        raise click.UsageError("Missing option '--data'.")
    general = ("base", "recipe", "settings", "resume", "overwrite", "threads", "max_length")
    checkpoint = training.train(
        task,
        data or None,
        output,
        eval_data=eval_data or None,
        device=rest["device"] or "cpu",
        **{name: rest[name] for name in general},
        **{name: rest[name] for name in ("columns", "eval_columns") if rest[name]},
        **given(rest.items(), "option"),
    )
    if processes.rank():
        return
    if as_json:
        stages = {name: _summary(each) for name, each in checkpoint.stages.items()}
        common.show_json(_summary(checkpoint) | {"checkpoint": output} | ({"stages": stages} if stages else {}))
    else:
        _show(checkpoint)
    click.echo(f"Wrote {output} (mean training loss {checkpoint.loss:.4f}).", err=True)
    for name, each in list(checkpoint.stages.items())[:-1]:
        if each.worse:  # which may be meant: what adaptation learns shows only after the next stage
            click.echo(f"On its own, the stage '{name}' scores worse than its base.", err=True)
    if checkpoint.worse:
        click.echo(checkpoint.warning, err=True)


def _summary(checkpoint: "Checkpoint") -> dict[str, Any]:
    names = ("loss", "before", "after", "worse")
    return {"checkpoint": str(checkpoint.path), **{name: getattr(checkpoint, name) for name in names}}


def _show(checkpoint: "Checkpoint") -> None:
    from taskzoo.fitting.report import comparison

    if checkpoint.before and checkpoint.after:
        common.show_table(("Metric", "Before", "After"), comparison(checkpoint))
    elif checkpoint.after:
        common.show_table(("Metric", "After"), [(name, after) for name, _, after in comparison(checkpoint)])
    rows = [
        (name, *next((row for row in comparison(each) if each.after and row[0] == each.after.main), ("", "", "")))
        for name, each in checkpoint.stages.items()
    ]
    if any(each.after for each in checkpoint.stages.values()):
        common.show_table(("Stage", "Metric", "Before", "After"), rows)
