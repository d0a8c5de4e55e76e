"""Which loss suits the data, and the rows that each loss trains on."""

import random
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from taskzoo import DataError, InputError
from taskzoo_embedding.data import ENTAILED, OPPOSED, Example, Kind
from taskzoo_embedding.train_options import EmbeddingTrainOptions

TAKES = {
    "ranking": (Kind.POSITIVE, Kind.NLI),
    "cosine": (Kind.SCORED, Kind.NLI, Kind.CLASSES),
    "softmax": (Kind.NLI,),
}
"""The supervised losses, best first."""

_ONLY_FOR = {
    "negatives": ("ranking",),
    "hard_negatives": ("ranking",),
    "teacher": ("cosine",),
    "deletion": ("tsdae",),
    "matryoshka": ("ranking", "cosine"),
}
_DRAWS = 20


class Row(NamedTuple):
    texts: tuple[str, ...]
    label: float = 0.0


def choose_loss(kinds: Collection[Kind], options: EmbeddingTrainOptions) -> str:
    found = " and ".join(sorted(kinds))
    if options.loss == "tsdae" or (options.loss == "auto" and set(kinds) == {Kind.TEXTS}):
        losses = ["tsdae"]
    else:
        fitting = [name for name, takes in TAKES.items() if set(kinds) <= set(takes)]
        if not (losses := [name for name in fitting if options.loss in ("auto", name)]):
            if options.loss == "auto":
                raise DataError(f"No one loss trains on {found}. Train on one, then on the other.")
            raise DataError(
                f"The {options.loss} loss trains on {' or '.join(TAKES[options.loss])}, but the data holds {found}. "
                "Leave out --loss, or say which column is which with --columns."
            )
    defaults = EmbeddingTrainOptions()
    for name, needs in _ONLY_FOR.items():
        if getattr(options, name) != getattr(defaults, name):
            if not set(needs) & set(losses):
                raise InputError(
                    f"--{name.replace('_', '-')} is for the {' or '.join(needs)} loss, but this run on {found} "
                    f"has the {losses[0]} loss. Leave it out."
                )
            losses = [loss for loss in losses if loss in needs]
    if not options.teacher and (options.silver_data or options.silver_pairs):
        raise InputError("--silver-data and --silver-pairs need a cross-encoder to label them. Add --teacher.")
    if options.miner and not (options.teacher or options.hard_negatives):
        raise InputError("--miner has nothing to find. Add --hard-negatives or --teacher, or leave it out.")
    return losses[0]


def rows_for(loss: str, examples: Sequence[Example], options: EmbeddingTrainOptions) -> list[Row]:
    rng = random.Random(options.seed)
    if loss == "ranking":
        return _ranking_rows(examples, options.negatives, rng)
    if loss == "softmax":
        return [Row(each.texts, round(2 * each.target)) for each in examples]
    scores = [each.target for each in examples if each.kind == Kind.SCORED]
    low, high = min(scores, default=0), max(scores, default=0)
    # The loss pulls each cosine towards its score, so a scale such as 0 to 5 is mapped onto 0 to 1.
    offset, span = (low, high - low or 1) if max(-low, high) > 1 else (0, 1)
    return [
        *(Row(each.texts, (each.target - offset) / span) for each in examples if each.kind == Kind.SCORED),
        *(Row(each.texts, float(each.target == ENTAILED)) for each in examples if each.kind == Kind.NLI),
        *_class_pairs([each for each in examples if each.kind == Kind.CLASSES], rng),
    ]


def positives_of(rows: Sequence[Row]) -> dict[str, set[str]]:
    """For each anchor, the texts that must not be its negatives."""
    found: dict[str, set[str]] = {}
    for (anchor, positive, *_), _ in rows:
        found.setdefault(anchor, {anchor}).add(positive)
    return found


def filled(rows: Sequence[Row], width: int, rng: random.Random) -> list[Row]:
    """Rows of `width` texts: a row short of negatives gets other rows' positives."""
    barred = positives_of(rows)
    pool = list(dict.fromkeys(row.texts[1] for row in rows))

    def fill(texts: tuple[str, ...]) -> tuple[str, ...]:
        def usable(text: str) -> bool:
            return text not in barred[texts[0]] and text not in texts

        while len(texts) < width:
            drawn = next(filter(usable, (rng.choice(pool) for _ in range(_DRAWS))), None)
            if drawn is None and (drawn := next(filter(usable, pool), None)) is None:
                raise DataError("The data has too few different texts to draw negatives from. Give more pairs.")
            texts += (drawn,)
        return texts

    return [Row(fill(row.texts)) for row in rows]


def _ranking_rows(examples: Sequence[Example], negatives: str, rng: random.Random) -> list[Row]:
    """Of NLI data only entailments are positives, and a premise's contradictions are its negatives."""
    opposed = defaultdict(list)
    for kind, texts, target in examples:
        if kind == Kind.NLI and target == OPPOSED:
            opposed[texts[0]].append(texts[1])
    rows = []
    for kind, texts, target in examples:
        if kind == Kind.POSITIVE or target == ENTAILED:
            own = [text for text in texts[2:] or opposed.get(texts[0], ()) if text.strip() and text != texts[1]]
            rows.append(Row((*texts[:2], rng.choice(own)) if own and negatives == "given" else texts[:2]))
    width = 3 if negatives == "shuffled" else max((len(row.texts) for row in rows), default=2)
    return filled(rows, width, rng)


def _class_pairs(examples: Sequence[Example], rng: random.Random) -> list[Row]:
    """Each text with one of its class, as 1, and with one of another, as 0."""
    members = defaultdict(list)
    for each in examples:
        members[each.target].append(each.texts[0])
    classes = list(members.values())
    rows = []
    for at, texts in enumerate(classes if len(classes) > 1 else []):
        rng.shuffle(texts)
        for index, text in enumerate(texts):
            other = classes[(at + rng.randrange(1, len(classes))) % len(classes)]
            rows += [Row((text, rng.choice(other)), 0.0), *([Row((text, texts[index - 1]), 1.0)] * (len(texts) > 1))]
    return rows
