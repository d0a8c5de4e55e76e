"""Writing into place: interrupted, killed, and by two at once."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from taskzoo import OutputError
from taskzoo.publish import publish, staged_file, staging

KILLED = """
import os, sys
from pathlib import Path
from taskzoo.publish import publish, staging
destination, renames = Path(sys.argv[1]), iter(range(int(sys.argv[2])))
sys.addaudithook(lambda event, _: event == "os.rename" and next(renames, None) is None and os._exit(9))
with staging(destination) as scratch:
    (scratch / "new").mkdir()
    (scratch / "new" / "file").write_text("new")
    publish(scratch / "new", destination, lambda _: None)
"""


def write(destination, text):
    with staging(destination) as scratch:
        (scratch / "new").mkdir()
        (scratch / "new" / "file").write_text(text)
        publish(scratch / "new", destination, lambda _: None)


def contents(folder):
    return {path.name: (path / "file").read_text() for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("renames", "left"), [(0, {"out": "old"}), (1, {"previous": "old"}), (2, {"out": "new", "previous": "old"})]
)
def test_a_kill_leaves_only_whole_folders_and_the_next_write_sweeps_up(tmp_path, renames, left):
    write(tmp_path / "out", "old")
    assert subprocess.run([sys.executable, "-c", KILLED, tmp_path / "out", str(renames)]).returncode == 9
    assert {path.suffix[1:] or path.name: (path / "file").read_text() for path in tmp_path.glob("out*")} == left
    assert list(tmp_path.glob(".out.*.tmp"))
    write(tmp_path / "out", "again")
    assert (tmp_path / "out" / "file").read_text() == "again"
    assert not list(tmp_path.glob(".*"))


def test_an_interrupted_rename_puts_the_old_folder_back(tmp_path, monkeypatch):
    def interrupted(self, target, rename=Path.rename):
        if self.name == "new":
            raise KeyboardInterrupt
        return rename(self, target)

    write(tmp_path / "out", "old")
    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt):
        write(tmp_path / "out", "new")
    assert contents(tmp_path) == {"out": "old"}


def test_of_writers_that_start_together_one_writes_at_a_time(tmp_path):
    start, turn = threading.Barrier(2), threading.Lock()

    def attempt(_):
        start.wait()
        with suppress(OutputError), staged_file(tmp_path / "out[1]") as path:
            assert turn.acquire(blocking=False)
            for _ in range(50):
                path.write_text("whole")
            turn.release()
            return True

    with ThreadPoolExecutor(2) as pool:
        assert any(list(pool.map(attempt, range(20))))
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("out[1]", "whole")]


def test_only_taskzoos_own_leavings_are_swept(tmp_path):
    others = dict.fromkeys([".out.backup.tmp", ".out.v2.0123abcd.tmp", "mine"], "kept")
    for name, text in others.items():
        write(tmp_path / name, text)
    (tmp_path / ".out.0123abcd.tmp").symlink_to("mine")
    write(tmp_path / "out", "new")
    assert contents(tmp_path) == {**others, ".out.0123abcd.tmp": "kept", "out": "new"}
    assert [path.name for path in (tmp_path / "mine").iterdir()] == ["file"]
