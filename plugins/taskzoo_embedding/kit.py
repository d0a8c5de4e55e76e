"""A problem that a tiny model learns in a second, for the contract suite."""

from pathlib import Path

from taskzoo.testing import QUICKLY, Kit, tiny_checkpoint
from taskzoo.testing.kit import TRIPS, write_jsonl


def make_kit(folder: Path) -> Kit:
    records = [
        {"sentence1": f"{a} {verb} {b}.", "sentence2": asked, "score": int(asked == verb)}
        for a, verb, b in TRIPS
        for asked in ("left", "saw")
    ]
    inputs = ["Ola left Oslo.", "Zed left Oslo.", "", "Kim Berg saw San Remo."]
    data = write_jsonl(folder / "trips.jsonl", records)
    return Kit("embedding", tiny_checkpoint(folder / "base", "bert"), data, inputs, 0.8, QUICKLY)
