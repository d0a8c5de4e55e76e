"""Ranks the original's layers and feed-forward units by their effect on its output for the user's text."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from taskzoo.forward import Forward
from taskzoo_export.shrink.algebra import Moments, damped, forward_selection, gram, line
from taskzoo_export.shrink.anatomy import Anatomy, watching
from taskzoo_export.shrink.feeding import Feed, tokens_in
from taskzoo_export.shrink.lessons import STORED, Lesson
from taskzoo_export.shrink.losses import Loss

_DAMPING = 0.05
_EVEN_SHARE = 0.25
"""Every token and every direction counts for this much of the mean, since a sample shows only some that matter."""
_PRIOR_COUNT = 3


@dataclass(frozen=True)
class Ranking:
    """Each has a first axis of the original's layers."""

    units: Tensor
    """(layers, units): the most needed first."""
    metrics: Tensor
    """(layers, width, width): an error in a layer's output, times this, has the length that the network feels."""
    weights: Tensor
    """(layers, vocabulary): how much the network feels an error at each kind of token."""

    def of_tokens(self, index: int, feed: Feed) -> Tensor:
        return self.weights[index][feed[0].flatten()]


def survey(anatomy: Anatomy, feeds: Iterable[Feed], loss: Loss) -> tuple[Ranking, list[Lesson]]:
    """One pass forwards and backwards. The lessons hold every layer."""
    moments = [Moments() for _ in anatomy.layers]
    lessons, gradients = [], []
    for feed in feeds:
        units, sums, at_sums, at_outputs = _probe(anatomy, feed, loss)
        for each, x, gradient in zip(moments, units, at_sums, strict=True):
            each.add(x.flatten(0, 1), x.new_empty(tokens_in(feed), 0), _felt(gradient))
        lessons.append(Lesson(feed, {index: each.to("cpu", STORED) for index, each in enumerate(sums)}))
        gradients.append([[each.to(STORED) for each in side] for side in (at_sums, at_outputs)])
    ids = torch.cat([each.feed[0].flatten() for each in lessons])
    vocabulary = len(anatomy.network.backbone.get_input_embeddings().weight)
    found = []
    for index, layer in enumerate(anatomy.layers):
        at_sum, at_output = (torch.cat([each[side][index] for each in gradients]).float() for side in (0, 1))
        weight = _metric(at_sum).T @ layer.get_parameter(f"{anatomy.down}.weight")
        order = forward_selection(damped(moments.pop(0).result().xx, _DAMPING), weight)
        found.append((order, _metric(at_output), _by_token(_felt(at_sum), ids, vocabulary)))
    return Ranking(*(torch.stack(each) for each in zip(*found, strict=True))), lessons


def _probe(anatomy: Anatomy, feed: Feed, loss: Loss) -> tuple[list[Tensor], ...]:
    """Each layer's units and sum, and the gradients at its sum and its output of a random change of the answer."""
    watched = [part for layer in anatomy.layers for part in anatomy.parts(layer)]
    embeddings = anatomy.network.backbone.get_input_embeddings()
    with watching(watched) as calls, embeddings.register_forward_hook(lambda _, __, x: x.requires_grad_()):
        answer = Forward(anatomy.network)(*feed)
    noise = 0.05 * answer.detach().square().mean().sqrt() * torch.randn_like(answer)
    (push,) = torch.autograd.grad(loss(answer, answer.detach() + noise, len(feed[0])) * tokens_in(feed), answer)
    sums = [anatomy.sum_of(layer, calls) for layer in anatomy.layers]
    outputs = [calls[layer].output for layer in anatomy.layers]
    # `push` is the loss's curvature times noise. With its root, squared gradients estimate that curvature.
    gradients = [x.flatten(0, 1) for x in torch.autograd.grad(answer, sums + outputs, push.sign() * push.abs().sqrt())]
    units = [calls[layer.get_submodule(anatomy.down)].input.detach() for layer in anatomy.layers]
    return units, [each.detach() for each in sums], gradients[: anatomy.depth], gradients[anatomy.depth :]


def _felt(gradients: Tensor) -> Tensor:
    lengths: Tensor = gradients.norm(dim=1)
    return lengths / lengths.mean().clamp(min=1e-30) + _EVEN_SHARE


def _by_token(felt: Tensor, ids: Tensor, vocabulary: int) -> Tensor:
    """A token that the sample seldom shows is taken to be like the other rare ones."""
    counts = torch.bincount(ids, minlength=vocabulary)
    rare = felt[counts[ids] <= counts[ids].min() + 1].mean()
    return (felt.new_zeros(vocabulary).index_add_(0, ids, felt) + _PRIOR_COUNT * rare) / (counts + _PRIOR_COUNT)


def _metric(gradients: Tensor) -> Tensor:
    square = gram(gradients / gradients.square().mean().sqrt().clamp(min=1e-30)) / len(gradients)
    square.diagonal().add_(_EVEN_SHARE)
    root: Tensor = torch.linalg.cholesky(square)
    return root


class Skipping:
    """Measures what the output loses when a run of layers is replaced by a scale and a shift of each channel."""

    def __init__(self, anatomy: Anatomy, ranking: Ranking, lessons: Sequence[Lesson], loss: Loss) -> None:
        self._anatomy, self._ranking, self._lessons, self._loss = anatomy, ranking, lessons, loss
        self.cost = cache(self._cost)

    @torch.no_grad()
    def _cost(self, kept: int, last: int) -> float:
        """Of the layers after `kept`, up to and with `last`."""
        if kept == last:
            return 0.0
        anatomy, total = self._anatomy, 0.0
        sides = [[each.output(anatomy, index) for each in self._lessons] for index in (kept, last)]
        weights = [self._ranking.of_tokens(last, each.feed) for each in self._lessons]
        slope, shift = line((x.flatten(0, 1), y.flatten(0, 1), w) for x, y, w in zip(*sides, weights, strict=True))
        for lesson, start in zip(self._lessons, sides[0], strict=True):
            hidden, calls = start * slope + shift, anatomy.calls(lesson.feed)
            for index in range(last + 1, anatomy.depth):
                hidden = calls[index].repeat(anatomy.layers[index], hidden)
            total += float(self._loss(anatomy.answer(hidden, lesson.feed), lesson.answer(anatomy), len(hidden)))
        return total

    def best_layers(self, count: int) -> tuple[int, ...]:
        """The layers to keep, so that those between them are missed least. The first is always kept.

        Gaps are widened or opened one layer at a time, so only a few of all possible ones are measured.
        """
        depth = self._anatomy.depth
        kept = list(range(depth))
        while len(kept) > count:
            bounds = [*kept, depth]
            rises = {
                middle: self.cost(first, stop - 1) - self.cost(first, middle - 1) - self.cost(middle, stop - 1)
                for first, middle, stop in zip(bounds, bounds[1:], bounds[2:], strict=False)
            }
            kept.remove(min(rises, key=rises.__getitem__))
        return tuple(kept)
