"""How far a network's output is from the original's, for each kind of `Distillation.output`."""

from collections.abc import Callable

from torch import Tensor
from torch.nn import functional

Loss = Callable[[Tensor, Tensor, int], Tensor]
"""Of the actual output, the expected one and the number of rows, which all have one length."""

_TEMPERATURE = 2.0


def values(actual: Tensor, expected: Tensor, rows: int) -> Tensor:
    return functional.mse_loss(actual, expected)


def classes(actual: Tensor, expected: Tensor, rows: int) -> Tensor:
    a, b = ((each / _TEMPERATURE).log_softmax(-1) for each in (actual, expected))
    return (b.exp() * (b - a)).sum(-1).mean()


def places(actual: Tensor, expected: Tensor, rows: int) -> Tensor:
    a, b = (each.reshape(rows, len(each) // rows, -1).transpose(1, 2) for each in (actual, expected))
    return classes(a, b, rows)


def vectors(actual: Tensor, expected: Tensor, rows: int) -> Tensor:
    """Mostly the angle. The length counts a little, for those who compare vectors by their dot product."""
    stretch = (actual.norm(dim=-1).clamp(min=1e-9) / expected.norm(dim=-1).clamp(min=1e-9)).log()
    errors: Tensor = 1 - functional.cosine_similarity(actual, expected, dim=-1) + 0.1 * stretch.square()
    return errors.mean()


LOSSES: dict[str, Loss] = {each.__name__: each for each in (values, classes, places, vectors)}
