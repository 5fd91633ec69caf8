"""Listening, and running the HTTP thread beside the engine's."""

import ipaddress
import signal
import socket
import sys
import threading
from collections.abc import Callable

import uvicorn

from gabctl.errors import InputError
from gabctl.serve.app import build_app
from gabctl.serve.connections import Connection
from gabctl.serve.service import Service

SPARE_CONNECTIONS = 512  # beyond one for each reply that may run or wait


def listen(host: str, port: int, api_key: str | None) -> socket.socket:
    """Take the port before the model loads, so that a mistake shows at once."""
    if api_key is not None and not (api_key.isascii() and api_key.isprintable() and api_key.split() == [api_key]):
        raise InputError("the API key must be one or more ASCII characters without spaces.")
    try:
        family, _, _, _, address = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM)[0]
        if not api_key and not ipaddress.ip_address(address[0]).is_loopback:
            raise InputError(f"other machines could reach {host}, so it needs a key. Set GABCTL_API_KEY or --api-key.")
        listener = socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"cannot listen on {host}, port {port}: {cause}. Choose another --host or --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


def _url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    if ipaddress.ip_address(host).is_unspecified:
        host = "::1" if ":" in host else "127.0.0.1"
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def serve_forever(
    service: Service, listener: socket.socket, api_key: str | None, announce: Callable[[str], None]
) -> None:
    """Serve until a signal or a failure ends the process. Open requests end with it."""
    config = uvicorn.Config(
        build_app(service, api_key),
        log_level="error",
        access_log=False,
        lifespan="off",
        http=Connection,
        ws="none",
        proxy_headers=False,
        limit_concurrency=service.capacity + SPARE_CONNECTIONS,
    )
    # The listener is duplicated because the caller closes its own while this thread still polls.
    threading.Thread(target=uvicorn.Server(config).run, args=([listener.dup()],), daemon=True).start()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    announce(_url(listener))
    service.work()
