"""Texts, pairs and chats to tokens. Predicting, scoring and training share this, so they cannot drift apart."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from taskzoo import InputError, TextEncoder, windows
from taskzoo_generation.chat import ChatTemplate, Messages

Prompt = str | Messages


@dataclass(frozen=True)
class Pair:
    prompt: str
    completion: str


@dataclass(frozen=True)
class Target:
    """Tokens, and which of them the model should predict. The first never is."""

    tokens: list[int]
    scored: list[bool]

    def windows(self, size: int, overlap: int) -> Iterator["Target"]:
        """Parts that fit a context. Each scored token is scored in one, after at least `overlap` tokens if any are."""
        for part in windows(len(self.tokens), size, overlap):
            seen = overlap if part.start else 1
            scored = [False] * seen + self.scored[part.start + seen : part.stop]
            if any(scored):
                yield Target(self.tokens[part.start : part.stop], scored)


class Prompts:
    def __init__(self, encoder: TextEncoder, settings: Mapping[str, Any]) -> None:
        self._encoder, self._tokenizer, self._settings = encoder, encoder.tokenizer, settings

    def tokens(self, prompt: Prompt) -> list[int]:
        """A prompt of any length. An empty one is the model's start token."""
        return self._encode(self._text(prompt), isinstance(prompt, str))

    def fitting(self, prompt: Prompt) -> list[int]:
        """The same, or InputError if it passes the context."""
        text, limit = self._text(prompt), self._encoder.max_length
        beginning = self._encoder.beginning(text)
        tokens = self._encode(beginning, isinstance(prompt, str))
        if len(tokens) > limit:
            count = f"{'over ' if len(beginning) < len(text) else ''}{len(tokens)}"
            raise InputError(f"the prompt has {count} tokens, and the model's context holds {limit}. Shorten it.")
        return tokens

    def targets(self, example: str | Pair | Messages, *, end_text: bool = False) -> list[Target]:
        """All of a text, a pair's completion, or a chat's replies. The last two always get an end token."""
        if isinstance(example, str):
            tokens = self.tokens(example)
            tokens = self._ended(tokens) if end_text else tokens
            return [Target(tokens, [False] + [True] * (len(tokens) - 1))]
        if isinstance(example, Pair):
            prompt = self.tokens(example.prompt)
            reply = self._ended(self._continuation(prompt, example.prompt, example.completion, specials=True))
            return [Target(prompt + reply, [False] * len(prompt) + [True] * len(reply))]
        return self._replies(example)

    def _replies(self, messages: Messages) -> list[Target]:
        targets: list[Target] = []
        for index, message in enumerate(messages):
            if message["role"] != "assistant" or not index:
                continue
            before, after = self._text(messages[:index]), self._template.render(messages[: index + 1], ask_reply=False)
            prompt = self._encode(before, specials=False)
            written = after[len(before) :] if after.startswith(before) else message["content"]
            reply = self._continuation(prompt, before, written, specials=False)
            ends = [place for place, token in enumerate(reply) if token in self._settings["end_ids"]]
            reply = reply[: ends[-1] + 1] if ends else self._ended(reply)
            # Some templates rewrite earlier turns. Where this one does not, its replies share one target.
            joins = targets and prompt[: len(targets[-1].tokens)] == targets[-1].tokens
            scored = targets.pop().scored if joins else []
            targets.append(Target(prompt + reply, scored + [False] * (len(prompt) - len(scored)) + [True] * len(reply)))
        return targets

    def _continuation(self, tokens: list[int], before: str, text: str, *, specials: bool) -> list[int]:
        """The tokens of `text` as the model must write them, once it has been given `before` as `tokens`."""
        whole = self._encode(before + text, specials)
        if whole[: len(tokens)] == tokens:
            return whole[len(tokens) :]
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def _ended(self, tokens: list[int]) -> list[int]:
        ends = self._settings["end_ids"]
        return tokens if tokens and tokens[-1] in ends else tokens + ends[:1]

    def _text(self, prompt: Prompt) -> str:
        return prompt if isinstance(prompt, str) else self._template.render(prompt, ask_reply=True)

    def _encode(self, text: str, specials: bool) -> list[int]:
        """A template writes its own special tokens, so a chat gets no more."""
        tokens: list[int] = self._tokenizer.encode(text, add_special_tokens=specials).ids
        if not tokens and self._settings["start_id"] is None:
            raise InputError("the prompt is empty, and this model has no start token. Give some text.")
        return tokens or [self._settings["start_id"]]

    @cached_property
    def _template(self) -> ChatTemplate:
        if not self._settings["chat_template"]:
            raise InputError("this model has no chat template. Give plain text, or use an instruction-tuned model.")
        return ChatTemplate(self._settings["chat_template"], self._settings["special_tokens"])
