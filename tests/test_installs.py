"""Installs taskzoo as users do, outside the checkout, and has each extra do its job: `python dev.py test -m install`.

uv installs, so its variables apply: `UV_TORCH_BACKEND=cpu` saves gigabytes. The git URL names HEAD, so commit first.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from uv import find_uv_bin

pytestmark = pytest.mark.install

ROOT = Path(__file__).parent.parent
STORED = ROOT / "tests/stored"
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["optional-dependencies"]
UV = find_uv_bin()

SERVE = """
import json, re, subprocess, sys, time, urllib.request
argv = [sys.executable, "-m", "taskzoo", "serve", sys.argv[1], "--port", "0"]
with subprocess.Popen(argv, stderr=subprocess.STDOUT, stdout=subprocess.PIPE, text=True) as server:
    try:
        url = next(found[0] for line in server.stdout if (found := re.search(r"http://127.0.0.1:\\d+", line)))
        fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
        for _ in range(600):
            try:
                fetch(url + "/ready")
                break
            except OSError:
                time.sleep(0.2)
        body = json.dumps({"model": "embedding", "input": ["tide"]}).encode()
        request = urllib.request.Request(url + "/v1/embeddings", body, {"Content-Type": "application/json"})
        assert len(json.load(fetch(request))["data"][0]["embedding"]) == 16
        assert b"<html" in fetch(url).read().lower() and b"# TYPE" in fetch(url + "/metrics").read()
    finally:
        server.terminate()
