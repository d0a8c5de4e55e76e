"""Starts a Ray cluster that only this machine can reach and that contacts nothing, or joins the user's."""

import logging
import os
import secrets
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest.mock import DEFAULT, patch

from taskzoo import InputError, TaskzooError, needs_extra
from taskzoo.cpu import thread_count

with needs_extra("ray", "Running on Ray"):
    import ray
    from ray._private import ray_constants, services
    from ray._private.node import Node

LOCAL = "local"

_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_DATA_USAGE_DISABLED": "1",
    # Despite its name, this is the switch for loopback on Linux too. Without it Ray replaces even an explicit
    # 127.0.0.1 with the address of its route to 8.8.8.8, and listens on every interface.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


class ClusterError(TaskzooError):
    """Ray cannot be started or reached, or it gave up on the job."""


@contextmanager
def cluster(address: str = LOCAL) -> Iterator[None]:
    """Be connected to Ray inside the block. A connection that the caller has made already is used as it is."""
    if "://" in address:
        raise InputError(f"Ray Data cannot run through {address}. Run on a node of the cluster, with --ray HOST:PORT.")
    if ray.is_initialized():
        yield
        return
    with ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ, _ENVIRONMENT))
        # Ray 2.61 otherwise logs as an error, on every run, that Ray Data passes its actors' arguments by reference.
        os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")
        stack.enter_context(patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))  # it is read at import
        # Ray leaves its own handler behind, with which a later training would end without saving.
        if (
            threading.current_thread() is threading.main_thread()
            and (usual := signal.getsignal(signal.SIGTERM)) is not None
        ):
            stack.callback(signal.signal, signal.SIGTERM, usual)
        stack.callback(ray.shutdown)
        try:
            if address == LOCAL:
                _start()
            else:
                _join(address)
        except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
            remedy = "" if address == LOCAL else " Run on a node of a running cluster, and give its HOST:PORT."
            raise ClusterError(f"Cannot use Ray ({address}): {str(error).rstrip('.')}.{remedy}") from error
        yield


def _join(address: str) -> None:
    if address != "auto":
        host, _, port = address.rpartition(":")
        if not (host and port.isdecimal() and int(port) < 2**16):
            raise ValueError("it is not an address")
        # Ray itself would try a wrong address for minutes.
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    ray.init(address, logging_level=logging.ERROR, log_to_driver=False)


def _start() -> None:
    # Other users of this machine can reach loopback, and whoever can reach Ray can run code on it.
    os.environ.setdefault("RAY_AUTH_MODE", "token")
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    # With the dashboard and usage reports both off, Ray 2.61 still starts the dashboard's process, which asks the
    # clouds' metadata addresses where it runs. No setting stops that. Should Ray rename these functions, `patch`
    # raises, and nothing is started. The monitors scale a cluster and relay its logs, which this job has no use for.
    with (
        patch.object(services, "start_api_server", return_value=("", None)),
        patch.multiple(Node, start_monitor=DEFAULT, start_log_monitor=DEFAULT),
    ):
        ray.init(
            LOCAL,
            num_cpus=thread_count(),
            resources={"TPU": 0},  # Ray describes a TPU that it finds by asking Google's metadata server
            include_dashboard=False,
            logging_level=logging.ERROR,
            log_to_driver=False,
        )
