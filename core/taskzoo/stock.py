"""A model run as transformers' own users run it, for the gate to compare with. Imports torch."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
import transformers

from taskzoo.heads import logits_of
from taskzoo.padding import like_lengths, within_tokens
from taskzoo.pretrained import Pretrained
from taskzoo.rows import Floats
from taskzoo.windowing import overlap_of

_BATCH_TOKENS = 1024


@dataclass(frozen=True)
class Reading:
    """One text, read in the tokenizer's overflowing windows."""

    logits: Floats
    """(tokens, outputs), each token's from the window in whose middle it lies."""
    offsets: list[list[int]]
    groups: list[int | None]
    """The tokenizer's word id of each token."""
    leading: Floats
    """(windows, outputs), of each window's first token."""


class Stock:
    """The base of a task's `Reference`: transformers' tokenising, overflow, padding and whole model."""

    name = "transformers"
    pipeline_task: str

    def __init__(self, base: Pretrained) -> None:
        self.model, self.tokenizer, self.max_length = base.model, base.tokenizer, base.max_length
        self.tokenizer.model_max_length = base.max_length  # where the library's pipelines look for the limit

    @cached_property
    def pipeline(self) -> Any:
        return transformers.pipeline(self.pipeline_task, self.model, tokenizer=self.tokenizer, device=self.model.device)

    def logits(
        self, features: Sequence[Mapping[str, Any]], batch_size: int | None = None
    ) -> Iterator[tuple[int, Floats]]:
        """The index and the logits of each tokenised input, longest first: (outputs,), or (tokens, outputs)."""
        lengths = np.array([len(each["input_ids"]) for each in features], np.int64)
        if batch_size:
            groups = like_lengths(lengths, lambda _: batch_size, sys.maxsize)
        else:
            groups = within_tokens(lengths, _BATCH_TOKENS)
        for members in groups:
            batch = self.tokenizer.pad(
                [dict(features[index]) for index in members], padding_side="right", return_tensors="pt", verbose=False
            )
            with torch.inference_mode():
                logits = logits_of(self.model(**batch.to(self.model.device), return_dict=True)).cpu().numpy()
            for index, row in zip(members.tolist(), logits, strict=True):
                yield index, row[: lengths[index]] if row.ndim > 1 else row

    def logits_for(
        self, texts: Sequence[str], pairs: Sequence[str] | None = None, batch_size: int | None = None
    ) -> list[Floats]:
        """The logits of each text, or of each with its pair, cut at the limit as `TextEncoder` cuts them."""
        sides = [list(texts)] if pairs is None else [list(texts), list(pairs)]
        encoded = self.tokenizer(*sides, truncation=True, max_length=self.max_length)
        features = [{name: rows[index] for name, rows in encoded.items()} for index in range(len(texts))]
        found = dict(self.logits(features, batch_size))
        return [found[index] for index in range(len(texts))]

    def read(
        self,
        texts: Sequence[str],
        prefixes: Sequence[str] | None = None,
        *,
        only: int | None = None,
        batch_size: int | None = None,
    ) -> list[Reading]:
        """Each text after its prefix, if any. With `only`, just the tokens that have that id are kept."""
        features, kept, parts = [], [], []
        for index, text in enumerate(texts):
            pair = (text,) if prefixes is None else (prefixes[index], text)
            fixed = len(self.tokenizer(*pair[:-1], add_special_tokens=False)["input_ids"]) if prefixes else 0
            stride = overlap_of(self.max_length - fixed - self.tokenizer.num_special_tokens_to_add(len(pair) == 2))
            encoded = self.tokenizer(
                *([each] for each in pair),
                max_length=self.max_length,
                truncation="only_second" if prefixes else True,
                stride=stride,
                return_overflowing_tokens=True,
            )
            offsets, groups, count = [], [], len(encoded.encodings)
            for number, window in enumerate(encoded.encodings):
                places = [at for at, side in enumerate(window.sequence_ids) if side == len(pair) - 1]
                places = places[
                    stride // 2 if number else 0 : stride // 2 - stride or None if number < count - 1 else None
                ]
                ids, spans, word_ids = window.ids, window.offsets, window.word_ids
                places = [at for at in places if only in (None, ids[at])]
                features.append({x: encoded[x][number] for x in self.tokenizer.model_input_names})
                kept.append([0, *places])
                offsets += [list(spans[at]) for at in places]
                groups += [word_ids[at] for at in places]
            parts.append((range(len(features) - count, len(features)), offsets, groups))
        found = {index: logits[kept[index]] for index, logits in self.logits(features, batch_size)}
        return [
            Reading(
                np.concatenate([found[x][1:] for x in rows]), offsets, groups, np.stack([found[x][0] for x in rows])
            )
            for rows, offsets, groups in parts
        ]
