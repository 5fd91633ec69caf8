"""Data-parallel workers on `mlx.distributed`. Worker 0 leads: it alone touches the run folder."""

import logging
import os
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import mlx.core as mx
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

    def share(self, items: range) -> range:
        return items[self.rank :: self.size]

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

    def sum(self, values: np.ndarray, kind: str) -> np.ndarray:
        """A few numbers, added up over the workers. `kind` names the work that came before."""
        if self.size == 1:
            return values
        with self._exchange(kind):
            total = self._all_sum(mx.array(values.astype(np.float32)))
            mx.eval(total)
        return np.array(total)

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

    def _from_leader(self, words: np.ndarray) -> np.ndarray:
        """Added as integers to the others' zeros, every bit arrives as it was."""
        self._longest.pop("start", None)
        with self._exchange("start"):
            total = self._all_sum(mx.array(words) if self.leads else mx.zeros(words.shape, mx.int32))
            mx.eval(total)
        return ops.view(total)

    def spread(self, message: bytes) -> bytes:
        """The leader's message, on every worker."""
        if self.size == 1:
            return message
        length = int(self._from_leader(np.array([len(message)], np.int32))[0])
        words = np.frombuffer(message, np.uint8).astype(np.int32) if self.leads else np.zeros(length, np.int32)
        return self._from_leader(words).astype(np.uint8).tobytes()

    def spread_tree(self, tree: ops.Tree) -> None:
        """Replace each float32 array by the leader's."""
        if self.size > 1:
            for name in sorted(tree):
                tree[name] = ops.own(self._from_leader(ops.view(tree[name]).view(np.int32)).view(np.float32))
