"""A problem that a tiny model learns in a second, for the contract suite."""

from pathlib import Path

from taskzoo.testing import QUICKLY, Kit, tiny_decoder
from taskzoo.testing.kit import TRIPS, write_jsonl


def make_kit(folder: Path) -> Kit:
    pairs = [{"prompt": f"{a} {verb} {b}. Where?", "completion": f" {b}"} for a, verb, b in TRIPS]
    data = write_jsonl(folder / "trips.jsonl", pairs)
    inputs = [pairs[0]["prompt"], pairs[2]["prompt"], "Zed", [{"role": "user", "content": "Ola saw"}], "rain " * 12]
    base = tiny_decoder(folder / "base", tie_word_embeddings=True)
    return Kit("generation", base, data, inputs, 2.0, QUICKLY, {"max_new_tokens": 8})
