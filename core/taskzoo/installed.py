"""The entry points of everything that is installed."""

import os
import sys
from functools import lru_cache
from importlib import metadata
from pathlib import Path
from typing import Any


def entry_points(group: str) -> metadata.EntryPoints:
    """Reading them opens a file of every package, so it is done again only if a folder of `sys.path` has changed."""
    folders = [each for each in map(Path, sys.path) if os.access(each, os.R_OK)]
    return metadata.EntryPoints(_read(tuple((each, each.stat().st_mtime_ns) for each in folders)).select(group=group))


@lru_cache(1)
def _read(state: object) -> Any:  # the class differs between Python 3.11 and 3.12
    return metadata.entry_points()
