"""The README and the docs: links resolve, quick commands and Python blocks run, and all other commands parse.

The stored tiny bundles stand in for the models that the pages name.
"""

import inspect
import json
import re
import shlex
import shutil
from functools import cache
from pathlib import Path
from unittest.mock import MagicMock

import click
import huggingface_hub
import pytest
from markdown_it import MarkdownIt

import taskzoo
from conftest import installed
from served import classifier, serving
from taskzoo.cli import cli
from taskzoo.host import Host
from taskzoo.options import describe
from taskzoo_serving.http.service import Loaded

ROOT = Path(__file__).parent.parent
STORED = ROOT / "tests/stored"
PAGES = [ROOT / "README.md", ROOT / "benchmarks/README.md", *sorted(ROOT.glob("docs/**/*.md"))]

BUNDLES = {"minilm": "embedding", "sentiment": "classification", "reranker": "classification", "smol": "generation"}
BUNDLES |= {"out": "embedding", "model": "mlm", "ner": "ner", "qa": "qa", "mlm": "mlm"}
FILES = {"texts.txt": "Ola left.\n", "reviews/a.csv": "text\nFine.\n", "reviews.csv": "review,stars\nFine.,4\n"}
SMALLER = {'"bread", "bricks"': '"a", "b"', '"dimensions": 128': '"dimensions": 8', "dimensions 64": "dimensions 8"}
"""What the tiny models need in place of a page's words."""

QUICK = ("run", "verify", "evaluate", "models", "completion", "plugins new")
NOT_QUICK = re.compile(r"--ray|--search|--mteb|cuda|\$|\b[A-Z]{3,}\b(?!\])|chooser")
"""A cluster, the Hub, a GPU, a placeholder, or a model of which none is stored."""
FRAGMENT = re.compile(r"cuda|mteb|from frame|ORTModel|Xenova|OWNER|\(request,|\(\.\.\.,")
"""A Python block that needs a GPU, another library, a real model, or code around it."""


@cache
def tokens(page):
    blocks = MarkdownIt().enable("table").parse(page.read_text("utf-8"))
    return [each for block in blocks for each in (block, *(block.children or ()))]


def anchors(page):
    """As GitHub makes them."""
    titles = [tokens(page)[at + 1].content for at, each in enumerate(tokens(page)) if each.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def links(page):
    found = (each.attrs.get("href") or each.attrs.get("src") for each in tokens(page))
    return [each for each in found if each and "://" not in each]


def smaller(code):
    for words, tiny in SMALLER.items():
        code = code.replace(words, tiny)
    return code


def shown(pattern, kind="code_block"):
    """Each page's name with what the pattern's group finds in its code."""
    found = [
        (page.stem, smaller(match))
        for page in PAGES
        for each in tokens(page)
        if each.type == kind
        for match in re.findall(pattern, re.sub(r"\\\n\s*", "", each.content), re.MULTILINE)
    ]
    assert found
    return found


COMMAND = r"""(?:^(?:\w+=.*? )?|-m |\$\()taskzoo ((?:"[^"\n]*"|[^\n#>)])+)"""
SYNOPSES = [each for each in shown(COMMAND) if " [" in re.sub('".*?"', "", each[1])]
COMMANDS = [each for each in shown(COMMAND) if each not in SYNOPSES]
BLOCKS = [(page.stem, smaller(x.content)) for page in PAGES for x in tokens(page) if x.info == "python"]


def brief(value):
    return " ".join(value.split())[:40]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_and_anchors_resolve(page):
    for link in links(page):
        path, _, anchor = link.partition("#")
        target = (page.parent / path).resolve() if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), link


def test_the_readme_links_to_every_page():
    assert {f"docs/{each.name}" for each in ROOT.glob("docs/*.md")} - set(links(ROOT / "README.md")) == set()


@pytest.fixture(scope="module", autouse=True)
def tutorials_task(tmp_path_factory):
    with installed(ROOT / "examples/taskzoo-multiple-choice", tmp_path_factory.mktemp("site")):
        yield


@pytest.fixture
def desk(tmp_path, monkeypatch, pairs_file):
    """The current folder has the bundles and files that the pages name, and the Hub has a bundle for each task."""
    monkeypatch.chdir(tmp_path)
    for name, task in BUNDLES.items():
        shutil.copytree(STORED / task, name)
    for name, text in FILES.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    Path("config.json").write_text(json.dumps({"taskzoo_task": "multiple-choice"}))

    def download(repo_id, **_):
        task = [task for task, each in Host().zoo() if each.hub_id == repo_id][-1]
        return str(tmp_path if task == "multiple-choice" else STORED / task)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)


