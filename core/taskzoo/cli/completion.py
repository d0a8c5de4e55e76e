"""`taskzoo completion`, and what the shell offers for the arguments of every command."""

from collections.abc import Callable

import click
from click.shell_completion import CompletionItem, get_completion_class

from taskzoo.cli.default_model import MODEL_ARGUMENTS

Completer = Callable[[click.Context, str], list[CompletionItem]]


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(ctx: click.Context, shell: str) -> None:
    """Print the script that completes commands, tasks and models.

    \b
    bash, zsh: eval "$(taskzoo completion bash)"
    fish:      taskzoo completion fish | source
    """
    kind = get_completion_class(shell)
    assert kind is not None
    click.echo(kind(ctx.find_root().command, {}, "taskzoo", "_TASKZOO_COMPLETE").source())


def add_completers(command: click.Command) -> None:
    """By the names that mean the same in every command, so that an outside command gets them too."""
    for each in getattr(command, "commands", {}).values():
        add_completers(each)
    for param in command.params:
        completer: Completer | None = None
        if param.name in ("task", "target"):
            completer = _installed(param.name)
        elif param.name in MODEL_ARGUMENTS or param.metavar == "MODEL":
            completer = _models
        elif any(word in f"{param.metavar} {param.name}".upper() for word in ("FILE", "DIR", "BUNDLE")):
            completer = _files
        if completer and param.type is click.STRING:
            param.shell_complete = completer  # type: ignore[method-assign, assignment]


def _installed(kind: str) -> Completer:
    def complete(ctx: click.Context, start: str) -> list[CompletionItem]:
        from taskzoo.host import Host

        return [CompletionItem(name) for name in Host().names(kind) if name.startswith(start)]

    return complete


def _files(ctx: click.Context, start: str) -> list[CompletionItem]:
    return [CompletionItem(start, "file")]


def _models(ctx: click.Context, start: str) -> list[CompletionItem]:
    """Short names and folders. bash drops the names if it is asked to list folders, so they are listed here."""
    from pathlib import Path

    from taskzoo.host import Host

    task = ctx.params.get("task") if isinstance(ctx.params.get("task"), str) else None
    # Training starts from a model of any task.
    any_task = task is None or any(isinstance(x, click.Argument) and x.name == "task" for x in ctx.command.params)
    names = [
        CompletionItem(each.name, help=each.good_for)
        for name, each in Host().zoo()
        if each.name.startswith(start) and (any_task or name == task)
    ]
    if not names:
        return [CompletionItem(start, "dir")]
    folders = sorted(path.name for path in Path().iterdir() if path.is_dir() and not path.name.startswith("."))
    return [*names, *(CompletionItem(f"{name}/") for name in folders if name.startswith(start))]
