"""Bundles on disk: the manifest, and the checks of a folder against it."""

import hashlib
import json
import math
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from mmap import ACCESS_READ, mmap
from pathlib import Path
from stat import S_ISREG
from typing import Any, Self, get_args

from taskzoo.errors import BundleError, ModelError, OutputError
from taskzoo.publish import check_not_current, unwritable
from taskzoo.rows import Axis
from taskzoo.untrusted import fits, stays_inside

FORMAT_VERSION = 1
MANIFEST = "taskzoo.json"
GRAPH = "model.onnx"
WEIGHTS = "model.onnx.data"
LAYOUT = "layout.json"
"""A GPU target's tensors and limits, so that its runner needs no ONNX library."""
TOKENIZER = "tokenizer.json"
PROBES = "probes.json"
CARD = "README.md"

_MANIFEST_FORM = {
    **dict.fromkeys(("task", "target", "engine", "precision", "axis"), str),
    "plugin": {"package": str, "version": str},
    "source": {"name": str, "revision": str | None, "model": str},
    "max_length": int,
    "settings": dict,
    "libraries": {str: str},
    "gate": dict,
    "files": {str: str},
}
_PROBES_FORM = {"inputs": list, "observations": list, "tolerance": float}
_MAPPED_BYTES = 1 << 20
_REMEDY = "Copy or export the bundle again."


@dataclass(frozen=True)
class Manifest:
    format_version: int
    task: str
    plugin: dict[str, str]
    """`package` and `version`."""
    source: dict[str, Any]
    """`name`, `revision`, and `model`: how to find it again."""
    target: str
    engine: str
    precision: str
    axis: Axis
    max_length: int
    settings: dict[str, Any]
    libraries: dict[str, str]
    gate: dict[str, Any]
    files: dict[str, str]
    """Name to SHA-256."""

    @property
    def device(self) -> str:
        """The one that it is made for, and on which it runs unless another is named."""
        return "cuda" if "engine_checked_on" in self.gate else "cpu"


@dataclass(frozen=True)
class Probes:
    inputs: list[Any]
    observations: list[Any]
    """What the inputs gave at export."""
    tolerance: float
    """How far another machine's numbers may be from those."""


@dataclass(frozen=True)
class Bundle:
    path: Path
    manifest: Manifest

    def __fspath__(self) -> str:
        return str(self.path)

    @classmethod
    def open(cls, path: Path) -> Self:
        """Read a bundle's manifest and check every file against it.

        A listed file may be a link, as in the Hub's cache: with the right hash, it holds what its author had.
        """
        manifest = read_manifest(path)
        read_by_name = [TOKENIZER, PROBES, *(name for name in (GRAPH, WEIGHTS, LAYOUT) if (path / name).exists())]
        if unlisted := [name for name in read_by_name if name not in manifest.files]:
            raise damaged(path / MANIFEST, f"it does not list {unlisted[0]}")
        for name, expected in manifest.files.items():
            if name == CARD:  # which is for people, who may edit it
                continue
            try:
                actual = _listed_hash(path / name)
            except OSError as error:
                raise BundleError(f"Cannot read {path / name}: {error.strerror}. {_REMEDY}") from error
            if actual != expected:
                raise damaged(path / name, "its hash is not the manifest's")
        return cls(path, manifest)

    @property
    def size_bytes(self) -> int:
        return sum((self.path / name).stat().st_size for name in self.manifest.files if name != CARD)

    def probes(self) -> Probes:
        content = read_json(self.path / PROBES, _PROBES_FORM)
        probes = Probes(**{name: content[name] for name in _PROBES_FORM})
        if not (0 < len(probes.inputs) == len(probes.observations) and 0 < probes.tolerance < math.inf):
            raise damaged(self.path / PROBES, "it needs some inputs, an answer for each, and a tolerance")
        return probes


def is_bundle(path: Path) -> bool:
    try:
        return (path / MANIFEST).is_file()
    except OSError as error:
        raise ModelError(f"Cannot look into {path}: {error.strerror}. Name a model that you may read.") from error


