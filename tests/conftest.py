import logging
import os
import shutil
import signal
import subprocess
import sys
import tomllib
from contextlib import contextmanager
from pathlib import Path

import pytest
from click.testing import CliRunner

import taskzoo
from taskzoo.cli import cli

# A shell starts a background job with Ctrl-C ignored, and some tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)

WITHOUT_TORCH = """
import socket, sys
class Absent:
    def find_spec(self, name, path=None, target=None):
        if name.partition(".")[0] in ("torch", "transformers", "sentence_transformers", "onnx", "scipy", "pyarrow"):
            raise ModuleNotFoundError(f"No module named '{name}'", name=name)
sys.meta_path.insert(0, Absent())
def refuse(*args, **kwargs):
    raise AssertionError("the network was used")
socket.socket.connect = socket.getaddrinfo = refuse
from taskzoo.cli import main
main()
"""


@pytest.fixture(autouse=True)
def fresh_log():
    """A command that ran in this process leaves its own handler and level behind."""
    log = logging.getLogger("taskzoo")
    log.handlers, log.propagate = [], True
    log.setLevel(logging.NOTSET)


@pytest.fixture
def command():
    """Runs the CLI in this process. Anything but a clean exit is raised."""

    def run(*arguments, stdin=None):
        return CliRunner().invoke(cli, list(map(str, arguments)), input=stdin, catch_exceptions=False)

    return run


@pytest.fixture
def edge_command():
    """Runs the CLI in a process that can import no model library and reach no network."""

    def run(*arguments):
        argv = [sys.executable, "-c", WITHOUT_TORCH, *map(str, arguments)]
        return subprocess.run(argv, capture_output=True, text=True, check=False)

    return run


def _write_metadata(site, package, version, entry_points):
    info = site / f"{package.replace('-', '_')}-{version}.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: {version}\n")
    (info / "entry_points.txt").write_text(entry_points)
    return info


@contextmanager
def installed(project, site):
    """A project's folder as `pip install -e` would leave it, without a build."""
    settings = tomllib.loads((project / "pyproject.toml").read_text())["project"]
    groups = [
        f"[{group}]\n" + "".join(f"{name} = {value}\n" for name, value in entries.items())
        for group, entries in settings["entry-points"].items()
    ]
    _write_metadata(site, settings["name"], settings["version"], "".join(groups))
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(project)
        patch.syspath_prepend(site)
        patch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
        yield


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs a package of entry points, with `modules` as its code, for one test."""
    monkeypatch.syspath_prepend(Path(__file__).parent / "outside")

    def add(package, entry_points, **modules):
        site = tmp_path / f"site-{package}"
        info = _write_metadata(site, package, "1.2", entry_points)
        for name, code in modules.items():
            (site / f"{name}.py").write_text(code)
            sys.modules.pop(name, None)
        monkeypatch.syspath_prepend(site)
        return info

    return add


@pytest.fixture(scope="session")
def embedding_checkpoint(tmp_path_factory):
    from taskzoo.testing import tiny_checkpoint

    # A vocabulary large enough for its table to be quantised.
    return tiny_checkpoint(tmp_path_factory.mktemp("encoder") / "tiny", vocab_size=4096)


@pytest.fixture(scope="session")
def embedding_bundle(embedding_checkpoint, tmp_path_factory):
    return taskzoo.export(embedding_checkpoint, tmp_path_factory.mktemp("bundle") / "int8", precision="int8").path


@pytest.fixture
def bundle_copy(embedding_bundle, tmp_path):
    return shutil.copytree(embedding_bundle, tmp_path / "copy")


@pytest.fixture
def pairs_file(tmp_path):
    """Pairs that score higher the more words they share."""
    words = ["river", "stone", "cloud", "market", "window", "garden", "letter", "engine"]
    others = ["no", "so", "up", "it"]
    pairs = [(words[at : at + 4], shared) for at in range(5) for shared in range(5)]
    rows = [f"{' '.join(text)},{' '.join(text[:shared] + others[shared:])},{shared}" for text, shared in pairs]
    path = tmp_path / "pairs.csv"
    path.write_text("\n".join(["sentence1,sentence2,score", *rows]))
    return path
