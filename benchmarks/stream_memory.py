"""Peak memory of `taskzoo run --input` as the file grows: `python benchmarks/stream_memory.py BUNDLE`.

It imports nothing large, because on Linux a child's ru_maxrss starts from its parent's.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

LINES = (10_000, 100_000)
FLAT = 1.1


def peak_bytes(bundle: str, lines: int, suffix: str) -> int:
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(folder, "lines.txt"), Path(folder, f"results{suffix}")
        with source.open("w") as file:
            file.writelines(f"{number % 100}\n" for number in range(lines))
        child = subprocess.Popen([sys.executable, "-m", "taskzoo", "run", bundle, "--input", source, "-o", output])
        _, status, usage = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode:
        sys.exit("taskzoo run failed; its message is above.")
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("bundle", help="A bundle whose input is one text.")
    parser.add_argument("--suffix", default=".jsonl", choices=(".jsonl", ".npy", ".parquet"), help="Of the output.")
    arguments = parser.parse_args()
    peaks = [peak_bytes(arguments.bundle, lines, arguments.suffix) for lines in LINES]
    for lines, peak in zip(LINES, peaks, strict=True):
        print(f"{lines:,} lines: {peak / 1e6:.0f} MB")
    growth = peaks[1] / peaks[0]
    print(f"Growth {growth:.2f}x, wanted at most {FLAT}x: {'met' if growth <= FLAT else 'missed'}")
