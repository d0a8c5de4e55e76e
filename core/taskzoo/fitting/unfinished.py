"""The folder of a run that has not finished. It lies beside the destination, and outlives Ctrl-C and a kill."""

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from taskzoo.bundle import file_hash, json_hash
from taskzoo.data import Data
from taskzoo.data.files import STDIN
from taskzoo.errors import DataError, OutputError
from taskzoo.fitting import processes
from taskzoo.publish import check_not_current, publish, unwritable
from taskzoo.source import WEIGHT_FILES

MODEL_FILES = ("config.json", "modules.json", "tokenizer_config.json")
"""A checkpoint or a tokenizer has one of these."""
RESULT, SCRATCH, _FINISHED = "result", "scratch", "finished"
_IDENTITY, _LOCK = "run.json", "run.lock"


@contextmanager
def unfinished(
    destination: Path, identity: Mapping[str, Any], *, resume: bool = False, overwrite: bool = False
) -> Iterator[Path]:
    """Gives DESTINATION.partial, whose `result` folder becomes the destination if the block ends well.

    Otherwise the folder stays if it holds progress: any file outside `result` and `scratch`. Only a run of the same
    `identity`, which holds JSON values, may resume it.
    """
    destination = Path(os.path.realpath(destination))  # `resolve` raises on a link to itself
    folder = destination.with_name(f"{destination.name}.partial")
    check = partial(check_destination, overwrite=overwrite)
    with ExitStack() as held:

        def begin() -> None:
            check(destination)
            ours = any((folder / name).exists() for name in (_IDENTITY, _LOCK))
            if folder.exists() and not ours and (folder.is_file() or any(folder.iterdir())):
                raise OutputError(f"{folder} is in the way: training keeps its state there. Move it, or rename -o.")
            folder.mkdir(parents=True, exist_ok=True)
            try:
                held.enter_context(FileLock(folder / _LOCK, timeout=0))
            except Timeout:
                raise OutputError(
                    f"Another run is writing {destination}. Wait for it, or choose another path."
                ) from None
            _prepare(folder, identity, resume, overwrite)

        def finish() -> None:
            try:
                publish(folder / RESULT, destination, check)
            except (OutputError, OSError) as error:  # something took the place while the run went on
                shutil.rmtree(folder / _FINISHED, ignore_errors=True)
                (folder / RESULT).rename(folder / _FINISHED)
                cause = error if isinstance(error, OutputError) else unwritable(destination, error)
                raise OutputError(f"{cause} The result is kept in {folder / _FINISHED}.") from error

        def clear() -> None:
            with suppress(OSError):
                _empty(folder)  # under the lock, as another run may be about to begin
                held.close()
                (folder / _LOCK).unlink(missing_ok=True)
                folder.rmdir()

        try:
            processes.on_first(begin)
            try:
                yield folder
                processes.on_first(finish)
            except BaseException:
                if not processes.rank() and not _has_progress(folder):
                    clear()
                raise
            processes.on_first(clear)
        except BrokenPipeError:
            raise
        except OSError as error:
            resumable = " Add --resume, to go on from the last save." * (folder.is_dir() and _has_progress(folder))
            raise OutputError(f"{unwritable(destination, error)}{resumable}") from error


def holds_model(folder: Path) -> bool:
    """Whether it is a checkpoint or a tokenizer. Any project may have a config.json, so that alone is not enough."""
    found = {name for name in MODEL_FILES if (folder / name).is_file()}
    if found == {"config.json"}:
        return any(any(folder.glob(weights)) for weights in WEIGHT_FILES)
    return bool(found)


def check_destination(destination: Path, overwrite: bool) -> None:
    """Only a model's folder is ever replaced, and only when that is asked for."""
    check_not_current(destination)
    if not destination.exists() or (destination.is_dir() and not any(destination.iterdir())):
        return
    if not holds_model(destination):
        raise OutputError(f"{destination} exists and is not an empty folder. Choose another path, or remove it.")
    if not overwrite:
        raise OutputError(
            f"{destination} exists and is not an empty folder: it holds a finished run. "
            "Choose another path, or replace it with --overwrite."
        )


def check_data(data: Data, destination: Path) -> None:
    """Refuse data that cannot be read twice, or that the result would replace or become part of."""
    if STDIN in data.sources:
        raise DataError("Training reads its data more than once, so not from standard input. Name a file.")
    data.split()  # a missing file is named as such
    target = Path(os.path.realpath(destination))
    for source, path in ((x, path.resolve()) for x in data.sources if (path := Data.of(x).path)):
        if not (path.is_file() or path.is_dir()):
            raise DataError(f"Training reads its data more than once, so not from the pipe {source}. Name a file.")
        if path.is_relative_to(target):
            raise OutputError(f"{source} lies in {destination}, which would be replaced. Choose another path.")
        if target.is_relative_to(path):
            raise OutputError(f"{destination} lies in {source}, and would be read as data. Choose another path.")


def check_unchanged(record: Path, identity: Mapping[str, Any], name: str) -> None:
    """Refuse to go on with work whose `record`, a JSON file, holds another identity."""
    earlier, now = json.loads(record.read_bytes()), json.loads(json.dumps(identity))
    for key in earlier | now:
        if earlier.get(key) != now.get(key):
            what = f"other {key}" if key.endswith("data") else f"another {key} ({earlier.get(key)}, not {now.get(key)})"
            raise OutputError(
                f"{name} was begun with {what}. Resume it as it was begun, or start again with --overwrite alone."
            )


def fingerprint(data: Data) -> str:
    """Changes with the data's content and columns, and not with its place."""
    return json_hash([dict(data.columns), [part.digest() for part in data.split()]])


def folder_digest(folder: Path) -> str:
    return json_hash([file_hash(path) for path in sorted(folder.rglob("*")) if path.is_file()])


def _prepare(folder: Path, identity: Mapping[str, Any], resume: bool, overwrite: bool) -> None:
    begun = (folder / _IDENTITY).is_file() and _has_progress(folder)
    if begun and resume:
        check_unchanged(folder / _IDENTITY, identity, str(folder))
        shutil.rmtree(folder / RESULT, ignore_errors=True)
    elif begun and not overwrite:
        raise OutputError(f"{folder} holds an unfinished run. Go on with --resume, or start again with --overwrite.")
    else:
        _empty(folder)
        (folder / _IDENTITY).write_text(json.dumps(identity), "utf-8")
    for name in (RESULT, SCRATCH):
        (folder / name).mkdir(exist_ok=True)


def _empty(folder: Path) -> None:
    """The identity goes first, so that a kill on the way leaves nothing that looks as if it could be resumed."""
    (folder / _IDENTITY).unlink(missing_ok=True)
    for path in folder.iterdir():
        if path.is_dir():
            shutil.rmtree(path)
        elif path.name != _LOCK:
            path.unlink()


def _has_progress(folder: Path) -> bool:
    others = (path for path in folder.iterdir() if path.name not in (RESULT, SCRATCH, _IDENTITY, _LOCK))
    return any(each.is_file() for path in others for each in (path, *path.rglob("*")))
