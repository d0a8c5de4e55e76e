"""The options of tasks that can start from nothing."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from taskzoo.data import Data
from taskzoo.errors import InputError
from taskzoo.options import option
from taskzoo.train_request import TrainOptions

_SIZES = {"tiny": (2, 2, 128), "mini": (4, 4, 256), "small": (6, 12, 768), "base": (12, 12, 768)}
_MOST_WEIGHTS = 4 * 10**9
"""In the layers. Training holds 16 bytes for each, and on one device."""


@dataclass(frozen=True)
class ScratchOptions(TrainOptions, ABC):
    """With any of these, the workflow calls `write_untrained`, and what that writes is the base."""

    size: Literal["tiny", "mini", "small", "base"] | None = option(None, "Start from nothing, at this size.")
    tokenizer: str | None = option(None, "From nothing: a tokenizer's folder or hub id. By default one is trained.")
    vocab_size: int | None = option(None, "From nothing: the size of the tokenizer that is trained.", minimum=1)
    layers: int | None = option(None, "From nothing: in place of the size's layers.", minimum=1, maximum=256)
    heads: int | None = option(None, "From nothing: in place of the size's attention heads.", minimum=1)
    width: int | None = option(None, "From nothing: in place of the size's hidden width.", minimum=1)

    def __post_init__(self) -> None:
        layers, heads, width = self.shape
        if 12 * layers * width**2 > _MOST_WEIGHTS:
            raise InputError(
                f"{layers} layers of width {width} have over {_MOST_WEIGHTS:,} weights. Lower --layers or --width."
            )
        if width % (2 * heads):
            raise InputError(f"A width of {width} cannot be shared by {heads} heads. Use a multiple of {2 * heads}.")
        if self.tokenizer and self.vocab_size:
            raise InputError("--vocab-size is that of a new tokenizer, but --tokenizer names one. Give only one.")

    @property
    def shape(self) -> tuple[int, int, int]:
        """Layers, heads and width."""
        layers, heads, width = _SIZES[self.size or "small"]
        return self.layers or layers, self.heads or heads, self.width or width

    @property
    def from_nothing(self) -> bool:
        return any((self.size, self.tokenizer, self.vocab_size, self.layers, self.heads, self.width))

    @abstractmethod
    def write_untrained(self, data: Data, folder: Path, max_length: int | None) -> None:
        """Write a checkpoint with random weights."""
