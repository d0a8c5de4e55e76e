"""A job's output folder. Every file in it appears whole or not at all, so a kill at any moment leaves it usable.

.taskzoo/job.json      the model and the options that the results are of
.taskzoo/parts/        results of shards not yet complete
.taskzoo/shards/       for each output file, a hash of the job and its input, and its counts
"""

import io
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from filelock import FileLock, Timeout

from taskzoo import OutputError
from taskzoo.bundle import json_hash
from taskzoo_serving.bulk.shards import Shard
from taskzoo_serving.bulk.worker import Results

_STATE = ".taskzoo"


@dataclass
class Tally:
    rows: int = 0
    bad_rows: int = 0
    truncated: int = 0
    first_error: str | None = None

    def add(self, other: "Tally") -> None:
        self.rows += other.rows
        self.bad_rows += other.bad_rows
        self.truncated += other.truncated
        self.first_error = self.first_error or other.first_error

    @classmethod
    def of(cls, results: Results) -> "Tally":
        errors = results.errors
        return cls(len(results), len(errors), results.truncated, errors[min(errors)] if errors else None)


def fingerprint(value: Any) -> str:
    return json_hash(value)[:32]


@contextmanager
def open_folder(path: Path, job: Mapping[str, Any], part_rows: int) -> Iterator["Folder"]:
    """Holds the folder's lock, which the system frees however the process ends."""
    try:
        if path.exists() and not (path / _STATE).is_dir() and (not path.is_dir() or any(path.iterdir())):
            raise OutputError(f"{path} is neither an empty folder nor an earlier job's output. Choose another.")
        for name in ("parts", "shards"):
            (path / _STATE / name).mkdir(parents=True, exist_ok=True)
        with FileLock(path / _STATE / "lock", timeout=0):
            yield Folder(path, job, part_rows)
    except Timeout:
        raise OutputError(f"Another job is writing to {path}. Wait for it, or choose another --output.") from None
    except BrokenPipeError:
        raise
    except OSError as error:
        raise OutputError(
            f"Cannot write to {path}: {error.strerror or error}. "
            "Free some space or mend the permissions, then run the same command to resume."
        ) from error


class Folder:
    def __init__(self, path: Path, job: Mapping[str, Any], part_rows: int) -> None:
        self.path, self._state, self._job = path, path / _STATE, job
        self._part_rows = part_rows
        stored = self._read(self._state / "job.json")
        if changed := [key for key in job if stored and stored["job"].get(key) != job[key]]:
            raise OutputError(
                f"{path} holds the results of another job, which differs in its {' and '.join(changed)}. "
                "Repeat that job's command to resume it, or choose another --output."
            )
        self.traits: dict[str, Any] = stored["traits"] if stored else {}
        """`vectors` and `max_length`. Empty until a row has succeeded: a job that never worked claims no folder."""

    def finished(self, shards: Sequence[Shard]) -> dict[str, Tally]:
        """The shards whose output is of their input as it is now."""
        records = {each["name"]: each for each in map(self._read, (self._state / "shards").iterdir())}
        for name in sorted(records.keys() - {shard.name for shard in shards}):
            # Were the input only renamed, its rows would be in the folder twice.
            if (self.path / name).exists():
                raise OutputError(f"{self.path / name} is the output of a file that is no longer an input. Remove it.")
        tallies = {}
        for shard in shards:
            record, written = records.get(shard.name), (self.path / shard.name).exists()
            if written and not record:
                raise OutputError(f"{self.path / shard.name} was not written by this job. Move it away.")
            current = self.traits and record and record["of"] == self._origin(shard)
            if record and current and (written or not record["tally"]["rows"]):
                tallies[shard.name] = Tally(**record["tally"])
        return tallies

    def has(self, shard: Shard, number: int) -> bool:
        return self._part(shard, number).exists()

    def save(self, shard: Shard, results: Results) -> None:
        vectors = isinstance(results.values, np.ndarray)
        if len(results.values) and not self.traits:
            self.traits = {"vectors": vectors, "max_length": results.max_length}
            self._write(self._state / "job.json", {"job": self._job, "traits": self.traits})
        texts = None if vectors else results.values
        with self._writing(self._part(shard, results.number)) as file:
            file.write(json.dumps([texts, list(results.errors.items()), results.truncated]).encode() + b"\n")
            if vectors:
                # Given a real file, numpy writes past Python, and loses the cause of a failure.
                np.save(array := io.BytesIO(), results.values, allow_pickle=False)
                file.write(array.getbuffer())

    def load(self, shard: Shard, number: int) -> Results:
        path = self._part(shard, number)
        with _undamaged(path), path.open("rb") as file:
            texts, errors, truncated = json.loads(file.readline())
            values = np.load(file, allow_pickle=False) if texts is None else texts
        return Results(shard.name, number, values, dict(errors), truncated, self.traits.get("max_length", 0))

    @contextmanager
    def publishing(self, shard: Shard, tally: Tally) -> Iterator[BinaryIO]:
        """A file that becomes the shard's output. `tally` is recorded as it stands when the block ends."""
        path = self.path / shard.name
        path.parent.mkdir(parents=True, exist_ok=True)
        with self._writing(path, "output") as file:
            yield file
            # In this order, an output never stands beside the record of another version of its input.
            self.record(shard, tally)

    def record(self, shard: Shard, tally: Tally) -> None:
        (self.path / shard.name).unlink(missing_ok=True)
        record = {"name": shard.name, "of": self._origin(shard), "tally": asdict(tally)}
        self._write(self._state / "shards" / fingerprint(shard.name), record)

    def drop_parts(self, shard: Shard, count: int) -> None:
        for number in range(count):
            self._part(shard, number).unlink()

    def drop_all_parts(self) -> None:
        for path in (self._state / "parts").iterdir():
            path.unlink()

    def _origin(self, shard: Shard) -> str:
        return fingerprint([self._job, shard.name, shard.digest])

    def _part(self, shard: Shard, number: int) -> Path:
        return self._state / "parts" / f"{self._origin(shard)}-{self._part_rows}-{number}"

    def _read(self, path: Path) -> Any:
        with _undamaged(path):
            return json.loads(path.read_bytes()) if path.exists() else None

    def _write(self, path: Path, content: Any) -> None:
        with self._writing(path) as file:
            file.write(json.dumps(content).encode())

    @contextmanager
    def _writing(self, path: Path, scratch_name: str = "state") -> Iterator[BinaryIO]:
        """The lock makes one scratch name enough, and the next run overwrites what a kill leaves."""
        scratch = self._state / f"{scratch_name}.tmp"
        try:
            with scratch.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)


@contextmanager
def _undamaged(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, EOFError) as error:
        raise OutputError(f"{path} is damaged ({error}). Remove it, and run the same command again.") from None
