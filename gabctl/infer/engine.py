"""The generation engine. Replies share its steps, and join or leave between any two.

An engine belongs to the thread that loaded its model.
"""

import time
from collections import defaultdict, deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from gabctl import ops
from gabctl.errors import GabError
from gabctl.infer.logprobs import logprobs_of
from gabctl.infer.reply import Piece, Reply
from gabctl.infer.settings import Settings
from gabctl.infer.slots import Slot, Slots
from gabctl.infer.speculation import LONGEST_DRAFT, Drafter, Planner
from gabctl.model import Transformer
from gabctl.tokenizer import Vocabulary

PROMPT_CHUNK = 512  # prompt tokens in one step: enough to multiply at full speed, few enough to keep others streaming


class _Pass(NamedTuple):
    """A forward pass, which a GPU may still be working on."""

    logits: mx.array
    rows: dict[Reply, int]  # for each reply that has read its prompt, the row for its next token
    drafts: dict[Reply, list[int]]  # guesses at a reply's next tokens; a further row follows each


class Engine:
    def __init__(self, transformer: Transformer, vocabulary: Vocabulary, places: int = 1) -> None:
        """`places` is the number of slots: so many replies run together, and so many sequences stay cached."""
        self.transformer, self.vocabulary = transformer, vocabulary
        self.context = transformer.config.context
        self._slots = Slots(transformer, places)
        self._waiting: deque[Reply] = deque()
        self._running: dict[Reply, Slot] = {}
        self._drafters: dict[Reply, Drafter] = {}
        self._twins: dict[Reply, Sequence[Reply]] = {}  # those that have the same tokens as this one so far
        self._ahead: _Pass | None = None
        self._lazy = not ops.kernels_run()
        self._planner = Planner(timed=not self._lazy, mixture=bool(transformer.config.experts))

    @property
    def busy(self) -> bool:
        return bool(self._running or self._waiting)

    def start(self, reply: Reply, *twins: Reply) -> None:
        """`twins` have its prompt. Each is computed only from where it draws another token."""
        if twins:
            self._twins[reply] = twins
        self._waiting.append(reply)

    def cancel(self, reply: Reply) -> None:
        """End a reply where it stands, if it has not ended."""
        if reply.finish:
            return
        reply.end("cancelled")
        if reply in self._running:
            self._release(reply)
        elif reply in self._waiting:
            self._waiting.remove(reply)
        if twins := self._twins.pop(reply, ()):
            self.start(*twins)
        others = {first: [twin for twin in twins if twin is not reply] for first, twins in self._twins.items()}
        self._twins = {first: twins for first, twins in others.items() if twins}

    def step(self) -> None:
        """Give each running reply its next token or several, or read on in its prompt. The engine must be `busy`."""
        (logits, rows, drafts), self._ahead = self._ahead or self._feed(), None
        rows = first_rows = {reply: row for reply, row in rows.items() if not reply.finish}
        guesses = {reply: iter(draft) for reply, draft in drafts.items()}
        # A token is drawn just as it would be without a draft. If the draft has it too, the next row is good.
        while rows:
            ids = self._draw(logits, rows)
            if self._lazy and not drafts and self._is_steady(rows):
                self._run_ahead(ids)
            confirmed = {}
            for (reply, row), drawn in zip(rows.items(), ops.view(ids).tolist(), strict=True):
                token = self._accept(reply, drawn, logits, row)
                if token != drawn:
                    self._ahead = None
                if reply in guesses and token == next(guesses[reply], None) and not reply.finish:
                    reply.accepted += 1
                    confirmed[reply] = row + 1
            rows = confirmed
        if shared := {reply: row for reply, row in first_rows.items() if reply in self._twins}:
            self._step_twins(logits, shared)
        if not self._ahead:
            for slot in self._running.values():
                slot.rewind()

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
            prompt = np.array([*reply.prompt, *reply.tokens], np.int32)  # a twin that has parted has tokens
            if not reply.score_prompt and self._slots.worth_waiting(prompt, reply.owner):
                return
            slot = self._slots.take(prompt, reply.owner, 0 if reply.score_prompt else len(prompt) - 1)
            reply.cached = slot.cache.length
            self._running[self._waiting.popleft()] = slot
            if reply.settings.speculate and reply not in self._twins:
                self._drafters[reply] = Drafter()

    def _release(self, reply: Reply) -> None:
        self._slots.release(self._running.pop(reply))
        self._drafters.pop(reply, None)

    def _feed(self) -> _Pass:
        self._admit()
        reading = any(slot.pending > 1 or not reply.tokens for reply, slot in self._running.items())
        return self._read_prompts() if reading else self._decode()

    def _decode(self) -> _Pass:
        drafts = self._drafts()
        ids, counts, rows = list[int](), [], {}
        for reply, slot in self._running.items():
            draft, rows[reply] = drafts.get(reply, ()), len(ids)
            ids += [int(slot.ids[slot.length - 1]), *draft]
            counts.append(1 + len(draft))
            reply.drafted += len(draft)
        caches, started = [slot.cache for slot in self._running.values()], time.perf_counter()
        logits = self.transformer.extend(caches, mx.array(ids, mx.int32), counts, every_place=True)
        self._planner.note(len(ids), time.perf_counter() - started)
        return _Pass(logits, rows, drafts)

    def _drafts(self) -> dict[Reply, list[int]]:
        """None while replies wait to join a batch: drafts would change when they do, and so how it is rounded."""
        if not self._drafters or (self._waiting and self._slots.count > 1):
            return {}
        if self._planner.too_many(len(self._running)):
            return {}
        guesses = {}
        for reply, drafter in self._drafters.items():
            slot = self._running[reply]
            room = min(self.context - slot.length, reply.limit - len(reply.tokens) - 1)
            guesses[reply] = drafter.guess(slot.ids[: slot.length], min(room, LONGEST_DRAFT))
        return self._planner.choose(guesses, len(self._running))

    def _run_ahead(self, ids: mx.array) -> None:
        """Start the next pass from ids that the host has not seen, so that the device works while it reads them."""
        logits = self.transformer.extend([slot.cache for slot in self._running.values()], ids, [1] * ids.size)
        mx.async_eval(logits)
        self._ahead = _Pass(logits, {reply: row for row, reply in enumerate(self._running)}, {})

    def _read_prompts(self) -> _Pass:
        replies, slots = list(self._running), list(self._running.values())
        counts, spare = [], PROMPT_CHUNK - 1
        for slot in slots:
            counts.append(min(slot.pending, spare + 1))
            spare -= counts[-1] - 1
        fed = [slot.ids[slot.cache.length :][:count] for slot, count in zip(slots, counts, strict=True)]
        scoring = any(reply.score_prompt and not reply.tokens for reply in replies)
        ids = mx.array(np.concatenate(fed) if len(fed) > 1 else fed[0])
        logits = self.transformer.extend([slot.cache for slot in slots], ids, counts, every_place=scoring)
        rows = {reply: row for row, reply in enumerate(replies) if not slots[row].pending}
        return _Pass(self._score_prompts(replies, counts, logits) if scoring else logits, rows, {})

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

    def _draw(self, logits: mx.array, rows: dict[Reply, int]) -> mx.array:
        if list(rows.values()) != list(range(len(logits))):
            logits = ops.embed(logits, mx.array(list(rows.values()), mx.int32))
        ids = ops.sample(logits, self.vocabulary.size, [reply.draw() for reply in rows])
        if self._lazy:
            mx.async_eval(ids)
        return ids

    def _step_twins(self, logits: mx.array, rows: dict[Reply, int]) -> None:
        """Twins draw from the row of their reply. Those that part from it are next to get a slot, and its cache."""
        twins = {twin: row for reply, row in rows.items() for twin in self._twins[reply]}
        for (twin, row), drawn in zip(twins.items(), ops.view(self._draw(logits, twins)).tolist(), strict=True):
            self._accept(twin, drawn, logits, row)
        for reply in rows:
            by_token = defaultdict(list)
            for member in reply, *self._twins.pop(reply):
                if not member.finish:
                    by_token[member.tokens[-1]].append(member)
            for first, *others in by_token.values():
                if others:
                    self._twins[first] = others
                if first is not reply:
                    self._waiting.appendleft(first)

    def _is_steady(self, rows: dict[Reply, int]) -> bool:
        """Whether these replies take a plain step next, as far as can be told before their tokens are read."""
        if len(rows) < len(self._running) or (self._waiting and self._slots.free):
            return False
        going_on = (
            len(reply.tokens) + 1 < reply.limit and self._running[reply].length < self.context for reply in rows
        )
        return all(going_on) and not self._drafts()

    def _accept(self, reply: Reply, drawn: int, logits: mx.array, row: int) -> int:
        if drawn < 0:
            raise GabError("the model gives logits that are not finite, so its weights are damaged or diverged.")
        token = reply.settle(drawn)
        if reply.logprobs is not None:
            own = ops.view(logits)[row : row + 1]
            reply.token_logprobs += logprobs_of(own, [token], reply.logprobs, self.vocabulary.size)
        reply.accept(token)
        if reply not in self._running:  # a twin
            return token
        if reply.finish:
            self._release(reply)
        else:
            self._running[reply].append(token, len(self.vocabulary.start_ids))
            if drafter := self._drafters.get(reply):
                drafter.learn(token)
        return token
