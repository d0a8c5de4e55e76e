"""Varied text for calibration and for the gate. It was written for this project, by a model."""

from importlib.resources import files

_LINES_IN_LONG_TEXT = (6, 12, 24)


def calibration_texts() -> list[str]:
    return _texts("calibration.txt", long_count=3)


def gate_texts() -> list[str]:
    """Shares no line with `calibration_texts`."""
    return _texts("gate.txt", long_count=9)


def _texts(name: str, long_count: int) -> list[str]:
    """A file's lines, then some runs of lines joined, which reach and pass most models' limits."""
    lines = files(__name__).joinpath(name).read_text("utf-8").splitlines()
    starts = range(0, len(lines), len(lines) // long_count)[:long_count]
    return lines + [" ".join(lines[at : at + _LINES_IN_LONG_TEXT[n % 3]]) for n, at in enumerate(starts)]
