"""More to train on, found by a model: hard negatives, and silver pairs for a cross-encoder to label."""

import logging
import random
from collections.abc import Callable, Collection, Sequence
from itertools import islice
from math import ceil
from statistics import fmean
from typing import Any

import numpy as np

from taskzoo import TEXT, Data, DataError, ModelError, Shape
from taskzoo.data import show
from taskzoo.metrics import pearson
from taskzoo_embedding.data import ENTAILED, PAIR, SCORED_PAIRS, closeness
from taskzoo_embedding.objectives import Row, filled, positives_of
from taskzoo_embedding.vectors import Embedder, Role

log = logging.getLogger("taskzoo")

SILVER_FOR_GOLD = 4
_CALIBRATION_PAIRS = 500
_MOST_BARRED = 100

Pair = tuple[str, ...]


def with_hard_negatives(
    rows: Sequence[Row],
    corpus: Sequence[str],
    embed: Embedder,
    count: int,
    roles: Sequence[Role | None],
    rng: random.Random,
) -> list[Row]:
    """Each row gains the `count` texts that are nearest its anchor, but less near than its positive.

    A text that is nearer than the positive is too often an answer that nobody labelled.
    """
    pool = list(dict.fromkeys([*corpus, *(text for row in rows for text in row.texts[1:])]))
    log.info("Mining hard negatives among %s texts", f"{len(pool):,}")
    anchors, positives = (embed([row.texts[side] for row in rows], roles[side], unit=True) for side in (0, 1))
    barred = positives_of(rows)
    depth = count + len(rows[0].texts) + min(max(map(len, barred.values())), _MOST_BARRED)
    found = embed.nearest(anchors, pool, depth, roles[1], below=(anchors * positives).sum(1))
    mined = []
    for row, indexes in zip(rows, found.tolist(), strict=True):
        near = (pool[index] for index in indexes if index >= 0)
        usable = (text for text in near if text not in barred[row.texts[0]] and text not in row.texts)
        mined.append(Row((*row.texts, *islice(usable, count))))
    return filled(mined, len(rows[0].texts) + count, rng)


def silver_rows(
    gold: Sequence[Row],
    given: Data | None,
    most: int | None,
    teacher: Any,
    miner: Callable[[], Embedder],
    rng: random.Random,
) -> list[Row]:
    """New pairs with the teacher's scores. A gold pair, in either order, keeps its own."""
    label = _labeller(teacher, rng.sample(gold, min(len(gold), _CALIBRATION_PAIRS)))
    records = list(given.records(Shape("pairs", PAIR), SCORED_PAIRS, TEXT)) if given else []
    pairs: list[Pair] = [(x.values["sentence1"], x.values["sentence2"]) for x in records if x.shape != TEXT.name]
    texts = [x.values["text"] for x in records if x.shape == TEXT.name]
    own = set(pairs)
    if texts or not given:
        most = most or len(pairs) + SILVER_FOR_GOLD * len(gold)
        texts = list(dict.fromkeys(texts or (text for row in gold for text in row.texts)))
        pairs += _neighbours(texts, most + len(gold), miner(), rng)
    pairs = _new(pairs, [row.texts for row in gold])[:most]
    if not pairs:
        raise DataError("Every silver pair is a gold pair too. Give other pairs or more texts as --silver-data.")
    log.info("Labelling %s silver pairs", f"{len(pairs):,}")
    rows = list(map(Row, pairs, label(pairs)))
    sampled = [row for row in rows if row.texts not in own]
    return [row for row in rows if row.texts in own] + _balanced(sampled, gold, rng)


def _balanced(sampled: Sequence[Row], gold: Sequence[Row], rng: random.Random) -> list[Row]:
    """No larger a share of low scores than the gold pairs have.

    Most neighbours share a topic but not a meaning, and a model trained mostly on those learns to ignore the topic.
    """
    mean = fmean(row.label for row in gold)
    low, high = [row for row in sampled if row.label < mean], [row for row in sampled if row.label >= mean]
    gold_low = sum(row.label < mean for row in gold)
    return high + rng.sample(low, min(len(low), ceil(len(high) * gold_low / (len(gold) - gold_low))))


def _new(pairs: Sequence[Pair], known: Collection[Pair]) -> list[Pair]:
    seen = set(map(frozenset, known))
    fresh = []
    for pair in pairs:
        if (key := frozenset(pair)) not in seen:
            seen.add(key)
            fresh.append(pair)
    return fresh


def _neighbours(texts: list[str], count: int, embed: Embedder, rng: random.Random) -> list[tuple[str, str]]:
    """Every text with its nearest, then with its second nearest, until `count` different pairs are sure."""
    log.info("Finding the nearest neighbours of %s texts", f"{len(texts):,}")
    rng.shuffle(texts)
    found = embed.nearest(embed(texts, unit=True), texts, ceil(2 * count / len(texts)) + 1, None)
    return [(texts[at], texts[other]) for rank in found.T.tolist() for at, other in enumerate(rank) if at != other]


def _labeller(teacher: Any, gold: Sequence[Row]) -> Callable[[Sequence[Pair]], list[float]]:
    """Scores pairs on the scale of the gold ones. Of NLI classes, the score is the chance of entailment."""
    names = teacher.labels()
    alike = [name for name in names if len(names) == 1 or closeness(name) == ENTAILED]
    if len(alike) != 1:
        raise ModelError(
            f"The teacher has the classes {show(names)}, and none says that a pair is alike. "
            "Use a cross-encoder with one score, or with a class such as entailment."
        )

    def outputs(pairs: Sequence[Pair]) -> Any:
        return np.array([x.score for result in teacher.predict(pairs) for x in result if x.label == alike[0]])

    targets, known = np.array([row.label for row in gold]), outputs([row.texts for row in gold])
    if not (known.std() and targets.std() and pearson(known, targets) > 0):
        raise ModelError("The teacher's scores do not rise with those of the gold pairs. Train it on them first.")
    # One output may be a logit, or run from 0 to 5: it is given the mean and the spread of the gold scores.
    scale = targets.std() / known.std() if len(names) == 1 else 1.0
    shift = targets.mean() - scale * known.mean() if len(names) == 1 else 0.0
    return lambda pairs: list(map(float, np.clip(outputs(pairs) * scale + shift, targets.min(), targets.max())))
