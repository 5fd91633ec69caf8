"""The engine's own thread, and how requests reach it from the HTTP thread.

Everything that touches the model runs in `Service.work`. The HTTP thread only reads replies, whose lists never do
anything but grow.
"""

import asyncio
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from queue import Empty, SimpleQueue

from gabctl.errors import GabError
from gabctl.formats import LoadedModel
from gabctl.infer.engine import Engine
from gabctl.infer.reply import Reply
from gabctl.infer.settings import Settings
from gabctl.serve.owners import Continuations
from gabctl.serve.refusals import Refusal

# Waking the HTTP thread and the client takes a core from the model, so tokens leave in bursts that no reader notices.
FRAME_SECONDS = 0.04
IDLE_SECONDS = 0.25  # a signal that another thread receives is handled only once this one wakes
FAREWELL_SECONDS = 5  # for open requests to hear that the model has failed


@dataclass(eq=False)
class Submission:
    """One request's replies. `news` is set when they have ended and, for a stream, when they have grown."""

    replies: list[Reply]
    streams: bool
    loop: asyncio.AbstractEventLoop
    news: asyncio.Event = field(default_factory=asyncio.Event)
    announced: int = 0  # pieces
    failure: Refusal | None = None

    @property
    def done(self) -> bool:
        return all(reply.finish for reply in self.replies)


class Service:
    def __init__(
        self,
        model: LoadedModel,
        name: str,
        settings: Settings,
        limit: int | None,
        *,
        think: bool | None,
        slots: int,
        queue: int,
    ) -> None:
        """A `limit` on a reply's tokens replaces each endpoint's own default."""
        if think:
            model.vocabulary.template.check_think(think)
        self.name, self.vocabulary, self.context, self.think = name, model.vocabulary, model.config.context, think
        self.created = int(model.path.stat().st_mtime)
        self.capacity = slots + queue
        self.outstanding = 0  # replies of open requests; only the HTTP thread counts them
        self.continuations = Continuations()
        self._settings, self._limit = settings, limit
        self._engine = Engine(model.transformer, model.vocabulary, slots)
        self._planner = ThreadPoolExecutor(1)
        self._inbox: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._submissions: list[Submission] = []
        self._watchers: set[asyncio.Future[None]] = set()
        self._engine.warm_up()

    def defaults(self, max_tokens: int) -> Settings:
        return replace(self._settings, max_tokens=self._limit or max_tokens)

    async def call[Result](self, function: Callable[[], Result]) -> Result:
        """Run a function on the thread that builds prompts and grammars, which neither replies nor HTTP wait for."""
        return await asyncio.wrap_future(self._planner.submit(function))

    def submit(
        self, replies: list[Reply], until: Callable[[], Coroutine[None, None, None]], *, streams: bool
    ) -> Submission:
        """Start replies. They keep their slots until they end, or `until` does because the client has gone."""
        if len(replies) > self.capacity:
            raise Refusal(f"this server takes {self.capacity} completions at once at most. Ask for fewer.", param="n")
        if self.outstanding + len(replies) > self.capacity:
            raise Refusal("the server's queue is full. Try again shortly.", 429, code="rate_limit_exceeded")
        submission = Submission(replies, streams, asyncio.get_running_loop())
        self.outstanding += len(replies)
        self._inbox.put(partial(self._start, submission))

        def close(watcher: asyncio.Future[None]) -> None:
            self._watchers.remove(watcher)
            self.outstanding -= len(replies)
            self._inbox.put(partial(self._cancel, submission))

        watcher = asyncio.create_task(until())
        self._watchers.add(watcher)
        watcher.add_done_callback(close)
        return submission

    def work(self) -> None:
        """Run the engine for ever, on the thread that loaded the model. If the model fails, clients are told first."""
        try:
            self._run()
        except GabError:
            self._fail_submissions()
            raise

    def _fail_submissions(self) -> None:
        deadline = time.monotonic() + FAREWELL_SECONDS
        while self.outstanding and time.monotonic() < deadline:
            for submission in self._submissions:
                submission.failure = Refusal("the model failed, so the server stops. Its log has the cause.", 503)
                submission.loop.call_soon_threadsafe(submission.news.set)
            self._submissions.clear()
            self._wait(FRAME_SECONDS)

    def _wait(self, seconds: float) -> None:
        with suppress(Empty):
            self._inbox.get(timeout=seconds)()

    def _run(self) -> None:
        framed = 0.0
        while True:
            if not self._engine.busy:
                self._wait(IDLE_SECONDS)
            for _ in range(self._inbox.qsize()):
                self._inbox.get()()
            if self._engine.busy:
                self._engine.step()
            if due := (now := time.monotonic()) - framed >= FRAME_SECONDS:
                framed = now
            self._announce(due)

    def _start(self, submission: Submission) -> None:
        self._submissions.append(submission)
        for reply in submission.replies:
            self._engine.start(reply)

    def _cancel(self, submission: Submission) -> None:
        for reply in submission.replies:
            self._engine.cancel(reply)

    def _announce(self, due: bool) -> None:
        woken = [submission for submission in self._submissions if submission.done]
        for submission in woken:
            self._submissions.remove(submission)
        for submission in self._submissions:
            if submission.streams and (due or not submission.announced):
                pieces = sum(len(reply.pieces) for reply in submission.replies)
                if pieces > submission.announced:
                    submission.announced = pieces
                    woken.append(submission)
        if woken:
            woken[0].loop.call_soon_threadsafe(_wake, woken)


def _wake(submissions: list[Submission]) -> None:
    for submission in submissions:
        submission.news.set()
