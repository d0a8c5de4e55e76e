"""The folder of a run that has not finished. It lies beside the destination, and outlives Ctrl-C and a kill."""

import hashlib
import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from taskzoo.bundle import file_hash
from taskzoo.data import Data
from taskzoo.data.arrow import HUB_PREFIX
from taskzoo.data.files import STDIN, reading, split_sheet
from taskzoo.errors import DataError, OutputError
from taskzoo.fitting import processes
from taskzoo.publish import check_not_current, publish, unwritable

MODEL_FILES = ("config.json", "modules.json", "tokenizer_config.json")
"""A checkpoint or a tokenizer has one of these."""
RESULT, SCRATCH = "result", "scratch"
_IDENTITY, _LOCK = "run.json", "run.lock"


@contextmanager
def unfinished(
    destination: Path, identity: Mapping[str, Any], *, resume: bool = False, overwrite: bool = False
) -> Iterator[Path]:
    """Gives DESTINATION.partial, whose `result` folder becomes the destination if the block ends well.

    Otherwise the folder stays if it holds progress: any file outside `result` and `scratch`. Only a run of the same
    `identity`, which holds JSON values, may resume it.
    """
    destination = destination.resolve()
    folder = destination.with_name(f"{destination.name}.partial")
    check = partial(check_destination, overwrite=overwrite)
    with ExitStack() as held:

        def begin() -> None:
            check(destination)
            if folder.exists() and not (folder / _LOCK).exists() and (folder.is_file() or any(folder.iterdir())):
                raise OutputError(f"{folder} is in the way: training keeps its state there. Move it, or rename -o.")
            folder.mkdir(parents=True, exist_ok=True)
            try:
                held.enter_context(FileLock(folder / _LOCK, timeout=0))
            except Timeout:
                raise OutputError(
                    f"Another run is writing {destination}. Wait for it, or choose another path."
                ) from None
            _prepare(folder, json.loads(json.dumps(identity)), resume, overwrite)

        def clear() -> None:
            held.close()
            shutil.rmtree(folder, ignore_errors=True)

        try:
            processes.on_first(begin)
            try:
                yield folder
                processes.on_first(lambda: publish(folder / RESULT, destination, check))
            except BaseException:
                if not processes.rank() and not _has_progress(folder):
                    clear()
                raise
            processes.on_first(clear)
        except BrokenPipeError:
            raise
        except OSError as error:
            raise unwritable(destination, error) from error


def check_destination(destination: Path, overwrite: bool) -> None:
    """Only a model's folder is ever replaced, and only when that is asked for."""
    check_not_current(destination)
    if not destination.exists() or (destination.is_dir() and not any(destination.iterdir())):
        return
    if not any((destination / name).is_file() for name in MODEL_FILES):
        raise OutputError(f"{destination} exists and is not an empty folder. Choose another path, or remove it.")
    if not overwrite:
        raise OutputError(
            f"{destination} exists and is not an empty folder: it holds a finished run. "
            "Choose another path, or replace it with --overwrite."
        )


def check_data(data: Data, destination: Path) -> None:
    """Refuse data that cannot be read twice, or that the result would replace or become part of."""
    for source in data.sources:
        path, target = Path(split_sheet(source)[0]).resolve(), destination.resolve()
        if source == STDIN:
            raise DataError("Training reads its data more than once, so not from standard input. Name a file.")
        if source and path.exists() and path.is_relative_to(target):
            raise OutputError(f"{source} lies in {destination}, which would be replaced. Choose another path.")
        if source and path.is_dir() and target.is_relative_to(path):
            raise OutputError(f"{destination} lies in {source}, and would be read as data. Choose another path.")


def fingerprint(data: Data) -> str:
    """Changes with the data's content and columns, and not with its place."""
    digest = hashlib.sha256(json.dumps(dict(data.columns), sort_keys=True).encode())
    for (source,) in (part.sources for part in data.split()):
        path, sheet = split_sheet(source)
        digest.update(source.encode() if source.startswith(HUB_PREFIX) else _file_digest(Path(path)) + sheet.encode())
    return digest.hexdigest()


def folder_digest(folder: Path) -> str:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return hashlib.sha256(b"".join(map(_file_digest, files))).hexdigest()


def _file_digest(path: Path) -> bytes:
    if path.is_dir():
        return folder_digest(path).encode()
    with reading(str(path)):
        return bytes.fromhex(file_hash(path))


def _prepare(folder: Path, identity: dict[str, Any], resume: bool, overwrite: bool) -> None:
    begun = (folder / _IDENTITY).is_file() and _has_progress(folder)
    if begun and resume:
        earlier = json.loads((folder / _IDENTITY).read_bytes())
        if changed := [key for key in earlier | identity if earlier.get(key) != identity.get(key)]:
            raise OutputError(
                f"{folder} was begun with another {changed[0]} ({earlier.get(changed[0])}, not "
                f"{identity.get(changed[0])}). Resume it as it was begun, or start again with --overwrite alone."
            )
        shutil.rmtree(folder / RESULT, ignore_errors=True)
    elif begun and not overwrite:
        raise OutputError(f"{folder} holds an unfinished run. Go on with --resume, or start again with --overwrite.")
    else:
        for path in folder.iterdir():
            if path.is_dir():
                shutil.rmtree(path)
            elif path.name != _LOCK:
                path.unlink()
        (folder / _IDENTITY).write_text(json.dumps(identity), "utf-8")
    for name in (RESULT, SCRATCH):
        (folder / name).mkdir(exist_ok=True)


def _has_progress(folder: Path) -> bool:
    others = (path for path in folder.iterdir() if path.name not in (RESULT, SCRATCH, _IDENTITY, _LOCK))
    return any(each.is_file() for path in others for each in (path, *path.rglob("*")))
