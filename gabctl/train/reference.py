"""The starting model's log-probabilities of each pair's replies. They are computed once, and kept with the run."""

import time
import zlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import batched

import numpy as np

from gabctl.data.batches.feed import Row, deal
from gabctl.data.batches.pairs import pairs_in, reply_logprobs
from gabctl.errors import InputError
from gabctl.formats import read_tensors, write_tensors
from gabctl.progress import ShowProgress
from gabctl.runs.writer import RunWriter
from gabctl.train.step import Trainer

_TENSOR = "logprobs"
_BATCHES_AT_ONCE = 8  # for each worker, between looks at the clock
_SAVE_SECONDS = 60


class Reference:
    """`logprobs` is `[pairs, 2]`, and NaN for a pair that has not been needed. `key` stands for all that decides it."""

    def __init__(self, pairs: int, key: str, run: RunWriter | None) -> None:
        self.logprobs, self._key, self._run = np.full((pairs, 2), np.nan, np.float32), key, run

    def _checksum(self, logprobs: np.ndarray) -> str:
        return str(zlib.crc32(logprobs.tobytes(), zlib.crc32(self._key.encode())))

    def _stored(self) -> bytes:
        """A file that is damaged, or is of other pairs or another model, is made again."""
        with suppress(InputError, KeyError):
            if self._run and self._run.reference.exists():
                tensors, metadata = read_tensors(self._run.reference)
                if metadata["crc32"] == self._checksum(tensors[_TENSOR]):
                    return tensors[_TENSOR].tobytes()
        return b""

    def _save(self) -> None:
        if self._run:
            with self._run.publishing(self._run.reference) as path:
                write_tensors(path, {_TENSOR: self.logprobs}, {"crc32": self._checksum(self.logprobs)})

    def complete(self, trainer: Trainer, splits: Sequence[Iterable[Row]], count: int, progress: ShowProgress) -> None:
        """Compute what these rows need and the run lacks. There are `count` of them in all."""
        if stored := trainer.team.broadcast(self._stored()):
            self.logprobs[:] = np.frombuffer(stored, np.float32).reshape(-1, 2)
        settings, model, saved_at = trainer.recipe.train, cache(trainer.starting_model), time.monotonic()
        size = _BATCHES_AT_ONCE * trainer.team.size * max(settings.micro_tokens // settings.longest_context, 1)
        with progress("Scoring the reference", count, "rows") as advance:
            for rows in (rows for split in splits for rows in batched(split, size, strict=False)):
                if missing := [row for row in rows if np.isnan(self.logprobs[pairs_in([row])[0]]).any()]:
                    found = trainer.measure(
                        partial(reply_logprobs, model()), deal(missing, settings.micro_tokens), bool
                    )
                    assert found
                    self.logprobs[found[0]] = found[1]
                    if time.monotonic() - saved_at > _SAVE_SECONDS:
                        self._save()
                        saved_at = time.monotonic()
                advance(len(rows))
        if self.logprobs.tobytes() != stored:
            self._save()
        trainer.team.gather(None, "reference")
