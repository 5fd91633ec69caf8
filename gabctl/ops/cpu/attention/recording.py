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

_RECORDINGS = 8  # each holds the activations of its step, about 1 MB a sequence for Gab 1B


@dataclass(frozen=True)
class RecordedContinuations(Continuations):
    spans: np.ndarray  # which every layer must read, because a replay writes the new ones there


class _Recording:
    """Only the ids and the spans differ from step to step, and the kernels read both from memory."""

    def __init__(self, step: Step, ids: mx.array, sequences: Continuations, spans: np.ndarray) -> None:
        own_ids = mx.array(np.array(ids, np.int32))
        self.ids, self.spans = np.asarray(own_ids), spans
        self.room = room(spans)  # the RoPE table and the scratch memory reach this far
        self.recorder = Recorder({self.ids.ctypes.data})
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
    recordings: dict[int, _Recording] = {}  # by the number of sequences, the latest used last

    def decode(ids: mx.array, sequences: Continuations) -> mx.array:
        spans, recording = cached_spans(sequences), recordings.pop(ids.size, None)
        if recording and all(cache.length < recording.room for cache in sequences.caches):
            recording.replay(ids, spans)
        else:
            recording = _Recording(step, ids, sequences, spans)
        recordings[ids.size] = recording
        if len(recordings) > _RECORDINGS:
            del recordings[next(iter(recordings))]
        return mx.array(recording.logits)

    return decode
