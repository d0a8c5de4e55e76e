import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub.utils import filter_repo_objects

import taskzoo
from taskzoo.bundle import check_replaceable, file_hash, write_manifest
from taskzoo.cpu import cpu_quota, thread_count


def edit_manifest(folder, **changes):
    path = folder / "taskzoo.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_moved_bundle_runs_without_torch_or_network(embedding_bundle, bundle_copy, edge_command, pairs_file):
    result = edge_command("run", bundle_copy, "red kettle", "--json")
    assert result.returncode == 0, result.stderr
    assert np.array_equal(np.float32(json.loads(result.stdout)), taskzoo.load(embedding_bundle).predict(["red kettle"]))
    assert edge_command("verify", bundle_copy).returncode == 0
    assert edge_command("evaluate", bundle_copy, "--data", pairs_file).returncode == 0
    assert "Broken" not in edge_command("plugins").stdout


def test_a_missing_extra_gives_its_install_command(embedding_checkpoint, edge_command, tmp_path):
    result = edge_command("export", embedding_checkpoint, "-o", tmp_path / "out")
    assert result.returncode == 1
    assert "pip install" in result.stderr
    assert "[export]" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize("name", ["model.onnx", "model.onnx.data", "tokenizer.json", "probes.json"])
def test_a_damaged_or_missing_file_is_named(bundle_copy, name):
    path = bundle_copy / name
    path.write_bytes(path.read_bytes()[:-1] + b"\x07")
    with pytest.raises(taskzoo.BundleError, match=f"{name} is damaged"):
        taskzoo.load(bundle_copy)
    path.unlink()
    with pytest.raises(taskzoo.BundleError, match=f"Cannot read .*{name}"):
        taskzoo.load(bundle_copy)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 2}, "format 2.*Upgrade taskzoo"),
        ({"format_version": "1"}, "'format_version' is missing or not valid"),
        ({"axis": "sideways"}, "'axis' or its 'max_length' is not valid"),
        ({"files": []}, "'files' is missing or not valid"),
        ({"source": {"name": "x"}}, "'source' is missing or not valid"),
        ({"max_length": 7}, "changed after the export"),
    ],
)
def test_a_bad_manifest_is_refused(bundle_copy, changes, message):
    edit_manifest(bundle_copy, **changes)
    with pytest.raises(taskzoo.BundleError, match=message):
        taskzoo.load(bundle_copy)


def test_verify_fails_when_the_answers_differ(bundle_copy, command):
    assert json.loads(command("verify", bundle_copy, "--json").stdout)["passed"]
    manifest = taskzoo.Bundle.open(bundle_copy).manifest
    path = bundle_copy / "probes.json"
    probes = json.loads(path.read_text())
    path.write_text(json.dumps(probes | {"observations": probes["observations"][::-1]}))
    write_manifest(bundle_copy, replace(manifest, files=manifest.files | {path.name: file_hash(path)}))
    result = command("verify", bundle_copy)
    assert result.exit_code == 1
    assert "does not give its recorded answers" in result.stderr


def test_a_bundle_holds_no_path_of_the_exporting_machine(embedding_bundle):
    for path in embedding_bundle.iterdir():
        for place in (str(Path(taskzoo.__file__).parent), "site-packages", str(embedding_bundle.parent)):
            assert place.encode() not in path.read_bytes(), path.name


def test_wrong_names_are_clear_errors(embedding_bundle, tmp_path, command):
    for arguments, message in [
        ([tmp_path / "nowhere"], "There is no folder"),
        (["a sentence in the model's place " * 20], "Cannot look into"),
        ([tmp_path], "is not a model"),
        ([embedding_bundle / "model.onnx"], "is a file"),
        ([embedding_bundle, "--task", "ner"], "bundle for the task 'embedding', not 'ner'"),
        ([embedding_bundle, "--device", "cuda"], "CPU only"),
        ([embedding_bundle, "--max-length", "65"], "limit of 64"),
    ]:
        result = command("run", *arguments, "text")
        assert result.exit_code == 1
        assert message in result.stderr


def test_a_hub_id_that_cannot_be_had_is_a_clear_error(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(taskzoo.ModelError, match="'example/absent' is not a folder here"):
        taskzoo.load("example/absent")


def test_a_pushed_bundle_loads_by_its_hub_id(embedding_bundle, tmp_path, monkeypatch):
    def download(repo_id, **patterns):
        for name in filter_repo_objects([path.name for path in embedding_bundle.iterdir()], **patterns):
            if not (tmp_path / name).exists():
                (tmp_path / name).symlink_to(embedding_bundle / name)
        return tmp_path

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert np.array_equal(taskzoo.load("me/bundle").predict(["a"]), taskzoo.load(embedding_bundle).predict(["a"]))


def test_many_threads_get_their_own_answers(embedding_bundle):
    model = taskzoo.load(embedding_bundle, threads=2)
    texts = taskzoo.gate_texts()[:96]
    with taskzoo.counting():
        expected = model.predict(texts)

    def call(first):
        with taskzoo.counting():
            return model.predict(texts[first : first + 1 + first % 5])

    with ThreadPoolExecutor(32) as pool:
        for first, vectors in enumerate(pool.map(call, range(90))):
            np.testing.assert_allclose(vectors, expected[first : first + len(vectors)], atol=1e-6)


def test_a_loaded_model_outlives_its_folder(bundle_copy):
    model = taskzoo.load(bundle_copy, threads=2)
    alone = model.predict(["a"])
    shutil.rmtree(bundle_copy)
    np.testing.assert_allclose(model.predict(["a", "b c", "d e f"])[:1], alone, atol=1e-6)


def test_only_a_bundle_is_replaced(bundle_copy, embedding_checkpoint):
    check_replaceable(bundle_copy)
    (bundle_copy / "notes.txt").write_text("mine")
    for destination in (bundle_copy, embedding_checkpoint, bundle_copy / "notes.txt", Path.cwd()):
        with pytest.raises(taskzoo.OutputError):
            taskzoo.export(embedding_checkpoint, destination)
    assert (bundle_copy / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, np.inf),
        ("0::/a/b", {"a/cpu.max": "150000 100000", "a/b/cpu.max": "400000 100000"}, 1.5),
        ("3:cpu,cpuacct:/x", {"cpu,cpuacct/cpu.cfs_quota_us": "300000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, 3),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, np.inf),
    ],
)
def test_the_cpu_quota_is_read_from_either_cgroup_version(tmp_path, membership, files, cores):
    for name, content in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert cpu_quota(tmp_path, tmp_path / "membership") == cores


@pytest.mark.parametrize(("quota", "threads"), [(2.5, 2), (0.5, 1), (np.inf, 64)])
def test_threads_follow_quota_and_affinity(monkeypatch, quota, threads):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: set(range(64)), raising=False)
    monkeypatch.setattr("taskzoo.cpu.cpu_quota", lambda: quota)
    assert thread_count() == threads
