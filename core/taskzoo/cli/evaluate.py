"""`taskzoo evaluate`."""

from contextlib import suppress
from typing import Any

import click

from taskzoo.cli import common
from taskzoo.cli.task_flags import given, option_flags


class _WithTaskFlags(click.Command):
    """Also takes the evaluation flags of every installed task, so that they may stand before the model."""

    def get_params(self, ctx: click.Context) -> list[click.Parameter]:
        if "task_flags" not in ctx.meta:
            ctx.meta["task_flags"] = self._task_flags()
        return [*super().get_params(ctx), *ctx.meta["task_flags"]]

    def _task_flags(self) -> list[click.Option]:
        from taskzoo.errors import PluginError
        from taskzoo.host import Host

        host = Host()
        flags: dict[str | None, click.Option] = {}
        for task in host.names("task"):
            with suppress(PluginError):  # It is reported if a model needs it.
                for flag in option_flags(host.plugin(task).task.evaluate_options):
                    flag.help = f"({task}) {flag.help}"
                    flags.setdefault(flag.name, flag)
        return list(flags.values())


@click.command(cls=_WithTaskFlags)
@click.argument("models", nargs=-1, required=True, metavar="MODEL...")
@common.data_flag("Labelled data.", required=False)
@common.columns_flag
@common.model_flags
@common.json_flag
def evaluate(
    models: tuple[str, ...], data: tuple[str, ...], columns: dict[str, str], as_json: bool, **settings: Any
) -> None:
    """Score models on labelled data, side by side."""
    from dataclasses import asdict

    from taskzoo import evaluating
    from taskzoo.data import Data
    from taskzoo.model import find
    from taskzoo.options import parse
    from taskzoo.usage import counting

    labelled = Data.of(data, columns)
    options = given(settings.items(), "option")
    if not (data or options):
        raise click.UsageError("Missing option '--data'.")
    # A missing file, like a missing model or a wrong flag, is found before any work is spent.
    if data:
        labelled.split()
    if "-" in data and len(models) > 1:
        raise click.UsageError("Standard input can be read only once, so it serves one model. Name a file.")
    named = [find(name, settings["task"]) for name in models]
    for found in named:
        parse(found.plugin.task.evaluate_options, options)
    results = []
    for found in named:
        model = found.load(settings["device"], settings["threads"], settings["max_length"])
        with counting() as usage:
            results.append(evaluating.evaluate(model, labelled, **options))
        common.report_truncation(usage.truncated, model.max_length)
    if as_json:
        objects = [{"model": name, **asdict(scores)} for name, scores in zip(models, results, strict=True)]
        common.show_json(objects if len(objects) > 1 else objects[0])
        return
    names = dict.fromkeys(name for scores in results for name in (scores.main, *scores.metrics))
    rows = [
        (
            f"{name} (main)" if name == results[0].main else name,
            *(f"{scores.metrics[name]:.4f}" if name in scores.metrics else "" for scores in results),
        )
        for name in names
    ]
    common.show_table((f"{results[0].examples:,} examples", *models), rows)
