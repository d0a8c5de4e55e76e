"""Listening, loading and draining."""

import os
import socket
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import uvicorn

from taskzoo import BundleError, InputError
from taskzoo.bundle import MANIFEST, is_bundle
from taskzoo_serving.http.access import Access
from taskzoo_serving.http.app import make_app
from taskzoo_serving.http.errors import log
from taskzoo_serving.http.service import Loaded, Service

_KEEP_ALIVE_SECONDS = 75
"""Longer than load balancers keep a connection, so that they never write to one that has just been closed."""


def name_bundles(arguments: Sequence[str]) -> dict[str, Path]:
    """From `BUNDLE` and `NAME=BUNDLE`."""
    named: dict[str, Path] = {}
    for argument in arguments:
        name, sign, rest = argument.partition("=")
        if not sign or Path(argument).is_dir():
            # Not resolved: a link such as `current` keeps its name, whatever it points to.
            name, rest = Path(os.path.abspath(Path(argument).expanduser())).name, argument  # noqa: PTH100
        path = Path(rest).expanduser()
        if not is_bundle(path):
            cause = f"it has no {MANIFEST}" if path.exists() else "there is no such folder"
            raise BundleError(f"{path} is not a bundle: {cause}. Make one with `taskzoo export`.")
        if name in ("", ".", "..") or "/" in name:
            raise InputError(f"'{name}' cannot be one part of a URL. Give {path} a name without '/', as NAME={path}.")
        if name in named:
            raise InputError(f"{named[name]} and {path} would both be named '{name}'. Rename one, as NAME={path}.")
        named[name] = path
    return named


def resolve(host: str) -> str:
    """The IP address of `--host`, in version 4 if it has both."""
    with suppress(OSError):
        return socket.inet_ntop(family := _family(host), socket.inet_pton(family, host))
    try:
        return str(min(socket.getaddrinfo(host, None, type=socket.SOCK_STREAM))[4][0])
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot find the host '{host}' ({error}). Give an address, such as 127.0.0.1.") from None


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


class Server:
    """It listens from the start, so that `/health` answers while the models load."""

    def __init__(self, service: Service, access: Access, address: str, port: int, drain_s: int) -> None:
        try:
            self._socket = socket.create_server((address, port), family=_family(address), backlog=2048)
        except OSError as error:
            service.close()
            cause = os.strerror(error.errno) if error.errno else error
            raise InputError(f"Cannot listen on {address}, port {port}: {cause}. Choose another --port.") from None
        # Connections inherit this. Without it, asyncio's own loop lets a reply's body wait 40 ms for an ACK.
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.url = f"http://{f'[{address}]' if ':' in address else address}:{self._socket.getsockname()[1]}"
        self._service, self._failure = service, list[BaseException]()
        config = uvicorn.Config(
            make_app(service, access),
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="warning",
            access_log=False,  # a path is a client's text
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=drain_s,
        )
        self._server = uvicorn.Server(config)

    def run(self, load: Callable[[], Mapping[str, Loaded]]) -> None:
        """Serve until `stop`, SIGTERM or Ctrl-C, and then finish the requests that were accepted."""
        log.info("Listening on %s", self.url)
        loader = threading.Thread(target=self._load, args=(load,), name="taskzoo-loader")
        loader.start()
        try:
            with suppress(KeyboardInterrupt):  # uvicorn raises the signal again once it has drained
                self._server.run([self._socket])
        finally:
            loader.join()
            self._service.close()
        if self._failure:
            raise self._failure[0]

    def stop(self) -> None:
        self._server.should_exit = True

    def _load(self, load: Callable[[], Mapping[str, Loaded]]) -> None:
        try:
            self._service.load(load())
        except BaseException as error:
            self._failure.append(error)
            self.stop()
        else:
            log.info("Ready: %s. The playground is at %s/", ", ".join(self._service.models), self.url)
