"""Text to rows: single texts, pairs and windows, all from one tokenizer that is never reconfigured."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import tokenizers
from tokenizers import Encoding, Tokenizer

from taskzoo.errors import InputError, ModelError
from taskzoo.rows import Rows, flat
from taskzoo.usage import record

# Before tokenising a huge text only to cut it, try a prefix of this many characters for each token wanted.
_PREFIX_CHARS_PER_TOKEN = 32
# An encoding takes about 100 bytes a token, so only this many are held before they are cut.
_TEXTS_AT_ONCE = 1024
# The tokenizer's call for one text is the quickest, but it holds the GIL, and so stops a server's other threads.
_LONE_TEXT_CHARS = 2000


def check_text(value: object, what: str = "it") -> str:
    """Return `value` if it is text that a tokenizer can take."""
    if not isinstance(value, str):
        raise InputError(f"{what} must be text, not {type(value).__name__}.")
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"{what} has half of a surrogate pair at character {error.start}. Decode its source as UTF-8."
            ) from None
    return value


def windows(count: int, size: int, overlap: int) -> list[range]:
    """Ranges of at most `size` that cover `count` tokens, each sharing `overlap` with the one before."""
    if not 0 <= overlap < size:
        raise InputError(f"Windows of {size} tokens cannot overlap by {overlap}. Use an overlap below {size}.")
    return [range(start, min(start + size, count)) for start in range(0, max(count - overlap, 1), size - overlap)]


class Template:
    """Where a model puts its special tokens around one text or a pair."""

    def __init__(self, probe: Encoding) -> None:
        self._specials: list[tuple[list[int], list[int]]] = [([], [])]
        self._text_types: list[int] = []
        # The mask, unlike sequence_ids, tells an added token from an unknown one in every tokenizer.
        after_special = True
        for token, kind, special, text in zip(
            probe.ids, probe.type_ids, probe.special_tokens_mask, probe.sequence_ids, strict=True
        ):
            if special:
                self._specials[-1][0].append(token)
                self._specials[-1][1].append(kind)
            elif after_special or text == len(self._text_types):
                self._text_types.append(kind)
                self._specials.append(([], []))
            after_special = bool(special)
        self.special_count = sum(len(ids) for ids, _ in self._specials)
        run_types = list(self._specials[0][1])
        self._text_runs = []
        for kind, (_, kinds) in zip(self._text_types, self._specials[1:], strict=True):
            self._text_runs.append(len(run_types))
            run_types += [kind, *kinds]
        self._run_types = np.array(run_types, np.int64)

    def start(self, *before: int) -> int:
        """The place in a row of a text's first token, given the lengths of the texts before it."""
        return sum(before) + sum(len(ids) for ids, _ in self._specials[: len(before) + 1])

    def rows(self, *columns: Sequence[Sequence[int]]) -> Rows:
        """One row for each text, or each pair, of token ids."""
        count = len(columns[0])
        if count == 1 and len(columns) == 1 and len(self._specials) == 2:  # lists are quicker for a lone text
            (before, before_types), (after, after_types) = self._specials
            text = columns[0][0]
            both = np.array(
                ([*before, *text, *after], before_types + self._text_types * len(text) + after_types), np.int64
            )
            return Rows(np.array([both.shape[1]], np.int64), {"input_ids": both[0], "token_type_ids": both[1]})
        pieces: list[Sequence[Sequence[int]]] = [[self._specials[0][0]] * count]
        for texts, (ids, _) in zip(columns, self._specials[1:], strict=True):
            pieces += [texts, [ids] * count]
        # A row is a series of runs, each of one token type: a special token or a text.
        runs = np.ones((count, len(self._run_types)), np.int64)
        for run, texts in zip(self._text_runs, columns, strict=True):
            runs[:, run] = list(map(len, texts))
        types = (np.zeros_like(runs) + self._run_types).ravel().repeat(runs.ravel())
        ids_in_order = flat(chain.from_iterable(zip(*pieces, strict=True)))
        return Rows(runs.sum(1), {"input_ids": ids_in_order, "token_type_ids": types})