def damaged(path: Path, fault: str) -> BundleError:
    return BundleError(f"{path} is damaged: {fault}. {_REMEDY}")


def read_json(path: Path, form: dict[str, Any]) -> dict[str, Any]:
    """The object in one of a bundle's files, which must have these fields; see `fits`."""
    try:
        content: dict[str, Any] = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise BundleError(f"{path} cannot be read ({error}). {_REMEDY}") from error
    _check_fields(path, content, form)
    return content


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not is_bundle(folder):
        raise BundleError(f"{folder} is not a bundle: it has no {MANIFEST}. Make one with `taskzoo export`.")
    content = read_json(path, {"format_version": int})
    if (version := content["format_version"]) > FORMAT_VERSION:
        raise BundleError(
            f"{folder} has bundle format {version}, and this taskzoo reads up to {FORMAT_VERSION}. Upgrade taskzoo."
        )
    _check_fields(path, content, _MANIFEST_FORM)
    checksum = content.pop("checksum", None)
    if content["axis"] not in get_args(Axis) or content["max_length"] < 1:
        raise damaged(path, "its 'axis' or its 'max_length' is not valid")
    if outside := [name for name in content["files"] if not stays_inside(name)]:
        raise damaged(path, f"it lists {outside[0]!r}, which is outside the bundle")
    if checksum != json_hash(content):
        raise damaged(path, "it was changed after the export")
    return Manifest(**{each.name: content[each.name] for each in fields(Manifest)})


def files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if not path.is_dir())


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_manifest(folder: Path, manifest: Manifest) -> None:
    content = asdict(manifest)
    (folder / MANIFEST).write_text(json.dumps({**content, "checksum": json_hash(content)}, indent=1), "utf-8")


def check_replaceable(destination: Path) -> None:
    """Only an empty folder, or a bundle with nothing else in it, is ever replaced."""
    check_not_current(destination)
    try:
        if destination.exists() and not destination.is_dir():
            raise OutputError(f"{destination} is a file. Name a folder for the bundle.")
        others = _unlisted(destination)
    except OSError as error:
        raise unwritable(destination, error) from error
    if others:
        raise OutputError(
            f"{destination} holds files that are not part of a bundle ({', '.join(others[:3])}), "
            "so it is not replaced. Choose another path, or move them away."
        )


def json_hash(content: Any) -> str:
    """In a manifest it shows damage to the settings, which change answers as surely as the weights do."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _listed_hash(path: Path) -> str | None:
    """None for a pipe or a device, which might never end."""
    status = path.stat()
    if not S_ISREG(status.st_mode):
        return None
    if status.st_size < _MAPPED_BYTES:
        return file_hash(path)
    # In one call, which needs no GIL, so that imports go on meanwhile.
    with path.open("rb") as file, mmap(file.fileno(), 0, access=ACCESS_READ) as content:
        return hashlib.sha256(content).hexdigest()


def _check_fields(path: Path, content: Any, form: dict[str, Any]) -> None:
    if wrong := [name for name, each in form.items() if not fits(content, {name: each})]:
        raise damaged(path, f"'{wrong[0]}' is missing or not valid")


def _unlisted(folder: Path) -> list[str]:
    """What a folder holds besides a bundle, which may be damaged or of a later format."""
    listed = set()
    if (folder / MANIFEST).is_file():
        with suppress(BundleError):
            listed = {MANIFEST, *filter(stays_inside, read_json(folder / MANIFEST, {"files": dict})["files"])}
    # Only the bundle's own subfolders are entered, so a wrong path to a large tree is refused at once.
    folders = {folder, *(folder / parent for name in listed for parent in Path(name).parents)}
    found = (path for each in folders if each.is_dir() for path in each.iterdir())
    names = (path.relative_to(folder).as_posix() for path in found if not (path in folders and path.is_dir()))
    return sorted(name for name in names if name not in listed)
