"""A problem that a tiny model learns in a second, for the contract suite."""

from pathlib import Path

from taskzoo.testing import QUICKLY, Kit, tiny_checkpoint
from taskzoo.testing.kit import TRIPS


def make_kit(folder: Path) -> Kit:
    data = folder / "trips.csv"
    data.write_text("text,label\n" + "".join(f"{a} {verb} {b}.,{b}\n" for a, verb, b in TRIPS))
    inputs = ["Ola left Oslo.", "Zed left Oslo.", ["Where?", "Ola saw Quito."], "", "Kim Berg saw San Remo."]
    return Kit("classification", tiny_checkpoint(folder / "base", "mpnet"), data, inputs, 0.95, QUICKLY)
