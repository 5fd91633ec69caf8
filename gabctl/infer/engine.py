"""The generation engine. Replies share its steps, and join or leave between any two.

An engine belongs to the thread that loaded its model.
"""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from gabctl import ops
from gabctl.errors import GabError
from gabctl.infer.logprobs import logprobs_of
from gabctl.infer.reply import Piece, Reply
from gabctl.infer.settings import Settings
from gabctl.infer.slots import Slot, Slots
from gabctl.model import Transformer
from gabctl.tokenizer import Vocabulary

PROMPT_CHUNK = 512  # prompt tokens in one step: enough to multiply at full speed, few enough to keep others streaming
_UNUSED = ops.Draw(0.0, 1, 1.0, 0.0, 0.0)  # for a row that is still reading its prompt


class _Step(NamedTuple):
    """A forward pass and its draws, which a GPU may still be working on."""

    replies: list[Reply]
    drawn: list[bool]
    logits: mx.array
    ids: mx.array


class Engine:
    def __init__(self, transformer: Transformer, vocabulary: Vocabulary, places: int = 1) -> None:
        """`places` is the number of slots: so many replies run together, and so many sequences stay cached."""
        self.transformer, self.vocabulary = transformer, vocabulary
        self.context = transformer.config.context
        self._slots = Slots(transformer, places)
        self._waiting: deque[Reply] = deque()
        self._running: dict[Reply, Slot] = {}
        self._ahead: _Step | None = None
        self._lazy = not ops.kernels_run()

    @property
    def busy(self) -> bool:
        return bool(self._running or self._waiting)

    def start(self, reply: Reply) -> None:
        self._waiting.append(reply)

    def cancel(self, reply: Reply) -> None:
        """End a reply where it stands, if it has not ended."""
        if reply.finish:
            return
        reply.end("cancelled")
        if reply in self._running:
            self._slots.release(self._running.pop(reply))
        else:
            self._waiting.remove(reply)

    def step(self) -> None:
        """Give each running reply its next token, or read on in its prompt. The engine must be `busy`."""
        step, self._ahead = self._ahead or self._feed_pending(), None
        if self._lazy and self._is_steady(step):
            # The next pass starts from ids that the host has not seen, so the device works while it reads these.
            caches = [self._running[reply].cache for reply in step.replies]
            self._ahead = self._draw(step.replies, self.transformer.extend(caches, step.ids, [1] * len(caches)))
        self._collect(step)

    def stream(self, reply: Reply) -> Generator[list[Piece]]:
        """Run one reply, yielding the new pieces after every step. Closing the iterator cancels it."""
        self.start(reply)
        shown = 0
        try:
            while not reply.finish:
                self.step()
                yield reply.pieces[shown:]
                shown = len(reply.pieces)
        finally:
            self.cancel(reply)

    def finish_all(self, replies: Iterable[Reply]) -> Iterator[Reply]:
        """Run replies together, and yield each in its turn once it has ended."""
        started: deque[Reply] = deque()
        for reply in replies:
            self.start(reply)
            started.append(reply)
            while len(self._waiting) >= self._slots.count:
                self.step()
                while started and started[0].finish:
                    yield started.popleft()
        for reply in started:
            while not reply.finish:
                self.step()
            yield reply

    def warm_up(self) -> None:
        """Load or compile what reading a prompt and decoding need, so that the first reply does not wait for it."""
        settings = Settings(max_tokens=3, seed=0)
        list(self.finish_all([Reply(self.vocabulary, [0] * min(self.context, 40), settings)]))

    def _admit(self) -> None:
        while self._waiting and self._slots.free:
            reply = self._waiting[0]
            prompt = np.array(reply.prompt, np.int32)
            if not reply.score_prompt and self._slots.worth_waiting(prompt):
                return
            slot = self._slots.take(prompt, 0 if reply.score_prompt else len(prompt) - 1)
            reply.cached = slot.cache.length
            self._running[self._waiting.popleft()] = slot

    def _feed_pending(self) -> _Step:
        self._admit()
        replies, slots = list(self._running), list(self._running.values())
        counts, spare = [], PROMPT_CHUNK - 1
        for slot in slots:
            counts.append(min(slot.pending, spare + 1))
            spare -= counts[-1] - 1
        fed = [slot.ids[slot.cache.length :][:count] for slot, count in zip(slots, counts, strict=True)]
        scoring = any(reply.score_prompt and not reply.tokens for reply in replies)
        ids = mx.array(np.concatenate(fed) if len(fed) > 1 else fed[0])
        logits = self.transformer.extend([slot.cache for slot in slots], ids, counts, every_place=scoring)
        return self._draw(replies, self._score_prompts(replies, counts, logits) if scoring else logits)

    def _score_prompts(self, replies: list[Reply], counts: list[int], logits: mx.array) -> mx.array:
        """Note the log-probabilities of the prompts' tokens, and keep only each sequence's last row of logits."""
        ends = np.cumsum(counts)
        rows = ops.view(logits)
        for reply, count, end in zip(replies, counts, ends, strict=True):
            if reply.score_prompt:
                targets = reply.prompt[len(reply.prompt_logprobs) + 1 :][:count]
                own = rows[end - count :][: len(targets)]
                reply.prompt_logprobs += logprobs_of(own, targets, reply.logprobs or 0, self.vocabulary.size)
        return mx.array(rows[ends - 1])

    def _draw(self, replies: list[Reply], logits: mx.array) -> _Step:
        drawn = [self._running[reply].pending <= 0 for reply in replies]
        draws = [reply.draw() if ready else _UNUSED for reply, ready in zip(replies, drawn, strict=True)]
        ids = ops.sample(logits, self.vocabulary.size, draws)
        if self._lazy:
            mx.async_eval(ids)
        return _Step(replies, drawn, logits, ids)

    def _is_steady(self, step: _Step) -> bool:
        """Whether the same replies take the next step too, as far as can be told before their tokens are read."""
        if not all(step.drawn) or (self._waiting and self._slots.free):
            return False
        return all(reply.can_run_ahead and self._running[reply].length < self.context for reply in step.replies)

    def _collect(self, step: _Step) -> None:
        for row, (reply, token) in enumerate(zip(step.replies, ops.view(step.ids).tolist(), strict=True)):
            if reply.finish or not step.drawn[row]:
                continue
            if token < 0:
                raise GabError("the model gives logits that are not finite, so its weights are damaged or diverged.")
            if (forced := reply.forced) is not None:
                token = forced
            if reply.logprobs is not None:
                reply.token_logprobs += logprobs_of(
                    ops.view(step.logits)[row : row + 1], [token], reply.logprobs, self.vocabulary.size
                )
            reply.accept(token)
            if reply.finish:
                self._slots.release(self._running.pop(reply))
            else:
                self._running[reply].append(token, len(self.vocabulary.start_ids))
