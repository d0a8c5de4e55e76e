"""`taskzoo serve`."""

import os

import click

from taskzoo.cli import common
from taskzoo.errors import needs_extra

_COUNT = click.IntRange(1)


@click.command(context_settings={"show_default": True})
@click.argument("bundles", nargs=-1, required=True, metavar="[NAME=]BUNDLE...")
@click.option("--host", default="127.0.0.1", help="Any but a loopback address needs a key, in TASKZOO_API_KEY.")
@click.option("--port", type=click.IntRange(0, 65535), default=8080, help="0 takes a free one.")
@click.option("--no-api-key", "waived", is_flag=True, help="Listen on any address without a key.")
@click.option("--allow-host", "names", multiple=True, metavar="NAME", help="A reverse proxy's host name. May repeat.")
@click.option("--max-body-bytes", type=_COUNT, default=2_000_000, help="A larger body gets 413.")
@click.option("--max-items", type=_COUNT, default=2048, help="A longer list gets 422.")
@click.option("--max-requests", type=_COUNT, default=256, help="At once, for each model. More get 429.")
@click.option("--truncate/--no-truncate", default=True, help="Cut or refuse long text, where a request does not say.")
@click.option("--drain-seconds", type=_COUNT, default=30, help="How long requests may go on after SIGTERM.")
@common.device_flag
@common.threads_flag
@common.max_length_flag
def serve(
    bundles: tuple[str, ...],
    host: str,
    port: int,
    waived: bool,
    names: tuple[str, ...],
    max_body_bytes: int,
    max_items: int,
    max_requests: int,
    truncate: bool,
    drain_seconds: int,
    device: str | None,
    threads: int | None,
    max_length: int | None,
) -> None:
    """Serve bundles over HTTP, with a playground.

    It speaks to huggingface_hub's InferenceClient, and to clients of OpenAI and of text-embeddings-inference.
    A model has its folder's name unless it is given one.
    """
    from taskzoo.cpu import thread_count

    with needs_extra("serve", "Serving"):
        from taskzoo_serving.http.access import KEY_VARIABLE, Access
        from taskzoo_serving.http.limits import Limits
        from taskzoo_serving.http.server import Server, name_bundles, resolve
        from taskzoo_serving.http.service import Loaded, Service

    paths, address, cores = name_bundles(bundles), resolve(host), thread_count(threads)
    access = Access.of(address, os.environ.get(KEY_VARIABLE, ""), waived, names)
    os.environ.setdefault("RAYON_NUM_THREADS", str(cores))  # the tokenizers' pool
    service = Service(Limits(max_body_bytes, max_items, max_requests, truncate), cores)
    server = Server(service, access, address, port, drain_seconds)
    server.run(lambda: {name: Loaded.of(path, device, cores, max_length) for name, path in paths.items()})
