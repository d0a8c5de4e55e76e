"""For each task, a problem that a tiny model learns in a second: `kit(folder)` gives a `Kit`."""

import json
from itertools import product

QUICKLY = {"max_steps": 60, "batch_size": 8, "learning_rate": 3e-3}
TRIPS = list(product(("Ola", "Kim Berg", "Zed"), ("left", "saw"), ("Oslo", "San Remo", "Quito")))


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(each, ensure_ascii=False) + "\n" for each in records), "utf-8")
    return path
