"""What a task tells `shrink` of itself."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from taskzoo.agreement import Measure

Output = Literal["values", "classes", "places", "vectors"]


@dataclass(frozen=True)
class Distillation:
    """What a smaller model must keep of the original's output. The defaults suit any encoder."""

    output: Output = "values"
    """What the network's output is: any numbers; logits of classes on the last axis; logits of a row's tokens, each
    of which could be the answer; or vectors that are compared by their angle."""
    agreement: Callable[[Sequence[Any], Sequence[Any]], list[Measure]] | None = None
    """Of the original's observations and the smaller model's. Without labels, the first measure decides.

    By default it is the first of `Pipeline.agreement`, with one and a half times the budget that an export has.
    """
    caution: str = ""
    """What users of the smaller model must know. It goes into the report and the model card."""
    files: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """Entries to set in the checkpoint's JSON files, by file name: what the task knew only from the model's name."""
    every_head: bool = False
    """Whether each layer keeps all its heads, since those that the given text does not need may serve other text."""


def distilling(output: Output = "values") -> Callable[[Mapping[str, Any]], Distillation]:
    """A `Task.distillation` for a task whose models all have one kind of output."""
    return lambda settings: Distillation(output)
