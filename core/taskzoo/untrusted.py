"""Checks of what a model's files say. They may be damaged, or written by anyone."""

from pathlib import PureWindowsPath
from typing import Any

WRONG_FORM = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)
"""What code raises when a JSON value is not of the form that it expects."""


def fits(value: Any, form: Any) -> bool:
    """Whether a JSON value has a form: a type, `[form]` for a list, `{str: form}` for any keys, or `{key: form}`.

    An object may have more keys than its form.
    """
    if isinstance(form, list):
        return isinstance(value, list) and all(fits(each, form[0]) for each in value)
    if isinstance(form, dict) and str in form:
        return isinstance(value, dict) and all(fits(each, form[str]) for each in value.values())
    if isinstance(form, dict):
        return isinstance(value, dict) and all(key in value and fits(value[key], each) for key, each in form.items())
    return isinstance(value, form)


def stays_inside(name: str) -> bool:
    """Whether a path stays in the folder that it is joined to, on any system. Windows knows both separators."""
    path = PureWindowsPath(name)
    return name.isprintable() and not path.anchor and ".." not in path.parts
