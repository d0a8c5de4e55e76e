"""The keys and values of many sequences, laid out so that attention updates them in place."""

import math
import mmap
import sys
from collections.abc import Sequence
from contextlib import suppress
from itertools import count

import numpy as np

from taskzoo import Floats

_MIN_CAPACITY = 256
_PRIVATE = {} if sys.platform == "win32" else {"flags": mmap.MAP_PRIVATE}


class KvCache:
    """`arrays` are (slots, heads, capacity, size), and a sequence has the same slot in each.

    They are mapped from the system, which gives a page memory only when it is first written. So memory follows the
    tokens held, and spare slots and capacity cost only addresses. `arrays` is a new list whenever they are replaced.
    """

    def __init__(self, shapes: Sequence[tuple[int, int]]) -> None:
        """The heads and size of each array."""
        self._shapes = shapes
        self._numbers = count()
        self._capacities: dict[int, int] = {}
        self._owners: list[int | None] = []
        self._maps: list[mmap.mmap] = []
        self._capacity = 0
        self.arrays: list[Floats] = []
        self.lengths: dict[int, int] = {}
        self.slots: dict[int, int] = {}

    def open(self, capacity: int) -> int:
        # One slot stays free, for `gather`.
        slots, needed = len(self.slots) + 2, max([capacity, _MIN_CAPACITY, *self._capacities.values()])
        if slots > len(self._owners) or needed > self._capacity or 4 * needed <= self._capacity:
            self._rebuild(max(16, _power_of_two(slots)), _power_of_two(needed))
        sequence, slot = next(self._numbers), self._owners.index(None)
        self._owners[slot], self.slots[sequence] = sequence, slot
        self.lengths[sequence], self._capacities[sequence] = 0, capacity
        return sequence

    def fork(self, sequence: int, length: int, capacity: int) -> int:
        twin = self.open(capacity)
        self._copy(self.slots[sequence], self.slots[twin], length)
        self.lengths[twin] = length
        return twin

    def close(self, sequence: int) -> None:
        del self.lengths[sequence], self._capacities[sequence]
        self._release(self.slots.pop(sequence))

    def gather(self, sequences: Sequence[int]) -> None:
        """Move sequences into adjacent slots, in any order. They stay there from then on."""
        slots, size = [self.slots[each] for each in sequences], len(sequences)
        if max(slots) - min(slots) < size:
            return
        members = set(sequences)

        def moved_tokens(first: int) -> int:
            inside = {owner for owner in self._owners[first : first + size] if owner is not None}
            return sum(self.lengths[each] for each in inside ^ members)

        first = min(range(len(self._owners) - size + 1), key=moved_tokens)
        window = range(first, first + size)
        outside = [each for each in sequences if self.slots[each] not in window]
        # Free slots are filled first, so that a free one outside the window is there for whoever must make way.
        targets = sorted(
            (x for x in window if self._owners[x] not in members), key=lambda x: self._owners[x] is not None
        )
        for sequence, slot in zip(outside, targets, strict=True):
            if (other := self._owners[slot]) is not None:
                self._move(other, self._owners.index(None))
            self._move(sequence, slot)

    def _move(self, sequence: int, slot: int) -> None:
        old = self.slots[sequence]
        self._copy(old, slot, self.lengths[sequence])
        self._owners[slot], self.slots[sequence] = sequence, slot
        self._release(old)

    def _copy(self, source: int, destination: int, length: int) -> None:
        for array in self.arrays:
            array[destination, :, :length] = array[source, :, :length]

    def _release(self, slot: int) -> None:
        self._owners[slot] = None
        if sys.platform != "win32":
            for memory, array in zip(self._maps, self.arrays, strict=True):
                start = -(-slot * array.strides[0] // mmap.PAGESIZE) * mmap.PAGESIZE
                end = (slot + 1) * array.strides[0] // mmap.PAGESIZE * mmap.PAGESIZE
                if end > start:
                    memory.madvise(mmap.MADV_DONTNEED, start, end - start)

    def _rebuild(self, slots: int, capacity: int) -> None:
        owners = [owner for owner in self._owners if owner is not None]
        maps, arrays = [], []
        for index, (heads, size) in enumerate(self._shapes):
            shape = (slots, heads, capacity, size)
            memory = mmap.mmap(-1, 4 * math.prod(shape), **_PRIVATE)
            if hasattr(mmap, "MADV_NOHUGEPAGE"):  # one token would take a huge page in every array
                with suppress(OSError):
                    memory.madvise(mmap.MADV_NOHUGEPAGE)
            array = np.frombuffer(memory, np.float32).reshape(shape)
            for slot, owner in enumerate(owners):
                length = self.lengths[owner]
                array[slot, :, :length] = self.arrays[index][self.slots[owner], :, :length]
            maps.append(memory)
            arrays.append(array)
        self._maps, self.arrays, self._capacity = maps, arrays, capacity
        self._owners = [*owners, *[None] * (slots - len(owners))]
        self.slots = {owner: slot for slot, owner in enumerate(owners)}


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
