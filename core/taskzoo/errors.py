"""Errors that a user can cause. Each message names the cause, the place and the remedy."""

from collections.abc import Iterator
from contextlib import contextmanager


class TaskzooError(Exception):
    """Base of every error that a user can cause and mend."""


class InputError(TaskzooError):
    """An input or an option of a call is not valid."""


class DataError(TaskzooError):
    """A data file cannot be read as the task needs it."""


class ModelError(TaskzooError):
    """A model cannot be found, loaded, exported or run."""


class BundleError(TaskzooError):
    """A bundle is damaged or too new."""


class OutputError(TaskzooError):
    """A result cannot be written where it was asked for."""


class GateError(TaskzooError):
    """An export does not give its source's answers."""


class PluginError(TaskzooError):
    """A task, target or engine is missing or broken."""


class MissingExtraError(TaskzooError):
    """An optional part of taskzoo is not installed."""


@contextmanager
def needs_extra(extra: str, purpose: str) -> Iterator[None]:
    """Turn a failed import inside the block into the command that installs `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"{purpose} needs the package '{error.name}', which is not installed. "
            f"Install taskzoo's '{extra}' extra: run `pip install '.[{extra}]'` in the taskzoo checkout."
        ) from error
