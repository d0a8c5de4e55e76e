import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qs, urlsplit

import huggingface_hub
import numpy as np
import pytest

import taskzoo
from taskzoo.cli import cli
from taskzoo.cli.default_model import with_default_model
from taskzoo.host import Host
from taskzoo.source import find_source

MINILM, E5 = "sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"
ADDS = """
import taskzoo
@taskzoo.hookimpl
def models(task):
    if task == "{task}":
        return [taskzoo.ZooModel("{name}", "acme/house", 5, ("en",), "MIT", "Tests", {supplies})]
"""


@pytest.fixture
def downloads(monkeypatch, embedding_checkpoint):
    """The Hub's cache has the tiny encoder under every id with an owner. Gives the calls that were made."""
    calls = []

    def download(repo_id, allow_patterns, ignore_patterns=None):
        calls.append((repo_id, allow_patterns))
        if "/" not in repo_id:
            raise OSError("404")
        return str(embedding_checkpoint)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return calls


def test_each_task_lists_three_models_and_one_default_without_torch_or_network(edge_command):
    listed = json.loads(edge_command("models", "--json").stdout)
    for task in ("classification", "embedding", "generation", "mlm", "ner", "qa"):
        own = [each for each in listed if each["task"] == task]
        assert len(own) >= 3 and [each["default"] for each in own] == [True] + [False] * (len(own) - 1)
    assert len({each["name"] for each in listed}) == len(listed)


def test_the_table_shows_one_task(command):
    shown = command("models", "--task", "embedding").stdout
    assert all(each in shown for each in ("minilm *", "23M", "50 languages", "Apache-2.0", MINILM))
    assert "bert-ner" not in shown
    assert "No task 'nre'" in command("models", "--task", "nre").stderr


def test_a_short_name_stands_for_its_hub_id_unless_a_folder_has_it(
    downloads, tmp_path, monkeypatch, embedding_checkpoint
):
    monkeypatch.chdir(tmp_path)
    assert find_source("MiniLM").name == downloads[0][0] == MINILM
    shutil.copytree(embedding_checkpoint, "minilm")
    assert find_source("minilm").revision is None and len(downloads) == 1


def test_a_mistyped_name_gets_a_suggestion(downloads):
    with pytest.raises(taskzoo.ModelError, match=r"Did you mean bert-ner\?"):
        taskzoo.load("bert-nre")


def test_a_task_alone_picks_its_default(downloads, command):
    assert taskzoo.load(task="embedding").task == "embedding"
    assert len(json.loads(command("run", "--task", "embedding", "A red kettle.", "tide", "--json").stdout)) == 2
    assert {name for name, _ in downloads} == {MINILM}
    with pytest.raises(taskzoo.ModelError, match="Name a model, or a task"):
        taskzoo.load()


@pytest.mark.parametrize(
    ("line", "default"),
    [
        ("export|--task|mlm|-o|out", True),
        ("export|--task=mlm|mine|-o|out", False),
        ("evaluate|--task|mlm|--data|a.txt", True),
        ("evaluate|--task|mlm|a|b|--data|a.txt", False),
        ("run|--task|mlm|--input|a.txt", True),
        ("run|--task|mlm|--help", True),
        ("run|--task|mlm|two words|more", True),
        ("run|--task|mlm|word", True),
        ("run|--task|mlm|word|--top-k|2", True),
        ("run|--task|mlm|你好|再见", True),
        ("run|--task|mlm|" + "long " * 999, True),
        ("run|--task|mlm|--top-k|2|two words", True),
        ("run|--task|mlm|--top-k|2|owner/model|two words", False),
        ("run|mybundel|--task|mlm|two words", False),
        ("run|mybundel|--task|mlm|--top-k|2|two words", False),
        ("run|mybundel|--task|mlm|--input|a.txt", False),
        ("run|--task|mlm|bert-base-uncased|--top-k|2|two words", False),
        ("run|--task|mlm|roberta", False),
        ("run|--task|mlm|./my model|two words", False),
        ("run|two words", False),
        ("models|--task|mlm", False),
    ],
    ids=lambda value: str(value)[:50],
)
def test_a_model_is_never_taken_for_text(line, default):
    name, *args = line.split("|")
    added = ["distilbert/distilbert-base-uncased"] if default else []
    assert with_default_model(cli.get_command(None, name), args) == added + args


@pytest.mark.parametrize("name", ["e5-small", E5, "house"])
def test_an_entry_supplies_the_prompts_that_the_files_lack(name, downloads, install, embedding_checkpoint):
    code = ADDS.format(task="embedding", name="house", supplies={"prompts": {"query": "query: "}})
    install("acme", "[taskzoo.watchers]\nacme = acme\n", acme=code)
    expected = taskzoo.load(embedding_checkpoint).predict(["query: owls"])
    assert np.allclose(taskzoo.load(name).predict(["owls"], prompt_name="query"), expected)
    assert Host().default_model("embedding") == MINILM


