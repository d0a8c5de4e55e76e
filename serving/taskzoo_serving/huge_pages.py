"""Moves memory that a library has just filled into huge pages, on Linux.

A decoding step reads every weight once. In 4 kB pages that misses the TLB all the way, which costs about a tenth of
the step. ONNX Runtime packs weights into memory of its own and has no option for this, so the kernel is asked.
"""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_MADV_COLLAPSE = 25
"""Since Linux 6.1. It changes no content, and where it is refused the memory stays as it was."""
_HUGE_PAGE = 2 << 20


@contextmanager
def noting_pages(pages: set[int]) -> Iterator[None]:
    """Adds the private memory that is mapped during the block and still there at its end."""
    before = _anonymous_pages()
    yield
    pages |= _anonymous_pages() - before


def make_huge(pages: set[int]) -> None:
    """Empties `pages`."""
    if pages:
        advise = ctypes.CDLL(None).madvise
        advise.argtypes = (ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int)
        while pages:
            advise(pages.pop() * _HUGE_PAGE, _HUGE_PAGE, _MADV_COLLAPSE)


def _anonymous_pages() -> set[int]:
    """The numbers of the huge pages that lie wholly inside the heap or a private, writable, anonymous mapping."""
    maps = Path("/proc/self/maps")
    pages: set[int] = set()
    for line in maps.read_bytes().splitlines() if sys.platform == "linux" and maps.exists() else ():
        span, mode, _, _, _, *name = line.split()
        if mode == b"rw-p" and name in ([], [b"[heap]"]):
            start, end = (int(each, 16) for each in span.split(b"-"))
            pages.update(range(-(-start // _HUGE_PAGE), end // _HUGE_PAGE))
    return pages
