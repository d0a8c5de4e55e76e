"""What a run keeps on disk, so that it can resume."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from taskzoo import OutputError
from taskzoo_export.shrink.lessons import Lesson

_MOST_CACHE_BYTES = 8e9


class Store:
    """Tensors and plain values by name. Each file appears whole or not at all, and is mapped instead of read."""

    def __init__(self, folder: Path, device: str) -> None:
        self._folder, self._device = folder, device

    def save(self, name: str, value: Any) -> None:
        path = self._folder / f"{name}.pt"
        try:
            torch.save(value, path.with_suffix(".tmp"))
        except RuntimeError as error:  # how torch reports a full disk
            raise OutputError(f"Cannot write {path} ({error}). Free some space, then go on with --resume.") from error
        path.with_suffix(".tmp").replace(path)

    def load(self, name: str, *, mapped: bool = False) -> Any:
        """None if nothing has that name."""
        path = self._folder / f"{name}.pt"
        try:
            return torch.load(path, "cpu", weights_only=True, mmap=mapped) if path.is_file() else None
        except Exception as error:  # a damaged file fails in zip, pickle or torch
            raise OutputError(f"{path} is damaged ({type(error).__name__}). Start again with --overwrite.") from error

    def save_lessons(self, name: str, lessons: Sequence[Lesson]) -> None:
        self.save(name, [tuple(each) for each in lessons])

    def lessons(self, name: str) -> list[Lesson]:
        stored = self.load(name, mapped=True) or []
        return [Lesson(tuple(each.to(self._device) for each in feed), sums) for feed, sums in stored]

    def has_room(self) -> bool:
        used = sum(path.stat().st_size for path in self._folder.glob("*.pt"))
        return used < min(_MOST_CACHE_BYTES, shutil.disk_usage(self._folder).free / 2)
