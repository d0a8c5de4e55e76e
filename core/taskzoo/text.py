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
_PREFIX_CHARS_PER_TOKEN = 16
# An encoding takes about 100 bytes a token, so only this many are held before they are cut.
_TEXTS_AT_ONCE = 1024
# A millisecond's work, done a text at a time: the tokenizer's threads would spin for as long on the engine's cores.
_FEW_CHARS = 3000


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
        if count == 1:  # lists are quicker for a lone row
            ids, kinds = self._specials[0]
            for (text,), kind, after in zip(columns, self._text_types, self._specials[1:], strict=True):
                ids, kinds = [*ids, *text, *after[0]], kinds + [kind] * len(text) + after[1]
            both = flat([ids, kinds]).reshape(2, -1)
            return Rows(np.array([len(ids)], np.int64), {"input_ids": both[0], "token_type_ids": both[1]})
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
        if _are_few(texts):
            return [self.tokenizer.encode(text, add_special_tokens=False) for text in texts]
        return list(self.tokenizer.encode_batch(list(texts), add_special_tokens=False))

    def texts(self, texts: Sequence[str]) -> Rows:
        """A row for each text, cut at the limit. Cuts are counted."""
        room = self.max_length - self.single.special_count
        ids = self._leading_ids(texts)
        if cut := sum(len(row) > room for row in ids):
            record(truncated=cut)
            ids = [row[:room] for row in ids]
        return self.single.rows(ids)

    def pairs(self, firsts: Sequence[str], seconds: Sequence[str]) -> Rows:
        """A row for each pair; the longer side is cut first, as transformers does. Cuts are counted."""
        room = self.max_length - self.pair.special_count
        ids = self._leading_ids([*firsts, *seconds])
        left, right = ids[: len(firsts)], ids[len(firsts) :]
        whole_lengths: dict[str, int] = {}
        for index, (a, b) in enumerate(zip(left, right, strict=True)):
            if len(a) + len(b) > room:
                record(truncated=1)
                lengths = [len(a), len(b)]
                if min(lengths) > self.max_length:  # their leading ids do not tell which is longer
                    pair = firsts[index], seconds[index]
                    whole_lengths |= {x: len(self._encodings([x])[0]) for x in pair if x not in whole_lengths}
                    lengths = [whole_lengths[x] for x in pair]
                shorter = min(*lengths, room // 2)
                keep = shorter if lengths[0] <= lengths[1] else room - shorter
                left[index], right[index] = a[:keep], b[: room - keep]
        return self.pair.rows(left, right)

    def beginning(self, text: str) -> str:
        """All of a text, or enough of it to give the same tokens until well past the limit."""
        chars = _PREFIX_CHARS_PER_TOKEN * self.max_length
        while chars < len(text) and len(self._encodings([text[:chars]])[0]) < 2 * self.max_length:
            chars *= 4
        return text[:chars]

    def _leading_ids(self, texts: Sequence[str]) -> list[list[int]]:
        """Each text's ids up to one past the limit."""
        distinct, found = list(dict.fromkeys(texts)), {}  # a reranker's query is in every pair
        for first in range(0, len(distinct), _TEXTS_AT_ONCE):
            part = distinct[first : first + _TEXTS_AT_ONCE]
            for text, encoding in zip(part, self._encodings(list(map(self.beginning, part))), strict=True):
                found[text] = encoding.ids[: self.max_length + 1]
        return [found[text] for text in texts]

    def _encodings(self, texts: Sequence[str]) -> list[Encoding]:
        """Without offsets, which take time."""
        calls = [[text] for text in texts] if _are_few(texts) else [texts]
        return [each for call in calls for each in self.tokenizer.encode_batch_fast(call, add_special_tokens=False)]


def _are_few(texts: Sequence[str]) -> bool:
    return sum(map(len, texts)) <= _FEW_CHARS
