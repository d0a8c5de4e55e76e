"""A problem that a tiny model learns in a second, for the contract suite."""

from pathlib import Path

from taskzoo.testing import QUICKLY, Kit, tiny_checkpoint
from taskzoo.testing.kit import TRIPS


def make_kit(folder: Path) -> Kit:
    def tagged(name: str, kind: str) -> str:
        return "".join(f"{word}\t{'I' if at else 'B'}-{kind}\n" for at, word in enumerate(name.split()))

    data = folder / "trips.conll"
    data.write_text("\n".join(f"{tagged(a, 'PER')}{verb}\tO\n{tagged(b, 'LOC')}.\tO\n" for a, verb, b in TRIPS))
    inputs = ["Ola left Oslo.", "Zed left Oslo.", "", ["Kim", "Berg", "saw", "Quito"], "Ola saw San Remo. " * 20]
    return Kit("ner", tiny_checkpoint(folder / "base", "bert"), data, inputs, 0.95, QUICKLY)
