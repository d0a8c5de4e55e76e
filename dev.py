"""Sets up .venv with only Python and pip, then runs one job in it.

python dev.py demo          export MiniLM, run it, and compare it with PyTorch
python dev.py test [ARGS]   the tests; ARGS go to pytest
python dev.py lint          format, lint and types
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
ACTIVATE = r".venv\Scripts\activate" if os.name == "nt" else "source .venv/bin/activate"
TESTED_TORCH = "torch==2.13.0"


def run(module: str, *arguments: str) -> None:
    if status := subprocess.call([PYTHON, "-m", module, *arguments], cwd=ROOT):
        sys.exit(status)


def set_up(job: str) -> None:
    """The demo gets only what it and the README use. Installs again only when pyproject.toml has changed."""
    import tomllib

    project = (ROOT / "pyproject.toml").read_text("utf-8")
    everything = VENV / "installed.toml"
    if job == "demo":
        installed, needs = VENV / "installed-demo.toml", [".[cpu,export,serve]"]
    else:
        installed, needs = everything, [".[all,ray]", *tomllib.loads(project)["dependency-groups"]["dev"]]
    if any(each.is_file() and each.read_text("utf-8") == project for each in (installed, everything)):
        return
    print("Installing into .venv; the first time takes a few minutes.", file=sys.stderr)
    if not PYTHON.exists():
        venv.create(VENV, with_pip=True)
    run("pip", "install", "--quiet", TESTED_TORCH)
    run("pip", "install", "--quiet", "--editable", *needs)
    installed.write_text(project, "utf-8")


def demo() -> None:
    run("taskzoo", "export", "sentence-transformers/all-MiniLM-L6-v2", "-o", "minilm/")
    run("taskzoo", "run", "minilm/", "A man is playing a guitar.", "Someone is making music.", "The bus is late.")
    run("taskzoo", "bench", "minilm/")
    print(f"Next, in {ROOT}:\n\n    {ACTIVATE}\n    taskzoo serve minilm/", file=sys.stderr)


def test(*arguments: str) -> None:
    # Two test processes share the cores, so torch's idle threads must not spin.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    run("pytest", "--numprocesses=2", "--dist=loadfile", *arguments)


def lint() -> None:
    run("ruff", "format", "--check", ".")
    run("ruff", "check", ".")
    run("mypy")


if __name__ == "__main__":
    jobs = {"demo": demo, "test": test, "lint": lint}
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("taskzoo needs Python 3.11 or later.")
    if len(sys.argv) < 2 or sys.argv[1] not in jobs or (sys.argv[2:] and sys.argv[1] != "test"):
        sys.exit(__doc__)
    set_up(sys.argv[1])
    jobs[sys.argv[1]](*sys.argv[2:])
