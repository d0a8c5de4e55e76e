import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from click.shell_completion import ShellComplete

from taskzoo.cli import cli


def offered(line):
    *args, start = line.split(" ")
    items = ShellComplete(cli, {}, "taskzoo", "_TASKZOO_COMPLETE").get_completions(args, start)
    return [each.value if each.type == "plain" else each.type for each in items]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("plug", ["plugins"]),
        ("plugins check cl", ["classification"]),
        ("train n", ["ner"]),
        ("train ner --base modern", ["modernbert"]),
        ("train ner --data x", ["file"]),
        ("export bert-", ["bert-ner", "bert-ner-uncased", "bert-mine/"]),
        ("export --task generation distil", ["distilgpt2"]),
        ("export minilm --target onnx-p", ["onnx-portable"]),
        ("run ../", ["dir"]),
        ("models --task q", ["qa"]),
        ("verify b", ["file"]),
    ],
)
def test_what_the_shell_is_offered(line, expected, tmp_path, monkeypatch):
    (tmp_path / "bert-mine").mkdir()
    monkeypatch.chdir(tmp_path)
    assert offered(line) == expected


@pytest.mark.skipif(os.name == "nt" or not shutil.which("bash"), reason="needs bash")
def test_the_script_completes_in_bash():
    script = (
        'eval "$(taskzoo completion bash)"; COMP_WORDS=(taskzoo run e5); COMP_CWORD=2; '
        '_taskzoo_completion taskzoo; echo "${COMPREPLY[@]}"'
    )
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(["bash", "-c", script], env={**os.environ, "PATH": path}, capture_output=True, text=True)
    assert done.stdout.split() == ["e5-small"], done.stderr
