"""`taskzoo models`."""

from collections.abc import Sequence
from dataclasses import asdict

import click

from taskzoo.cli import common
from taskzoo.errors import InputError, PluginError

_LANGUAGES_SHOWN = 4


@click.command()
@click.option("--task", help="Only this task's models.")
@click.option("--search", "word", metavar="WORD", help="Ask the Hugging Face Hub for models with this in their id.")
@click.option("--limit", type=click.IntRange(1, 1000), default=20, show_default=True, help="Of the Hub's results.")
@common.json_flag
def models(task: str | None, word: str | None, limit: int, as_json: bool) -> None:
    """List the zoo's tested models. Their short names work wherever a model is taken."""
    if word is None:
        _list_zoo(task, as_json)
    else:
        _search(word, task, limit, as_json)


def _list_zoo(task: str | None, as_json: bool) -> None:
    from taskzoo.host import Host

    host = Host()
    listed = []
    for name in host.names("task") if task is None else [task]:
        try:
            listed += [(name, not place, each) for place, each in enumerate(host.plugin(name).models())]
        except PluginError as error:
            if task is not None:
                raise
            click.echo(error, err=True)
    if as_json:
        common.show_json([{"task": name, "default": default, **asdict(each)} for name, default, each in listed])
    elif not listed:
        click.echo("The zoo has no such models. A plugin lists its own in its `models` hook.", err=True)
    else:
        rows = [
            (
                name if default else "",
                f"{each.name}{' *' if default else ''}",
                _size(each.parameters),
                _languages(each.languages),
                each.licence,
                f"{each.good_for}\n{each.hub_id}",
            )
            for name, default, each in listed
        ]
        common.show_table(("Task", "Name", "Size", "Languages", "Licence", "Good for, and hub id"), rows, whole=2)
        click.echo("* is the default of its task. Sizes count parameters.", err=True)


def _search(word: str, task: str | None, limit: int, as_json: bool) -> None:
    from taskzoo.host import Host
    from taskzoo.hub_search import search_hub

    if not word.strip():
        raise InputError("--search needs a word, such as --search german.")
    host = Host()
    hub_tags = () if task is None else host.plugin(task).task.hub_tags
    if task is not None and not hub_tags:
        raise PluginError(f"The task '{task}' states no hub_tags, so the Hub cannot pick its models. Leave out --task.")
    found = search_hub(word.strip(), hub_tags, limit)
    names = {each.hub_id: each.name for _, each in host.zoo()}
    if as_json:
        common.show_json([{**asdict(each), "name": names.get(each.hub_id)} for each in found])
    elif not found:
        click.echo(f"The Hub has no such model with '{word}' in its id. Try a shorter word.", err=True)
    else:
        rows = [
            (
                each.hub_id,
                _size(each.parameters),
                _languages(each.languages),
                each.licence or "",
                f"{each.downloads:,}",
                f"in the zoo as {names[each.hub_id]}"
                if each.hub_id in names
                else "not tested" + ("; has code of its own" if each.remote_code else ""),
            )
            for each in found
        ]
        common.show_table(("Hub id", "Size", "Languages", "Licence", "Downloads", "Note"), rows)


def _size(parameters: int | None) -> str:
    if parameters is None:
        return ""
    return f"{parameters / 1e9:.3g}B" if parameters >= 999_500_000 else f"{parameters / 1e6:.3g}M"


def _languages(codes: Sequence[str]) -> str:
    return ", ".join(codes) if len(codes) <= _LANGUAGES_SHOWN else f"{len(codes)} languages"
