"""Turns a stored value into the kind that its column asks for."""

import math
import re
import reprlib
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from functools import cache
from typing import Any

from taskzoo.errors import InputError
from taskzoo.text import check_text

Converter = Callable[[Any], Any]
"""Raises ValueError with words that follow the value in a message."""

_LONGEST_NUMBER = 400
"""Whole documents are tried as numbers too, which would take long."""
_THOUSANDS = re.compile(r"\s*[+-]?[1-9]\d{0,2},\d{3}\s*")
_SIGNS = str.maketrans("．，－−＋", ".,--+")
"""As Chinese and Japanese keyboards and word processors type them. float() reads such digits by itself."""

_short = reprlib.Repr()
_short.maxstring = _short.maxother = 60
_short.maxlist = 20
show = _short.repr


class UnlabelledError(ValueError):
    """The class number -1."""


def to_text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError("is not text. Store it as a string")
    try:
        return check_text(value)
    except InputError:  # JSON can spell half a surrogate pair, which no tokenizer takes.
        raise ValueError("holds half of a surrogate pair. Remove that \\u escape") from None


def to_number(value: Any, decimal_comma: bool = False) -> float:
    if isinstance(value, str) and len(value) > _LONGEST_NUMBER:
        value = None
    elif isinstance(value, str):
        value = value if value.isascii() else value.translate(_SIGNS)
        if "," in value and not decimal_comma and _THOUSANDS.fullmatch(value):
            raise ValueError("has a comma that may mark decimals or thousands. Write 1.234 or 1234")
        value = None if "_" in value else value.replace(",", ".")  # float() would read 1_0 as 10.
    try:
        if not isinstance(value, bool) and math.isfinite(number := float(value)):
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError("is not a finite number. Write one such as 3.5, or remove the row")


def number_in(value: Any) -> float | None:
    try:
        return to_number(value)
    except ValueError:
        return None


def whole_number_in(value: Any) -> int | None:
    number = number_in(value)
    return int(number) if number is not None and number.is_integer() else None


def to_label(value: Any) -> str:
    if isinstance(value, str) and (label := value.strip()):
        return unicodedata.normalize("NFC", to_text(label))  # or an accent typed in two ways would make two classes
    if isinstance(value, bool):
        return str(value).lower()
    # pandas stores whole numbers as floats once their column has had a gap.
    if isinstance(value, int | float | Decimal) and value % 1 == 0:
        return str(int(value))
    raise ValueError("is not a label. Write a name or a whole number, or remove the row")


def label_key(label: str) -> str:
    """The same for all spellings of a label: in any letter case or width, and 1.0, which pandas writes for 1."""
    key = unicodedata.normalize("NFKC", label).casefold()
    return str(number) if "." in key and (number := whole_number_in(key)) is not None else key


def speller() -> Callable[[str], str]:
    """A function that gives all spellings of a label as the first that it met."""
    first: dict[str, str] = {}
    return cache(lambda label: first.setdefault(label_key(label), label))


CONVERTERS: Mapping[str, Converter] = {"text": to_text, "number": to_number, "label": to_label, "any": lambda v: v}


def class_converters(names: Sequence[str]) -> Mapping[str, Converter]:
    """Converters for a column that stores indices into `names`."""
    # A number is an index, even among classes that are named by numbers.
    exact = {name: name for name in names if not name.isdecimal()}
    folded = {label_key(name): name for name in exact if number_in(name) is None}

    def to_name(value: Any) -> str:
        if isinstance(value, str) and (name := exact.get(value.strip()) or folded.get(label_key(value.strip()))):
            return name
        if (number := whole_number_in(value)) == -1:
            raise UnlabelledError(
                "marks a row without a label. Choose a labelled split, or save a copy without such rows"
            )
        if number is None or not 0 <= number < len(names):
            raise ValueError(f"is not the number, from 0, of one of the classes {show(list(names))}. Mend the row")
        return names[number]

    def to_names(value: Any) -> Any:
        return list(map(to_name, value)) if isinstance(value, list) else value

    return {**CONVERTERS, "label": to_name, "any": to_names, "number": lambda value: to_number(to_name(value))}


def mostly(convert: Converter, values: Sequence[Any]) -> bool:
    """Whether half the values convert. A few bad ones are then errors in their rows, not signs of another shape."""
    failures = 0
    for value in values:
        try:
            convert(value)
        except ValueError:
            failures += 1
    return 2 * failures <= len(values)
