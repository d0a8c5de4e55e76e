"""Prompts to texts, whole or streamed."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from taskzoo import (
    Decoder,
    Floats,
    InputError,
    Measure,
    Model,
    Pipeline,
    PipelineRequest,
    Rows,
    Scheduler,
    check_text,
)
from taskzoo.metrics import kl_divergence, log_softmax, softmax
from taskzoo.options import parse
from taskzoo.usage import record
from taskzoo_generation.chat import Messages, check_messages
from taskzoo_generation.jobs import Generation, Replay, Scoring, Writing
from taskzoo_generation.prompts import Pair, Prompt, Prompts
from taskzoo_generation.sampling import GenerationOptions

if TYPE_CHECKING:
    from rich.console import RenderableType

OBSERVED_TOKENS = 12
"""The gate compares the logits after each of a text's last tokens."""
MAX_MEAN_KL = 0.03
_PROBE_GROUPS = 128
_SCORED_AT_ONCE = 256


@dataclass(frozen=True)
class Likelihood:
    log_probability: float
    """In nats, summed over the scored tokens."""
    tokens: int


class Stream(Iterator[str]):
    """The pieces of one text. Closing it, from any thread, or dropping it ends the work at the next step."""

    def __init__(self, scheduler: Scheduler, job: Writing) -> None:
        self._scheduler, self._job, self._given = scheduler, job, 0
        if not job.done:
            scheduler.submit(job)

    def __next__(self) -> str:
        self._scheduler.wait(self._job, lambda: len(self._job.pieces) > self._given)
        if self._job.cancelled or self._given == len(self._job.pieces):
            raise StopIteration
        self._given += 1
        return self._job.pieces[self._given - 1]

    def result(self) -> Generation:
        """Wait for the end, and give the whole text."""
        self._scheduler.wait(self._job)
        return self._job.result()

    def close(self) -> None:
        if not self._job.done:
            self._scheduler.cancel(self._job)

    __del__ = close


