"""A bulk job in one process, then on a local Ray cluster with a worker killed midway: are the rows the same?

    python benchmarks/bulk.py BUNDLE --data DATA [--rows 60000]

DATA holds stsb/en-train.csv, whose sentences are repeated to fill eight Parquet shards. Each time is that of the
whole command, so Ray's includes starting and stopping the cluster.
"""

import argparse
import csv
import json
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq

SHARDS = 8
TARGET = 0.8


def write_shards(data: Path, folder: Path, rows: int) -> None:
    with (data / "stsb/en-train.csv").open(encoding="utf-8", newline="") as file:
        sentences = [text for row in csv.reader(file) for text in row[:2]]
    table = pa.table({"id": range(rows), "text": list(islice(cycle(sentences), rows))})
    folder.mkdir()
    size = -(-rows // SHARDS)
    for number in range(SHARDS):
        pq.write_table(table.slice(number * size, size), folder / f"{number}.parquet")


def timed(bundle: str, folder: Path, output: Path, *, ray: bool) -> float:
    argv = [sys.executable, "-m", "taskzoo", "run", bundle, "--input", folder, "--output", output, *["--ray"] * ray]
    start = time.perf_counter()
    with subprocess.Popen(argv) as process:
        if ray:
            while process.poll() is None and len(list(output.glob("*.parquet"))) < SHARDS // 2:
                time.sleep(0.2)
            family = psutil.Process(process.pid).children(recursive=True)
            next(each for each in family if "MapWorker" in " ".join(each.cmdline())).kill()
            print(f"Killed a worker after {time.perf_counter() - start:.1f} s.", file=sys.stderr)
    if process.returncode:
        sys.exit(process.returncode)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bundle")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--rows", type=int, default=60_000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        shards, alone, on_ray = (Path(scratch) / name for name in ("shards", "alone", "ray"))
        write_shards(arguments.data, shards, arguments.rows)
        alone_s = timed(arguments.bundle, shards, alone, ray=False)
        ray_s = timed(arguments.bundle, shards, on_ray, ray=True)
        expected, actual = pq.read_table(alone), pq.read_table(on_ray)
    same = actual.equals(expected) and actual["id"].to_pylist() == list(range(arguments.rows))
    share = alone_s / ray_s
    figures = {"one_process_s": round(alone_s, 1), "ray_s": round(ray_s, 1), "ray_share": round(share, 3)}
    print(json.dumps({"rows": arguments.rows, **figures, "same_rows": same, "target_met": same and share >= TARGET}))
    sys.exit(not same)


if __name__ == "__main__":
    main()