"""


def call(*argv, **settings):
    return subprocess.run(list(map(str, argv)), capture_output=True, text=True, **settings)


def succeed(*argv, **settings):
    done = call(*argv, **settings)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


class Environment:
    """Always at one path, so that Python compiles each library once for all of the tests."""

    def __init__(self, root, folder, compiled):
        self.folder, self.venv = folder, root / "venv"
        self._scripts = self.venv / ("Scripts" if os.name == "nt" else "bin")
        variables = {**os.environ, "VIRTUAL_ENV": str(self.venv), "PYTHONPYCACHEPREFIX": str(compiled)}
        for name in ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE"):
            variables.pop(name, None)
        self._settings = {"cwd": folder, "env": variables}
        self.uv("venv", "--clear", "--python", sys.executable, self.venv)

    def uv(self, *arguments):
        return succeed(UV, "--quiet", *arguments, **self._settings)

    def install(self, url, extras):
        self.uv("pip", "install", f"taskzoo[{extras}] @ {url}" if extras else url)

    def python(self, code, *arguments):
        return succeed(self._scripts / "python", "-c", code, *arguments, **self._settings)

    def taskzoo(self, *arguments):
        return succeed(self._scripts / "taskzoo", *arguments, **self._settings)

    def refusal(self, *arguments):
        done = call(self._scripts / "taskzoo", *arguments, **self._settings)
        assert done.returncode == 1 and "Traceback" not in done.stderr, done.stderr
        return done.stderr

    def write(self, name, text):
        (self.folder / name).write_text(text, "utf-8")
        return name

    def files(self):
        """The hash of each file that taskzoo installed, its metadata and entry points among them."""
        (record,) = self.venv.rglob("taskzoo-*.dist-info/RECORD")
        return {line for line in record.read_text().splitlines() if not re.search(r"direct_url|uv_\w+\.json", line)}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("installs")


@pytest.fixture(scope="module")
def urls(root):
    commit = succeed("git", "rev-parse", "HEAD", cwd=ROOT).strip()
    succeed("git", "clone", "--quiet", ROOT, root / "clone")
    succeed(UV, "build", "--out-dir", root / "dist", root / "clone")  # through the source archive
    (wheel,) = (root / "dist").glob("*.whl")
    return {"wheel": wheel.as_uri(), "git": f"git+{(root / 'clone').as_uri()}@{commit}"}


@pytest.fixture
def fresh(root, tmp_path, cache):
    environment = Environment(root, tmp_path, cache.mkdir("compiled"))
    yield environment
    shutil.rmtree(environment.venv)


def trips(fresh):
    return fresh.write("trips.csv", "text,label\n" + "Ola left Oslo.,yes\nZed saw rain.,no\n" * 4)


def cpu_job(fresh, checkpoint=None):
    for task in ("classification", "embedding", "generation", "mlm", "ner", "qa"):
        fresh.taskzoo("verify", STORED / task)
    assert fresh.taskzoo("run", STORED / "generation", "Hi", "--chat", "--max-new-tokens", 2)
    fresh.taskzoo("run", STORED / "ner", "--input", trips(fresh), "-o", "tagged")
    assert (fresh.folder / "tagged/trips.csv").read_text().startswith("text,label,result,")
    assert "accuracy" in fresh.taskzoo("evaluate", STORED / "classification", "--data", trips(fresh))


def parquet_job(fresh, checkpoint=None):
    fresh.taskzoo("run", STORED / "embedding", "--input", trips(fresh), "-o", "first", "--output-format", "parquet")
    fresh.taskzoo("run", STORED / "ner", "--input", "first", "-o", "second", "--result-column", "entities")
    assert len(fresh.taskzoo("run", STORED / "ner", "--input", "second").splitlines()) == 8


def xlsx_job(fresh, checkpoint=None):
    fresh.python(
        "import openpyxl; b = openpyxl.Workbook(); b.active['A1'], b.active['A2'] = 'text', 'Ola'; b.save('a.xlsx')"
    )
    assert json.loads(fresh.taskzoo("run", STORED / "ner", "--input", "a.xlsx"))["input"] == "Ola"


def metrics_job(fresh, checkpoint=None):
    data = fresh.write("pairs.jsonl", '{"prompt": "Ola left", "completion": " Oslo"}\n')
    assert "rouge_l" in fresh.taskzoo("evaluate", STORED / "generation", "--data", data)
    assert "accuracy" in fresh.taskzoo("evaluate", STORED / "embedding", "--data", trips(fresh))


def serve_job(fresh, checkpoint=None):
    fresh.python(SERVE, STORED / "embedding")


def ray_job(fresh, checkpoint=None):
    report = fresh.taskzoo("run", STORED / "ner", "--input", trips(fresh), "-o", "on-ray", "--ray", "--json")
    assert json.loads(report)["rows"] == 8


def export_job(fresh, checkpoint):
    fresh.taskzoo("export", checkpoint, "-o", "bundle", "--precision", "int8")
    fresh.taskzoo("verify", "bundle")


def train_job(fresh, checkpoint, *flags):
    data = fresh.write("pairs.csv", "sentence1,sentence2,score\n" + "Ola left,Ola went,5\nZed saw,rain,0\n" * 4)
    fresh.taskzoo("train", "embedding", "--base", checkpoint, "--data", data, "-o", "trained", "--max-steps", 2, *flags)
    assert (fresh.folder / "trained/model.safetensors").is_file()


def decoder_job(fresh, checkpoint):
    """Adapters and a cache take other parts of the libraries than an encoder does."""
    from taskzoo.testing import tiny_decoder

    base, data = tiny_decoder(fresh.folder / "decoder"), fresh.write("trips.txt", "Ola left Oslo.\n" * 8)
    fresh.taskzoo("train", "generation", "--base", base, "--data", data, "-o", "tuned", "--lora-rank", 2)
    fresh.taskzoo("export", "tuned", "-o", "writer", "--precision", "fp32")


def tensorboard_job(fresh, checkpoint):
    train_job(fresh, checkpoint, "--tensorboard")
    assert list((fresh.folder / "trained").rglob("events.out.tfevents.*"))


def mteb_job(fresh, checkpoint=None):
    code = "import sys, taskzoo; print(taskzoo.load(sys.argv[1]).for_mteb().mteb_model_meta.embed_dim)"
    assert fresh.python(code, STORED / "embedding").strip() == "16"


def tensorrt_job(fresh, checkpoint):
    fresh.taskzoo("export", checkpoint, "-o", "engine", "--target", "tensorrt", "--precision", "fp32")
    assert json.loads((fresh.folder / "engine/taskzoo.json").read_text())["target"] == "tensorrt"


# Only the extras that a job is documented to need, so that no other covers for a missing library.
JOBS = {
    "cpu": cpu_job,
    "cpu,parquet": parquet_job,
    "cpu,xlsx": xlsx_job,
    "cpu,metrics": metrics_job,
    "cpu,serve": serve_job,
    "cpu,ray": ray_job,
    "cpu,export": export_job,
    "train": train_job,
    "train,tensorboard": tensorboard_job,
    "cpu,mteb": mteb_job,
    "cpu,export,tensorrt-rtx": tensorrt_job,
}
LIGHT_JOBS = (cpu_job, parquet_job, xlsx_job, metrics_job, serve_job)


@pytest.mark.parametrize("extras", JOBS)
def test_each_extra_does_its_job(extras, urls, fresh, request):
    fresh.install(urls["wheel"], extras)
    heavy = "export" in extras or "train" in extras
    JOBS[extras](fresh, request.getfixturevalue("embedding_checkpoint") if heavy else None)


def test_a_git_url_installs_the_same_as_the_wheel(urls, fresh):
    fresh.install(urls["wheel"], "")
    from_wheel = fresh.files()
    fresh.uv("pip", "uninstall", "taskzoo")
    fresh.install(urls["git"], "all,ray")
    assert fresh.files() == from_wheel and len(from_wheel) > 100
    fresh.uv("pip", "check")
    for job in (cpu_job, serve_job):
        job(fresh)


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_a_missing_extra_gives_a_command_that_works(origin, urls, fresh):
    fresh.install(urls[origin], "")
    assert "failed" not in fresh.taskzoo("plugins", "list") + fresh.taskzoo("--help")
    command = fresh.refusal("run", STORED / "ner", "Ola").strip().partition("extra: uv ")[2]
    fresh.uv(*shlex.split(command))
    assert fresh.taskzoo("run", STORED / "ner", "Ola")

    (fresh.folder / "checkpoint").mkdir()
    fresh.write("checkpoint/config.json", '{"model_type": "bert", "architectures": ["BertModel"]}')
    bundle, data = STORED / "embedding", trips(fresh)
    for extra, arguments in [
        ("export", ("export", "checkpoint", "-o", "bundle")),
        ("export", ("run", "checkpoint", "Ola")),
        ("train", ("train", "classification", "--base", "checkpoint", "--data", data, "-o", "trained")),
        ("serve", ("serve", bundle, "--port", 0)),
        ("ray", ("run", bundle, "--input", data, "-o", "out", "--ray")),
        ("parquet", ("run", bundle, "--input", fresh.write("a.parquet", ""))),
        ("xlsx", ("run", bundle, "--input", fresh.write("a.xlsx", ""))),
        ("metrics", ("evaluate", bundle, "--data", data)),
    ]:
        assert command.replace("[cpu]", f"[{extra}]") in fresh.refusal(*arguments)


@pytest.mark.parametrize("extras", ["cpu,metrics,parquet,serve,xlsx", "cpu,export,train"])
def test_the_lowest_allowed_versions_work(extras, urls, root, fresh, request):
    """Apart, since transformers and datasets would raise the versions of what the base needs."""
    chosen = (f"--extra={name}" for name in extras.split(","))
    fresh.uv("pip", "install", "--resolution=lowest-direct", "-r", root / "clone/pyproject.toml", *chosen)
    fresh.uv("pip", "install", "--no-deps", urls["wheel"])
    print(fresh.uv("pip", "freeze"))
    heavy = "export" in extras
    for job in (export_job, train_job, decoder_job) if heavy else LIGHT_JOBS:
        job(fresh, request.getfixturevalue("embedding_checkpoint") if heavy else None)


def resolve(platform, python, extras, *flags):
    chosen = (f"--extra={name}" for name in extras)
    target = (f"--python-platform={platform}", f"--python-version={python}")
    # ONNX Runtime's wheels for macOS start at 14.
    variables = {**os.environ, "MACOSX_DEPLOYMENT_TARGET": "14.0"}
    return succeed(UV, "pip", "compile", ROOT / "pyproject.toml", *target, *chosen, *flags, env=variables)


@pytest.mark.parametrize("python", ["3.11", "3.13"])
@pytest.mark.parametrize("platform", ["aarch64-manylinux_2_28", "aarch64-apple-darwin", "x86_64-pc-windows-msvc"])
def test_an_edge_install_needs_no_compiler(platform, python):
    assert "onnxruntime==" in resolve(platform, python, ["cpu", "serve"], "--only-binary=:all:")


@pytest.mark.parametrize("extra", ["gpu", "tensorrt"])
def test_the_extras_for_a_gpu_resolve(extra):
    resolved = resolve("x86_64-manylinux_2_34", "3.11", [extra, "serve"])
    assert "cuda-bindings==" in resolved and "\nonnxruntime==" not in resolved


def test_every_extra_is_tested():
    assert {name for extras in JOBS for name in extras.split(",")} | {"all", "gpu", "tensorrt"} == EXTRAS.keys()
