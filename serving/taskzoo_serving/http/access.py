"""Who may call: the API key, and the checks that keep web pages away from a local server."""

import hmac
import ipaddress
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from taskzoo.errors import InputError
from taskzoo_serving.http.errors import Refusal

KEY_VARIABLE = "TASKZOO_API_KEY"


@dataclass(frozen=True)
class Access:
    key: str = field(default="", repr=False)
    loopback: bool = True
    names: Collection[str] = ()
    """Host names that are this server's own, such as a reverse proxy's."""

    @classmethod
    def of(cls, address: str, key: str, waived: bool = False, names: Collection[str] = ()) -> "Access":
        """For a server that is about to listen on an IP address."""
        loopback = _is_loopback(address)
        if not (loopback or key.strip() or waived):
            raise InputError(
                f"Other machines can reach {address}, so it needs an API key. "
                f"Set {KEY_VARIABLE}, or pass --no-api-key to let everyone in."
            )
        return cls(key.strip(), loopback, {_host_name(name if "//" in name else f"//{name}") for name in names})

    def check(self, headers: Mapping[bytes, bytes], needs_key: bool) -> None:
        host = headers.get(b"host", b"").decode("latin-1").lower()
        # A page can point its own host name at 127.0.0.1, and is then of the same origin.
        if self.loopback and not _is_loopback(name := _host_name(f"//{host}")) and name not in self.names:
            raise Refusal(403, "forbidden", "This server answers to localhost only. See --allow-host.")
        if (origin := headers.get(b"origin")) is not None:
            page = origin.decode("latin-1").lower()
            foreign = page.partition("://")[2] != host and _host_name(page) not in self.names
        else:  # browsers send no origin for an image or a script, nor for a link, which does no harm
            foreign = headers.get(b"sec-fetch-site") in (b"cross-site", b"same-site")
            foreign = foreign and headers.get(b"sec-fetch-mode") != b"navigate"
        if foreign:
            raise Refusal(403, "forbidden", "Pages of other origins may not call this server.")
        if needs_key and self.key:
            scheme, _, given = headers.get(b"authorization", b"").partition(b" ")
            if not (scheme.lower() == b"bearer" and hmac.compare_digest(given.strip(), self.key.encode())):
                raise Refusal(401, "invalid_api_key", "Send the server's API key as 'Authorization: Bearer KEY'.")


def _host_name(url: str) -> str:
    try:
        return urlsplit(url).hostname or "?"
    except ValueError:
        return "?"


def _is_loopback(name: str) -> bool:
    try:
        return name in ("127.0.0.1", "localhost") or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False