def test_a_short_name_settles_the_task(downloads, install):
    install("acme", "[taskzoo.watchers]\nacme = acme\n", acme=ADDS.format(task="qa", name="house", supplies={}))
    with pytest.raises(taskzoo.ModelError, match="not a model for the task 'qa'"):
        taskzoo.load("house")
    assert taskzoo.load("house", task="embedding").task == taskzoo.load("acme/house").task == "embedding"


def test_a_short_name_with_two_meanings_is_refused(downloads, install, command):
    install("acme", "[taskzoo.watchers]\nacme = acme\n", acme=ADDS.format(task="qa", name="minilm", supplies={}))
    with pytest.raises(taskzoo.ModelError, match=f"both {MINILM} .* and acme/house"):
        taskzoo.load("minilm")
    assert "'minilm' also stands for" in command("plugins", "check", "qa").stdout


def test_a_broken_task_leaves_the_zoo_working(downloads, install, command):
    install("broken", "[taskzoo.tasks]\naaa = raises\n", raises="raise RuntimeError('no luck')")
    result = command("models")
    assert "no luck" in result.stderr and "bert-ner" in result.stdout
    assert find_source("minilm").name == MINILM


def test_python_files_are_fetched_only_when_trusted(downloads):
    assert not find_source("acme/house").trust_remote_code
    with taskzoo.trust_remote_code():
        assert find_source("acme/house").trust_remote_code
    assert ["*.py" in patterns for _, patterns in downloads] == [False, True]


def test_a_models_own_code_runs_only_when_asked_for(embedding_checkpoint, tmp_path, command, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    folder, ran = shutil.copytree(embedding_checkpoint, tmp_path / "custom"), tmp_path / "ran"
    (folder / "own.py").write_text(
        f"import pathlib, transformers\npathlib.Path({str(ran)!r}).touch()\n"
        "class OwnConfig(transformers.BertConfig):\n    model_type = 'own'\n"
        "class OwnModel(transformers.BertModel):\n    config_class = OwnConfig\n"
    )
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": "own", "auto_map": {"AutoConfig": "own.OwnConfig", "AutoModel": "own.OwnModel"}}
    (folder / "config.json").write_text(json.dumps(config))

    refused = command("run", folder, "owls", stdin="y\n")
    assert refused.exit_code == 1 and "--trust-remote-code" in refused.stderr and not ran.exists()
    trusted = command("run", folder, "owls", "--json", "--trust-remote-code")
    assert np.allclose(json.loads(trusted.stdout), taskzoo.load(embedding_checkpoint).predict(["owls"]), atol=1e-6)
    assert ran.exists() and not find_source(folder).trust_remote_code


@pytest.fixture
def hub(monkeypatch):
    """A stand-in for the Hub's search, on loopback. Gives its list of models."""
    listed = [
        {"id": "acme/[b]mini", "pipeline_tag": "feature-extraction", "downloads": 7, "tags": ["custom_code"]},
        {
            "id": MINILM,
            "pipeline_tag": "sentence-similarity",
            "downloads": 5,
            "tags": ["tf", "en", "license:apache-2.0"],
            "safetensors": {"parameters": {"F32": 22713728}, "total": 22713728},
        },
        {"id": "acme/mini-ner", "pipeline_tag": "token-classification", "downloads": 3},
    ]

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            url = urlsplit(self.path)
            query = {name: values[0] for name, values in parse_qs(url.query).items()}
            found = [
                each
                for each in listed
                if query["search"] in each["id"].lower() and query.get("pipeline_tag") in (None, each["pipeline_tag"])
            ]
            self.send_response(200 if url.path == "/api/models" and listed else 403)
            self.end_headers()
            self.wfile.write(json.dumps(found[: int(query["limit"])] if listed else {"error": "No."}).encode())

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield listed
        server.shutdown()


def test_a_search_gives_a_tasks_models_by_downloads(hub, command):
    first, second = json.loads(command("models", "--search", "mini", "--task", "embedding", "--json").stdout)
    assert (first["hub_id"], first["remote_code"], first["name"]) == ("acme/[b]mini", True, None)
    assert (second["name"], second["languages"], second["licence"]) == ("minilm", ["en"], "apache-2.0")
    shown = command("models", "--search", "mini").stdout
    assert all(each in shown for each in ("acme/[b]mini", "has code of its own", "22.7M", "acme/mini-ner"))
    assert (
        len(json.loads(command("models", "--search", "mini", "--task", "embedding", "--limit", 1, "--json").stdout))
        == 1
    )


def test_a_search_says_when_it_finds_nothing_or_fails(hub, command):
    assert "no such model" in command("models", "--search", "zebra").stderr
    assert "needs a word" in command("models", "--search", " ").stderr
    hub.clear()
    result = command("models", "--search", "mini")
    assert result.exit_code == 1 and "403" in result.stderr


@pytest.mark.hub
def test_the_zoos_e5_has_its_prompts():
    model = taskzoo.load("e5-small")
    as_query, as_passage = (model.predict(["when do owls hunt"], prompt_name=name) for name in ("query", "passage"))
    assert not np.allclose(as_query, as_passage, atol=1e-3)
