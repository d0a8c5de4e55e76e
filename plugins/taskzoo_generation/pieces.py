"""Tokens to text as they come: whole characters only, and nothing of a stop string."""

from collections.abc import Sequence
from typing import Any

_PARTIAL = "\N{REPLACEMENT CHARACTER}"
_CONTEXT_TOKENS = 4
"""Enough for any one character."""


class Detokenizer:
    """A token's text depends on the one before (a leading space) and on those after (a character's later bytes)."""

    def __init__(self, tokenizer: Any, prompt: Sequence[int]) -> None:
        self._decode = tokenizer.decode
        tails = (list(prompt[-count:]) for count in range(1, _CONTEXT_TOKENS + 1))
        self._context = next((tail for tail in tails if _PARTIAL not in self._decode(tail)), [])
        self._pending: list[int] = []

    def add(self, token: int) -> str:
        self._pending.append(token)
        text = self.rest()
        if not text or text.endswith(_PARTIAL):
            return ""
        self._context, self._pending = self._pending, []
        return text

    def rest(self) -> str:
        """What is held back. Bytes that form no character become U+FFFD."""
        return str(self._decode(self._context + self._pending)[len(self._decode(self._context)) :])


class StopFilter:
    """Holds back the end of a text for as long as it could be the start of a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.stopped = False

    def add(self, piece: str, *, last: bool = False) -> str:
        if not self._stops:
            return piece
        text, self._held = self._held + piece, ""
        if found := [place for stop in self._stops if (place := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(found)]
        starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        cut = len(text) if last else next(starts, len(text))
        self._held = text[cut:]
        return text[:cut]
