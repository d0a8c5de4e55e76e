"""Chat messages, and the model's template that turns them into text."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from taskzoo import InputError, ModelError, check_text

Messages = list[dict[str, Any]]


def check_messages(value: Sequence[Any]) -> Messages:
    """Each message has a `role` and a `content`. Other keys go to the template as they are."""
    if not value:
        raise InputError("the chat has no messages. Give at least one.")
    for number, message in enumerate(value):
        if not isinstance(message, Mapping) or not {"role", "content"} <= message.keys():
            raise InputError(f'message {number} must have a role and a content: {{"role": "user", "content": "Hi"}}.')
        for key in ("role", "content"):
            check_text(message[key], f"the {key} of message {number}")
    return [dict(message) for message in value]


class ChatTemplate:
    """Renders as transformers does. A template is code from the model's author, so it runs in Jinja's sandbox."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        from jinja2 import TemplateError, ext, nodes, sandbox

        class Generation(ext.Extension):
            """transformers' tag that marks replies. Only its body matters here."""

            tags = {"generation"}  # noqa: RUF012

            def parse(self, parser: Any) -> nodes.Node:
                next(parser.stream)
                return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))

        environment = sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[Generation, ext.loopcontrols]
        )
        environment.filters["tojson"] = lambda value, **how: json.dumps(value, **{"ensure_ascii": False, **how})
        names = {"raise_exception": _refuse, "strftime_now": lambda pattern: datetime.now().strftime(pattern)}
        try:
            self._template = environment.from_string(source, {**special_tokens, **names})
        except TemplateError as error:
            raise ModelError(f"The model's chat template is not valid ({error}). Give plain text instead.") from None

    def render(self, messages: Messages, *, ask_reply: bool) -> str:
        try:
            return self._template.render(messages=messages, tools=None, documents=None, add_generation_prompt=ask_reply)
        except InputError:
            raise
        except Exception as error:  # a template can raise whatever Python can
            raise ModelError(
                f"The model's chat template failed ({type(error).__name__}: {error}). Give plain text instead."
            ) from None


def _refuse(reason: str) -> NoReturn:
    raise InputError(f"the model's chat template refuses these messages: {reason}")
