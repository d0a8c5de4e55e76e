"""`plugins new`, `plugins check`, and the tutorials with their packages."""

import json
import os
import re
import runpy
import sys
import tomllib
from contextlib import contextmanager
from pathlib import Path

import pytest

import taskzoo
from taskzoo import hooks, modeling, testing
from taskzoo.host import Host
from taskzoo.scaffold import write_package
from taskzoo.testing import checks
from taskzoo.testing.subject import Subject, kit_of

ROOT = Path(__file__).parent.parent
TUTORIALS = {"tutorial.md": "taskzoo-multiple-choice", "watchers.md": "taskzoo-run-log"}


@contextmanager
def installed(project, site):
    """As `pip install -e` would leave it, without a build."""
    settings = tomllib.loads((project / "pyproject.toml").read_text())["project"]
    info = site / f"{settings['name'].replace('-', '_')}-{settings['version']}.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {settings['name']}\nVersion: {settings['version']}\n")
    groups = [
        f"[{group}]\n" + "".join(f"{name} = {value}\n" for name, value in entries.items())
        for group, entries in settings["entry-points"].items()
    ]
    (info / "entry_points.txt").write_text("".join(groups))
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(project)
        patch.syspath_prepend(site)
        patch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
        yield


@pytest.fixture(scope="class")
def subject(tmp_path_factory):
    folder = tmp_path_factory.mktemp("new")
    with installed(write_package("sentence-kind", folder), folder / "site"):
        yield Subject(kit_of(Host().plugin("sentence-kind"), folder / "kit"), folder)


class TestNewPlugin:
    @pytest.mark.parametrize("check", checks.all_checks(), ids=lambda check: check.name)
    def test_it_keeps_the_contract(self, subject, check):
        check.run(subject)

    def test_its_own_test_passes(self, subject):
        written = runpy.run_path(subject.folder / "taskzoo-sentence-kind/tests/test_contract.py")["TestContract"]()
        written.test_no_usual_mistake(subject.kit)
        written.test_a_question_is_told_from_a_request(subject.model)

    def test_it_benches(self, subject, command):
        report = json.loads(command("bench", subject.bundle.path, "--alone", "--seconds", 0.1, "--json").stdout)
        assert report["task"] == "sentence-kind" and report["contestants"][0]["per_s"] > 0

    @pytest.mark.parametrize(
        ("method", "faulty", "check", "remedy"),
        [
            ("logits", lambda right: lambda self, x: right(self, sorted(x)), "batched_equals_single", "in order"),
            (
                "agreement",
                lambda right: lambda self, a, b: right(self, a, a),
                "agreement_tells_answers_apart",
                "Tighten",
            ),
            ("check", lambda right: lambda self, item: str(item), "bad_input_is_named", "must raise"),
            ("render", lambda right: lambda *_: "", "results_render", "shows nothing"),
        ],
    )
    def test_the_suite_finds_a_fault(self, subject, monkeypatch, method, faulty, check, remedy):
        assert subject.results
        pipeline = type(subject.model.pipeline)
        monkeypatch.setattr(pipeline, method, faulty(getattr(pipeline, method)))
        with pytest.raises(AssertionError, match=remedy):
            getattr(checks, check)(subject)

    def test_the_suite_finds_the_line_that_imports_torch_to_predict(self, subject):
        path = Path(sys.modules["taskzoo_sentence_kind"].__file__)
        code, mark = path.read_text(), "        rows = self.encoder.texts(inputs)\n"
        line = code[: code.index(mark)].count("\n") + 1
        path.write_text(code.replace(mark, "        import torch\n" + mark))
        try:
            with pytest.raises(taskzoo.PluginError, match=rf"__init__\.py, line {line}, imports torch"):
                checks.moved_bundle_runs_without_torch(subject)
        finally:
            path.write_text(code)


