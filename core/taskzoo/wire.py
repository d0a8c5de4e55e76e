"""How a task looks over HTTP: the JSON that it takes and gives, and its view in the playground."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypeVar

from taskzoo.errors import InputError
from taskzoo.options import parse

if TYPE_CHECKING:
    from taskzoo.model import Model

T = TypeVar("T")

WireShape = Literal[
    "plain",
    "feature-extraction",
    "token-classification",
    "question-answering",
    "fill-mask",
    "text-classification",
    "text-generation",
]
"""`plain`, or the Hugging Face task whose requests and replies a wire takes and gives."""


@dataclass(frozen=True)
class WireRequest:
    inputs: Any
    parameters: Mapping[str, Any] = field(default_factory=dict)
    """Without nulls."""
    on_hang_up: Callable[[Callable[[], object]], None] = lambda stop: None
    """Takes a function, which must not block, to call if the client leaves. Work in an engine stops without it."""

    @property
    def items(self) -> list[Any]:
        """A list is several inputs, and anything else is one."""
        return self.inputs if isinstance(self.inputs, list) else [self.inputs]

    def as_asked(self, replies: Any) -> Any:
        """The replies to `items`: all of them for a list, and otherwise the one."""
        return replies if isinstance(self.inputs, list) else replies[0]


class Wire:
    """As it is, it serves any task: `inputs` and `parameters` go to `predict`, and the results come back as JSON.

    A subclass that declares a `shape` gets that shape's view in the playground, and the OpenAI and
    text-embeddings-inference routes that are built on it. It is called from many threads at once, and may block.
    """

    shape: ClassVar[WireShape] = "plain"
    examples: Sequence[Any] = ()
    """Values of `inputs` for the playground and the API page. By default, the bundle's shortest probes."""
    renamed: ClassVar[Mapping[str, str]] = {}
    """Other names of options: the client's to the task's."""
    fixed: ClassVar[Mapping[str, Collection[Any]]] = {}
    """Parameters that the task does not have, with the values at which they would change nothing."""

    def __init__(self, model: Model) -> None:
        self.model = model

    def answer(self, request: WireRequest) -> Any:
        """The reply: JSON values, dataclasses and arrays. An iterator of those is sent as server-sent events."""
        return request.as_asked(self.results(request))

    def results(self, request: WireRequest) -> Any:
        """What `predict` gives, for a list of inputs or for one. Limits that only HTTP needs belong here."""
        options = self.options(request.parameters)
        parse(self.model.plugin.task.options, options)  # as a keyword, a name such as `inputs` would be a TypeError
        return self.model.predict(request.items, **options)

    def write(self, request: WireRequest, pieces: bool) -> Iterator[tuple[int, Any]]:
        """For the shape `text-generation`: each text's number with its `pieces` as they come, then with its result.

        The prompts' samples are numbered in turn. A bad request is refused before this returns.
        """
        raise NotImplementedError

    def facts(self) -> Mapping[str, Any]:
        """What `GET /models` says of this model besides its task and options, such as `labels`."""
        return {}

    def options(self, parameters: Mapping[str, Any]) -> dict[str, Any]:
        return translate(parameters, self.renamed, self.fixed)


def translate(
    parameters: Mapping[str, Any], renamed: Mapping[str, str], fixed: Mapping[str, Collection[Any]]
) -> dict[str, Any]:
    """A client's parameters as options. One that would change the answer is never dropped."""
    options: dict[str, Any] = {}
    for name, value in parameters.items():
        if name not in fixed:
            if options.setdefault(renamed.get(name, name), value) != value:
                raise InputError(f"'{name}' is given under two names, with different values. Leave one out.")
        elif value not in tuple(fixed[name]):
            but = " or ".join(map(json.dumps, fixed[name]))
            raise InputError(f"'{name}' is not supported{but and f', except as {but}'}. Leave it out.")
    return options


def flag(fields: dict[str, Any], name: str, default: T) -> bool | T:
    """Take out a field that is true or false."""
    value = fields.pop(name, None)
    if not isinstance(value, bool | None):
        raise InputError(f"'{name}' must be true or false.")
    return default if value is None else value


def at_most(options: Mapping[str, Any], **limits: int) -> None:
    """Refuse numbers and lists with which a small request would take the time or memory of a great many."""
    for name, limit in limits.items():
        value = options.get(name)
        size = len(value) if isinstance(value, list) else value
        if isinstance(size, int) and size > limit:
            raise InputError(f"Over HTTP, '{name}' is limited to {limit:,}, not {size:,}. Ask for less.")
