"""Refuses requests that are addressed to a foreign name.

A web page can point its own name at 127.0.0.1, and its browser then lets it call a local server and read the answers.
"""

import ipaddress
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from sooner.server.dialects import dialect_of
from sooner.server.errors import ApiError

LOCAL_NAMES = ("localhost", "*.localhost", "host.docker.internal", "host.containers.internal")
"""Nobody can register these. The last two are how a container calls the machine that it runs on."""
_HOST = re.compile(r"(?:\[(?P<address>[0-9a-f:.]+)(?:%[\w.%-]+)?\]|(?P<name>[\w.-]+))(?::\d*)?", re.ASCII)


class HostCheck:
    def __init__(self, app: ASGIApp, names: Sequence[str]) -> None:
        """`names` are allowed beside the local ones, and may hold `*`."""
        self._app = app
        self._patterns = [name.lower().removesuffix(".") for name in (*LOCAL_NAMES, *names)]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Some health probes send no Host. A browser always does.
        for host in filter(None, Headers(scope=scope).getlist("host")):
            if not self._allows(host):
                message = f"this server does not answer to {host[:255]!r}; call localhost, or add it to --allowed-hosts"
                error = ApiError(message, 403, code="host_not_allowed")
                return await dialect_of(scope["path"]).response(error)(scope, receive, send)
        await self._app(scope, receive, send)

    def _allows(self, host: str) -> bool:
        if not (parts := _HOST.fullmatch(host.lower())):
            return False
        name = parts["address"] or parts["name"].removesuffix(".")
        try:
            ipaddress.ip_address(name)
        except ValueError:
            return any(fnmatchcase(name, pattern) for pattern in self._patterns)
        return True  # Unlike a name, an address cannot be pointed elsewhere.
