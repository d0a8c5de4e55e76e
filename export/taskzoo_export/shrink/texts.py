"""Divides the user's inputs between learning, choosing and reporting."""

import logging
import random
from dataclasses import dataclass, replace
from typing import Any

from taskzoo import Data, DataError, Samples
from taskzoo.shrinking import ShrinkRequest

log = logging.getLogger("taskzoo")

_FEWEST, _FEWEST_APART, _MOST_APART = 10, 3, 1000


@dataclass(frozen=True)
class Texts:
    """No input is in two of these, and each is shuffled."""

    training: list[Any]
    validation: list[Any]
    """Chooses the shape and the best step."""
    held_out: list[Any]
    """Plays no part in any choice."""
    other: list[Any]
    """Of another domain."""
    labelled: Data | None
    other_labelled: Data | None


def read_texts(request: ShrinkRequest) -> Texts:
    def read(data: Data | None) -> Samples:
        return Samples([], False) if data is None else request.found.plugin.task.samples(data)

    def distinct(inputs: Any, *others: list[Any]) -> list[Any]:
        taken = {repr(each) for other in others for each in other}
        kept = [each for key, each in {repr(each): each for each in inputs}.items() if key not in taken]
        random.Random(request.seed).shuffle(kept)
        return kept

    # One source at a time, since labels play no part here and only some may have them.
    parts = [read(replace(request.data, sources=(each,))) for each in request.data.sources]
    given, far = read(request.eval_data), read(request.other_data)
    whole, scored, other = (
        distinct([x for part in parts for x in part.inputs]),
        distinct(given.inputs),
        distinct(far.inputs),
    )
    inputs = distinct(whole, scored, other)
    if len(inputs) < len(whole):
        log.info("Left out %d inputs of --data that are also used for the report", len(whole) - len(inputs))
    if len(inputs) < _FEWEST:
        apart = " that are not also in --eval-data or --other-data" if len(inputs) < len(whole) else ""
        raise DataError(
            f"--data has {len(inputs)} distinct inputs{apart}. Shrinking needs at least {_FEWEST}, and does well "
            "with some thousands. Give more text."
        )
    for flag, data, found in (("--eval-data", request.eval_data, scored), ("--other-data", request.other_data, other)):
        if data is not None and len(found) < _FEWEST_APART:
            raise DataError(
                f"{flag} has {len(found)} distinct inputs. Give at least {_FEWEST_APART}, and better hundreds."
            )
    if not given.labelled and any(part.labelled for part in parts):
        log.info("Labels in --data are not used. Labelled --eval-data has the result judged by the task's metric.")
    size = min(max(len(inputs) // 10, _FEWEST_APART), _MOST_APART)
    held, start = (scored, size) if scored else (inputs[size : 2 * size], 2 * size)
    labelled = (request.eval_data if given.labelled else None, request.other_data if far.labelled else None)
    return Texts(inputs[start:], inputs[:size], held[:_MOST_APART], other[:_MOST_APART], *labelled)
