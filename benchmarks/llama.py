"""The llama.cpp peer. It cannot run Gab, so it runs a Mixtral-shaped twin that reads as many weights per token.

It is driven through its C functions, one call a token, as its own llama-bench drives it.
"""

import ctypes
import logging
from functools import cache
from pathlib import Path

import numpy as np

from benchmarks.harness import Measure, seconds
from benchmarks.models import WARM_UP_TOKENS, cached, random_ids, random_matrix
from gabctl import threads
from gabctl.model import ModelConfig

TYPES = {"f32": "F32", "q8": "Q8_0", "q4": "Q4_0"}  # Q4_0 is the 4-bit type that llama.cpp runs fastest on a CPU
_BLOCK = 32  # weights that share a scale


def twin_file(config: ModelConfig, dtype: str) -> Path:
    return cached(config, f"{dtype}.gguf", lambda path: _write_twin(path, config, dtype))


def _write_twin(path: Path, config: ModelConfig, dtype: str) -> None:
    import gguf

    kind = gguf.GGMLQuantizationType[TYPES[dtype]]
    dim, experts = config.dim, config.experts
    # A gated expert has three matrices to Gab's two. Rounding down can only favour the peer.
    hidden = config.hidden * 2 // 3 // _BLOCK * _BLOCK
    partial = path.with_suffix(".partial")
    writer = gguf.GGUFWriter(partial, "llama")
    writer.add_tokenizer_model("no_vocab")
    writer.add_vocab_size(config.vocab)
    writer.add_context_length(config.context)
    writer.add_embedding_length(dim)
    writer.add_block_count(config.layers)
    writer.add_feed_forward_length(hidden)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.heads)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_layer_norm_rms_eps(config.norm_epsilon)
    writer.add_expert_count(experts)
    writer.add_expert_used_count(config.experts_per_token)

    @cache
    def stored(rows: int, columns: int, role: str, copies: int = 0) -> np.ndarray:
        matrix = gguf.quantize(random_matrix((rows, columns), role), kind)
        return np.stack([matrix] * copies) if copies else matrix

    gain = np.ones(dim, np.float32)
    writer.add_tensor("token_embd.weight", stored(config.vocab, dim, "embedding"), raw_dtype=kind)
    writer.add_tensor("output_norm.weight", gain)
    for layer in range(config.layers):
        block = f"blk.{layer}"
        writer.add_tensor(f"{block}.attn_norm.weight", gain)
        for name in "q", "k", "v", "output":
            writer.add_tensor(f"{block}.attn_{name}.weight", stored(dim, dim, "attention"), raw_dtype=kind)
        writer.add_tensor(f"{block}.ffn_norm.weight", gain)
        writer.add_tensor(f"{block}.ffn_gate_inp.weight", random_matrix((experts, dim), "router", seed=layer))
        for name, shape in ("gate", (hidden, dim)), ("up", (hidden, dim)), ("down", (dim, hidden)):
            writer.add_tensor(
                f"{block}.ffn_{name}_exps.weight", stored(*shape, "feed_forward", experts), raw_dtype=kind
            )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    partial.replace(path)


def _context(config: ModelConfig, dtype: str, flash: bool, sequences: int = 1, unified: bool = False) -> object:
    import llama_cpp as llama

    llama.llama_backend_init()
    logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
    model_settings = llama.llama_model_default_params()
    model_settings.n_gpu_layers = 0
    model = llama.llama_model_load_from_file(bytes(twin_file(config, dtype)), model_settings)
    settings = llama.llama_context_default_params()
    settings.n_ctx = settings.n_batch = config.context
    settings.n_threads = settings.n_threads_batch = threads.count()
    settings.flash_attn_type = int(flash)
    settings.no_perf = True
    settings.n_seq_max, settings.kv_unified = sequences, unified
    return llama.llama_init_from_model(model, settings)


def running(config: ModelConfig, dtype: str, depth: int, pieces: int, piece: int, flash: bool) -> Measure:
    """The rate of `pieces` calls of `piece` tokens each, after `depth` tokens."""
    import llama_cpp as llama

    context = _context(config, dtype, flash)

    def feed(ids: np.ndarray) -> None:
        batch = llama.llama_batch_get_one(ids.ctypes.data_as(ctypes.POINTER(ctypes.c_int32)), len(ids))
        if llama.llama_decode(context, batch):
            raise RuntimeError("llama.cpp could not decode")
        llama.llama_synchronize(context)

    feed(next(random_ids(config, max(depth, WARM_UP_TOKENS))))
    texts = random_ids(config, pieces, piece)

    def measure() -> float:
        llama.llama_memory_seq_rm(llama.llama_get_memory(context), 0, depth, -1)
        text = next(texts)
        return text.size / seconds(lambda: [feed(ids) for ids in text])

    measure()
    return measure


def batched(config: ModelConfig, dtype: str, sequences: int, steps: int, flash: bool, unified: bool) -> Measure:
    """The rate of `steps` calls with one token for each of several new sequences, as in llama-batched-bench."""
    import llama_cpp as llama

    context = _context(config, dtype, flash, sequences, unified)
    batch = llama.llama_batch_init(sequences, 0, 1)
    batch.n_tokens = sequences
    texts = random_ids(config, steps, sequences)

    def decode(text: np.ndarray) -> None:
        for position, ids in enumerate(text.tolist()):
            for row, token in enumerate(ids):
                batch.token[row], batch.pos[row], batch.logits[row] = token, position, True
                batch.n_seq_id[row], batch.seq_id[row][0] = 1, row
            if llama.llama_decode(context, batch):
                raise RuntimeError("llama.cpp could not decode")
            llama.llama_synchronize(context)

    def measure() -> float:
        llama.llama_memory_clear(llama.llama_get_memory(context), False)
        text = next(texts)
        return text.size / seconds(lambda: decode(text))

    measure()
    return measure
