from kits import QUICKLY, TRIPS
from taskzoo.testing import tiny_checkpoint
from taskzoo.testing.contract import Kit


def kit(folder):
    data = folder / "trips.txt"
    data.write_text("".join(f"{a} {verb} {b}.\n" for a, verb, b in TRIPS))
    inputs = ["Ola left [MASK]slo.", "Zed left <mask>slo.", "[MASK] saw [MASK]", "rain " * 40 + "<mask>"]
    return Kit("mlm", tiny_checkpoint(folder / "base", "roberta", "AutoModelForMaskedLM"), data, inputs, 4.0, QUICKLY)
