"""Text with masks to likely tokens."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from taskzoo import Floats, InputError, Ints, Measure, Model, Pipeline, PipelineRequest, check_text, option
from taskzoo.metrics import kl_divergence, log_softmax
from taskzoo.model import CHUNK_ITEMS
from taskzoo.windowing import Windows
from taskzoo.words import word_spans
from taskzoo_mlm.masks import MASKED_SHARE, generator_for, mask_pattern

if TYPE_CHECKING:
    from rich.console import RenderableType

DEFAULT_TOP_K = 5
MAX_RESULT_CHARS = 200_000_000
"""Each candidate holds a whole text, so one input's results grow as its masks times its length."""

_MASKS_AT_ONCE = 512
"""A mask's logits take 120 kB or more."""
_PROBE_BUCKETS = 256


@dataclass(frozen=True)
class MlmOptions:
    top_k: int | None = option(None, "Candidates for each mask. By default 5, or all of the targets.", minimum=1)
    targets: tuple[str, ...] | None = option(None, "Score only this word, which must be one token. May repeat.")


@dataclass(frozen=True)
class Candidate:
    token: str
    score: float
    """Its probability in the whole vocabulary."""
    text: str
    """The input with this mask filled in."""
    token_id: int


@dataclass(frozen=True)
class Recovery:
    """How well a model recovers the hidden tokens of one text; each array is (hidden tokens,)."""

    log_probabilities: Floats
    ranks: Ints
    """0 where the hidden token is the model's first choice."""


