"""The exchanges between workers. Worker 0 leads: it alone touches the run folder."""

import logging
import os
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import takewhile
from typing import Any

import mlx.core as mx
import msgspec
import numpy as np

from gabctl import ops
from gabctl.errors import GabError

log = logging.getLogger(__name__)

_BUCKET_BYTES = 2**27  # how much is summed at once, which is all the extra memory that summing takes
_FIRST_WAIT_SECONDS = 1800  # until a kind of wait has been timed; it may hide compiling, loading or saving
_SLACK = 10  # a wait this many times longer than any before it is a stall


class WorkerLostError(GabError):
    pass


class Team:
    """The workers of a run, and the exchanges between them. Without a group it is one worker, and they cost nothing."""

    def __init__(self, group: mx.distributed.Group | None = None, *, on_gpu: bool = False) -> None:
        self._group = group
        self.rank, self.size = (group.rank(), group.size()) if group else (0, 1)
        self.stall_seconds = 0.0
        self.followers: list[subprocess.Popen[bytes]] = []  # the workers that this one started
        # Waiting for a slow peer on Metal's stream would trip the GPU's watchdog. NCCL runs nowhere else.
        self._stream = mx.default_stream(mx.Device(mx.gpu if on_gpu else mx.cpu))
        self._longest: dict[str, float] = {}
        self._last_exchange = time.monotonic()
        self._waiting: tuple[float, float] | None = None
        if self.size > 1:
            threading.Thread(target=self._watch, name="stall watch", daemon=True).start()

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def share(self, count: int, stop: Callable[[], bool]) -> Iterator[int]:
        """The numbers of this worker's tasks among `count`, until `stop()` holds."""
        return takewhile(lambda _: not stop(), range(self.rank, count, self.size))

    def _watch(self) -> None:
        """An exchange with a silent peer blocks inside MLX for ever, so the only way out is to end the process."""
        overdue = 0
        while overdue < 3:  # several looks, so that a pause of this process itself is not held against the others
            time.sleep(0.25)
            waiting = self._waiting
            overdue = overdue + 1 if waiting and time.monotonic() - waiting[0] > waiting[1] else 0
        assert waiting
        log.error(
            f"worker {self.rank} has had no answer from the others for {waiting[1]:.0f} s. Run the same command to"
            " resume from the last checkpoint; if they are only slow, raise train.stall_seconds."
        )
        for follower in self.followers:
            follower.kill()
        os._exit(1)

    @contextmanager
    def _exchange(self, kind: str) -> Iterator[None]:
        """Limit a wait by how long the work before this `kind` of exchange has taken so far."""
        longest = self._longest.get(kind)
        limit = max(self.stall_seconds, _FIRST_WAIT_SECONDS if longest is None else _SLACK * longest)
        self._waiting = time.monotonic(), limit
        try:
            yield
        except RuntimeError as error:
            raise WorkerLostError(
                f"worker {self.rank} lost another worker ({error}). Run the same command to resume."
            ) from None
        finally:
            self._waiting = None
        now = time.monotonic()
        self._longest[kind] = max(longest or 0, now - self._last_exchange)
        self._last_exchange = now

    def _all_sum(self, array: mx.array) -> mx.array:
        return mx.distributed.all_sum(array, group=self._group, stream=self._stream)

    def _merged(self, words: np.ndarray, kind: str) -> np.ndarray:
        """int32 words, each of which is zero on all workers but one. Added as integers, every bit arrives as it was."""
        with self._exchange(kind):
            total = self._all_sum(mx.array(words))
            mx.eval(total)
        return ops.view(total)

    def gather(self, value: Any, kind: str) -> list[Any]:
        """Every worker's small value, by rank. `kind` names the work that came before. Arrays may arrive as lists."""
        if self.size == 1:
            return [value]
        message = np.frombuffer(msgspec.msgpack.encode(value, enc_hook=mx.array.tolist), np.uint8)
        lengths = self._merged((np.arange(self.size) == self.rank).astype(np.int32) * len(message), kind)
        words = np.pad(message, (lengths[: self.rank].sum(), lengths[self.rank + 1 :].sum())).astype(np.int32)
        messages = np.split(self._merged(words, kind).astype(np.uint8), lengths.cumsum()[:-1])
        return [msgspec.msgpack.decode(message.tobytes()) for message in messages]

    def collect(self, results: dict[int, Any], count: int, kind: str) -> list[Any] | None:
        """The results of all `count` shared tasks in order, or None if a worker stopped short."""
        done = {task: result for own in self.gather(results, kind) for task, result in own.items()}
        return [done[task] for task in range(count)] if len(done) == count else None

    def sum_tree(self, tree: ops.Tree) -> None:
        """Replace each array by its sum over the workers."""
        if self.size == 1:
            return
        with self._exchange("gradients"):
            pending = []
            for name in sorted(tree):
                tree[name] = self._all_sum(tree[name])
                pending.append(tree[name])
                if sum(array.nbytes for array in pending) >= _BUCKET_BYTES:
                    mx.eval(pending)
                    pending.clear()
            mx.eval(pending)

    def broadcast(self, message: bytes) -> bytes:
        """The leader's message, on every worker."""
        return self.gather(message, "orders")[0]

    def broadcast_tree(self, tree: ops.Tree) -> None:
        """Replace each float32 array by the leader's. The other workers' must be zero."""
        for name in sorted(tree) if self.size > 1 else ():
            self._longest.pop("start", None)  # a worker may still be loading
            tree[name] = ops.own(self._merged(ops.view(tree[name]).view(np.int32), "start").view(np.float32))
