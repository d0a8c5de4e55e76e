"""What is shipped, and what `taskzoo[cpu]` may import. `test_installs.py` does the real installs."""

import json
import re
import subprocess
import sys
import tomllib
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from taskzoo.errors import install_command

ROOT = Path(__file__).parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
EXTRAS = PROJECT["optional-dependencies"]
SOURCES = ("core", "plugins", "export", "serving")

CPU_IMPORTS = {"click", "filelock", "jinja2", "numpy", "onnxruntime", "orjson", "pluggy", "rich", "tokenizers"}
"""All that taskzoo's own code imports to run bundles. Each one more makes every small deployment larger and slower."""

EDGE_SESSION = """
import builtins, json, socket, sys
from pathlib import Path

imported, real_import = set(), builtins.__import__

def noting(name, globals=None, locals=None, fromlist=(), level=0):
    if not level and (globals or {}).get("__name__", "").startswith("taskzoo"):
        imported.add(name.partition(".")[0])
    return real_import(name, globals, locals, fromlist, level)

def refuse(*args, **kwargs):
    raise AssertionError("the network was used")

builtins.__import__ = noting
socket.socket.connect = socket.getaddrinfo = refuse
from taskzoo.cli import cli

stored = Path(sys.argv[1])
commands = [["--help"], ["plugins", "list"], ["models"]]
for task, case in json.loads((stored / "answers.json").read_bytes()).items():
    rows = [item if isinstance(item, dict) else {"text": item} for item in case["inputs"][:1]]
    Path(f"{task}.jsonl").write_text(json.dumps(rows[0]))
    words = [f"--{name}={text}" for name, text in rows[0].items()] if task == "qa" else case["inputs"][:1]
    bundle = str(stored / task)
    commands += [["verify", bundle], ["run", bundle, *words], ["run", bundle, "--input", f"{task}.jsonl", "-o", task]]
Path("chat.jsonl").write_text('{"messages": [{"role": "user", "content": "Hi"}]}')
for command in [*commands, ["run", str(stored / "generation"), "--input", "chat.jsonl"]]:
    assert not cli(command, standalone_mode=False), command
Path("modules.json").write_text(json.dumps([list(imported), list(sys.modules)]))
"""


def installed_with(requirements):
    """The distributions that some requirements bring."""
    found, waiting = set(), list(map(Requirement, requirements))
    while waiting:
        name = canonicalize_name(waiting.pop().name)
        if name not in found:
            found.add(name)
            needs = map(Requirement, metadata.requires(name) or [])
            waiting += [each for each in needs if not each.marker or each.marker.evaluate({"extra": ""})]
    return found


def test_what_the_cpu_extra_imports(tmp_path):
    argv = [sys.executable, "-c", EDGE_SESSION, ROOT / "tests/stored"]
    done = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    direct, loaded = json.loads((tmp_path / "modules.json").read_text())
    assert {name for name in direct if not name.startswith("taskzoo")} - sys.stdlib_module_names == CPU_IMPORTS
    declared = PROJECT["dependencies"] + EXTRAS["cpu"]
    assert {Requirement(each).name for each in declared} >= CPU_IMPORTS
    assert not {"torch", "transformers", "onnx", "scipy", "pyarrow", "huggingface_hub", "starlette"} & set(loaded)
    assert not {"torch", "transformers", "onnx", "scipy", "pyarrow", "pandas"} & installed_with(declared)


def test_the_wheel_holds_every_file_of_every_package(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    (wheel,) = tmp_path.glob("*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        shipped = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert shipped == {
        path.relative_to(ROOT / source).as_posix()
        for source in SOURCES
        for path in (ROOT / source).rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    packages = {name.partition("/")[0] for name in shipped}
    assert all(name.startswith("taskzoo") and f"{name}/py.typed" in shipped for name in packages)
    for group in PROJECT["entry-points"].values():
        for target in group.values():
            module = target.partition(":")[0].replace(".", "/")
            assert {f"{module}.py", f"{module}/__init__.py"} & shipped, target


def test_every_extra_that_an_error_names_exists_and_is_documented():
    code = "".join(path.read_text("utf-8") for source in SOURCES for path in (ROOT / source).rglob("*.py"))
    named = set(re.findall(r'needs_extra\(\s*"([^"]+)"', code))
    assert {"cpu", "ray"} <= named <= EXTRAS.keys()
    page = (ROOT / "docs/install.md").read_text("utf-8")
    assert [extra for extra in EXTRAS if f"`{extra}`" not in page] == []


def test_every_library_has_a_lowest_version():
    needs = map(Requirement, [*PROJECT["dependencies"], *(each for extra in EXTRAS.values() for each in extra)])
    assert [str(each) for each in needs if each.name != "taskzoo" and ">=" not in str(each.specifier)] == []


@pytest.mark.parametrize(
    ("installer", "origin", "expected"),
    [
        ("pip", {"url": ROOT.as_uri(), "dir_info": {"editable": True}}, f'pip install -e "{ROOT}[cpu]"'),
        ("uv", {"url": ROOT.as_uri(), "dir_info": {}}, f'uv pip install "{ROOT}[cpu]"'),
        (
            "pip",
            {"url": "https://git.example/zoo", "vcs_info": {"vcs": "git", "commit_id": "ab12"}},
            'pip install "taskzoo[cpu] @ git+https://git.example/zoo@ab12"',
        ),
        ("pip", {"url": "https://files.example/t.whl"}, 'pip install "taskzoo[cpu] @ https://files.example/t.whl"'),
        ("pip", {"url": (ROOT / "deleted.whl").as_uri()}, 'pip install "taskzoo[cpu]==1.2"'),
        ("pip", {}, 'pip install "taskzoo[cpu]==1.2"'),
    ],
)
def test_the_install_command_names_where_taskzoo_came_from(installer, origin, expected, install):
    info = install("taskzoo", "")
    (info / "INSTALLER").write_text(f"{installer}\n")
    (info / "direct_url.json").write_text(json.dumps(origin))
    assert install_command("cpu") == expected
