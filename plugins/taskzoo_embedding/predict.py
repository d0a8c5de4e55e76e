"""Text to vectors."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from taskzoo import Floats, InputError, Measure, Model, Pipeline, PipelineRequest, option

if TYPE_CHECKING:
    from rich.console import RenderableType

F = TypeVar("F", np.float32, np.float64)

_TABLE_LIMIT = 10


@dataclass(frozen=True)
class EmbeddingOptions:
    prompt_name: str | None = option(None, "Which of the model's prompts to put first, such as query or passage.")
    dimensions: int | None = option(None, "Keep this many leading values of each vector.", minimum=1)
    normalize: bool | None = option(None, "Scale vectors to length 1. By default, as the model does.")


def unit(vectors: NDArray[F]) -> NDArray[F]:
    lengths: NDArray[F] = np.sqrt(np.einsum("ij,ij->i", vectors, vectors))[:, None]
    return np.asarray(vectors / np.maximum(lengths, 1e-12), vectors.dtype)


def gate_prompt(text: str, names: Collection[str]) -> str | None:
    """Spreads the gate's texts over every prompt, and the default."""
    return [None, *sorted(names)][len(text) % (len(names) + 1)]


class EmbeddingPipeline(Pipeline):
    def __init__(self, request: PipelineRequest) -> None:
        super().__init__(request)
        self._prompts: dict[str, str] = self.settings["prompts"]
        self._used_prompts = {name: prompt for name, prompt in self._prompts.items() if prompt}

    def predict(self, inputs: Sequence[str], options: EmbeddingOptions) -> Floats:
        dimensions = self._dimensions(options)
        prompt = self._prompt(options.prompt_name)
        # Text that already has its prompt does not get a second one.
        present = (prompt,) if options.prompt_name or not prompt else tuple(self._used_prompts.values())
        texts = [text if text.startswith(present) else prompt + text for text in inputs] if prompt else inputs
        rows = self.encoder.texts(texts)
        if not self.settings["pool_prompt"]:
            lengths = {each: self._prompt_length(each) for each in (*present, prompt)}
            skip = [next(n for each, n in lengths.items() if text.startswith(each)) for text in texts]
            rows = rows.with_tokens(pooled=(rows.places >= np.repeat(skip, rows.lengths)).astype(np.int64))
        vectors = self.run(rows)[:, :dimensions]
        normalize = self.settings["normalize"] if options.normalize is None else options.normalize
        return unit(vectors) if normalize else vectors

    def join(self, parts: Sequence[Floats], options: EmbeddingOptions) -> Floats:
        return np.concatenate(parts) if parts else np.empty((0, self._dimensions(options)), np.float32)

    def observe(self, inputs: Sequence[str], options: EmbeddingOptions) -> list[Floats]:
        options = replace(options, dimensions=self.settings["dimensions"])
        vectors = np.empty((len(inputs), self.settings["dimensions"]), np.float32)
        names = [gate_prompt(text, self._used_prompts) for text in inputs]
        for name in set(names):
            members = [index for index, each in enumerate(names) if each == name]
            vectors[members] = self.predict([inputs[index] for index in members], replace(options, prompt_name=name))
        return list(vectors)

    def agreement(self, expected: Sequence[Any], actual: Sequence[Any]) -> list[Measure]:
        cosines = np.sort((unit(np.asarray(expected, np.float64)) * unit(np.asarray(actual, np.float64))).sum(1))
        return [
            Measure("mean cosine", float(cosines.mean()), 0.99),
            # A user's text is all of one kind, which may be the kind that suffers most.
            Measure("mean cosine of the worst tenth", float(cosines[: max(10, len(cosines) // 10)].mean()), 0.99),
            Measure("worst cosine", float(cosines[0]), 0.97),
        ]

    def render(self, inputs: Sequence[str], results: Floats) -> "RenderableType":
        from rich.table import Table
        from rich.text import Text

        if not 1 < len(inputs) <= _TABLE_LIMIT:
            table = Table("Text", f"Vector of {results.shape[1]} (--json gives all)")
            for text, vector in zip(inputs, results, strict=True):
                table.add_row(Text(text), " ".join(f"{value:.4f}" for value in vector[:4]) + " …")
            return table
        table = Table("", "Text", *map(str, range(1, len(inputs) + 1)), title="Cosine similarity")
        for number, (text, row) in enumerate(zip(inputs, unit(results) @ unit(results).T, strict=True), 1):
            table.add_row(str(number), Text(text), *(f"{value:.2f}" for value in row))
        return table

    def _dimensions(self, options: EmbeddingOptions) -> int:
        most: int = self.settings["dimensions"]
        if (options.dimensions or 0) > most:
            raise InputError(f"This model's vectors have {most} dimensions, not {options.dimensions}. Ask for fewer.")
        return options.dimensions or self.settings["default_dimensions"] or most

    def _prompt(self, name: str | None) -> str:
        if name is not None and name not in self._prompts:
            raise InputError(f"This model has no prompt '{name}'. It has: {', '.join(self._prompts) or 'none'}.")
        return self._prompts.get(name or self.settings["default_prompt"], "")

    def _prompt_length(self, prompt: str) -> int:
        """The tokens that pooling leaves out: the prompt's and the special ones before it."""
        return self.encoder.single.start() + len(self.encoder.encode([prompt])[0]) if prompt else 0


def prompts(model: Model) -> dict[str, str]:
    """What `prompt_name` may name."""
    return dict(model.pipeline.settings["prompts"])