@pytest.mark.parametrize(
    ("name", "cause"),
    [("My Task", "lower-case"), ("../up", "lower-case"), ("ner", "already has a task"), ("export", "would clash")],
)
def test_a_bad_name_writes_nothing(name, cause, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert cause in command("plugins", "new", name).stderr
    assert not list(tmp_path.iterdir())


def test_an_existing_package_is_not_replaced(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "pip install -e ./taskzoo-mood" in command("plugins", "new", "mood").stderr
    (tmp_path / "taskzoo-mood/README.md").write_text("mine")
    assert "exists" in command("plugins", "new", "mood").stderr
    assert (tmp_path / "taskzoo-mood/README.md").read_text() == "mine"


MISTAKES = {
    "unmarked": ("@hookimpl\ndef train(", "def train(", "Put @taskzoo.hookimpl above the function 'train'"),
    "unmarked optional": ("@hookimpl\ndef kit(", "def kit(", "'kit' has a hook's name but is never called"),
    "misspelt": ("def evaluate(", "def evalute(", "Rename it to 'evaluate'"),
    "default": ("def export(request)", "def export(request=None)", "has a default, so pluggy would never pass it"),
    "keyword": ("def export(request)", "def export(*, request)", "is keyword-only"),
    "argument": ("def export(request)", "def export(job)", "no argument 'job'. It can take: request"),
    "torch": ("import numpy as np", "import numpy as np, torch", "__init__.py, line 6, imports torch"),
    "modeling": ("import numpy as np", "from taskzoo import modeling", "__init__.py, line 6, imports"),
    "newer": ("TASKZOO_API = 1", "TASKZOO_API = 2", "version 2, and this taskzoo has 1. Upgrade taskzoo"),
    "newer name": ("import Column,", "import Future, Column,", "has no such name"),
    "newer attribute": ("taskzoo.Pipeline", "taskzoo.Future", "has no such name"),
    "option": ("temperature: float", "threads: float", "clashes with --threads"),
    "no kit": ("@hookimpl\ndef kit(", "def other(", "Add a hook `kit(folder)`"),
}


@pytest.fixture
def edited(tmp_path, monkeypatch):
    """Installs a new plugin, `mood`, with one piece of its code replaced."""

    def edit(old="", new=""):
        project = write_package("mood", tmp_path)
        path = project / "taskzoo_mood/__init__.py"
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new, 1))
        return installed(project, tmp_path / "site")

    yield edit
    sys.modules.pop("taskzoo_mood", None)


@pytest.mark.parametrize("mistake", MISTAKES)
def test_check_explains_a_mistake(mistake, edited, command):
    old, new, explanation = MISTAKES[mistake]
    with edited(old, new):
        result = command("plugins", "check", "mood")
    assert result.exit_code == 1 and result.stdout.count("FAILED") == 1
    assert explanation in result.stdout


def test_check_explains_a_name_clash_and_a_plugin_that_is_not_installed(edited, install, command):
    assert "pip install -e" in command("plugins", "check", "mood").stderr
    with edited():
        install("other", "[taskzoo.tasks]\nmood = taskzoo_choice\n")
        assert "declared by both" in command("plugins", "check", "mood").stdout


def test_a_failed_step_is_reported_once_with_its_line(edited, command):
    with edited("    base = modeling.open_base", "    print('noise')\n    1 / 0\n    base = modeling.open_base"):
        findings = json.loads(command("plugins", "check", "mood", "--json").stdout)
    (failed,) = [each for each in findings if each["result"] == "failed"]
    assert "in train" in failed["detail"] and "ZeroDivisionError" in failed["detail"]
    assert sum(each["result"] == "skipped" for each in findings) > 10


def test_the_tutorials_task_passes_the_check_while_the_watcher_logs_it(command, tmp_path, monkeypatch):
    monkeypatch.setenv("TASKZOO_RUN_LOG", str(tmp_path / "log"))
    chooser, watcher = (ROOT / "examples" / name for name in TUTORIALS.values())
    with installed(chooser, tmp_path / "a"), installed(watcher, tmp_path / "b"):
        result = command("plugins", "check", "multiple-choice")
        assert result.exit_code == 0 and "0 failed, 0 skipped" in result.stderr, result.stdout
        assert command("plugins", "check", "run-log").exit_code == 0
    entries = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]
    assert {each["task"] for each in entries} == {"multiple-choice"}
    last = {each["step"]: each for each in entries}
    assert last["train"]["loss"] > 0 and last["evaluate"]["scores"]["main"] == "accuracy"
    assert last["export"]["precision"] == "fp32" and last["load"]["engine"]


@pytest.mark.parametrize("page", TUTORIALS)
def test_a_tutorial_shows_its_packages_code_which_uses_public_names(page):
    paths = [path for path in (ROOT / "examples" / TUTORIALS[page]).rglob("*") if path.suffix in (".py", ".toml")]
    code = "\n".join(path.read_text() for path in paths)
    blocks = re.findall(r"```(?:python|toml)\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    assert blocks and [block for block in blocks if block not in code] == []
    assert set(re.findall(r"from (taskzoo\.[\w.]+) import", code)) <= {"taskzoo.testing", "taskzoo.testing.contract"}
    assert set(re.findall(r"\bmodeling\.(\w+)", code)) <= set(modeling.__all__)


def test_the_reference_has_every_public_name_and_hook():
    assert all(hasattr(taskzoo, name) for name in taskzoo.__all__)
    named = set(re.findall(r"`(\w+)", (ROOT / "docs/reference.md").read_text()))
    assert {*taskzoo.__all__, *modeling.__all__, *testing.__all__, *hooks.HOOKS} - named == set()


def test_every_package_says_that_it_is_typed():
    packages = [
        path.parent
        for folder in ("core", "plugins", "export", "serving")
        for path in ROOT.glob(f"{folder}/*/__init__.py")
    ]
    assert packages and [each.name for each in packages if not (each / "py.typed").is_file()] == []
