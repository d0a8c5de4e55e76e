"""`plugins new`, `plugins check`, and the tutorials with their packages."""

import errno
import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import taskzoo
from conftest import installed
from taskzoo import hooks, modeling, testing
from taskzoo.host import Host
from taskzoo.scaffold import write_package
from taskzoo.source import find_source
from taskzoo.testing import checks
from taskzoo.testing.subject import Subject, kit_of

ROOT = Path(__file__).parent.parent
TUTORIALS = {"tutorial.md": "taskzoo-multiple-choice", "watchers.md": "taskzoo-run-log"}


@pytest.fixture(scope="class")
def subject(tmp_path_factory):
    folder = tmp_path_factory.mktemp("new")
    with installed(write_package("sentence-kind", folder), folder / "site"):
        yield Subject(kit_of(Host().plugin("sentence-kind"), folder / "kit"), folder)


class TestNewPlugin:
    @pytest.mark.parametrize("check", checks.all_checks(), ids=lambda check: check.name)
    def test_it_keeps_the_contract(self, subject, check, monkeypatch):
        monkeypatch.setenv("TASKZOO_API_KEY", "for the author's other servers")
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


def test_a_full_disk_leaves_no_package(command, tmp_path, monkeypatch):
    write = Path.write_text

    def failing(path, *arguments):
        if path.name == "sample.csv":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(path, *arguments)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Path, "write_text", failing)
    result = command("plugins", "new", "mood")
    assert result.exit_code == 1 and "Cannot write" in result.stderr and "No space" in result.stderr
    assert not list(tmp_path.iterdir())


def test_a_kill_leaves_no_package_and_the_next_try_cleans_up(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "import os, taskzoo.scaffold as s; s.publish = lambda *_: os._exit(9); s.write_package('mood', s.Path())"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 9
    (left,) = tmp_path.iterdir()
    assert left.name.startswith(".")
    assert command("plugins", "new", "mood").exit_code == 0
    assert [each.name for each in tmp_path.iterdir()] == ["taskzoo-mood"]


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
    (skipped,) = [each["check"] for each in findings if each["result"] == "skipped"]
    assert skipped == f"{len(checks.all_checks()) - 2} more checks"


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


def test_the_default_reference_gives_each_tokens_logits_without_padding(tmp_path):
    auto_class, texts = "AutoModelForTokenClassification", ["a b c", "a", "a b"]
    base = modeling.open_pretrained(
        find_source(testing.tiny_checkpoint(tmp_path, "bert", auto_class)), auto_class, None
    )
    reference = modeling.describe(base, "token").reference
    together = reference.observe(texts)
    assert [each.shape for each in together] == [(5, 2), (3, 2), (4, 2)]
    checks.assert_same([reference.observe([text])[0] for text in texts], together)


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
