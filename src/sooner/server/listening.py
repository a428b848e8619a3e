"""The socket and the HTTP server around a service."""

from __future__ import annotations

import ipaddress
import re
import socket
import ssl
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from sooner.errors import OptionError, SoonerError, one_line

if TYPE_CHECKING:
    from starlette.types import ASGIApp

_BACKLOG = 2048
_KEEP_ALIVE_SECONDS = 75
"""Longer than clients and proxies keep an idle connection, so that they are the ones to close it."""
_HOST_PATTERN = re.compile(r"[\w.*-]+", re.ASCII)


class Listener:
    """Binds at once, so that a wrong address or certificate is noticed before a model loads."""

    def __init__(
        self, host: str, port: int, certificate: str | None, key: str | None, allowed_hosts: Sequence[str]
    ) -> None:
        for name in allowed_hosts:
            if not _HOST_PATTERN.fullmatch(name):
                raise OptionError(
                    f"--allowed-hosts cannot be {name!r}; give a name such as llm.example.com, without scheme or port"
                )
        self._certificate, self._key = certificate, key
        if certificate or key:
            try:
                ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate or "", key)
            except OSError as error:
                raise OptionError(
                    f"cannot use the certificate ({one_line(error)}); check --ssl-certfile and --ssl-keyfile"
                ) from None
        try:
            family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            self.socket = socket.socket(family, kind, protocol)
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self.socket.bind(address)
        except (OSError, UnicodeError) as error:
            raise _unavailable(f"{host}:{port}", error) from None
        self.host, port = self.socket.getsockname()[:2]
        self.url = f"http{'s' * bool(certificate)}://{f'[{self.host}]' if ':' in self.host else self.host}:{port}"
        bound = ipaddress.ip_address(self.host)
        self.is_loopback = (getattr(bound, "ipv4_mapped", None) or bound).is_loopback
        # Elsewhere, the server cannot know the names that lead to it.
        self._names = [host, *allowed_hosts] if self.is_loopback or allowed_hosts else None

    def serve(self, app: ASGIApp, drain_seconds: int, on_ready: Callable[[], None]) -> None:
        """Until a signal. Requests in flight then get `drain_seconds` to end, and the signal is raised again."""
        import uvicorn

        from sooner.server.connection import Connection
        from sooner.server.hosts import HostCheck
        from sooner.server.refusals import RefusalLog

        try:
            self.socket.listen(_BACKLOG)
        except OSError as error:
            raise _unavailable(self.url, error) from None
        config = uvicorn.Config(
            RefusalLog(HostCheck(app, self._names) if self._names else app),
            http=Connection,
            log_config=None,
            log_level="critical",
            access_log=False,
            lifespan="off",
            ws="none",
            server_header=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=drain_seconds,
            ssl_certfile=self._certificate,
            ssl_keyfile=self._key,
        )
        on_ready()
        uvicorn.Server(config).run([self.socket])


def _unavailable(address: str, error: Exception) -> SoonerError:
    return SoonerError(
        f"cannot listen on {address} ({getattr(error, 'strerror', error)}); choose another --host or --port"
    )
