"""A problem that a tiny model learns in a second, for the contract suite."""

from pathlib import Path

from taskzoo.testing import QUICKLY, Kit, tiny_checkpoint
from taskzoo.testing.kit import TRIPS, write_jsonl


def make_kit(folder: Path) -> Kit:
    records = [{"question": "Where?", "context": f"{a} {verb} {b} today.", "answer": b} for a, verb, b in TRIPS]
    contexts = ["Ola left Oslo today.", "Zed left Oslo today.", "It rained. " * 30 + "Kim Berg saw Quito today."]
    inputs = [{"question": "Where?", "context": context} for context in contexts]
    data = write_jsonl(folder / "trips.jsonl", records)
    return Kit("qa", tiny_checkpoint(folder / "base", "distilbert"), data, inputs, 0.95, QUICKLY)
