"""The llama.cpp peer, driven through its C functions as its own llama-bench drives it: no server, and no sampling."""

import ctypes
import logging
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
lazy import llama_cpp

from benchmarks.harness import Measure, Sample, seconds
from benchmarks.workloads import CLIENT_REPLY, CLIENTS, DEPTH, OPENING, PROMPT, REPLY, passages
from gabctl import threads

_WARM_UP = 64  # tokens: enough to reach the experts, so that no round waits for a page of the file
_REPEATED = 125  # tokens: what a deep cache is filled with


class Flags(NamedTuple):
    flash: bool = True
    cache: str = "f16"
    micro_batch: int = 512
    unified: bool = True  # one cache for all sequences

    def __str__(self) -> str:
        words = "-fa" * self.flash, f"{self.cache} cache" * (self.cache != "f16"), "split cache" * (not self.unified)
        return ", ".join(filter(None, (*words, f"-ub {self.micro_batch}" * (self.micro_batch != 512)))) or "no -fa"


def _start() -> None:
    llama_cpp.llama_backend_init()
    logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)


def quantize(source: Path, destination: Path, kind: str) -> None:
    _start()
    settings, partial = llama_cpp.llama_model_quantize_default_params(), destination.with_suffix(".partial")
    settings.ftype, settings.nthread = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}"), threads.count()
    if llama_cpp.llama_model_quantize(bytes(source), bytes(partial), ctypes.byref(settings)):
        raise RuntimeError(f"llama.cpp could not quantize {source}")
    partial.replace(destination)


class Context:
    def __init__(self, path: Path, flags: Flags, length: int, sequences: int = 1) -> None:
        _start()
        model_settings = llama_cpp.llama_model_default_params()
        model_settings.n_gpu_layers = 0
        if not (model := llama_cpp.llama_model_load_from_file(bytes(path), model_settings)):
            raise RuntimeError(f"llama.cpp could not load {path}")
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx, settings.n_ubatch, settings.n_seq_max = length, flags.micro_batch, sequences
        settings.n_threads = settings.n_threads_batch = threads.count()
        settings.flash_attn_type, settings.kv_unified, settings.no_perf = int(flags.flash), flags.unified, True
        settings.type_k = settings.type_v = getattr(llama_cpp, f"GGML_TYPE_{flags.cache.upper()}")
        self.handle = llama_cpp.llama_init_from_model(model, settings)
        self.memory = llama_cpp.llama_get_memory(self.handle)
        self._vocab = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
        self._batch = llama_cpp.llama_batch_init(PROMPT, 0, 1)

    def _decode(self, batch: object) -> None:
        if llama_cpp.llama_decode(self.handle, batch):
            raise RuntimeError("llama.cpp could not decode")
        llama_cpp.llama_synchronize(self.handle)

    def feed(self, ids: np.ndarray) -> None:
        """Add int32 ids to the first sequence, with logits for the last one."""
        self._decode(llama_cpp.llama_batch_get_one(ids.ctypes.data_as(ctypes.POINTER(ctypes.c_int32)), len(ids)))

    def logits(self, tokens: Iterable[tuple[int, int, int]]) -> np.ndarray:
        """Those that follow each (id, sequence, position). They last until the next call."""
        batch = self._batch
        for row, (token, sequence, position) in enumerate(tokens):
            batch.token[row], batch.pos[row], batch.logits[row] = token, position, True
            batch.n_seq_id[row], batch.seq_id[row][0], batch.n_tokens = 1, sequence, row + 1
        self._decode(batch)
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits(self.handle), (batch.n_tokens, self._vocab))

    def keep(self, length: int) -> None:
        """Forget all later positions, in every sequence."""
        llama_cpp.llama_memory_seq_rm(self.memory, -1, length, -1)

    def decoding_rate(self, ids: np.ndarray) -> float:
        return len(ids) / seconds(lambda: [self.feed(token) for token in ids[:, None]])


def alone(path: Path, ids: np.ndarray, flags: Flags) -> Measure:
    context, prompts = Context(path, flags, PROMPT), passages(ids, PROMPT)
    context.feed(ids[:_WARM_UP])

    def measure() -> Sample:
        prompt = next(prompts)
        context.keep(0)
        took = seconds(lambda: context.feed(prompt))
        context.keep(OPENING)
        return {"prompt": PROMPT / took, "decode": context.decoding_rate(prompt[OPENING:][:REPLY])}

    return measure


def deep(path: Path, ids: np.ndarray, flags: Flags) -> Measure:
    """The cache holds copies of one passage, which cost a step what any text does, and save minutes of reading."""
    context, replies = Context(path, flags, DEPTH + REPLY, sequences=2), passages(ids[DEPTH:], REPLY)
    context.feed(ids[:_REPEATED])
    state = (ctypes.c_uint8 * llama_cpp.llama_state_seq_get_size(context.handle, 0))()
    llama_cpp.llama_state_seq_get_data(context.handle, state, len(state), 0)
    for start in range(_REPEATED, DEPTH, _REPEATED):
        if not llama_cpp.llama_state_seq_set_data(context.handle, state, len(state), 1):
            raise RuntimeError("llama.cpp could not fill its cache")
        llama_cpp.llama_memory_seq_add(context.memory, 1, -1, -1, start)
        llama_cpp.llama_memory_seq_cp(context.memory, 1, 0, -1, -1)
        llama_cpp.llama_memory_seq_rm(context.memory, 1, -1, -1)
    context.feed(ids[:1])  # turns the copied keys to their new positions

    def measure() -> float:
        context.keep(DEPTH)
        return context.decoding_rate(next(replies))

    return measure


def together(path: Path, ids: np.ndarray, flags: Flags) -> Measure:
    """One token for each of several new sequences in every step, as in llama-batched-bench."""
    context, texts = Context(path, flags, CLIENTS * CLIENT_REPLY, CLIENTS), passages(ids, CLIENTS * CLIENT_REPLY)

    def decode(text: np.ndarray) -> None:
        context.keep(0)
        for position, tokens in enumerate(text.reshape(CLIENTS, -1).T.tolist()):
            context.logits((token, sequence, position) for sequence, token in enumerate(tokens))

    decode(ids[:_WARM_UP])
    return lambda: CLIENTS * CLIENT_REPLY / seconds(lambda: decode(next(texts)))
