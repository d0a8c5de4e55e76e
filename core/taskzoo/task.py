"""The contract between taskzoo and a task plugin: what each hook takes and returns."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import chain
from typing import TYPE_CHECKING, Any, Protocol

from taskzoo.agreement import Measure, plain
from taskzoo.data import TEXT, Data, Record, Shape
from taskzoo.distillation import Distillation, distilling
from taskzoo.errors import ModelError
from taskzoo.options import NoOptions
from taskzoo.rows import Axis, Floats, Rows, check_finite
from taskzoo.source import Source
from taskzoo.text import TextEncoder, check_text
from taskzoo.train_request import TrainOptions
from taskzoo.usage import record
from taskzoo.wire import Wire

if TYPE_CHECKING:
    from rich.console import RenderableType
    from torch import nn

    from taskzoo.adopting import Adoption
    from taskzoo.engine import Engine


class Fit(IntEnum):
    """How well a task suits a checkpoint. Without `--task`, the one task with the best fit is taken."""

    NO = 0
    POSSIBLE = 1
    MADE_FOR = 2
    """Its architecture has this task's head."""
    DECLARED = 3
    """Its files name this task, whatever its architecture says."""


@dataclass(frozen=True)
class Samples:
    """The inputs found in a user's data."""

    inputs: Sequence[Any]
    labelled: bool
    """Whether `evaluate` can score a model on the same data."""


@dataclass(frozen=True)
class Task:
    """What taskzoo knows of a task without loading a model."""

    summary: str
    recognise: Callable[[Source], Fit]
    samples: Callable[[Data], Samples]
    """Reads `export --data` and `bench --data`, labelled or not."""
    default_base: str
    """The model that training starts from when `--base` is not given."""
    inputs: tuple[Shape, ...] = (TEXT,)
    """The layouts of `run --input`. Columns of a layout with several are also flags of `run`."""
    options: type = NoOptions
    train_options: type[TrainOptions] = TrainOptions
    methods: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    """Calls that the task's models have besides `predict`. Each takes the `Model` first."""
    evaluate_options: type = NoOptions
    """Gives `evaluate` further flags and keywords."""
    hub_tags: tuple[str, ...] = ()
    """The Hub's pipeline tags of its models, such as "fill-mask", by which `taskzoo models --search` filters."""
    wire: type[Wire] = Wire
    """How the task looks over HTTP. The default serves any task."""
    adopt: Callable[[Source], Adoption] | None = None
    """Describes, from its files alone, a model that has only Optimum's ONNX graph."""
    distillation: Callable[[Mapping[str, Any]], Distillation] = field(default=distilling())
    """What `shrink` must keep of a model, given its `Export.settings`. The default suits any encoder."""


def input_of(row: Record) -> Any:
    """The input that a record of one of `Task.inputs` stands for: its one value, or a dict of several."""
    return next(iter(row.values.values())) if len(row.values) == 1 else dict(row.values)


@dataclass(frozen=True)
class PipelineRequest:
    engine: Engine
    encoder: TextEncoder
    settings: Mapping[str, Any]
    """`Export.settings`, as JSON gives them back."""