class GenerationPipeline(Pipeline):
    def __init__(self, request: PipelineRequest) -> None:
        super().__init__(request)
        self.prompts = Prompts(self.encoder, self.settings)
        # Calibration watches an engine that has no cache, and calls only `observe`.
        if isinstance(self.engine, Decoder):
            self.scheduler = Scheduler(self.engine)

    def check(self, item: Any) -> Prompt:
        if isinstance(item, list | tuple):
            return check_messages(item)
        if not isinstance(item, str):
            raise InputError(f"it must be text or a list of chat messages, not {type(item).__name__}.")
        return check_text(item)

    def predict(self, inputs: Sequence[Prompt], options: GenerationOptions) -> list[Generation]:
        options, samples = options.resolved(self.settings["defaults"]), []
        for index, prompt in enumerate(inputs):
            try:
                samples.append(self._writings(self.tokens(prompt, options), options))
            except InputError as error:
                text = prompt if isinstance(prompt, str) else prompt[-1]["content"]
                raise InputError(f"Input {index} ({text[:30]!r}): {error}") from None
        self.scheduler.run([job for jobs in samples for job in jobs if not job.done])
        record(tokens=sum(len(job.tokens) for jobs in samples for job in jobs))
        return [replace(jobs[0].result(), others=tuple(job.result() for job in jobs[1:])) for jobs in samples]

    def queue(self, tokens: Sequence[int], options: GenerationOptions) -> list[Stream]:
        """A stream for each sample of a prompt, given what `tokens` made of it."""
        jobs = self._writings(tokens, options.resolved(self.settings["defaults"]))
        return [Stream(self.scheduler, job) for job in jobs]

    def pieces(self, item: Prompt, options: GenerationOptions) -> Stream | None:
        return None if options.num_samples > 1 else self.stream(item, options)

    def stream(self, prompt: Any, options: GenerationOptions) -> Stream:
        if options.num_samples > 1:
            raise InputError("A stream holds one text. Leave out num_samples, or call predict.")
        try:
            return self.queue(self.tokens(self.check(prompt), options), options)[0]
        except InputError as error:
            raise InputError(f"Cannot stream: {error}") from None

    def scorings(self, example: Any) -> list[Scoring]:
        """The jobs that score a text, a pair or a chat. Past the context, a window slides on by half its size."""
        size = self.encoder.max_length
        targets = self.prompts.targets(example if isinstance(example, Pair) else self.check(example))
        return [Scoring(part) for target in targets for part in target.windows(size, max(1, size // 2))]

    def observe(self, inputs: Sequence[Prompt], options: GenerationOptions) -> list[Floats]:
        """For each input, (positions, vocabulary) log-probabilities, made through the cache as writing makes them."""
        texts = [self.prompts.tokens(prompt)[: self.encoder.max_length] for prompt in inputs]
        if not isinstance(self.engine, Decoder):
            # Calibration learns from every position that it is asked for, so it is asked for more.
            rows = (Rows.of([tokens]).at(np.arange(len(tokens))[-4 * OBSERVED_TOKENS :]) for tokens in texts)
            return [log_softmax(self.run(each)[-OBSERVED_TOKENS:]) for each in rows]
        jobs = [Replay(tokens, min(len(tokens), OBSERVED_TOKENS)) for tokens in texts]
        self.scheduler.run(jobs)
        return [log_softmax(np.stack(job.rows)) for job in jobs]

    def condense(self, observation: Floats) -> Floats:
        """The chances of groups of tokens, by id. Unlike the best few tokens, these do not change at a near tie."""
        chances = softmax(np.asarray(observation, np.float64))
        chances = np.pad(chances, ((0, 0), (0, -chances.shape[1] % _PROBE_GROUPS)))
        return np.log(chances.reshape(len(chances), -1, _PROBE_GROUPS).sum(1) + 1e-30).round(4)  # type: ignore[no-any-return]

    def agreement(self, expected: Sequence[Any], actual: Sequence[Any]) -> list[Measure]:
        alike = all(np.shape(a) == np.shape(b) for a, b in zip(expected, actual, strict=True))
        mean = np.concatenate(list(map(kl_divergence, expected, actual))).mean() if alike else np.inf
        return [Measure("mean KL", float(mean), MAX_MEAN_KL, ideal=0.0)]

    def render(self, inputs: Sequence[Prompt], results: Sequence[Generation]) -> "RenderableType":
        from rich.table import Table
        from rich.text import Text

        table = Table("Prompt", "Text", "End", "Tokens", show_lines=True)
        for prompt, result in zip(inputs, results, strict=True):
            for each in (result, *result.others):
                table.add_row(Text(str(prompt)), Text(each.text), each.finish_reason, str(each.completion_tokens))
        return table

    def tokens(self, prompt: Prompt, options: GenerationOptions) -> Sequence[int]:
        """Of a checked prompt. One that cannot run is refused."""
        if options.chat and isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        return self.prompts.fitting(prompt)

    def _writings(self, tokens: Sequence[int], options: GenerationOptions) -> list[Writing]:
        encoder = self.encoder
        return [
            Writing(tokens, options, sample, encoder.tokenizer, self.settings["end_ids"], encoder.max_length)
            for sample in range(options.num_samples)
        ]


def stream(model: Model, prompt: Prompt, **options: Any) -> Stream:
    """`model.stream`: the pieces of one prompt's text, which join to what `predict` gives."""
    assert isinstance(model.pipeline, GenerationPipeline)
    return model.pipeline.stream(prompt, parse(GenerationOptions, options))


def likelihood(model: Model, examples: Iterable[str | Pair | Messages]) -> list[Likelihood]:
    """`model.likelihood`: of each whole text, each pair's completion, or each chat's replies."""
    pipeline, found = model.pipeline, list[Likelihood]()
    assert isinstance(pipeline, GenerationPipeline)
    if isinstance(examples, str):
        raise InputError("Inputs come as a list, not as one str. For one input, pass [input].")
    numbered = enumerate(examples)
    while chunk := list(islice(numbered, _SCORED_AT_ONCE)):
        groups = []
        for index, example in chunk:
            try:
                groups.append(pipeline.scorings(example))
            except InputError as error:
                raise InputError(f"Input {index}: {error}") from None
        pipeline.scheduler.run([job for jobs in groups for job in jobs])
        found += [Likelihood(sum(x.log_probability for x in jobs), sum(x.scored for x in jobs)) for jobs in groups]
    return found