def is_quick(line):
    read = re.sub(r'".*?"|(-o|--output) \S+', "", line).split()
    paths = [word for word in read if "/" in word or re.search(r"\.[a-z]+$", word)]
    known = all(path.rstrip("/") in {*BUNDLES, *FILES, "reviews", "pairs.csv"} for path in paths)
    return line.startswith(QUICK) and known and not NOT_QUICK.search(line)


@pytest.mark.parametrize(("page", "line"), [each for each in COMMANDS if is_quick(each[1])], ids=brief)
def test_a_quick_command_runs(page, line, desk, command):
    result = command(*shlex.split(line))
    assert result.exit_code == 0 and result.output, result.output


def test_every_command_parses(desk, command, monkeypatch):
    monkeypatch.setattr(click.Command, "invoke", lambda *_: None)
    assert command("train", "ner", "--epoch", 1, "-o", "x").exit_code == 2
    results = {(page, line): command(*shlex.split(line)) for page, line in COMMANDS if not is_quick(line)}
    assert {key: result.stderr for key, result in results.items() if result.exit_code} == {}


def flags_of(words):
    """Of the command that the words begin with, for any task."""
    host, found = Host(), cli
    while isinstance(found, click.Group) and words and words[0].isalpha():
        found = found.get_command(None, words.pop(0))
        assert found
    kind = {"run": "options", "train": "train_options"}.get(found.name)
    own = [name for task in host.names("task") if kind for name in describe(getattr(host.plugin(task).task, kind))]
    flags = {flag for each in found.get_params(click.Context(found)) for flag in (*each.opts, *each.secondary_opts)}
    return flags | {f"--{name.replace('_', '-')}" for name in own}


@pytest.mark.parametrize(("page", "line"), sorted({*SYNOPSES, *shown(COMMAND, "code_inline")}), ids=brief)
def test_a_synopsis_or_a_mention_names_real_flags(page, line):
    assert set(re.findall(r"--[\w-]+", line)) <= flags_of(line.split())


def test_the_scripts_that_are_named_exist():
    assert [each for each in shown(r"python (\S+\.py)") if not (ROOT / each[1]).is_file()] == []


@pytest.fixture(scope="module")
def server():
    tasks = {"minilm": "embedding", "ner": "ner", "chat": "generation"}
    with serving({name: Loaded.of(STORED / task, "cpu", 1, None) for name, task in tasks.items()}) as client:
        yield client


def test_the_requests_shown_with_curl_are_answered(server):
    for _, (path, body) in [(page, shlex.split(line)[::2]) for page, line in shown(r"^curl localhost:8080(.*)")]:
        assert server(path, body.encode()).status == 200


def stand_in(workflow):
    """Takes the same arguments, and does no work."""

    def call(*arguments, **options):
        output = inspect.signature(workflow).bind(*arguments, **options).arguments.get("output")
        return taskzoo.Bundle.open(Path(output)) if workflow.__name__ == "export" else MagicMock()

    return call


@pytest.mark.filterwarnings("ignore::taskzoo.TruncationWarning")
@pytest.mark.parametrize("page", sorted({page for page, _ in BLOCKS} - {"tutorial", "watchers"}))
def test_the_python_blocks_of_a_page_run(page, desk, server, monkeypatch):
    """test_plugin_kit.py runs the two tutorials' code, as their packages."""
    real_load = taskzoo.load

    def load(model=None, **settings):
        return classifier(["SCORE"]).model if model == "reranker/" else real_load(model, **settings)

    names = {name: stand_in(getattr(taskzoo, name)) for name in ("export", "train", "shrink", "push")}
    for name, function in {**names, "load": load}.items():
        monkeypatch.setitem(vars(taskzoo), name, function)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)  # it blocks loopback too
    scope = {"taskzoo": taskzoo, "texts": ["Ola left Oslo.", "It rained."], "__name__": page}
    for code in (code for name, code in BLOCKS if name == page):
        compiled = compile(code.replace("http://localhost:8080", server.url), f"{page}.md", "exec")
        assert all(hasattr(taskzoo, name) for name in re.findall(r"(?<!from )\btaskzoo\.(\w+)", code))
        if not FRAGMENT.search(code):
            exec(compiled, scope)
