"""The data of masked language models: plain text."""

from collections.abc import Iterator

from taskzoo import TEXT, Data, DataError, Samples
from taskzoo_mlm.masks import mask_pattern, with_masks


def read_texts(data: Data) -> Iterator[str]:
    """Whole text to train or score on. A mask in it would hide a token that nobody knows."""
    for record in data.records(TEXT):
        if mask := mask_pattern().search(record.values["text"]):
            raise DataError(f"{record.place} has the mask {mask[0]}. Give whole text: taskzoo chooses what to mask.")
        yield record.values["text"]


def read_samples(data: Data) -> Samples:
    """Whole text is its own label."""
    texts = [record.values["text"] for record in data.records(TEXT)]
    return Samples([with_masks(text) for text in texts], labelled=not any(map(mask_pattern().search, texts)))
