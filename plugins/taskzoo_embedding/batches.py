"""Training rows on disk, and the order in which they are read."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow
from datasets import Dataset
from sentence_transformers.base.sampler import DefaultBatchSampler, NoDuplicatesBatchSampler

from taskzoo import TextEncoder
from taskzoo.fitting.store import by_length, chunks, shuffled
from taskzoo_embedding.objectives import Row


def stored(rows: Iterable[Row], path: Path, encoder: TextEncoder) -> Any:
    """A memory-mapped Dataset of text0, text1, ... and label, or None for no rows. Texts too long are counted."""
    writer = None
    for some in chunks(rows):
        columns = {f"text{at}": texts for at, texts in enumerate(zip(*(row.texts for row in some), strict=True))}
        # A token takes a byte or more, so the others cannot be too long.
        room = encoder.max_length - encoder.single.special_count
        encoder.texts([text for texts in columns.values() for text in texts if len(text.encode()) >= room])
        table = pyarrow.table(columns | {"label": [float(row.label) for row in some]})
        writer = writer or pyarrow.ipc.new_stream(str(path), table.schema)
        writer.write_table(table)
    if writer is None:
        return None
    writer.close()
    return Dataset.from_file(str(path))


class Shuffled(DefaultBatchSampler):  # type: ignore[misc]
    """An order that depends on the seed and the epoch alone, as resuming needs; the library's does not."""

    def __iter__(self) -> Iterator[list[int]]:
        return islice(chunks(self._order(), self.batch_size), len(self))

    def _order(self) -> Iterator[int]:
        return shuffled(len(self.sampler), self.seed, self.epoch)


class Unrepeated(DefaultBatchSampler):  # type: ignore[misc]
    """The library's batches, in which no text is twice, and as many of them as hold every row.

    A text that is in many rows needs more batches than the library counts, and the trainer stops at that count.
    """

    def __init__(self, dataset: Any, **settings: Any) -> None:
        super().__init__(dataset, **settings)
        self._library = NoDuplicatesBatchSampler(dataset, **settings)

    def _batches(self, epoch: int) -> list[list[int]]:
        self._library.set_epoch(epoch)
        return list(self._library)

    @cached_property
    def _first(self) -> list[list[int]]:
        return self._batches(0)

    def __len__(self) -> int:
        return len(self._first)

    def __iter__(self) -> Iterator[list[int]]:
        batches = self._batches(self.epoch) if self.epoch else list(self._first)
        # The trainer needs one length. Another shuffle may need a batch or two more, or fewer, for its last rows.
        while len(batches) > len(self):
            batches[-2:] = [batches[-2] + batches[-1]]
        while len(batches) < len(self):
            at = max(range(len(batches)), key=lambda each: (len(batches[each]), each))
            batches[at : at + 1] = [batches[at][::2], batches[at][1::2]]
        return iter(batches)


class LikeLengths(Shuffled):
    """Texts of like length share a batch, for a decoder that runs on its padding."""

    def _order(self) -> Iterator[int]:
        texts = self.sampler.data.column("text0")
        return by_length(super()._order(), lambda at: len(texts[at].as_py()), self.batch_size, self.seed, self.epoch)
