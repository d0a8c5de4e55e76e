import json
import shutil
import subprocess
import sys

import pytest

import taskzoo
from taskzoo.host import Host
from taskzoo.testing import tiny_checkpoint

CHOICE = "[taskzoo.tasks]\nchoice = taskzoo_choice\n"
BROKEN = {
    "raises": ("raise RuntimeError('no luck')", "RuntimeError: no luck"),
    "unmarked": ("from taskzoo_choice import *\ndef train(request): ...", "lacks the hooks train"),
    "misspelt": ("from taskzoo_choice import *\n@hookimpl\ndef evalute(request): ...", "evalute"),
    "bad_argument": ("from taskzoo_choice import *\n@hookimpl\ndef train(job): ...", "job"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_plugin_is_reported_and_the_others_work(name, install, command, embedding_checkpoint):
    code, cause = BROKEN[name]
    install("broken", f"[taskzoo.tasks]\naaa = {name}\n", **{name: code})
    errors = {each["name"]: each["error"] for each in json.loads(command("plugins", "list", "--json").stdout)}
    assert cause in errors["aaa"]
    assert errors["embedding"] == errors["onnx"] == errors["onnxruntime"] == ""
    assert taskzoo.load(embedding_checkpoint).task == "embedding"


def test_ctrl_c_during_an_import_is_not_taken_for_a_broken_plugin(install):
    install("slow", "[taskzoo.engines]\nslow = slow\n", slow="raise ImportError('failed') from KeyboardInterrupt()")
    with pytest.raises(KeyboardInterrupt):
        Host().load("engine", "slow")


def test_a_name_clash_names_both_packages(install):
    install("first", CHOICE)
    install("second", CHOICE)
    with pytest.raises(taskzoo.PluginError, match=r"both (first and second|second and first)"):
        Host().plugin("choice")


def test_an_unknown_task_lists_the_installed_ones():
    with pytest.raises(taskzoo.PluginError, match=r"No task 'nre'\. Installed: .*embedding"):
        Host().plugin("nre")


def test_a_watcher_sees_any_task(install, embedding_bundle, pairs_file):
    code = """
import taskzoo
seen = []
@taskzoo.hookimpl(wrapper=True)
def evaluate(request):
    scores = yield
    seen.append(scores.main)
    return scores
"""
    install("watch", "[taskzoo.watchers]\nwatch = watching\n", watching=code)
    taskzoo.evaluate(embedding_bundle, pairs_file)
    assert sys.modules["watching"].seen == ["spearman_cosine"]


def test_help_imports_no_model_library():
    code = "import sys\nfrom taskzoo.cli import cli\ncli(['--help'], standalone_mode=False)\nprint(*sys.modules)"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "export" in result.stdout
    assert not {"numpy", "tokenizers", "onnxruntime", "torch", "transformers"} & set(result.stdout.split())


def test_a_plugin_of_another_shape_trains_exports_and_runs(install, command, tmp_path):
    info = install("taskzoo-choice", CHOICE)
    base = tiny_checkpoint(tmp_path / "base", auto_class="AutoModelForMultipleChoice")
    data = tmp_path / "questions.jsonl"
    examples = [
        {"question": f"Is {n} fine?", "choices": ["no", "yes"][:: (-1) ** n], "answer": 1 - n % 2} for n in range(8)
    ]
    data.write_text("\n".join(map(json.dumps, examples)))
    checkpoint = taskzoo.train(
        "choice", data, tmp_path / "trained", base=base, eval_data=data, epochs=4, learning_rate=1e-3
    )
    assert checkpoint.after.value == 1

    bundle = taskzoo.export(checkpoint, tmp_path / "bundle", data=data)
    assert bundle.manifest.plugin == {"package": "taskzoo-choice", "version": "1.2"}
    assert {"same choice", "accuracy"} <= {each["name"] for each in bundle.manifest.gate["measures"]}
    flags = ["--question", "Is 3 fine?", "--choices", "no", "--choices", "yes", "--temperature", "2", "--json"]
    assert json.loads(command("run", bundle.path, *flags).stdout)[0]["index"] == 1
    lines = command("run", bundle.path, "--input", data).stdout.splitlines()
    assert [json.loads(line)["result"]["index"] for line in lines] == [each["answer"] for each in examples]
    assert command("verify", bundle.path).exit_code == 0
    assert "not one" in command("run", bundle.path, "--input", data, "-o", tmp_path / "out.npy").stderr

    with pytest.raises(taskzoo.ModelError, match=r"not a model for the task 'embedding'\. Use --task choice"):
        taskzoo.load(checkpoint, task="embedding")
    shutil.rmtree(info)
    with pytest.raises(taskzoo.PluginError, match="Install the package taskzoo-choice"):
        taskzoo.load(bundle)
