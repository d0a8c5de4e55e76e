"""Commands whose flags depend on the task that their first argument names."""

from collections.abc import Callable, Iterable
from typing import Any

import click

_PREFIX = "task_"


class TaskCommand(click.Command):
    """Parses twice: once to find the task, then with the task's flags too.

    `task_flags` gets the first parse's values, and may leave what it found in the context's `meta`.
    """

    def __init__(
        self, *args: Any, task_flags: Callable[[click.Context, dict[str, Any]], list[click.Option]], **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self._task_flags = task_flags

    def get_params(self, ctx: click.Context) -> list[click.Parameter]:
        return [*super().get_params(ctx), *ctx.meta.get("task_flags", [])]

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        first = click.Context(self, resilient_parsing=True, ignore_unknown_options=True, allow_extra_args=True)
        first.help_option_names = ctx.help_option_names
        super().parse_args(first, list(args))
        name = first.params.get(self.params[0].name or "")
        if isinstance(name, str) and not ctx.resilient_parsing:
            if name.startswith("-"):
                raise click.UsageError(f"No such option: {name}. A task's options come after the first argument.", ctx)
            ctx.meta["task_flags"] = self._task_flags(ctx, first.params)
        return super().parse_args(ctx, args)


def flag(name: str, group: str, *, switch: bool = False, **settings: Any) -> click.Option:
    """A flag whose value `given(values, group)` finds under `name`."""
    dashed = name.replace("_", "-")
    return click.Option(
        [f"--{dashed}/--no-{dashed}" if switch else f"--{dashed}", f"{_PREFIX}{group}_{name}"], **settings
    )


def option_flags(options: type) -> list[click.Option]:
    from taskzoo.options import describe

    return [
        flag(
            each.name,
            "option",
            switch=each.kind is bool,
            type=click.Choice(each.choices) if each.choices else each.kind,
            multiple=each.many,
            default=None,
            help=each.help if each.default in (None, ()) else f"{each.help}  [default: {each.default}]",
        )
        for each in describe(options).values()
    ]


def given(values: Iterable[tuple[str, Any]], group: str) -> dict[str, Any]:
    prefix = f"{_PREFIX}{group}_"
    return {
        key.removeprefix(prefix): value for key, value in values if key.startswith(prefix) and value not in (None, ())
    }
