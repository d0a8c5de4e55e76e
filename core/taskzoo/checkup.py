"""What `taskzoo plugins check` does: look for the usual mistakes, then run the contract suite."""

import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

from taskzoo import mistakes
from taskzoo.errors import PluginError, TaskzooError
from taskzoo.host import Host, Plugin
from taskzoo.model import Model
from taskzoo.options import describe
from taskzoo.torchless import without_torch


@dataclass(frozen=True)
class Finding:
    plugin: str
    check: str
    result: Literal["passed", "failed", "skipped"]
    detail: str = ""


def check_plugin(kind: str, name: str, *, quick: bool = False) -> Iterator[Finding]:
    """Of a task or a watcher. With `quick`, nothing is trained."""
    host = Host()

    def module() -> object:
        return host.load(kind, name)

    # A stage is tried only if those before it passed, so that one mistake is reported once.
    stages: list[dict[str, Callable[[], object]]] = [
        {"It loads, and is the only one of its name": module},
        {"Its plugin API version fits": lambda: _refuse(mistakes.api_version(module()))},
        {
            "Its hooks are marked and rightly spelt": lambda: _refuse(
                mistakes.hook_names(kind, module()) + mistakes.unmarked_hooks(kind, module())
            ),
            "Its hooks get their arguments": lambda: _refuse(mistakes.hook_arguments(module())),
        },
    ]
    if kind == "task":
        stages += [
            {"It describes its task and its models": lambda: host.plugin(name).models()},
            {
                "Its models, options and methods have names of their own": lambda: _refuse(_clashes(host, name)),
                "It loads without PyTorch": lambda: without_torch(name),
            },
        ]
    for stage in stages:
        findings = [_finding(name, claim, look) for claim, look in stage.items()]
        yield from findings
        if any(each.result == "failed" for each in findings):
            return
    if kind == "task" and not quick:
        yield from _contract(host.plugin(name))


def _refuse(found: list[str]) -> None:
    if found:
        raise PluginError(" ".join(found))


def _finding(name: str, claim: str, look: Callable[[], object]) -> Finding:
    try:
        look()
    except Exception as error:
        return Finding(name, claim, "failed", _explain(error))
    return Finding(name, claim, "passed")


def _clashes(host: Host, name: str) -> list[str]:
    plugin = host.plugin(name)
    task, zoo = plugin.task, host.zoo()
    found = [
        f"The short name '{own.name}' also stands for {other.hub_id}, in the task '{owner}'. Choose another."
        for own in plugin.models()
        for owner, other in zoo
        if own.name == other.name and own.hub_id != other.hub_id
    ]
    found += [
        f"The method '{method}' is hidden by taskzoo.Model's own. Choose another name."
        for method in task.methods
        if hasattr(Model, method)
    ]
    for command, options in (("run", task.options), ("train", task.train_options)):
        taken = {flag for each in host.load("command", command).params for flag in each.opts}
        found += [
            f"The option '{option}' clashes with {flag} of `taskzoo {command}`. Choose another name."
            for option in describe(options)
            if (flag := f"--{option.replace('_', '-')}") in taken
        ]
    return found


def _contract(plugin: Plugin) -> Iterator[Finding]:
    from taskzoo.testing.checks import Skipped, all_checks
    from taskzoo.testing.subject import Subject, kit_of

    with TemporaryDirectory(prefix="taskzoo-check-") as scratch:
        try:
            subject = Subject(kit_of(plugin, Path(scratch, "kit")), Path(scratch))
        except Exception as error:
            yield Finding(plugin.name, "It has a kit for the contract suite", "failed", _explain(error))
            return
        reported: list[Exception] = []
        blocked = 0
        for check in all_checks():
            try:
                check.run(subject)
            except Skipped as reason:
                yield Finding(plugin.name, check.claim, "skipped", str(reason))
            except Exception as error:
                if error in reported:
                    blocked += 1
                else:
                    reported.append(error)
                    yield Finding(plugin.name, check.claim, "failed", _explain(error))
            else:
                yield Finding(plugin.name, check.claim, "passed")
        if blocked:
            yield Finding(plugin.name, f"{blocked} more checks", "skipped", "They need a step that failed above.")


def _explain(error: Exception) -> str:
    """An error that nobody foresaw comes with its traceback, since the reader is the code's author."""
    if isinstance(error, AssertionError | TaskzooError) and str(error):
        return str(error)
    return "".join(traceback.format_exception(error, limit=-6)).strip()
