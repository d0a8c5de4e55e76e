"""Errors that a user can cause. Each message names the cause, the place and the remedy."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

_OF_AN_INPUT = re.compile(r"Input (\d+)(?: \(.*?\))?: ")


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


def placed(error: TaskzooError, places: Sequence[str]) -> str | None:
    """A call's refusal of one input, with that input's place in a file for its index. None for any other error."""
    found = _OF_AN_INPUT.match(str(error))
    return found and f"{places[int(found[1])]}: {str(error)[found.end() :]}"


@contextmanager
def needs_extra(extra: str, purpose: str) -> Iterator[None]:
    """Turn a failed import inside the block into the command that installs `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"{purpose} needs the package '{error.name}', which is not installed. "
            f"Install taskzoo's '{extra}' extra: {install_command(extra)}"
        ) from error


def install_command(extra: str) -> str:
    """Names the place that this copy came from, so that the command fetches no other package of the same name."""
    import json
    from importlib.metadata import distribution
    from pathlib import Path
    from urllib.parse import urlsplit
    from urllib.request import url2pathname

    installed = distribution("taskzoo")
    pip = "uv pip" if (installed.read_text("INSTALLER") or "").strip() == "uv" else "pip"
    origin = json.loads(installed.read_text("direct_url.json") or "{}")
    url = urlsplit(origin.get("url", ""))
    if vcs := origin.get("vcs_info"):
        return f'{pip} install "taskzoo[{extra}] @ {vcs["vcs"]}+{origin["url"]}@{vcs["commit_id"]}"'
    if url.scheme not in ("", "file"):
        return f'{pip} install "taskzoo[{extra}] @ {origin["url"]}"'
    if url.scheme and (path := Path(url2pathname(url.path))).exists():
        return f'{pip} install {"-e " * origin.get("dir_info", {}).get("editable", False)}"{path}[{extra}]"'
    # The copy that is installed meets this, so only the extra's libraries are fetched.
    return f'{pip} install "taskzoo[{extra}]=={installed.version}"'
