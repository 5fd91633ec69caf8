"""Dropping connections that never finish a request, which uvicorn would keep for ever."""

import asyncio
import math
from typing import cast

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

HEADER_SECONDS = 5


class Connection(H11Protocol):
    _timer: asyncio.TimerHandle  # started when the connection began to wait for its next request

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._timer = self.loop.call_later(HEADER_SECONDS, self._expire)
        limit = self.config.limit_concurrency or math.inf
        if len(self.connections) >= limit:
            # Stalled clients may come faster than they expire, so the one that has waited longest makes room.
            others = cast(set[Connection], self.connections - {self})
            if waiting := [one for one in others if not one._answering or one.conn.their_state is h11.SEND_BODY]:
                min(waiting, key=lambda one: one._timer.when())._drop()
        if len(self.connections) < limit:
            self.limit_concurrency = None  # it has its place, so uvicorn must not answer it with a 503

    def on_response_complete(self) -> None:
        self._timer.cancel()
        self._timer = self.loop.call_later(HEADER_SECONDS, self._expire)
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    @property
    def _answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _expire(self) -> None:
        if not self._answering:
            self.transport.close()  # after the last response has left

    def _drop(self) -> None:
        self.connections.discard(self)
        self.transport.abort()
