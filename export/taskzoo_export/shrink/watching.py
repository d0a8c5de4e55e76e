"""Sees what a network's modules are given and what they give."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn


@dataclass(frozen=True)
class Call:
    """One call of a module, as `watching` saw it."""

    input: Tensor
    output: Tensor
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    in_tuple: bool

    def repeat(self, module: nn.Module, hidden: Tensor) -> Tensor:
        """The same call, with its masks and positions, on another module and input."""
        return _first(module(hidden, *self.args, **self.kwargs))

    def input_of(self, part: nn.Module, module: nn.Module, hidden: Tensor) -> Tensor:
        """What a part of the module would be given in `repeat`. The module runs no further."""
        found = []

        def stop(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            found.append(inputs[0])
            raise _Reached

        with part.register_forward_pre_hook(stop), suppress(_Reached):
            self.repeat(module, hidden)
        return found[0]


class _Reached(Exception):
    pass


def _first(output: Any) -> Tensor:
    first: Tensor = output if isinstance(output, Tensor) else output[0]
    return first


@contextmanager
def watching(modules: Sequence[nn.Module]) -> Iterator[dict[nn.Module, Call]]:
    """The latest call of each module, in the order in which their first calls ended."""
    calls: dict[nn.Module, Call] = {}

    def note(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        rest = dict(kwargs)
        hidden = args[0] if args else rest.pop(next(iter(rest)))
        calls[module] = Call(hidden, _first(output), args[1:], rest, not isinstance(output, Tensor))

    with ExitStack() as stack:
        for module in dict.fromkeys(modules):
            stack.enter_context(module.register_forward_hook(note, with_kwargs=True))
        yield calls
