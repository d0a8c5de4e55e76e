"""Writing beside a destination and renaming into place, so that a failure leaves what was there."""

import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from taskzoo.errors import OutputError


@contextmanager
def staging(destination: Path) -> Iterator[Path]:
    """A scratch folder on the destination's file system. It is removed however the block ends."""
    destination = destination.resolve()
    folder = destination.with_name(f".{destination.name}.{secrets.token_hex(4)}.tmp")
    try:
        folder.mkdir(parents=True)
        yield folder
    except BrokenPipeError:
        raise
    except OSError as error:
        raise unwritable(destination, error) from error
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def unwritable(destination: Path, error: OSError) -> OutputError:
    return OutputError(
        f"Cannot write {destination}: {error.strerror or error}. Nothing there was changed. "
        "Free some space or choose another place, then try again."
    )


@contextmanager
def staged_file(destination: Path) -> Iterator[Path]:
    """A path to write, which becomes `destination` if the block ends well."""
    with staging(destination) as folder:
        yield folder / destination.name
        (folder / destination.name).replace(destination.resolve())


def publish(folder: Path, destination: Path, check: Callable[[Path], None]) -> None:
    """Rename a folder inside `staging` into place. `check` raises if what is there must not be replaced."""
    destination = destination.resolve()
    check(destination)
    # Not inside the staging folder, so that it outlives even a kill between the two renames.
    previous = destination.with_name(f"{destination.name}.{secrets.token_hex(4)}.previous")
    try:
        if destination.exists():
            destination.rename(previous)
        folder.rename(destination)
    finally:
        if previous.exists() and not destination.exists():
            previous.rename(destination)
    shutil.rmtree(previous, ignore_errors=True)


def check_vacant(destination: Path) -> None:
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise OutputError(f"{destination} exists and is not an empty folder. Choose another path, or remove it.")
    check_not_current(destination)


def check_not_current(destination: Path) -> None:
    if destination.resolve() == Path.cwd():
        raise OutputError("The current folder cannot be replaced. Name a new folder inside it.")
