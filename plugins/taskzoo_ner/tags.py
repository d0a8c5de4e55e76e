"""Tag schemes. One set of rules, conlleval's, reads IO, IOB1, IOB2, BIOES and BILOU alike."""

import re
from collections.abc import Iterable, Iterator

OUTSIDE = "O"

Part = tuple[str, str]
"""A tag's place in its entity (B, I, E, S or O), and the entity's type."""

_PREFIXED = re.compile(r"([BIESLU])(?:[-_](.+))?", re.IGNORECASE)
_SAME_PLACE = {"L": "E", "U": "S"}


def is_outside(tag: str) -> bool:
    return tag.upper() == OUTSIDE


def has_prefix(tag: str) -> bool:
    return _PREFIXED.fullmatch(tag) is not None


def mostly_prefixed(tags: Iterable[str]) -> bool:
    """Whether a set of tags marks entities by prefixes. A part-of-speech tag may look so by chance."""
    inside = {tag for tag in tags if not is_outside(tag)}
    return 2 * sum(map(has_prefix, inside)) >= len(inside)


def part_of(tag: str, plain: bool) -> Part:
    """With `plain` tags, such as parts of speech, every word stands alone."""
    if plain:
        return "S", tag
    if is_outside(tag):
        return OUTSIDE, ""
    if match := _PREFIXED.fullmatch(tag):
        place = match[1].upper()
        return _SAME_PLACE.get(place, place), match[2] or "ENTITY"
    return "I", tag


def chunks(parts: Iterable[Part]) -> Iterator[tuple[str, int, int]]:
    """The type, first word and last word of each entity."""
    current, first, index = "", 0, -1
    for index, (place, kind) in enumerate(parts):
        if kind != current or place in "BS":
            if current:
                yield current, first, index - 1
            current, first = kind, index
        if place in "ES":
            yield current, first, index
            current = ""
    if current:
        yield current, first, index
