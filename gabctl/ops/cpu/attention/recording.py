"""Recording the kernels of a decode step once, and replaying them with no Python in between."""

from collections.abc import Callable
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from gabctl.ops.arguments import Continuations
from gabctl.ops.cpu.attention.kv_cache import cached_spans, room
from gabctl.ops.cpu.runtime.autodiff import Recorder, checked_ids, memory_of, recorder
from gabctl.ops.cpu.runtime.program import program

type Step = Callable[[mx.array, Continuations], mx.array]

_RECORDED_TOKENS = 256  # in all the recordings kept: each holds its activations, under 1 MB a token


@dataclass(frozen=True)
class RecordedContinuations(Continuations):
    spans: np.ndarray  # which every layer must read, because a replay writes the new ones there


def _token_spans(sequences: Continuations) -> np.ndarray:
    """A span for each new token, so that several tokens of one sequence are a batch like any other."""
    spans = cached_spans(sequences).tolist()
    return np.array([(first + i, 1, past + i, *memory) for first, count, past, *memory in spans for i in range(count)])


class _Recording:
    """Only the ids and the spans differ from step to step, and the kernels read both from memory."""

    def __init__(self, step: Step, ids: mx.array, sequences: Continuations, spans: np.ndarray) -> None:
        own_ids = mx.array(np.array(ids, np.int32))
        self.ids, self.spans = np.asarray(own_ids), spans
        self.room = room(spans)  # the RoPE table and the scratch memory reach this far
        self.recorder = Recorder({self.ids.ctypes.data: own_ids})
        token = recorder.set(self.recorder)
        try:
            with program() as self.program:
                self.logits = memory_of(step(own_ids, RecordedContinuations(sequences.caches, sequences.counts, spans)))
        finally:
            recorder.reset(token)

    def replay(self, ids: mx.array, spans: np.ndarray) -> None:
        self.ids[:], self.spans[:] = checked_ids(ids, self.recorder.id_limit), spans
        self.program.run()


def decoder(step: Step) -> Step:
    recordings: dict[int, _Recording] = {}  # by the number of tokens, the latest used last

    def decode(ids: mx.array, sequences: Continuations) -> mx.array:
        spans, recording = _token_spans(sequences), recordings.pop(ids.size, None)
        if recording and room(spans) <= recording.room:
            recording.replay(ids, spans)
        else:
            recording = _Recording(step, ids, sequences, spans)
        recordings[ids.size] = recording
        while len(recordings) > 1 and sum(recordings) > _RECORDED_TOKENS:
            del recordings[next(iter(recordings))]
        return mx.array(recording.logits)

    return decode
