"""Files with a word on each line: CoNLL and CoNLL-U."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from taskzoo import DataError
from taskzoo_ner.tags import has_prefix, is_outside

Line = tuple[str, str]
"""Its place and its text."""
Row = tuple[str, list[str]]
"""Its place and its cells."""

_CONLLU_COLUMNS = ["id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"]
_HEADERS = {
    "tokens": ("token", "word", "form"),
    "tags": ("ner_tag", "ner", "tag", "label", "upos", "pos_tag", "pos", "xpos"),
}
"""The best first. Each may have a plural's s."""
# A line that merely starts with # is a word, such as a hashtag.
_COMMENT = re.compile(r"# ?[\w .-]+ =( .*)?")
_NOT_A_WORD = re.compile(r"#|\d+[-.]\d+\s")
"""CoNLL-U's comments, ranges and empty nodes."""
_QUOTED = re.compile(r'"(?:[^"]|"")*+"')


@dataclass(frozen=True)
class Sentence:
    words: list[str]
    tags: list[str]
    places: list[str]
    """Of each word."""


def looks_like_conll(lines: Sequence[Line]) -> bool:
    """Whether a file of no telling name holds tagged words, rather than a text on each line."""
    rows = [cells for _, line in lines[:200] if not line.startswith("#") and (cells := _cells(line))]
    tags = [cells[-1].strip('"') for cells in rows if len(cells) > 1]
    tagged = sum(is_outside(tag) or has_prefix(tag) or tag.isupper() for tag in tags)
    return _is_conllu(lines) or 2 * tagged > len(rows)


def read_conll(lines: Sequence[Line], chosen: Mapping[str, str], conllu: bool) -> Iterator[Sentence]:
    """`chosen` may say which columns hold the `tokens` and the `tags`."""
    conllu = conllu or _is_conllu(lines)
    header, blocks = (_CONLLU_COLUMNS, list(_blocks(lines, conllu))) if conllu else _table(lines)
    if not blocks:
        raise DataError(f"{lines[-1][0]}: the file ends without a word. Add some, or leave it out.")
    widths = Counter(len(cells) for block in blocks for _, cells in block)
    width = len(header) if conllu else max(widths.most_common(1)[0][0], 2)
    for place, cells in (row for block in blocks for row in block):
        if len(cells) != width:
            raise DataError(
                f"{place} has {len(cells)} column{'s' * (len(cells) != 1)}, not {width}. Give each word a line "
                "with its tag, in the same columns throughout, parted by tabs or spaces. "
                "Leave a blank line between sentences."
            )
    columns = _columns(header, blocks, chosen, width, conllu)
    for block in blocks:
        words, tags = ([cells[columns[name]] for _, cells in block] for name in ("tokens", "tags"))
        for (place, _), word, tag in zip(block, words, tags, strict=True):
            if not word or not tag or (conllu and tag == "_"):
                raise DataError(f"{place} has no {'tag' if word else 'word'}. Fill it in, or choose with --columns.")
        yield Sentence(words, tags, [place for place, _ in block])


def _table(lines: Sequence[Line]) -> tuple[list[str], list[list[Row]]]:
    """The header in lower case, or none, and each sentence's rows."""
    blocks = list(_blocks(lines, conllu=False))
    rows = [cells for block in blocks for _, cells in block]
    # A spreadsheet puts quotes round each cell that holds one. In any other file, quotes are words.
    if all(_QUOTED.fullmatch(cell) for cells in rows for cell in cells if '"' in cell):
        for cells in rows:
            cells[:] = (cell[1:-1].replace('""', '"') if '"' in cell else cell for cell in cells)
    header = [cell.casefold() for cell in rows[0]] if rows else []
    if _named(header).keys() != _HEADERS.keys():
        return [], blocks
    place, _ = blocks[0].pop(0)
    blocks = [block for block in blocks if block]
    if header[0].startswith("sent") and any(len({cells[0] for _, cells in each} - {""}) > 1 for each in blocks):
        raise DataError(f"{place}: sentences are told apart only by '{header[0]}'. Put a blank line after each.")
    return header, blocks


def _named(header: Sequence[str]) -> dict[str, int]:
    return {
        column: header.index(found[0])
        for column, names in _HEADERS.items()
        if (found := [each for name in names for each in (name, f"{name}s") if each in header])
    }


def _columns(
    header: list[str], blocks: list[list[Row]], chosen: Mapping[str, str], width: int, conllu: bool
) -> dict[str, int]:
    """Where the `tokens` and the `tags` lie."""
    place = blocks[0][0][0]
    if header and len(header) != width:
        raise DataError(f"{place} has {width} columns, but the header has {len(header)}. Name each column once.")
    columns = _named(header)
    for name, choice in chosen.items():
        number = str(header.index(choice.lower()) + 1) if choice.lower() in header else choice
        if name not in _HEADERS or number not in map(str, range(1, width + 1)):
            raise DataError(
                f"{place}: --columns {name}={choice} does not fit. Give tokens or tags a number "
                f"from 1 to {width}, as in `--columns tags=2`."
            )
        columns[name] = int(number) - 1
    rows = [cells for block in blocks for _, cells in block]
    columns.setdefault("tags", width - 1)
    if "tags" not in chosen and not conllu:
        marking = [at for at in range(width) if _marks_entities(Counter(cells[at] for cells in rows))]
        if marking and columns["tags"] not in marking:
            remedy = f"tokens={width},tags=1" if marking[-1] == 0 else f"tags={marking[-1] + 1}"
            raise DataError(
                f"{place}: column {marking[-1] + 1} looks like tags of entities, and column {columns['tags'] + 1} "
                f"does not. Say which to read, as in `--columns {remedy}`."
            )
    columns.setdefault("tokens", int(width > 2 and all(cells[0].isdecimal() for cells in rows)))
    if columns["tokens"] == columns["tags"]:
        raise DataError(f"{place}: one column cannot be both. Name the two, as in `--columns tokens=2,tags=1`.")
    return columns


def _marks_entities(tags: Counter[str]) -> bool:
    """Whether a column is mostly of O and of tags such as B-PER, and has some of the second."""
    prefixed = sum(count for tag, count in tags.items() if len(tag) > 2 and has_prefix(tag))
    return prefixed > 0 and 2 * (prefixed + tags["O"]) > tags.total()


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


def _blocks(lines: Sequence[Line], conllu: bool) -> Iterator[list[Row]]:
    """Each sentence's rows, without comments and document marks."""
    block: list[Row] = []
    for place, line in lines:
        cells = _cells(line)
        if not cells or cells[0].upper() == "-DOCSTART-":
            if block:
                yield block
            block = []
        elif not (_NOT_A_WORD.match(line) if conllu else not block and _COMMENT.fullmatch(line)):
            block.append((place, cells))
    if block:
        yield block
