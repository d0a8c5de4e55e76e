"""Training an embedding model with the sentence-transformers trainer."""

import logging
import random
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from sentence_transformers import SentenceTransformerTrainer, SentenceTransformerTrainingArguments

from taskzoo import Data, DataError, TextEncoder, TrainRequest, counting, load
from taskzoo.host import Host
from taskzoo.model import Found
from taskzoo.modeling import fit, tokenizer_json, training_arguments
from taskzoo.pretrained import loading
from taskzoo.usage import truncation_notice
from taskzoo_embedding import mining, tsdae
from taskzoo_embedding.batches import LikeLengths, Shuffled, Unrepeated, stored
from taskzoo_embedding.beir import read_corpora
from taskzoo_embedding.checkpoint import open_checkpoint, with_pooling
from taskzoo_embedding.data import Example, Kind, one_kind, read_examples
from taskzoo_embedding.losses import Collator, supervised_loss
from taskzoo_embedding.objectives import TAKES, Row, choose_loss, rows_for
from taskzoo_embedding.vectors import Embedder, Role, prompt_name

log = logging.getLogger("taskzoo")

VALIDATION_ROWS = 256
_ONE_VALIDATES_IN = 50


class _Trainer(SentenceTransformerTrainer):  # type: ignore[misc]
    def add_model_card_callback(self, default_args_dict: Any) -> None:
        """The library's card would quote the training data."""


def train_model(request: TrainRequest) -> float:
    options = request.options
    stream = read_examples(request.data, "training")
    examples = list(islice(stream, 1))
    # A corpus is never held in memory.
    if options.loss != "tsdae" and examples and examples[0].kind != Kind.TEXTS:
        examples += stream
    if not examples:
        raise DataError(f"{', '.join(request.data.sources)} leaves no rows to train on. Give more, or --holdout 0.")
    kinds = {each.kind for each in examples}
    name = choose_loss(kinds, options)
    request.run.note("loss", name)
    transformers.set_seed(options.seed)
    model = open_checkpoint(request.base, request.max_length)
    if name == "tsdae":
        tsdae.check_decoder(request.base.name, model[0].auto_model.config)
        model = with_pooling(model, options.pooling or "cls", bare=True)
        with loading(request.base):
            loss = tsdae.DenoisingLoss(model, options.deletion)
        rows = _text_rows(chain(examples, stream), request.data if options.loss == "auto" else None)
        return _fit(request, model, loss, name, rows, tsdae.WordCollator(model))
    if options.pooling:
        model = with_pooling(model, options.pooling)
    loss = supervised_loss(name, model, options.matryoshka)
    roles: tuple[Role | None, Role | None] = ("query", "document") if Kind.POSITIVE in kinds else (None, None)
    first, others = (model.prompts.get(prompt_name(model.prompts, x) or model.default_prompt_name) for x in roles)
    collator = Collator(model, (first or "", others or ""))
    return _fit(request, model, loss, name, _supervised_rows(request, name, examples, roles), collator)


def _text_rows(examples: Iterable[Example], texts_only: Data | None = None) -> Iterator[Row]:
    seen = set()
    for each in examples:
        if each.kind != Kind.TEXTS and texts_only:
            one_kind([Example(Kind.TEXTS, ()), each], texts_only, "Give one kind, or `--loss tsdae` for all the text.")
        for text in each.texts:
            if text.strip() and text not in seen:
                yield Row((text,))
            if each.kind != Kind.TEXTS:  # Pairs repeat their texts.
                seen.add(text)


