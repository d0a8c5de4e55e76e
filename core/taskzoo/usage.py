"""Counts of what a call consumed and what it cut."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass


class TruncationWarning(UserWarning):
    """Text was longer than the model's limit, and its end was not read."""


@dataclass
class Usage:
    tokens: int = 0
    truncated: int = 0
    """Inputs that were cut at the model's limit."""


_current: ContextVar[Usage | None] = ContextVar("taskzoo_usage", default=None)


@contextmanager
def counting() -> Iterator[Usage]:
    """Count this thread's predictions inside the block. Reporting cut text is then up to the caller."""
    usage = Usage()
    token = _current.set(usage)
    try:
        yield usage
    finally:
        _current.reset(token)


def record(tokens: int = 0, truncated: int = 0) -> bool:
    """Add to the innermost `counting` block, and say whether there is one."""
    usage = _current.get()
    if usage is not None:
        usage.tokens += tokens
        usage.truncated += truncated
    return usage is not None


def counted() -> Usage:
    """What the innermost `counting` block holds so far."""
    return _current.get() or Usage()


def truncation_notice(truncated: int, max_length: int) -> str:
    inputs = "1 input was" if truncated == 1 else f"{truncated:,} inputs were"
    return f"{inputs} cut at the model's limit of {max_length} tokens. Split long text to have all of it read."
