"""The test kit for plugins: tiny models here, and the contract suite, which needs pytest, in `contract`."""

from taskzoo.testing.tiny import FAMILIES, tiny_checkpoint, tiny_tokenizer

__all__ = ["FAMILIES", "tiny_checkpoint", "tiny_tokenizer"]
