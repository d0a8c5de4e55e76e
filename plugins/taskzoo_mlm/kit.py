"""A problem that a tiny model learns in a second, for the contract suite."""

from pathlib import Path

from taskzoo.testing import QUICKLY, Kit, tiny_checkpoint
from taskzoo.testing.kit import TRIPS


def make_kit(folder: Path) -> Kit:
    data = folder / "trips.txt"
    data.write_text("".join(f"{a} {verb} {b}.\n" for a, verb, b in TRIPS))
    inputs = ["Ola left [MASK]slo.", "Zed left <mask>slo.", "[MASK] saw [MASK]", "rain " * 40 + "<mask>"]
    return Kit("mlm", tiny_checkpoint(folder / "base", "roberta", "AutoModelForMaskedLM"), data, inputs, 4.0, QUICKLY)
