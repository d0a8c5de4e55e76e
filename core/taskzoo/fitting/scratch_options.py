"""The options of tasks that can start from nothing."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

from taskzoo.data import Data
from taskzoo.options import option
from taskzoo.train_request import TrainOptions

SIZES = {"tiny": (2, 2, 128), "mini": (4, 4, 256), "small": (6, 12, 768), "base": (12, 12, 768)}
"""Layers, heads and width."""


@dataclass(frozen=True)
class ScratchOptions(TrainOptions, ABC):
    """With `size` or `tokenizer`, the workflow calls `write_untrained`, and what that writes is the base."""

    size: str | None = option(None, f"Start from nothing, with a model of this size: {', '.join(SIZES)}.")
    tokenizer: str | None = option(None, "From nothing: a tokenizer's folder or hub id. By default one is trained.")
    vocab_size: int | None = option(None, "From nothing: the size of the tokenizer that is trained.", minimum=1)
    layers: int | None = option(None, "From nothing: in place of the size's layers.", minimum=1)
    heads: int | None = option(None, "From nothing: in place of the size's attention heads.", minimum=1)
    width: int | None = option(None, "From nothing: in place of the size's hidden width.", minimum=1)

    @property
    def from_nothing(self) -> bool:
        return any((self.size, self.tokenizer, self.vocab_size, self.layers, self.heads, self.width))

    @abstractmethod
    def write_untrained(self, data: Data, folder: Path) -> None:
        """Write a checkpoint with random weights."""