def _supervised_rows(
    request: TrainRequest, loss: str, examples: Sequence[Example], roles: Sequence[Role | None]
) -> list[Row]:
    options, rng = request.options, random.Random(request.options.seed)
    rows = rows_for(loss, examples, options)
    sources = ", ".join(request.data.sources)
    if loss == "ranking" and (len({row.texts[1] for row in rows}) < 2 or options.batch_size < 2):
        raise DataError(f"Ranking needs two or more positive pairs in {sources}, and in a batch. Give more.")
    if loss != "ranking" and len({row.label for row in rows}) < 2:
        raise DataError(f"Every row in {sources} has the same score or label. Give rows that differ.")
    host, threads = Host(), torch.get_num_threads()

    def miner() -> Embedder:
        if options.miner:
            return Embedder(load(options.miner, task="embedding", device=request.device, threads=threads))
        return Embedder(
            Found(host, host.plugin("embedding"), request.base).load(request.device, threads, request.max_length)
        )

    with counting():  # Cut texts are reported once, for the rows.
        if options.hard_negatives:
            corpus = read_corpora(request.data, "training")
            rows = mining.with_hard_negatives(rows, corpus, miner(), options.hard_negatives, roles, rng)
        if options.teacher:
            given = Data.of(options.silver_data) if options.silver_data else None
            teacher = load(options.teacher, task="classification", device=request.device, threads=threads)
            silver = mining.silver_rows(rows, given, options.silver_pairs, teacher, miner, rng)
            log.info("Adding %s silver pairs to %s gold ones", f"{len(silver):,}", f"{len(rows):,}")
            request.run.note("gold pairs", len(rows))
            request.run.note("silver pairs", len(silver))
            rows += silver
    return rows


def _validation_rows(request: TrainRequest, loss: str) -> list[Row]:
    """From the evaluation data, where its shape suits the loss."""
    if request.eval_data is None:
        return []
    examples = list(read_examples(request.eval_data, "scoring"))
    if loss == "tsdae":
        rows = list(_text_rows(examples))
    else:
        try:
            rows = rows_for(loss, [each for each in examples if each.kind in TAKES[loss]], request.options)
        except DataError:  # too few to draw negatives from
            return []
    return random.Random(0).sample(rows, min(len(rows), VALIDATION_ROWS))


def _setting_aside(rows: Iterable[Row], aside: list[Row]) -> Iterator[Row]:
    for number, row in enumerate(rows, 1):
        if number % _ONE_VALIDATES_IN or len(aside) == VALIDATION_ROWS:
            yield row
        else:
            aside.append(row)


def _fit(request: TrainRequest, model: Any, loss: Any, name: str, rows: Iterable[Row], collator: Any) -> float:
    def save(folder: Path) -> None:
        with loading(request.base, saving=True):
            model.save(str(folder), create_model_card=False)

    if not (validation := _validation_rows(request, name)) and request.options.holdout:
        rows = _setting_aside(rows, validation)
    encoder = TextEncoder(tokenizer_json(model.tokenizer), model.max_seq_length)
    with TemporaryDirectory(dir=request.run.folder, ignore_cleanup_errors=True) as scratch:
        with counting() as usage:
            training = stored(rows, Path(scratch, "training.arrow"), encoder)
            validating = stored(validation, Path(scratch, "validation.arrow"), encoder)
        if training is None:
            raise DataError(f"{', '.join(request.data.sources)} holds only empty texts. Give some text.")
        if usage.truncated:
            log.warning(truncation_notice(usage.truncated, model.max_seq_length))
        log.info("Training with the %s loss on %s rows", name, f"{len(training):,}")
        request.run.note("rows", len(training))
        sampler = {"ranking": Unrepeated, "tsdae": LikeLengths}.get(name, Shuffled)
        arguments = SentenceTransformerTrainingArguments(**training_arguments(request), batch_sampler=sampler)
        trainer = _Trainer(model, arguments, training, validating, loss, data_collator=collator)
        if arguments.world_size > 1:
            if len(training) < arguments.world_size * arguments.train_batch_size:  # It drops a batch that is not full.
                raise DataError(f"{len(training)} rows do not fill a batch in each process. Lower --batch-size.")
            _share_gradients(set(loss.parameters()) - set(model.parameters()))
        return fit(request, trainer, save)


def _share_gradients(parameters: Iterable[Any]) -> None:
    """The trainer averages the model's gradients over its processes, but not those of a classifier or a decoder."""

    def averaged(gradient: torch.Tensor) -> torch.Tensor:
        total = gradient.clone()
        torch.distributed.all_reduce(total)
        return total / torch.distributed.get_world_size()

    for parameter in parameters:
        parameter.register_hook(averaged)