class MlmPipeline(Pipeline):
    def __init__(self, request: PipelineRequest) -> None:
        super().__init__(request)
        self._mask: str = self.settings["mask_token"]
        self._mask_id: int = self.encoder.tokenizer.token_to_id(self._mask)
        self._pattern = mask_pattern(self._mask)
        self._special_ids = np.array(self.settings["special_ids"], np.int64)
        # A model's head is often padded past the vocabulary.
        self._vocabulary_size: int = self.encoder.tokenizer.get_vocab_size()
        self._piece = cache(partial(_piece, self.encoder.tokenizer))

    def check(self, item: Any) -> str:
        text = check_text(item)
        if not self._pattern.search(text):
            raise InputError("it has no mask. Write [MASK] or <mask> where a token is to be filled in.")
        return text

    def predict(self, inputs: Sequence[str], options: MlmOptions) -> list[list[list[Candidate]]]:
        targets = list(dict.fromkeys(options.targets or ()))
        count = min(options.top_k or len(targets) or DEFAULT_TOP_K, len(targets) or self._vocabulary_size)
        target_ids = {spaced: self._target_ids(targets, spaced) for spaced in (False, True)}
        masks = [[match.span() for match in self._pattern.finditer(text)] for text in inputs]
        for text, spans in zip(inputs, masks, strict=True):
            if len(text) * len(spans) * count > MAX_RESULT_CHARS:
                raise InputError(
                    f"{count} candidates for each of {len(spans):,} masks in a text of {len(text):,} characters "
                    f"would take over {MAX_RESULT_CHARS:,} characters. Split the text, or lower top_k."
                )
        results: list[list[list[Candidate]]] = [[] for _ in inputs]
        for index, logits in self._mask_logits(inputs):
            text = inputs[index]
            start, end = masks[index][len(results[index])]
            ids = target_ids[text[start - 1 : start].isspace()] if targets else self._likeliest(logits, count)
            ids = ids[np.argsort(-logits[ids], kind="stable")[:count]]
            logits -= logits.max()
            weights = np.exp(logits, out=logits)
            scores = (weights[ids] / weights.sum()).tolist()
            results[index].append(
                [self._candidate(text, start, end, *each) for each in zip(ids.tolist(), scores, strict=True)]
            )
        return results

    def observe(self, inputs: Sequence[str], options: MlmOptions) -> list[Floats]:
        """(masks, vocabulary) logits for each input."""
        found: list[list[Floats]] = [[] for _ in inputs]
        for index, logits in self._mask_logits(inputs):
            found[index].append(logits)
        return [np.stack(each) for each in found]

    def condense(self, observation: Floats) -> Floats:
        """The logits of groups of tokens whose ids are equal modulo 256."""
        padded = np.pad(observation, ((0, 0), (0, -observation.shape[1] % _PROBE_BUCKETS)), constant_values=-np.inf)
        groups = padded.reshape(len(padded), -1, _PROBE_BUCKETS)[..., : observation.shape[1]]
        return np.asarray(np.logaddexp.reduce(groups, axis=1), np.float32)

    def agreement(self, expected: Sequence[Any], actual: Sequence[Any]) -> list[Measure]:
        divergences = np.concatenate([kl_divergence(a, b) for a, b in zip(expected, actual, strict=True)])
        return [Measure("mean KL in nats", float(divergences.mean()), 0.03, ideal=0.0)]

    def render(self, inputs: Sequence[str], results: Sequence[Any]) -> "RenderableType":
        from rich.table import Table
        from rich.text import Text

        table = Table("Mask", "Token", "Score", "Text")
        for masks in results:
            for number, candidates in enumerate(masks, 1):
                for each in candidates:
                    table.add_row(str(number), Text(each.token), f"{each.score:.3f}", Text(each.text))
                table.add_section()
        return table

    def recover(self, texts: Sequence[str], seed: int) -> list[Recovery]:
        masked, places, hidden = [], [], []
        for text, encoding in zip(texts, self.encoder.encode(texts), strict=True):
            ids = np.array(encoding.ids, np.int64)
            eligible = np.flatnonzero(~np.isin(ids, self._special_ids))
            count = max(1, round(MASKED_SHARE * len(eligible)))
            places.append(np.sort(generator_for(text, seed).permutation(eligible)[:count]))
            hidden.append(ids[places[-1]])
            ids[places[-1]] = self._mask_id
            masked.append(ids.tolist())
        results = [Recovery(np.empty(len(each), np.float32), np.empty(len(each), np.int64)) for each in places]
        done = [0] * len(texts)
        for index, logits in self._logits(masked, places):
            at, done[index] = done[index], done[index] + 1
            results[index].log_probabilities[at] = log_softmax(logits)[hidden[index][at]]
            results[index].ranks[at] = (logits > logits[hidden[index][at]]).sum()
        return results

    def _mask_logits(self, texts: Sequence[str]) -> Iterator[tuple[int, Floats]]:
        encodings = self.encoder.encode([self._pattern.sub(lambda _: self._mask, text) for text in texts])
        ids = [each.ids for each in encodings]
        places = [np.flatnonzero(np.array(each) == self._mask_id) for each in ids]
        for text, found in zip(texts, places, strict=True):
            if len(found) != len(self._pattern.findall(text)):
                raise InputError(
                    f"The tokenizer finds {len(found)} masks in the text that begins {text[:40]!r}. "
                    f"Write each as {self._mask}, with a space before it."
                )
        return self._logits(ids, places)

    def _logits(self, ids: Sequence[Sequence[int]], places: Sequence[Ints]) -> Iterator[tuple[int, Floats]]:
        """A text's index and (vocabulary,) for each of its places in turn. Texts of like length run together."""
        for group in _groups(sorted(range(len(ids)), key=lambda index: len(ids[index])), places):
            windows = Windows.of(self.encoder, [ids[index] for index in group])
            tokens = np.concatenate(
                [places[index] + first for index, first in zip(group, windows.bounds, strict=False)]
            )
            owners = np.repeat(group, [len(places[index]) for index in group]).tolist()
            for first in range(0, len(tokens), _MASKS_AT_ONCE):
                part = slice(first, first + _MASKS_AT_ONCE)
                yield from zip(owners[part], self.run(windows.at(tokens[part])), strict=True)

    def _likeliest(self, logits: Floats, count: int) -> Ints:
        """The ids of at least the `count` likeliest ordinary tokens, if there are as many."""
        logits = logits[: self._vocabulary_size]
        wanted = min(count + len(self._special_ids), len(logits))
        # At least `wanted` logits reach the lowest of that many groups' maxima. This beats a partition of them all.
        groups = min(max(wanted, 256), len(logits))
        maxima = logits[: len(logits) // groups * groups].reshape(-1, groups).max(0)
        ids = np.flatnonzero(logits >= np.partition(maxima, -wanted)[-wanted])
        return np.asarray(ids[(ids[:, None] != self._special_ids).all(1)], np.int64)

    def _target_ids(self, targets: Sequence[str], after_space: bool) -> Ints:
        """Byte-level vocabularies have one token for a word after a space, and another for it elsewhere."""
        found = []
        for target in targets:
            word = check_text(target, "A target").strip()
            forms = self.encoder.encode([f" {word}", word] if after_space else [word, f" {word}"])
            ids = [each.ids[0] for each in forms if len(each) == 1] + [self.encoder.tokenizer.token_to_id(word)]
            ids = [each for each in ids if each is not None and each not in self._special_ids]
            if not word or not ids:
                raise InputError(
                    f"The target {target!r} is not one ordinary token of this model ({forms[0].tokens}), and a mask "
                    "stands for one. Choose another word."
                )
            found.append(ids[0])
        return np.array(list(dict.fromkeys(found)), np.int64)

    def _candidate(self, text: str, start: int, end: int, token_id: int, score: float) -> Candidate:
        piece = self._piece(token_id)
        token = piece.strip() or piece
        # The input's own spacing stays, unless a token that begins a word would run into the word before it.
        runs_in = piece[:1] == " " and text[start - 1 : start].isalnum()
        space = " " if runs_in and word_spans(text[start - 1] + token[0]) == [(0, 2)] else ""
        return Candidate(token, score, text[:start] + space + token + text[end:], token_id)


def _piece(tokenizer: Any, token_id: int) -> str:
    """A token as it reads after a word: with its leading space, and without marks such as ##."""
    word = tokenizer.encode("a", add_special_tokens=False).ids
    return str(tokenizer.decode([*word, token_id], False)).removeprefix(tokenizer.decode(word, False))


def _groups(order: Sequence[int], places: Sequence[Ints]) -> Iterator[list[int]]:
    """Runs of texts with at most `_MASKS_AT_ONCE` places, or of one text with more."""
    group: list[int] = []
    count = 0
    for index in order:
        if group and count + len(places[index]) > _MASKS_AT_ONCE:
            yield group
            group, count = [], 0
        group.append(index)
        count += len(places[index])
    if group:
        yield group


def recover(model: Model, texts: Sequence[str], seed: int = 0) -> list[Recovery]:
    """Hide a seeded 15% of each text's tokens, and say how well the model recovers them."""
    assert isinstance(model.pipeline, MlmPipeline)
    if isinstance(texts, str):
        raise InputError("Texts come as a list. For one text, pass [text].")
    checked = [check_text(text, f"Text {index}") for index, text in enumerate(texts)]
    parts = (checked[first : first + CHUNK_ITEMS] for first in range(0, len(checked), CHUNK_ITEMS))
    return [each for part in parts for each in model.pipeline.recover(part, seed)]
