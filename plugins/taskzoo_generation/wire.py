"""Generation over HTTP, as huggingface_hub's `text_generation` expects it."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from taskzoo import InputError, Model, Wire, WireRequest
from taskzoo.options import parse
from taskzoo.usage import record
from taskzoo.wire import at_most, flag
from taskzoo_generation.jobs import Generation
from taskzoo_generation.predict import GenerationPipeline, Stream
from taskzoo_generation.sampling import GenerationOptions

SEQUENCES_AT_ONCE, TOKENS_AT_ONCE = 16, 20_000
"""Of one request. That is about half of what the scheduler holds, so a large request leaves room for small ones."""

_CHATS = tuple(
    [[{"role": "user", "content": text}]]
    for text in ("Explain in two sentences why the sky is blue.", "Write a short poem about a lighthouse.")
)
_TEXTS = ("The old ferry left the pier at", "The best way to learn a language is")


class GenerationWire(Wire):
    shape = "text-generation"
    fixed: ClassVar[Mapping[str, Collection[Any]]] = {
        "best_of": (1,),
        "typical_p": (1,),
        "frequency_penalty": (0,),
        "top_n_tokens": (0,),
        "watermark": (False,),
        "decoder_input_details": (False,),
        **dict.fromkeys(("adapter_id", "grammar", "truncate"), ()),
    }

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        assert isinstance(model.pipeline, GenerationPipeline)
        self._pipeline = model.pipeline
        self.examples = _CHATS if self.facts()["chat"] else _TEXTS

    def facts(self) -> Mapping[str, Any]:
        return {"chat": bool(self._pipeline.settings["chat_template"])}

    def results(self, request: WireRequest) -> list[Generation]:
        written: list[Any] = [result for _, result in self.write(request, False)]
        count = request.parameters.get("num_samples", 1)
        return [
            replace(written[at], others=tuple(written[at + 1 : at + count])) for at in range(0, len(written), count)
        ]

    def answer(self, request: WireRequest) -> Any:
        options, prompts = self.options(request.parameters), request.items
        stream, details, echo, sample = (
            flag(options, name, None) for name in ("stream", "details", "return_full_text", "do_sample")
        )
        # As in text-generation-inference, a sampling option turns sampling on whatever do_sample says.
        if sample or (sample is False and not options.keys() & {"top_k", "top_p"}):
            options.setdefault("temperature", self._pipeline.settings["defaults"].get("temperature", 1) * sample)
        if echo and not all(isinstance(prompt, str) for prompt in prompts):
            raise InputError("'return_full_text' needs plain text as the input, not a chat. Leave it out.")
        if stream and (len(prompts) != 1 or options.get("num_samples", 1) != 1):
            raise InputError("A stream holds one text. Send one prompt, and leave out num_samples.")
        written = self.write(replace(request, parameters=options), bool(stream))

        def reply(number: int, result: Any) -> dict[str, Any]:
            before = prompts[number // options.get("num_samples", 1)] if echo else ""
            more = {"details": self._details(result, options.get("seed"))} if details else {}
            return {"generated_text": before + result.text, **more}

        if stream:
            return (
                {"index": index, "token": _token(None, each, False)}
                if isinstance(each, str)
                else {"index": index, "token": _token(None, "", True), **reply(0, each)}
                for index, (_, each) in enumerate(written, 1)
            )
        replies = [reply(*each) for each in written]
        return request.as_asked(replies) if len(replies) == 1 else replies

    def write(self, request: WireRequest, pieces: bool) -> Iterator[tuple[int, str | Generation]]:
        at_most(request.parameters, num_samples=SEQUENCES_AT_ONCE, stop=16)
        options, prompts, longest = parse(GenerationOptions, request.parameters), [], 1
        new_tokens = options.resolved(self._pipeline.settings["defaults"]).max_new_tokens or 0
        for index, item in enumerate(request.items):
            try:
                prompts.append(self._pipeline.tokens(self._pipeline.check(item), options))
            except InputError as error:
                raise InputError(f"Input {index}: {error}") from None
            longest = max(longest, min(len(prompts[-1]) + new_tokens, self.model.max_length))
        at_once = min(SEQUENCES_AT_ONCE, max(1, TOKENS_AT_ONCE // longest))
        if options.num_samples > at_once:
            raise InputError(
                f"Over HTTP, a prompt's samples may reach {TOKENS_AT_ONCE:,} tokens in all, and these may reach "
                f"{options.num_samples * longest:,}. Ask for fewer samples, or shorter ones."
            )
        return self._written(request, prompts, options, pieces, at_once // options.num_samples)

    def _written(
        self,
        request: WireRequest,
        prompts: Sequence[Sequence[int]],
        options: GenerationOptions,
        pieces: bool,
        size: int,
    ) -> Iterator[tuple[int, str | Generation]]:
        """Runs `size` prompts at a time."""
        running: dict[int, Stream] = {}
        try:
            for first in range(0, len(prompts), size):
                streams = (x for prompt in prompts[first : first + size] for x in self._pipeline.queue(prompt, options))
                for number, stream in enumerate(streams, first * options.num_samples):
                    running[number] = stream
                    request.on_hang_up(stream.close)
                while running:
                    for number, stream in list(running.items()):
                        if pieces and (piece := next(stream, None)) is not None:
                            yield number, piece
                            continue
                        result = stream.result()
                        record(tokens=result.prompt_tokens + result.completion_tokens)
                        if result.finish_reason == "cancelled":
                            return
                        del running[number]
                        yield number, result
        finally:
            for stream in running.values():
                stream.close()

    def _details(self, result: Generation, seed: int | None) -> dict[str, Any]:
        ends, decode = self._pipeline.settings["end_ids"], self._pipeline.encoder.tokenizer.decode
        stop = "eos_token" if result.token_ids and result.token_ids[-1] in ends else "stop_sequence"
        return {
            "finish_reason": "length" if result.finish_reason == "length" else stop,
            "input_length": result.prompt_tokens,
            "generated_tokens": result.completion_tokens,
            "seed": seed,
            "prefill": [],
            "tokens": [_token(each, decode([each], False), not decode([each])) for each in result.token_ids],
        }


def _token(token_id: int | None, text: str, special: bool) -> dict[str, Any]:
    """A streamed piece is whole characters, of one token or several, and so has no id."""
    return {"id": token_id, "text": text, "logprob": None, "special": special}
