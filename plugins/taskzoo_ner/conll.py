"""Files with a word on each line: CoNLL and CoNLL-U."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from taskzoo import DataError
from taskzoo_ner.tags import has_prefix, is_outside

Line = tuple[str, str]
"""Its place and its text."""

_CONLLU_COLUMNS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_HEADER = re.compile(r"(token|word)s?\s(.*\s)?(tag|label|ner|ner_tag|pos)s?", re.IGNORECASE)
# A line that merely starts with # is a word, such as a hashtag.
_COMMENT = re.compile(r"# ?[\w .-]+ =( .*)?")


@dataclass(frozen=True)
class Sentence:
    words: list[str]
    tags: list[str]
    places: list[str]
    """Of each word."""


def looks_like_conll(lines: Sequence[Line]) -> bool:
    """Whether a file of no telling name holds tagged words, rather than a text on each line."""
    rows = [cells for _, line in lines[:200] if not line.startswith("#") and (cells := _cells(line))]
    tags = [cells[-1] for cells in rows if len(cells) > 1]
    tagged = sum(is_outside(tag) or has_prefix(tag) or tag.isupper() for tag in tags)
    return _is_conllu(lines) or 2 * tagged > len(rows)


def read_conll(lines: Sequence[Line], chosen: Mapping[str, str], conllu: bool) -> Iterator[Sentence]:
    """`chosen` may say which columns hold the `tokens` and the `tags`."""
    conllu = conllu or _is_conllu(lines)
    blocks = list(_blocks(lines, conllu))
    if not blocks:
        raise DataError(f"{lines[-1][0]}: the file ends without a word. Add some, or leave it out.")
    widths = Counter(len(cells) for block in blocks for _, cells in block)
    width = len(_CONLLU_COLUMNS) if conllu else max(widths.most_common(1)[0][0], 2)
    for place, cells in (row for block in blocks for row in block):
        if len(cells) != width:
            raise DataError(
                f"{place} has {len(cells)} column{'s' * (len(cells) != 1)}, not {width}. Give each word a line "
                "with its tag, in the same columns throughout, and leave a blank line between sentences."
            )
    numbered = width > 2 and all(row[1][0] == str(n) for block in blocks for n, row in enumerate(block, 1))
    columns = {"tokens": 1, "tags": 3} if conllu else {"tokens": int(numbered), "tags": width - 1}
    for name, choice in chosen.items():
        number = _CONLLU_COLUMNS.index(choice.lower()) + 1 if conllu and choice.lower() in _CONLLU_COLUMNS else choice
        if name not in columns or not str(number).isdecimal() or not 1 <= int(number) <= width:
            raise DataError(
                f"{blocks[0][0][0]}: --columns {name}={choice} does not fit. Give tokens or tags a number "
                f"from 1 to {width}, as in `--columns tags=2`."
            )
        columns[name] = int(number) - 1
    for block in blocks:
        words, tags = ([cells[at] for _, cells in block] for at in columns.values())
        for (place, _), word, tag in zip(block, words, tags, strict=True):
            if not word or not tag or (conllu and tag == "_"):
                raise DataError(f"{place} has no {'tag' if word else 'word'}. Fill it in, or choose with --columns.")
        yield Sentence(words, tags, [place for place, _ in block])


def _cells(line: str) -> list[str]:
    """Only tabs and plain spaces part columns: a no-break space can be a word."""
    if not line.strip():
        return []
    if "\t" in line.strip(" \t") or line.startswith("\t"):
        return [cell.strip(" ") for cell in line.rstrip(" \t").split("\t")]
    return [cell for cell in line.rstrip("\t").split(" ") if cell]


def _is_conllu(lines: Sequence[Line]) -> bool:
    first = next((_cells(line) for _, line in lines if line.strip() and not line.startswith("#")), [])
    return len(first) == len(_CONLLU_COLUMNS) and first[0].partition("-")[0] == "1"


def _blocks(lines: Sequence[Line], conllu: bool) -> Iterator[list[tuple[str, list[str]]]]:
    """Each sentence's rows, without comments, document marks, and CoNLL-U's ranges and empty nodes."""
    block: list[tuple[str, list[str]]] = []
    for number, (place, line) in enumerate(lines):
        cells = _cells(line)
        if not cells or cells[0].upper() == "-DOCSTART-":
            if block:
                yield block
            block = []
        elif conllu:
            if not re.match(r"#|\d+[-.]\d+\s", line):
                block.append((place, cells))
        elif block or not (_COMMENT.fullmatch(line) or (number == 0 and _HEADER.fullmatch(line.strip()))):
            block.append((place, cells))
    if block:
        yield block
