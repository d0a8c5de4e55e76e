"""On a GPU, an index past a table's end is an error that the process cannot recover from, so it is caught before."""

from taskzoo import ModelError


def check_index(name: str, largest: int, size: int) -> None:
    if largest >= size:
        raise ModelError(
            f"The tokenizer gave {largest} in {name}, but the model has only {size} embeddings for them. "
            "Use the tokenizer that the model was trained with."
        )
