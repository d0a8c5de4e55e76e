"""Training in several processes, as torchrun and `accelerate launch` start them. One alone needs no torch."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

from taskzoo.errors import TaskzooError

T = TypeVar("T")


def count() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def rank() -> int:
    return int(os.environ.get("RANK", "0")) if count() > 1 else 0


def join(device: str) -> None:
    """Meet the other processes, if there are any."""
    if count() > 1:
        from accelerate import PartialState

        PartialState(cpu=device == "cpu")


def on_first(call: Callable[[], T]) -> T:
    """Only the first process makes the call. The others wait, and get its result or its TaskzooError."""
    if count() == 1:
        return call()
    from torch import distributed

    outcome: list[Any] = [None, None]
    if not rank():
        try:
            outcome[0] = call()
        except TaskzooError as error:
            outcome[1] = error
    distributed.broadcast_object_list(outcome)
    if outcome[1]:
        raise outcome[1]
    result: T = outcome[0]
    return result


def any_of(flag: bool) -> bool:
    """Whether the flag is set in any process. Each waits for all."""
    if count() == 1:
        return flag
    from torch import distributed

    flags: list[Any] = [None] * count()
    distributed.all_gather_object(flags, flag)
    return any(flags)
