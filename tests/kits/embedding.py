from kits import QUICKLY, TRIPS, write_jsonl
from taskzoo.testing import tiny_checkpoint
from taskzoo.testing.contract import Kit


def kit(folder):
    records = [
        {"sentence1": f"{a} {verb} {b}.", "sentence2": asked, "score": int(asked == verb)}
        for a, verb, b in TRIPS
        for asked in ("left", "saw")
    ]
    inputs = ["Ola left Oslo.", "Zed left Oslo.", "", "Kim Berg saw San Remo."]
    data = write_jsonl(folder / "trips.jsonl", records)
    return Kit("embedding", tiny_checkpoint(folder / "base", "bert"), data, inputs, 0.8, QUICKLY)
