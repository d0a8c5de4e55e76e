"""The public names for the torch side of a plugin. Import this only inside `train` and `export`."""

from taskzoo.errors import needs_extra

with needs_extra("export", "Opening a checkpoint"):
    from taskzoo.finetune import IGNORED, examples_of, finetune, open_base, save, set_labels
    from taskzoo.heads import network_of
    from taskzoo.pretrained import Pretrained, labels_of, open_pretrained, tokenizer_json
    from taskzoo.stock import Stock

__all__ = [
    "IGNORED",
    "Pretrained",
    "Stock",
    "examples_of",
    "finetune",
    "labels_of",
    "network_of",
    "open_base",
    "open_pretrained",
    "save",
    "set_labels",
    "tokenizer_json",
]
