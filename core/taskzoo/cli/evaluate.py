"""`taskzoo evaluate`."""

from typing import Any

import click

from taskzoo.cli import common


@click.command()
@click.argument("models", nargs=-1, required=True, metavar="MODEL...")
@common.data_flag("Labelled data.", required=True)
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
    from taskzoo.usage import counting

    labelled = Data.of(data, columns)
    labelled.split()  # a missing file, like a missing model, is found before any work is spent
    task = settings.pop("task")
    results = []
    for found in [find(name, task) for name in models]:
        model = found.load(**settings)
        with counting() as usage:
            results.append(evaluating.evaluate(model, labelled))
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
