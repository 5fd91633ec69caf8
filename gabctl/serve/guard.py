"""Who may call the server."""

import hmac
import ipaddress
import re

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from gabctl.serve.refusals import Refusal

# No other site can own these names. The last two are how a container reaches its host's loopback on a Mac.
_LOCAL_NAMES = "localhost", "host.docker.internal", "host.containers.internal"


def _is_local(host: str) -> bool:
    name = re.sub(r":[0-9]*$", "", host).strip("[]").lower()
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name in _LOCAL_NAMES


class Guard:
    """Turns away other sites' pages, and callers without the key if there is one. `public` paths need no key."""

    def __init__(self, app: ASGIApp, api_key: str | None, public: set[str]) -> None:
        self._app, self._key, self._public = app, api_key, public

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(Headers(scope=scope), scope["path"] in self._public)
        await (refusal.response() if refusal else self._app)(scope, receive, send)

    def _refusal(self, headers: Headers, public: bool) -> Refusal | None:
        host = headers.get("host", "")
        # A site can point its own name at this machine, and its page then counts as of the same origin.
        if not self._key and not _is_local(host):
            return Refusal("without an API key, this server answers only to localhost. Start it with --api-key.", 403)
        if public:
            return None
        site, origin = headers.get("sec-fetch-site"), headers.get("origin")
        own_origin = origin in (None, f"http://{host}", f"https://{host}")
        if site in ("cross-site", "same-site") or not (own_origin or site == "same-origin"):
            return Refusal("a page from another site may not call this server.", 403, code="cross_origin")
        scheme, _, token = headers.get("authorization", "").partition(" ")
        given = token.strip().encode("latin-1") if scheme.lower() == "bearer" else b""
        if self._key and not hmac.compare_digest(given, self._key.encode()):
            return Refusal("send the server's API key as: Authorization: Bearer KEY", 401, code="invalid_api_key")
        return None
