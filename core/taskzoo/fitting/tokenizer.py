"""Training a byte-level BPE tokenizer, and measuring it. This needs neither torch nor transformers."""

import json
import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from taskzoo.data import TEXT, Data
from taskzoo.errors import InputError, ModelError
from taskzoo.evaluating import DataName
from taskzoo.fitting.holdout import Census
from taskzoo.fitting.store import text_chunks
from taskzoo.fitting.unfinished import check_data, check_destination
from taskzoo.publish import publish, staging
from taskzoo.source import hub_id_of

log = logging.getLogger("taskzoo")

VOCAB_SIZE, MIN_FREQUENCY, USUAL_PEER = 52_000, 2, "openai-community/gpt2"
MOST_TOKENS = 2_000_000
_LONGEST_WORD = 256
"""In bytes. Every merge passes over the whole of each word that it changes, so longer ones are learnt in parts."""
_ROLES = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>", "mask_token": "<mask>"}
"""In the order of RoBERTa's ids."""


@dataclass(frozen=True)
class TrainedTokenizer:
    path: Path
    vocab_size: int
    measured_on: str
    """One of "evaluation data", "held-out data" and "training data"."""
    words: int
    """As white space parts them."""
    tokens_per_word: float
    others: Mapping[str, float]
    """The tokens per word of each tokenizer that it was compared with."""

    def __fspath__(self) -> str:
        return str(self.path)


def train_tokenizer(
    data: DataName,
    output: str | os.PathLike[str],
    *,
    eval_data: DataName | None = None,
    vocab_size: int = VOCAB_SIZE,
    min_frequency: int = MIN_FREQUENCY,
    special_tokens: Sequence[str] = (),
    compare: Sequence[str | os.PathLike[str]] | None = None,
    holdout: float = 0.1,
    overwrite: bool = False,
) -> TrainedTokenizer:
    """Write a tokenizer that opens in transformers, and measure it on text that it has not seen.

    `special_tokens` follow RoBERTa's five. `compare` names folders or hub ids; by default GPT-2's, if it can be had.
    """
    destination, check = Path(output).expanduser(), partial(check_destination, overwrite=overwrite)
    check(destination)
    if (destination / "config.json").exists():
        raise InputError(f"{destination} holds a model, which a tokenizer does not replace. Choose another path.")
    for given in (data, *([] if eval_data is None else [eval_data])):
        check_data(Data.of(given), destination)
    training, measured, measured_on = _sides(Data.of(data), eval_data, holdout)
    others = _peers([compare] if isinstance(compare, str | os.PathLike) else compare)
    with staging(destination) as scratch:  # first, so that a place that cannot be written costs no work
        tokenizer = learn(_texts(training), vocab_size, min_frequency, special_tokens)
        words, tokens = 0, [0] * (1 + len(others))
        for texts in text_chunks(_texts(measured)):
            words += sum(len(text.split()) for text in texts)
            for index, each in enumerate((tokenizer, *others.values())):
                tokens[index] += sum(map(len, each.encode_batch_fast(texts, add_special_tokens=False)))
        (scratch / "tokenizer").mkdir()
        write_tokenizer(tokenizer, scratch / "tokenizer")
        publish(scratch / "tokenizer", destination, check)
    own, *rest = (count / max(words, 1) for count in tokens)
    size = tokenizer.get_vocab_size()
    return TrainedTokenizer(destination, size, measured_on, words, own, dict(zip(others, rest, strict=True)))


def learn(
    texts: Iterable[str], vocab_size: int, min_frequency: int = MIN_FREQUENCY, special_tokens: Sequence[str] = ()
) -> Tokenizer:
    """The texts are streamed: only the counts of distinct words are held."""
    extra = [special_tokens] if isinstance(special_tokens, str) else special_tokens
    special, alphabet = list(dict.fromkeys((*_ROLES.values(), *extra))), pre_tokenizers.ByteLevel.alphabet()
    if not all(token.strip() for token in special):
        raise InputError("A special token is empty. Write one such as <sep>.")
    if not (least := len(alphabet) + len(special)) <= vocab_size <= MOST_TOKENS:
        raise InputError(
            f"The vocabulary must hold from {least} (the bytes and the special tokens) to {MOST_TOKENS:,} tokens, "
            f"not {vocab_size:,}. Change --vocab-size."
        )
    if not 1 <= min_frequency <= 10**9:
        raise InputError(f"The minimum frequency must be from 1 to a billion, not {min_frequency}.")
    tokenizer = Tokenizer(models.BPE())
    words = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.FixedLength(_LONGEST_WORD)])
    tokenizer.decoder = decoders.ByteLevel()
    # A mask stands for a word with the space before it.
    added = [AddedToken(token, lstrip=token == _ROLES["mask_token"], special=True) for token in special]
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        min_frequency=min_frequency,
        special_tokens=added,
        initial_alphabet=alphabet,
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.pre_tokenizer = words
    end, start = ((token, special.index(token)) for token in (_ROLES["eos_token"], _ROLES["bos_token"]))
    tokenizer.post_processor = processors.RobertaProcessing(end, start, add_prefix_space=False)
    if (size := tokenizer.get_vocab_size()) < vocab_size:
        log.info("The text gives only %s tokens that occur at least %d times.", f"{size:,}", min_frequency)
    return tokenizer


def write_tokenizer(tokenizer: Tokenizer, folder: Path) -> None:
    roles = _ROLES | {"cls_token": _ROLES["bos_token"], "sep_token": _ROLES["eos_token"]}
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", "attention_mask"],
        **roles,
    }
    (folder / "tokenizer.json").write_text(tokenizer.to_str(), "utf-8")
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=1), "utf-8")
    try:
        tokenizer.model.save(str(folder))
    except Exception as error:  # tokenizers has no class for a full disk
        raise OSError(str(error)) from error


def _texts(data: Data) -> Iterator[str]:
    return (record.values["text"] for record in data.records(TEXT))


def _sides(data: Data, eval_data: DataName | None, holdout: float) -> tuple[Data, Data, str]:
    """What to learn from, what to measure on, and the name of the latter. Bad data is refused before any work."""
    if not 0 <= holdout <= 0.5:
        raise InputError(f"The held-out share must be from 0 to 0.5, not {holdout}.")
    measured = data if eval_data is None else Data.of(eval_data)
    census = Census(measured, seed=0)
    for _ in _texts(census.data):
        pass
    if eval_data is not None:
        return data, measured, "evaluation data"
    sides = census.split(holdout)
    return (sides[0], sides[1], "held-out data") if sides else (data, data, "training data")


def _peers(names: Sequence[str | os.PathLike[str]] | None) -> dict[str, Tokenizer]:
    if names is not None:
        return {os.fspath(name): _open(os.fspath(name)) for name in names}
    try:
        return {USUAL_PEER: _open(USUAL_PEER)}
    except ModelError as error:
        log.warning("It is compared with no other tokenizer. %s", error)
        return {}


def _open(name: str) -> Tokenizer:
    from huggingface_hub import hf_hub_download

    path = Path(name).expanduser()
    try:
        file = path / "tokenizer.json" if path.is_dir() else path
        tokenizer = Tokenizer.from_file(
            str(file) if path.exists() else hf_hub_download(hub_id_of(name), "tokenizer.json")
        )
    except Exception as error:  # tokenizers and the Hub's client share no base class
        cause = str(error).strip().partition("\n")[0]
        raise ModelError(
            f"Cannot open the tokenizer {name} ({cause}). Name a folder with a tokenizer.json, or a hub id."
        ) from error
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer
