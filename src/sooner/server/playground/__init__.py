"""The chat page. Its files are sent as one, so that it needs no other route, whatever path a proxy gives it."""

import base64
import hashlib
from functools import cache
from importlib import resources

from fastapi import Response

_SOURCES = {"style": ["style.css"], "script": ["api.js", "chat.js", "store.js", "words.js", "cards.js", "main.js"]}
_RULES = (
    "default-src 'none'",
    "connect-src 'self'",
    "img-src data:",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",
)


async def playground() -> Response:
    page, policy = _assemble()
    return Response(page, headers={"Content-Security-Policy": policy}, media_type="text/html")


@cache
def _assemble() -> tuple[str, str]:
    """The page, and a policy under which only its own script and style may run, whatever a model writes."""
    page, rules = _read("page.html"), list(_RULES)
    for tag, names in _SOURCES.items():
        source = "\n".join(map(_read, names))
        page = page.replace(f"</{tag}>", f"{source}</{tag}>")
        rules.append(f"{tag}-src 'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'")
    return page, "; ".join(rules)


def _read(name: str) -> str:
    return resources.files(__name__).joinpath(name).read_text(encoding="utf-8")
