"""A task's options are one frozen dataclass. It gives the Python keywords and the command-line flags."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import cache
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from taskzoo.data import number_in, show
from taskzoo.errors import InputError

T = TypeVar("T")

_ACCEPTED: dict[type, tuple[type, str]] = {
    bool: (bool, "true or false"),
    int: (Integral, "a whole number"),
    float: (Real, "a number"),
    str: (str, "text"),
}


def option(default: T, help: str, *, minimum: float | None = None, maximum: float | None = None) -> T:
    """Declare a field of an options dataclass.

    Its type is bool, int, float, str, a Literal of strings or a tuple of one of those, and may allow None.
    """
    return field(default=default, metadata={"help": help, "minimum": minimum, "maximum": maximum})


@dataclass(frozen=True)
class NoOptions:
    pass


@dataclass(frozen=True)
class Option:
    """One field of an options dataclass, with its type taken apart."""

    name: str
    kind: Any
    choices: tuple[str, ...]
    many: bool
    nullable: bool
    default: Any
    help: str = ""
    minimum: float | None = None
    maximum: float | None = None

    def check(self, value: Any) -> Any:
        if value is None and self.nullable:
            return None
        if self.many:
            return tuple(map(self._check_one, value if isinstance(value, list | tuple) else [value]))
        return self._check_one(value)

    def _check_one(self, value: Any) -> Any:
        accepted, wanted = _ACCEPTED[self.kind]
        if not isinstance(value, accepted) or isinstance(value, bool) != (self.kind is bool):
            problem = wanted
        elif self.choices and value not in self.choices:
            problem = "one of " + ", ".join(self.choices)
        elif accepted is Real and number_in(value) is None:
            problem = "a finite number"
        elif self.minimum is not None and self.kind(value) < self.minimum:
            problem = f"at least {self.minimum:.12g}"
        elif self.maximum is not None and self.kind(value) > self.maximum:
            problem = f"at most {self.maximum:.12g}"
        else:
            return self.kind(value)
        raise InputError(f"The option '{self.name}' must be {problem}, not {show(value)}.")


@cache
def describe(options: type) -> dict[str, Option]:
    described = {}
    hints = get_type_hints(options)
    for each in fields(options):
        hint = hints[each.name]
        nullable = get_origin(hint) in (Union, UnionType)
        if nullable:
            (hint,) = (arg for arg in get_args(hint) if arg is not NoneType)
        many = get_origin(hint) is tuple
        if many:
            hint = get_args(hint)[0]
        choices = get_args(hint) if get_origin(hint) is Literal else ()
        kind = str if choices else hint
        described[each.name] = Option(each.name, kind, choices, many, nullable, each.default, **each.metadata)
    return described


def parse(options: type[T], values: Mapping[str, Any]) -> T:
    kind: type = options
    known = describe(kind)
    if unknown := sorted(values.keys() - known.keys()):
        raise InputError(f"Unknown option '{unknown[0]}'. This task takes: {', '.join(known) or 'no options'}.")
    return options(**{name: known[name].check(value) for name, value in values.items()})
