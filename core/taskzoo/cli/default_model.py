"""`--task` alone stands for that task's default model, in every command whose first argument is a model."""

import re
from itertools import pairwise
from pathlib import Path

import click

MODEL_ARGUMENTS = ("model", "models")
_ID_OR_PATH = re.compile(r"[\w.~:=+@/\\-]+", re.ASCII)


def with_default_model(command: click.Command, args: list[str]) -> list[str]:
    """A command's arguments, with the default model in front if they name a task and no model."""
    arguments = [each for each in command.params if isinstance(each, click.Argument)]
    if not arguments or arguments[0].name not in MODEL_ARGUMENTS:
        return args
    if not any(each == "--task" or each.startswith("--task=") for each in args):
        return args
    trial = click.Context(command, resilient_parsing=True, ignore_unknown_options=True, allow_extra_args=True)
    trial.help_option_names = []
    click.Command.parse_args(command, trial, list(args))
    words = [word for each in arguments for word in _words(trial.params.get(each.name or ""))]
    task = trial.params.get("task")
    if not isinstance(task, str):
        return args
    from taskzoo.host import Host

    host = Host()
    if words:
        names = {each.name for _, each in host.zoo()}
        if words[0].startswith("-"):  # one of the task's flags, which a model must come before
            named = any(_surely_a_model(word, names) for word in words)
        else:
            named = len(arguments) == 1 or _surely_a_model(words[0], names) or not _surely_text(words, trial)
        if named:
            return args
    return [host.default_model(task), *args]


def _words(value: object) -> list[str]:
    return [each for each in (value if isinstance(value, tuple) else [value]) if isinstance(each, str)]


def _surely_a_model(word: str, short_names: set[str]) -> bool:
    try:
        folder = bool(word) and Path(word).is_dir()
    except OSError:  # a text too long to be a path
        folder = False
    return folder or word.casefold() in short_names or ("/" in word and bool(_ID_OR_PATH.fullmatch(word)))


def _surely_text(words: list[str], trial: click.Context) -> bool:
    """A mistyped model must not be run as text. So a word that could be a name is text only if it is the one input."""
    if trial.params.get("sources") or words[0].endswith(("/", "\\")) or words[0].startswith(("/", "./", "../", "~/")):
        return False
    if not _ID_OR_PATH.fullmatch(words[0]):
        return True
    only_flags = all(b.startswith("-") or (a.startswith("-") and " " not in b) for a, b in pairwise(words))
    return len(words) == 1 or (words[0].isalpha() and only_flags)
