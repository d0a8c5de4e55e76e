"""Bundles on disk: the manifest, its checks, and the model card."""

import hashlib
import json
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Self, get_args, get_origin

from taskzoo.errors import BundleError, OutputError
from taskzoo.publish import check_not_current
from taskzoo.rows import Axis

FORMAT_VERSION = 1
MANIFEST = "taskzoo.json"
TOKENIZER = "tokenizer.json"
PROBES = "probes.json"
CARD = "README.md"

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
        """Read a bundle's manifest and check every file against it."""
        manifest = _read_manifest(path)
        for name, expected in manifest.files.items():
            # The card is for people, who may edit it.
            if name == CARD:
                continue
            try:
                actual = file_hash(path / name)
            except OSError as error:
                raise BundleError(f"Cannot read {path / name}: {error.strerror}. {_REMEDY}") from error
            if actual != expected:
                raise BundleError(f"{path / name} is damaged: its hash is not the manifest's. {_REMEDY}")
        return cls(path, manifest)

    @property
    def size_bytes(self) -> int:
        return sum((self.path / name).stat().st_size for name in self.manifest.files if name != CARD)

    @property
    def made_for_gpu(self) -> bool:
        return "engine_checked_on" in self.manifest.gate

    def probes(self) -> Probes:
        return Probes(**json.loads((self.path / PROBES).read_bytes()))


def is_bundle(path: Path) -> bool:
    return (path / MANIFEST).is_file()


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
    if not destination.exists():
        return
    if not destination.is_dir():
        raise OutputError(f"{destination} is a file. Name a folder for the bundle.")
    try:
        listed = {MANIFEST, *json.loads((destination / MANIFEST).read_bytes())["files"]}
    except (OSError, ValueError, KeyError, TypeError):
        listed = set()
    # Only the bundle's own subfolders are entered, so a wrong path to a large tree is refused at once.
    folders = {destination, *(destination / parent for name in listed for parent in Path(name).parents)}
    found = (path for folder in folders if folder.is_dir() for path in folder.iterdir())
    names = (path.relative_to(destination).as_posix() for path in found if not (path in folders and path.is_dir()))
    if others := sorted(name for name in names if name not in listed):
        raise OutputError(
            f"{destination} holds files that are not part of a bundle ({', '.join(others[:3])}), "
            "so it is not replaced. Choose another path, or move them away."
        )


def model_card(manifest: Manifest) -> str:
    measures = "\n".join(
        f"| {each['name']} | {each['value']:.4g} | {each['limit']:.4g} |" for each in manifest.gate["measures"]
    )
    lineage = "".join(f"\n{line}\n" for line in lineage_lines(manifest))
    return f"""# {manifest.source["name"]}, exported by taskzoo

Task: {manifest.task}. Target: {manifest.target}. Precision: {manifest.precision}. Limit: {manifest.max_length} tokens.
The source model's licence, intended use and limits apply.

    taskzoo verify PATH
    taskzoo run PATH --input FILE

Agreement with the source in {manifest.gate["reference"]}, on {manifest.gate["samples"]} inputs:

| Measure | Value | Limit |
|---|---|---|
{measures}
{lineage}{engine_note(manifest)}"""


def lineage_lines(manifest: Manifest) -> list[str]:
    """For the export of a shrunk checkpoint, the whole loss from the original."""
    from taskzoo.lineage import whole_loss_lines  # which loads models, and so needs this module

    return whole_loss_lines(manifest.gate["original"]) if "original" in manifest.gate else []


def engine_note(manifest: Manifest) -> str:
    """For a bundle that is made for a GPU, whether its engine has run. Otherwise empty."""
    if "engine_checked_on" not in manifest.gate:
        return ""
    if checked_on := manifest.gate["engine_checked_on"]:
        return f"\nThe gate ran on the engine itself: {checked_on}.\n"
    return (
        "\nThe engine is unchecked: the gate ran the same graph on a CPU. On the GPU that will serve it, run "
        "`taskzoo verify PATH --device cuda`. Loading it there makes the same check.\n"
    )


def json_hash(content: Any) -> str:
    """In a manifest it shows damage to the settings, which change answers as surely as the weights do."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.is_file():
        raise BundleError(f"{folder} is not a bundle: it has no {MANIFEST}. Make one with `taskzoo export`.")
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise BundleError(f"{path} cannot be read ({error}). {_REMEDY}") from error
    version = content.get("format_version") if isinstance(content, dict) else None
    if not isinstance(version, int):
        raise BundleError(f"{path} has no format version. {_REMEDY}")
    if version > FORMAT_VERSION:
        raise BundleError(
            f"{folder} has bundle format {version}, and this taskzoo reads up to {FORMAT_VERSION}. Upgrade taskzoo."
        )
    checksum = content.pop("checksum", None)
    for each in fields(Manifest):
        value, kind = content.get(each.name), get_origin(each.type) or each.type
        if not (isinstance(value, kind) if isinstance(kind, type) else value in get_args(each.type)):
            raise BundleError(f"{path} is damaged: '{each.name}' is missing or not valid. {_REMEDY}")
    if outside := [name for name in content["files"] if Path(name).anchor or ".." in Path(name).parts]:
        raise BundleError(f"{path} lists '{outside[0]}', which is outside the bundle. {_REMEDY}")
    if checksum != json_hash(content):
        raise BundleError(f"{path} was changed after the export. {_REMEDY}")
    return Manifest(**{each.name: content[each.name] for each in fields(Manifest)})
