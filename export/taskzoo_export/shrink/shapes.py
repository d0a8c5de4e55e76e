"""A layer's two blocks, attention and feed-forward, and how much of each a smaller model keeps."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Shape:
    layers: tuple[int, ...]
    """The original's layers that are kept, from 0. Each also stands in for the removed ones that follow it."""
    heads: tuple[int, ...]
    widths: tuple[int, ...]
    """Attention heads and feed-forward units in each."""

    @classmethod
    def even(cls, layers: tuple[int, ...], heads: int, width: int) -> "Shape":
        return cls(layers, (heads,) * len(layers), (width,) * len(layers))

    def __str__(self) -> str:
        return f"{len(self.layers)} layers with {sum(self.heads)} heads and {sum(self.widths):,} units in all"

    def counts(self) -> Iterator[tuple[int, tuple[int, int]]]:
        """Each kept layer's index, with its counts of heads and of units."""
        return zip(self.layers, zip(self.heads, self.widths, strict=True), strict=True)

    def ends(self, depth: int) -> list[int]:
        """For each kept layer, the layer of the original whose output it should give."""
        return [following - 1 for following in (*self.layers[1:], depth)]


@dataclass(frozen=True)
class Block:
    """Members, heads or units, that each read the hidden state and add to it. Names are of modules in a layer."""

    ins: tuple[str, ...]
    out: str
    count: int
    size: int = 1
    """The columns of `out` that a member has."""
    divisible: bool = True
    """Whether the layer runs with fewer members."""

    def columns(self, members: Tensor) -> Tensor:
        return (members[:, None] * self.size + torch.arange(self.size, device=members.device)).flatten()

    def live(self, layer: nn.Module) -> Tensor:
        """The members that add anything, or else the first."""
        adds = layer.get_parameter(f"{self.out}.weight").any(0).view(-1, self.size).any(1)
        adds[0] |= ~adds.any()
        return (adds | (not self.divisible)).nonzero()[:, 0]

    def keep(self, layer: nn.Module, members: Tensor) -> None:
        """Takes all other members out of a whole layer."""
        columns = self.columns(members)
        for name in self.ins:
            linear: Any = layer.get_submodule(name)
            # One matrix may stack queries, keys and values, or gates and values.
            rows = torch.cat([columns + first for first in range(0, linear.out_features, self.count * self.size)])
            linear.weight, linear.out_features = nn.Parameter(linear.weight[rows], False), len(rows)
            if linear.bias is not None:
                linear.bias = nn.Parameter(linear.bias[rows], False)
        out: Any = layer.get_submodule(self.out)
        out.weight, out.in_features = nn.Parameter(out.weight[:, columns].contiguous(), False), len(columns)

    def filled(self, layer: nn.Module, count: int) -> dict[str, Tensor]:
        """The block's weights by name, with members of zeros after its own, up to a count."""
        out = layer.get_parameter(f"{self.out}.weight")
        own, wanted = out.shape[1], count * self.size
        weights = {f"{self.out}.weight": nn.functional.pad(out, (0, wanted - own))}
        for name in self.ins:
            for key, values in layer.get_submodule(name).named_parameters(name):
                stacked = values.unflatten(0, (-1, own))
                zeros = values.new_zeros(len(stacked), wanted - own, *values.shape[1:])
                weights[key] = torch.cat([stacked, zeros], 1).flatten(0, 1)
        return weights
