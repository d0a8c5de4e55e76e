"""Writing beside a destination and renaming into place, so that a failure leaves what was there."""

import glob
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from taskzoo.errors import OutputError

_LOCK = "lock"
_TIE_S = 0.5
"""Of two writers that start together and find each other, one waits this long for the other to give up."""


@contextmanager
def staging(destination: Path) -> Iterator[Path]:
    """A scratch folder on the destination's file system, which has one writer at a time.

    The folder is removed however the block ends; after a kill, by the next writer.
    """
    from filelock import FileLock, Timeout  # slow to import, and loading a bundle does not need it

    destination = _real(destination)
    folder = destination.with_name(f".{destination.name}.{secrets.token_hex(4)}.tmp")
    try:
        (folder / "new").mkdir(parents=True)
        with FileLock(folder / _LOCK, timeout=0):
            for other in folder.parent.glob(f".{glob.escape(destination.name)}.{'[0-9a-f]' * 8}.tmp"):
                if other != folder and other.is_dir() and not other.is_symlink():
                    with suppress(PermissionError):  # another user's, which is not ours to remove
                        with FileLock(other / _LOCK, timeout=_TIE_S if folder < other else 0):
                            pass  # its writer is gone
                        shutil.rmtree(other, ignore_errors=True)
            yield folder / "new"
    except Timeout:
        raise OutputError(f"Another process is writing {destination}. Wait for it, or choose another path.") from None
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
        (folder / destination.name).replace(_real(destination))


def publish(folder: Path, destination: Path, check: Callable[[Path], None]) -> None:
    """Rename a folder inside `staging` into place. `check` raises if what is there must not be replaced."""
    destination = _real(destination)
    check(destination)
    # Not inside the staging folder, so that it outlives even a kill between the two renames.
    previous = destination.with_name(f"{destination.name}.{secrets.token_hex(4)}.previous")
    try:
        if destination.exists():
            destination.rename(previous)
        folder.rename(destination)
    finally:
        if previous.exists():
            # Once replaced, it is deleted inside the staging folder, so that a kill leaves no half of it in sight.
            previous.rename(folder if destination.exists() else destination)
    shutil.rmtree(folder, ignore_errors=True)


def check_vacant(destination: Path) -> None:
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise OutputError(f"{destination} exists and is not an empty folder. Choose another path, or remove it.")
    check_not_current(destination)


def check_not_current(destination: Path) -> None:
    if _real(destination) == Path.cwd():
        raise OutputError("The current folder cannot be replaced. Name a new folder inside it.")


def _real(path: Path) -> Path:
    """As `resolve`, which before Python 3.13 raises RuntimeError for a link to itself."""
    return Path(os.path.realpath(path))
