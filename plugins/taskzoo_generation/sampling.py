"""The options of generation, and the choice of each token."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from taskzoo import Floats, InputError, Ints, Logits, option
from taskzoo.metrics import softmax

MAX_NEW_TOKENS = 128
"""Where neither the caller nor the model says."""


@dataclass(frozen=True)
class GenerationOptions:
    """None stands for the model's own default, from its generation_config.json."""

    max_new_tokens: int | None = option(None, f"By default the model's own limit, or {MAX_NEW_TOKENS}.", minimum=1)
    min_new_tokens: int | None = option(None, "No end token is chosen before this many.", minimum=0)
    temperature: float | None = option(None, "0 is greedy. By default, as the model says.", minimum=0)
    top_k: int | None = option(None, "Sample among this many tokens; 0 is all.", minimum=0)
    top_p: float | None = option(None, "Sample among the likeliest tokens with this total.", minimum=0, maximum=1)
    repetition_penalty: float | None = option(None, "Above 1, seen tokens get less likely.", minimum=1e-3, maximum=1e3)
    no_repeat_ngram_size: int | None = option(None, "No run of this many tokens comes twice; 0 is off.", minimum=0)
    stop: tuple[str, ...] | None = option(None, "End before this text. May repeat.")
    seed: int | None = option(None, "Makes sampling repeatable.", minimum=0)
    num_samples: int = option(1, "Texts for each prompt.", minimum=1, maximum=1024)
    chat: bool = option(False, "Take a plain text as a user's message in a chat.")
    guess_tokens: int = option(0, "Copy up to this many tokens from earlier text as a guess.", minimum=0, maximum=32)

    def resolved(self, defaults: Mapping[str, Any]) -> "GenerationOptions":
        """With the model's defaults filled in. An option that only sampling uses turns sampling on."""
        if "" in (self.stop or ()):
            raise InputError("The option 'stop' holds an empty text, which would end every result at once.")
        known = {"max_new_tokens": MAX_NEW_TOKENS, **defaults}
        samples = known.pop("do_sample", False) or self.top_k or self.top_p is not None or self.num_samples > 1
        known["temperature"] = known.get("temperature", 1.0) if samples else 0.0
        known["stop"] = tuple(known.get("stop", ()))
        return replace(self, **{name: value for name, value in known.items() if getattr(self, name) is None})


class Sampler:
    """One sequence's choices, with its own random stream. The filters come in transformers' order."""

    def __init__(self, options: GenerationOptions, sample: int) -> None:
        self._options = options
        if options.temperature:
            self._random = np.random.default_rng(np.random.SeedSequence(options.seed, spawn_key=(sample,)))

    def choose(self, logits: Logits, row: int, tokens: Sequence[int], banned: Sequence[int]) -> int | None:
        """The token to follow `tokens`, or None if every one is ruled out."""
        options = self._options
        keep = (options.top_k or 0) if options.temperature else 1
        banned = [*banned, *_repeats(tokens, options.no_repeat_ngram_size or 0)]
        penalty = options.repetition_penalty or 1.0
        if penalty != 1 or not keep:
            ids, values = np.arange(logits.width), logits.whole(row)
            if penalty != 1:
                seen = values[tokens]
                values[tokens] = np.where(seen > 0, seen / penalty, seen * penalty)
            values[banned] = -np.inf
        else:
            ids, values = logits.top(row, keep)
            if not set(banned).isdisjoint(ids.tolist()):
                ids, values = logits.top(row, keep + len(banned))
                values[np.isin(ids, banned)] = -np.inf
        best = values.argmax()
        if values[best] == -np.inf:
            return None
        if not options.temperature:
            return int(ids[best])
        if 0 < keep < len(values):
            kept = values >= np.partition(values, -keep)[-keep]
            ids, values = ids[kept], values[kept]
        with np.errstate(over="ignore"):  # a tiny temperature sends all but the best to minus infinity
            chances = softmax((values - values.max()).astype(np.float64) / options.temperature)
        if options.top_p is not None and options.top_p < 1:
            ids, chances = _nucleus(ids, chances, options.top_p)
        # A race of exponential clocks, one for each token of the vocabulary. Unlike one draw against the running
        # total, rounding in the logits almost never changes its winner.
        clocks = -np.log1p(-self._random.random(logits.width)[ids])
        return int(ids[(chances / (clocks + 1e-300)).argmax()])


def _nucleus(ids: Ints, chances: Floats, share: float) -> tuple[Ints, Floats]:
    """The fewest tokens whose chances reach `share`."""
    # Tokens under this bound cannot add up to the rest, so most of a vocabulary is never sorted.
    likely = np.flatnonzero(chances >= min((1 - share) / len(chances), chances.max()))
    order = likely[np.argsort(-chances[likely])]
    kept = order[: np.searchsorted(np.cumsum(chances[order]), share) + 1]
    return ids[kept], chances[kept]


def followers(tokens: Sequence[int], size: int) -> Ints:
    """The places just after each earlier occurrence of the last `size` tokens."""
    array = np.asarray(tokens)
    places = np.arange(min(size, len(array)), len(array))
    for back in range(1, min(size, len(array)) + 1):
        places = places[array[places - back] == array[-back]]
    return places


def _repeats(tokens: Sequence[int], size: int) -> list[int]:
    """The tokens that would complete a run of `size` for the second time."""
    return [tokens[place] for place in followers(tokens, size - 1)] if size else []
