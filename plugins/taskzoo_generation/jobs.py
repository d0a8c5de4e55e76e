"""What this task asks of the scheduler: to write a text, to score one, and to show the gate its logits."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from taskzoo import Floats, Job, Logits
from taskzoo_generation.pieces import Detokenizer, StopFilter
from taskzoo_generation.prompts import Target
from taskzoo_generation.sampling import GenerationOptions, Sampler, followers

FinishReason = Literal["stop", "length", "cancelled"]

_MATCH_TOKENS = (4, 3, 2)
"""A guess copies what followed the last few tokens before. One token alone predicts too little to pay for a row."""


@dataclass(frozen=True)
class Generation:
    text: str
    """Without the prompt, special tokens or the stop string."""
    finish_reason: FinishReason
    """ "stop" at an end token or a stop string; "length" at `max_new_tokens` or the context's end."""
    prompt_tokens: int
    completion_tokens: int
    """An end token counts."""
    token_ids: tuple[int, ...] = field(default=(), repr=False)
    others: tuple["Generation", ...] = ()
    """The further samples, where `num_samples` is above 1."""


class Writing(Job):
    """One sample of one prompt. `options` are resolved."""

    def __init__(
        self,
        prompt: Sequence[int],
        options: GenerationOptions,
        sample: int,
        tokenizer: Any,
        end_ids: Sequence[int],
        max_length: int,
    ) -> None:
        super().__init__(prompt, min(len(prompt) + (options.max_new_tokens or 0), max_length), share=True)
        self._prompt_tokens, self._options, self._end_ids = len(prompt), options, end_ids
        self._sampler = Sampler(options, sample)
        self._text, self._stops = Detokenizer(tokenizer, prompt), StopFilter(options.stop or ())
        self._reason: FinishReason = "cancelled"
        self.pieces: list[str] = []
        if len(prompt) == self.capacity:
            self._reason, self.done = "length", True

    def read(self, logits: Logits, row: int, place: int) -> bool:
        early = len(self.tokens) - self._prompt_tokens < (self._options.min_new_tokens or 0)
        token = self._sampler.choose(logits, row, self.tokens, self._end_ids if early else ())
        if token is not None:
            self.tokens.append(token)
        ended = token is None or token in self._end_ids
        last = ended or len(self.tokens) == self.capacity
        text = "" if ended or token is None else self._text.add(token)
        if piece := self._stops.add(text + self._text.rest() if last else text, last=last):
            self.pieces.append(piece)
        if ended or self._stops.stopped:
            self._reason = "stop"
        elif last:
            self._reason = "length"
        return self._reason == "cancelled"

    def guess(self) -> Sequence[int]:
        for size in _MATCH_TOKENS if self._options.guess_tokens else ():
            if len(places := followers(self.tokens, size)):
                # A longer match is more often right, and so is worth more rows.
                most = self._options.guess_tokens if size == _MATCH_TOKENS[0] else min(size, self._options.guess_tokens)
                return self.tokens[places[-1] : places[-1] + most]
        return ()

    def result(self) -> Generation:
        new = tuple(self.tokens[self._prompt_tokens :])
        return Generation("".join(self.pieces), self._reason, self._prompt_tokens, len(new), new)


class Scoring(Job):
    """Adds up the log-probabilities of a target's scored tokens."""

    def __init__(self, target: Target) -> None:
        places = np.flatnonzero(target.scored)
        super().__init__(target.tokens[: places[-1]], int(places[-1]), first=int(places[0]) - 1)
        self._target = target
        self.scored, self.log_probability = len(places), 0.0

    def read(self, logits: Logits, row: int, place: int) -> bool:
        if self._target.scored[place + 1]:
            values = logits.whole(row)
            values -= values.max()
            self.log_probability += float(values[self._target.tokens[place + 1]] - np.log(np.exp(values).sum()))
        return place + 1 < self.capacity


class Replay(Job):
    """Feeds the last tokens of a text one a step, as writing does, and keeps the logits after each."""

    def __init__(self, tokens: Sequence[int], count: int) -> None:
        super().__init__(tokens[: len(tokens) - count + 1], len(tokens))
        self._all = tokens
        self.rows: list[Floats] = []

    def read(self, logits: Logits, row: int, place: int) -> bool:
        self.rows.append(logits.whole(row))
        self.tokens += self._all[place + 1 : place + 2]
        return place + 1 < len(self._all)
