"""What distillation minimises: the distance to the original's hidden states and to its output."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from taskzoo_export.shrink.anatomy import Anatomy
from taskzoo_export.shrink.feeding import Feed, tokens_in
from taskzoo_export.shrink.lessons import Lesson
from taskzoo_export.shrink.losses import Loss
from taskzoo_export.shrink.shapes import Shape
from taskzoo_export.shrink.survey import Ranking


class Student:
    """Layers of a shape, between the original's embeddings and its head."""

    def __init__(
        self, anatomy: Anatomy, ranking: Ranking, loss: Loss, shape: Shape, layers: Sequence[nn.Module]
    ) -> None:
        self._anatomy, self._ranking, self._loss = anatomy, ranking, loss
        self.shape, self.layers = shape, nn.ModuleList(layers)

    def states(self, feed: Feed) -> list[Tensor]:
        """Each layer's output, (items, tokens, width)."""
        calls = self._anatomy.calls(feed)
        states = [calls[0].input]
        for index, layer in zip(self.shape.layers, self.layers, strict=True):
            states.append(calls[index].repeat(layer, states[-1]))
        return states[1:]

    def errors(self, lesson: Lesson) -> Tensor:
        """One for each layer, then the output's."""
        anatomy, feed, states = self._anatomy, lesson.feed, self.states(lesson.feed)
        ends = zip(states, self.shape.ends(anatomy.depth), strict=True)
        errors = [self._ranking.felt(end, state - lesson.output(anatomy, end), feed) for state, end in ends]
        return torch.stack(
            [*errors, self._loss(anatomy.answer(states[-1], feed), lesson.answer(anatomy), len(feed[0]))]
        )

    @torch.no_grad()
    def mean_errors(self, lessons: Sequence[Lesson]) -> Tensor:
        total = torch.stack([self.errors(each) * tokens_in(each.feed) for each in lessons]).sum(0)
        return total / sum(tokens_in(each.feed) for each in lessons)


def objective(errors: Tensor, initial: Tensor) -> Tensor:
    """Each error counts as a share of what it was before training, so that no task has to weigh them."""
    shares = errors / initial.clamp(min=1e-12)
    # A layer that starts almost exact must stay free to move for the sake of the others.
    hidden = errors[:-1] / initial[:-1].clamp(min=float(initial[:-1].median()) / 2 + 1e-12)
    # The logarithm keeps a rare batch with a wrong answer from outweighing all others.
    return hidden.mean() + shares[-1].log1p()
