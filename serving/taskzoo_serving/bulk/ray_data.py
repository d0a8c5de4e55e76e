"""Runs a job's parts on Ray Data: tasks on this node read the shards, and actors anywhere hold the model."""

import logging
import pickle
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import chdir
from dataclasses import replace
from pathlib import Path
from typing import Any

from taskzoo import InputError, TaskzooError, needs_extra
from taskzoo_serving.bulk.ray_cluster import LOCAL, ClusterError, cluster
from taskzoo_serving.bulk.shards import Cutter, Shard
from taskzoo_serving.bulk.worker import Recipe, Results, Worker

with needs_extra("ray", "Running on Ray"):
    import pyarrow as pa
    import ray
    import ray.data.exceptions

log = logging.getLogger("taskzoo")


def run_on_ray(
    work: Sequence[tuple[Shard, frozenset[int]]], cutter: Cutter, recipe: Recipe, address: str, workers: int | None
) -> Generator[Results, None, None]:
    """Results in any order."""
    threads = recipe.threads or 1
    recipe = replace(recipe, threads=threads)
    needs = {"CPU": threads, **({"GPU": 1} if recipe.device == "cuda" else {})}
    with cluster(address):
        workers = min(_worker_count(needs, workers, address), sum(len(numbers) for _, numbers in work))
        log.info("Running on Ray, with %d worker%s.", workers, "s" * (workers > 1))
        shards = ray.data.from_arrow([_packed((cutter, shard, numbers, Path.cwd())) for shard, numbers in work])
        _configure(shards.context)
        # Reading takes a hundredth of the time, so it reserves no core. It stays on this node, which has the files.
        parts = shards.map_batches(
            _read,
            batch_size=None,
            batch_format="pyarrow",
            compute=ray.data.TaskPoolStrategy(size=1 + workers // 32),
            num_cpus=0,
            label_selector={"ray.io/node-id": ray.get_runtime_context().get_node_id()},
        )
        results = parts.map_batches(
            _Actor,
            fn_constructor_args=(recipe,),
            batch_size=None,
            batch_format="pyarrow",
            compute=ray.data.ActorPoolStrategy(size=workers, max_tasks_in_flight_per_actor=2),
            num_cpus=needs["CPU"],
            num_gpus=needs.get("GPU", 0),
        )
        try:
            for batch in results.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
                for each in _unpacked(batch):
                    if isinstance(each, TaskzooError):
                        raise each
                    yield each
        except (ray.exceptions.RayError, ray.data.exceptions.ExecutionTimeoutError) as error:
            cause = str(error).strip().rpartition("\n")[2]
            raise ClusterError(
                f"Ray gave up on the job ({cause}). What was done is kept: run the same command to resume, "
                "with fewer --ray-workers or --part-rows if memory ran out."
            ) from error


def _worker_count(needs: Mapping[str, int], requested: int | None, address: str) -> int:
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    room = sum(int(min(node.get(name, 0) // amount for name, amount in needs.items())) for node in nodes)
    # Ray waits without end for room, which only a cluster that scales up can make.
    if room < (requested or 1) and (address == LOCAL or not requested):
        each = " and ".join(f"{amount} {name}" for name, amount in needs.items())
        raise InputError(
            f"The cluster has room for {room} workers of {each}. Lower --ray-workers or --threads, or check --device. "
            "A cluster that scales up needs --ray-workers."
        )
    return requested or room


def _configure(context: Any) -> None:
    # A block for each part. By default Ray gathers 128 MB of them, which is hours of work for one worker.
    context.target_max_block_size = 1
    context.enable_progress_bars = context.print_on_execution_start = False
    context.raise_original_map_exception = True
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)


def _packed(value: object) -> Any:
    """As one opaque cell: Ray would otherwise guess an Arrow type for every plugin's inputs, and change them."""
    return pa.table({"pickle": pa.array([pickle.dumps(value)], pa.large_binary())})


def _unpacked(batch: Any) -> Iterator[Any]:
    return map(pickle.loads, batch["pickle"].to_pylist())


def _read(batch: Any) -> Iterator[Any]:
    for cutter, shard, numbers, folder in _unpacked(batch):
        try:
            with chdir(folder):  # paths stay as the user wrote them, since errors name them
                yield from map(_packed, cutter.parts(shard, numbers))
        except TaskzooError as error:
            yield _packed(error)


class _Actor:
    """A user's errors travel as values, so that they reach the user as they are and Ray does not retry them."""

    def __init__(self, recipe: Recipe) -> None:
        self._work: Callable[[Any], object]
        try:
            self._work = Worker(recipe, recipe.find())
        except TaskzooError as error:
            failure = type(error)(f"On the node {ray.util.get_node_ip_address()}: {error}")
            self._work = lambda _: failure

    def __call__(self, batch: Any) -> Iterator[Any]:
        for part in _unpacked(batch):
            yield _packed(part if isinstance(part, TaskzooError) else self._work(part))
