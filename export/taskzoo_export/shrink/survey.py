"""Ranks the heads and units of each layer by their effect on the original's output for the user's text."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from taskzoo.forward import Forward
from taskzoo_export.shrink.algebra import Moments, backward_elimination, damped, forward_selection, gram
from taskzoo_export.shrink.anatomy import Anatomy
from taskzoo_export.shrink.feeding import Feed, tokens_in
from taskzoo_export.shrink.lessons import STORED, Lesson
from taskzoo_export.shrink.losses import Loss
from taskzoo_export.shrink.shapes import Block
from taskzoo_export.shrink.watching import watching

_DAMPING = 0.05
_EVEN_SHARE = 0.25
"""Every token and every direction counts for this much of the mean, since a sample shows only some that matter."""
_PRIOR_COUNT = 3


@dataclass(frozen=True)
class Ranking:
    """Each has a first axis of the original's layers."""

    heads: Tensor
    units: Tensor
    """(layers, members): the most needed first."""
    metrics: Tensor
    """(layers, width, width): an error in a layer's output, times this, has the length that the network feels."""
    weights: Tensor
    """(layers, vocabulary): how much the network feels an error at each kind of token."""

    def of_tokens(self, index: int, feed: Feed) -> Tensor:
        return self.weights[index][feed[0].flatten()]

    def felt(self, index: int, error: Tensor, feed: Feed) -> Tensor:
        """The mean square of an error in a layer's output, as the network feels it."""
        return ((error.flatten(0, 1) @ self.metrics[index]).square().mean(1) * self.of_tokens(index, feed)).mean()

    def best(self, index: int, counts: tuple[int, int]) -> list[Tensor]:
        """So many heads and units of a layer."""
        return [x[index, :count].sort().values for x, count in zip((self.heads, self.units), counts, strict=True)]


@dataclass(frozen=True)
class Members:
    """What the survey saw of one block of one layer."""

    order: Tensor
    missing: Tensor
    """(members + 1,): the variance that the first so many leave unexplained, in a unit of this block's own."""
    mean: Tensor
    covariance: Tensor
    """Of the inputs of the block's `out`."""


def survey(anatomy: Anatomy, feeds: Iterable[Feed], loss: Loss) -> tuple[Ranking, list[list[Members]], list[Lesson]]:
    """One pass forwards and backwards. The members are by layer and block, and the lessons hold every layer."""
    outs = [layer.get_submodule(block.out) for layer in anatomy.layers for block in anatomy.blocks]
    moments = [Moments(centred=each.bias is not None) for each in outs]
    lessons, gradients = [], []
    for feed in feeds:
        inputs, sums, found = _probe(anatomy, feed, loss, outs)
        for each, x, gradient in zip(moments, inputs, found, strict=False):
            each.add(x.flatten(0, 1), x.new_empty(tokens_in(feed), 0), _felt(gradient))
        lessons.append(Lesson(feed, {index: each.to("cpu", STORED) for index, each in enumerate(sums)}))
        gradients.append([each.to(STORED) for each in found])
    ids = torch.cat([each.feed[0].flatten() for each in lessons])
    vocabulary = len(anatomy.network.backbone.get_input_embeddings().weight)
    members, layers = [], []
    for index, layer in enumerate(anatomy.layers):
        places = (2 * index, 2 * index + 1, len(outs) + index)
        *at_blocks, at_output = (torch.cat([each[place] for each in gradients]).float() for place in places)
        heads, units = (
            _members(block, layer.get_parameter(f"{block.out}.weight"), moments.pop(0), gradient)
            for block, gradient in zip(anatomy.blocks, at_blocks, strict=True)
        )
        members.append([heads, units])
        layers.append((heads.order, units.order, _metric(at_output), _by_token(_felt(at_blocks[1]), ids, vocabulary)))
    return Ranking(*(torch.stack(each) for each in zip(*layers, strict=True))), members, lessons


def _probe(anatomy: Anatomy, feed: Feed, loss: Loss, outs: list[nn.Module]) -> tuple[list[Tensor], ...]:
    """The inputs of `outs`, each layer's sum, and the gradients of a random change of the answer.

    Those are at the outputs of `outs`, and then of the layers.
    """
    watched = [part for layer in anatomy.layers for part in anatomy.parts(layer)]
    embeddings = anatomy.network.backbone.get_input_embeddings()
    with watching(watched) as calls, embeddings.register_forward_hook(lambda _, __, x: x.requires_grad_()):
        answer = Forward(anatomy.network)(*feed)
    noise = 0.05 * answer.detach().square().mean().sqrt() * torch.randn_like(answer)
    (push,) = torch.autograd.grad(loss(answer, answer.detach() + noise, len(feed[0])) * tokens_in(feed), answer)
    outputs = [calls[each].output for each in (*outs, *anatomy.layers)]
    # `push` is the loss's curvature times noise. With its root, squared gradients estimate that curvature.
    gradients = [x.flatten(0, 1) for x in torch.autograd.grad(answer, outputs, push.sign() * push.abs().sqrt())]
    sums = [anatomy.sum_of(layer, calls).detach() for layer in anatomy.layers]
    return [calls[each].input.detach() for each in outs], sums, gradients


def _members(block: Block, weight: Tensor, moments: Moments, gradients: Tensor) -> Members:
    found, felt = moments.result(), _metric(gradients).T @ weight
    covariance = damped(found.xx, _DAMPING)
    if block.size > 1:
        order, explained = backward_elimination(covariance, felt, block.size)
    else:
        order, explained = forward_selection(covariance, felt)
    return Members(order, nn.functional.pad(explained.flip(0).cumsum(0).flip(0), (0, 1)), found.x, covariance)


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
