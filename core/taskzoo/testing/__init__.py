"""The test kit for plugins: tiny models here, and the contract suite's pytest class in `contract`."""

from taskzoo.errors import needs_extra

with needs_extra("train", "Testing a plugin"):
    from taskzoo.testing.kit import QUICKLY, Kit
    from taskzoo.testing.tiny import FAMILIES, tiny_checkpoint, tiny_decoder, tiny_tokenizer

__all__ = ["FAMILIES", "QUICKLY", "Kit", "tiny_checkpoint", "tiny_decoder", "tiny_tokenizer"]
