"""Writes a new plugin's package from the files in template/."""

import re
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from string import Template

from taskzoo.errors import InputError
from taskzoo.hooks import API_VERSION
from taskzoo.host import Host, package_of
from taskzoo.publish import check_vacant, publish, staging

_NAME = re.compile(r"[a-z][a-z0-9]*([-_][a-z0-9]+)*")
_LONGEST_NAME = 40


def write_package(name: str, parent: Path) -> Path:
    """Make `parent`/taskzoo-NAME, an installable package with a working task of that name."""
    if not _NAME.fullmatch(name) or len(name) > _LONGEST_NAME:
        raise InputError(
            f"{name[:60]!r} cannot name a task. Use up to {_LONGEST_NAME} lower-case letters and digits, "
            "in words joined by '-' or '_', such as text-quality."
        )
    package, module = f"taskzoo-{name}", f"taskzoo_{name.replace('-', '_')}"
    destination = parent / package
    check_vacant(destination)
    if taken := [entry for entry in Host().entries("task") if entry.name == name]:
        raise InputError(f"The package {package_of(taken[0])[0]} already has a task '{name}'. Choose another name.")
    if find_spec(module):
        raise InputError(f"A module {module} is already installed, and the new one would clash. Choose another name.")
    places = {
        "pyproject.toml": "pyproject.toml",
        "README.md": "README.md",
        "plugin.py": f"{module}/__init__.py",
        "sample.csv": f"{module}/sample.csv",
        "test_contract.py": "tests/test_contract.py",
    }
    with staging(destination) as scratch:
        for template, place in places.items():
            text = Template(files("taskzoo").joinpath("template", f"{template}.tmpl").read_text("utf-8"))
            path = scratch / package / place
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text.substitute(name=name, package=package, module=module, api=API_VERSION), "utf-8")
        publish(scratch / package, destination, check_vacant)
    return destination