class Pipeline(ABC):
    """Inputs to tensors and tensors to results. It uses numpy only, and is called from many threads at once."""

    def __init__(self, request: PipelineRequest) -> None:
        self.engine = request.engine
        self.encoder = request.encoder
        self.settings = request.settings

    @abstractmethod
    def predict(self, inputs: Sequence[Any], options: Any) -> Any:
        """One result for each checked input, in order. There is at least one input."""

    @abstractmethod
    def agreement(self, expected: Sequence[Any], actual: Sequence[Any]) -> list[Measure]:
        """How well two lists of observations agree, with the limits that an export must keep."""

    def check(self, item: Any) -> Any:
        """Return one input in the form that `predict` takes, or raise InputError. By default it is text."""
        return check_text(item)

    def observe(self, inputs: Sequence[Any], options: Any) -> Sequence[Any]:
        """What the gate compares with `Reference.observe`: for each input, JSON values and arrays.

        `options` holds the defaults. Override this where results hide too much, or where near ties reorder them.
        """
        return [plain(result) for result in self.predict(inputs, options)]

    def condense(self, observation: Any) -> Any:
        """A smaller form of an observation, for a bundle's probes. `agreement` must take it too."""
        return observation

    def join(self, parts: Sequence[Any], options: Any) -> Any:
        """The results of any number of `predict` calls as those of one."""
        return list(chain.from_iterable(parts))

    def render(self, inputs: Sequence[Any], results: Any) -> RenderableType:
        """A few results for a person at a terminal."""
        from rich.pretty import Pretty

        return Pretty(plain(results))

    def pieces(self, item: Any, options: Any) -> Iterable[str] | None:
        """Where a result is text that grows: that text for one checked input, piece by piece as it is made."""
        return None

    def run(self, rows: Rows) -> Floats:
        """The network's output for one or more rows; see `Network.axis` for its first axis."""
        if not rows.lengths.all():
            raise ModelError("An input has no tokens, and this model adds none. Leave out empty inputs.")
        output = check_finite(self.engine.run(rows))
        record(tokens=int(rows.lengths.sum()))
        return output


@dataclass(frozen=True)
class Network:
    """The tensors of a task. Targets and engines choose the layout of a batch; the head never sees which.

    | axis | the head is called as | and returns |
    |---|---|---|
    | "item" | `head(hidden (items, tokens, width), mask (items, tokens), **extras)` | (items, ...) |
    | "token" | `head(hidden (tokens, width))` | (tokens, ...) |
    | "position" | `head(hidden (positions, width))`, at `Rows.positions` | (positions, ...) |
    """

    backbone: Any
    """A transformers base model, whose first output is the last hidden state."""
    head: nn.Module
    axis: Axis
    token_types: bool = False
    """Whether the backbone is fed `token_type_ids`."""
    extras: tuple[str, ...] = ()
    """Further names in `Rows.tokens`, which an "item" head gets as (items, tokens)."""
    causal: bool = False
    """Whether it is a decoder: a "position" network that gives the next token's logits. Its engine is a `Decoder`."""

    @property
    def inputs(self) -> tuple[str, ...]:
        types = ("token_type_ids",) if self.token_types else ()
        return ("input_ids", *types, *self.extras, *(("positions",) if self.axis == "position" else ()))


class Reference(Protocol):
    """The source model in its own library, with that library's tokenising. It shares no code with the pipeline."""

    name: str

    def observe(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """The counterpart of `Pipeline.observe`, in fp32."""

    def predict(self, inputs: Sequence[Any], batch_size: int) -> object:
        """The call that the library's users make. `bench` times it.

        It does the work of the task's `predict` with default options, on the device where the `Network`'s modules are.
        """


@dataclass(frozen=True)
class ExportRequest:
    source: Source
    max_length: int | None = None


@dataclass(frozen=True)
class Export:
    """A checkpoint described. Targets trace it, the torch engine runs it, and the gate checks against it."""

    network: Network
    tokenizer_json: str
    max_length: int
    reference: Reference
    calibration: Sequence[Any]
    """Inputs that quantisation may learn from."""
    samples: Sequence[Any]
    """Other inputs, for the gate: short and long, and enough of them that a pass is not luck."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """What the pipeline needs later, such as labels or prompts. JSON values only."""


class Predictor(Protocol):
    def predict(self, inputs: Sequence[Any], **options: Any) -> Any: ...


@dataclass(frozen=True)
class EvaluateRequest:
    model: Predictor
    data: Data
    options: Any = None
    """An instance of `Task.evaluate_options`; None stands for the defaults."""


@dataclass(frozen=True)
class Scores:
    main: str
    metrics: Mapping[str, float]
    examples: int
    higher_is_better: bool = True
    """Of the main metric."""

    @property
    def value(self) -> float:
        return self.metrics[self.main]