class TextEncoder:
    """A model's tokenizer and length limit. Safe to share between threads."""

    def __init__(self, tokenizer_json: str, max_length: int) -> None:
        try:
            self.tokenizer: Any = Tokenizer.from_str(tokenizer_json)
        except Exception as error:  # the library raises no narrower kind
            raise ModelError(
                f"tokenizers {tokenizers.__version__} cannot read this model's tokenizer.json ({error}). "
                "Upgrade tokenizers, or get the model again."
            ) from error
        # Tokenizer files often store a padding and a limit that are not the model's.
        self.tokenizer.no_padding()
        self.tokenizer.no_truncation()
        self.max_length = max_length
        # Any token will do as the probe's text, as long as the tokenizer does not drop it.
        word = "a" if self.tokenizer.encode("a", add_special_tokens=False).ids else self.tokenizer.id_to_token(0)
        self.single = Template(self.tokenizer.encode(word))
        self.pair = Template(self.tokenizer.encode(word, word))
        if max_length <= self.single.special_count:
            raise ModelError(f"A limit of {max_length} tokens leaves no room for text. Raise --max-length.")

    def encode(self, texts: Sequence[str]) -> list[Encoding]:
        """Whole texts without special tokens, with offsets in code points and word ids."""
        if len(texts) == 1 and len(texts[0]) <= _LONE_TEXT_CHARS:  # spares waking the tokenizer's threads
            return [self.tokenizer.encode(texts[0], add_special_tokens=False)]
        return list(self.tokenizer.encode_batch(list(texts), add_special_tokens=False))

    def texts(self, texts: Sequence[str]) -> Rows:
        """A row for each text, cut at the limit. Cuts are counted."""
        room = self.max_length - self.single.special_count
        kept = []
        for first in range(0, len(texts), _TEXTS_AT_ONCE):
            ids = self._leading_ids(texts[first : first + _TEXTS_AT_ONCE])
            if max(map(len, ids)) > room:
                record(truncated=sum(len(row) > room for row in ids))
                ids = [row[:room] for row in ids]
            kept += ids
        return self.single.rows(kept)

    def pairs(self, firsts: Sequence[str], seconds: Sequence[str]) -> Rows:
        """A row for each pair; the longer side is cut first, as transformers does. Cuts are counted."""
        room = self.max_length - self.pair.special_count
        left, right = self._leading_ids(firsts), self._leading_ids(seconds)
        for index, (a, b) in enumerate(zip(left, right, strict=True)):
            if len(a) + len(b) > room:
                record(truncated=1)
                if min(len(a), len(b)) >= 2 * self.max_length:  # their leading ids do not tell which is longer
                    a, b = self._ids([firsts[index], seconds[index]])
                shorter = min(len(a), len(b), room // 2)
                keep = shorter if len(a) <= len(b) else room - shorter
                left[index], right[index] = a[:keep], b[: room - keep]
        return self.pair.rows(left, right)

    def _ids(self, texts: Sequence[str]) -> list[list[int]]:
        if len(texts) == 1:
            return [self.encode(texts)[0].ids]
        distinct = list(dict.fromkeys(texts))  # a reranker's query is in every pair
        encodings = self.tokenizer.encode_batch_fast(distinct, add_special_tokens=False)
        ids = {text: each.ids for text, each in zip(distinct, encodings, strict=True)}
        return [ids[text] for text in texts]

    def _leading_ids(self, texts: Sequence[str]) -> list[list[int]]:
        """Ids that are exact well past the limit, without tokenising the whole of a book."""
        chars = _PREFIX_CHARS_PER_TOKEN * self.max_length
        if max(map(len, texts)) <= chars:
            return self._ids(texts)
        ids = self._ids([text[:chars] for text in texts])
        for index, text in enumerate(texts):
            if len(text) > chars and len(ids[index]) < 2 * self.max_length:
                ids[index] = self._ids([text])[0]
        return ids
