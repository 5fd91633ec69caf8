"""Running the stages of a corpus's processing on a pool of threads, in order and in bounded memory."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from gabctl import threads

# One thread reads the files, and cannot feed more than these. Each also has 32 MB of caches.
_MOST_THREADS = 8


class ThreadPool(ThreadPoolExecutor):
    def __init__(self, bytes_ahead: int = 20 << 20) -> None:
        self._bytes_ahead = bytes_ahead
        self._count = min(threads.count(), _MOST_THREADS)
        super().__init__(self._count)

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        # The garbage collector may close an abandoned generator on any thread, where waiting could deadlock.
        self.shutdown(wait=kind is not GeneratorExit, cancel_futures=True)

    def in_order[Item, Result](
        self, work: Callable[[Item], Result], items: Iterable[Item], size: Callable[[Item], int]
    ) -> Iterator[Result]:
        """Like `map`, but only a few items ahead of its reader, and with nothing beside a huge item."""
        running: deque[tuple[Future[Result], int]] = deque()
        for item in items:
            weight = size(item)
            while running and (
                running[0][0].done()
                or len(running) > 2 * self._count
                or weight + sum(held for _, held in running) > self._bytes_ahead
            ):
                yield running.popleft()[0].result()
            running.append((self.submit(work, item), weight))
        while running:
            yield running.popleft()[0].result()
