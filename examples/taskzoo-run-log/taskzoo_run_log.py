"""Appends a line of JSON to a file for each training, scoring, export and loaded model, of any task."""

import json
import os
import time
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

from taskzoo import hookimpl, plain

TASKZOO_API = 1


@contextmanager
def logged(step, task, **facts):
    """The block can add to the facts. The line is written however it ends."""
    entry = {"time": datetime.now(UTC).isoformat(timespec="seconds"), "step": step, "task": task, **facts}
    start = time.perf_counter()
    try:
        yield entry
    except BaseException as error:
        entry["error"] = repr(error)
        raise
    finally:
        entry["seconds"] = round(time.perf_counter() - start, 3)
        with Path(os.environ.get("TASKZOO_RUN_LOG", "taskzoo-runs.jsonl")).open("a", encoding="utf-8") as file:
            file.write(json.dumps(plain(entry)) + "\n")


@hookimpl(wrapper=True)
def train(request, task):
    with logged("train", task, base=request.base.name, data=request.data.sources, options=request.options) as entry:
        entry["loss"] = yield
    return entry["loss"]


@hookimpl(wrapper=True)
def evaluate(request, task):
    with logged("evaluate", task, data=request.data.sources) as entry:
        entry["scores"] = yield
    return entry["scores"]


@hookimpl(wrapper=True)
def pipeline(request, task):
    with logged("load", task, engine=type(request.engine).__name__):
        return (yield)


@hookimpl
def exported(bundle, task):
    with logged("export", task, bundle=str(bundle.path)) as entry:
        entry["precision"] = bundle.manifest.precision
