"""Training rows on disk, and the order in which they are read."""

from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.compute
from datasets import Dataset
from sentence_transformers.base.sampler import DefaultBatchSampler

from taskzoo import TextEncoder
from taskzoo_embedding.objectives import Row

_ROWS_AT_ONCE = 4096
_BATCHES_SORTED = 50


def stored(rows: Iterable[Row], path: Path, encoder: TextEncoder) -> Any:
    """A memory-mapped Dataset of text0, text1, ... and label, or None for no rows. Texts too long are counted."""
    rest, writer = iter(rows), None
    while some := list(islice(rest, _ROWS_AT_ONCE)):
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
        rng = np.random.default_rng([self.seed, self.epoch])
        order = self._grouped(rng.permutation(len(self.sampler)))
        for batch in rng.permutation(len(self)):
            yield order[batch * self.batch_size : (batch + 1) * self.batch_size].tolist()

    def _grouped(self, order: Any) -> Any:
        return order


class LikeLengths(Shuffled):
    """Texts of like length share a batch, for a decoder that runs on its padding."""

    def _grouped(self, order: Any) -> Any:
        lengths = pyarrow.compute.binary_length(self.sampler.data.column("text0")).to_numpy()
        groups = np.arange(len(order)) // (_BATCHES_SORTED * self.batch_size)
        return order[np.lexsort((lengths[order], groups))]
