"""Real model files whose replies the tests know."""

import json
from dataclasses import replace
from itertools import pairwise

import numpy as np
from safetensors.numpy import save_file

from gabctl.formats import StoredModel, read_model, write_safetensors
from gabctl.model import ModelConfig, tensors
from gabctl.model.families import preset
from gabctl.tokenizer import BytePairs, read_vocabulary
from tests.conftest import FIXTURES
from tests.tokenizer.open_models import write_tokenizer

TRACE = [b"Let me", b" see."]
# The emoji is split over three tokens.
ANSWER = [
    b"Hello",
    b" th",
    b"ere \xf0\x9f",
    b"\x99",
    b"\x82 [bold]x[/bold]",
    b" <img src=x onerror=alert(1)>",
    b"\x1b[2J!",
]
TRACE_TEXT, ANSWER_TEXT = (b"".join(tokens).decode() for tokens in (TRACE, ANSWER))
SHOWN_ANSWER = ANSWER_TEXT.replace("\x1b", "\\x1b")


def scripted(path, chains, context=256):
    """A dense Gab in which each token of a chain is followed by the next. A token is a marker's name, or new bytes."""
    base = read_vocabulary(FIXTURES / "tiny-dense" / "vocab.json")
    pairs, ids = list(base.pairs), {}
    for token in dict.fromkeys(token for chain in chains for token in chain):
        ids[token] = base.marker(token) if isinstance(token, str) else token[0]
        for byte in b"" if isinstance(token, str) else token[1:]:
            if (ids[token], byte) not in pairs:
                pairs.append((ids[token], byte))
            ids[token] = 256 + pairs.index((ids[token], byte))
    vocabulary = BytePairs(base.reserved, pairs)
    config = ModelConfig(vocab=vocabulary.size, dim=32, layers=1, heads=2, hidden=32, context=context)
    weights = {name: np.full(t.shape, t.role == "gain", np.float32) for name, t in tensors(config).items()}
    channels = {token: channel for channel, token in enumerate(ids)}
    for token, channel in channels.items():
        weights["model.embed_tokens.weight"][ids[token], channel] = 10
    weights["model.layers.0.mlp.up_proj.weight"][:] = np.eye(32)
    for chain in chains:
        for token, following in pairwise(chain):
            weights["model.layers.0.mlp.down_proj.weight"][channels[following], channels[token]] = 10
    write_safetensors(path, StoredModel(config, weights, vocabulary))
    return path


def polite(path, context=256):
    """Always answers ANSWER, after TRACE if it is asked to think."""
    return scripted(path, [["<|assistant|>", *ANSWER, "<|end|>"], ["<think>", *TRACE, "</think>", ANSWER[0]]], context)


def endless(path, context=256):
    """Never ends a trace, nor an answer."""
    chains = [["<|assistant|>", b"on ", b"and ", b"on "], ["<think>", b"hm", b"m, ", b"hm"], ["</think>", b"on "]]
    return scripted(path, chains, context)


def chaotic(path, context):
    """The random mixture of the fixtures, whose replies depend on every token before them."""
    stored = read_model(FIXTURES / "tiny-moe")
    write_safetensors(path, StoredModel(replace(stored.config, context=context), stored.weights, stored.vocabulary))
    return path


def open_model(folder, kind, *, context=256, spare_rows=0, **generation):
    """A random Llama as its makers would publish it, with one of the tests' tokenizers."""
    size = read_vocabulary(write_tokenizer(folder, kind) / "tokenizer.json").size + spare_rows
    config = preset(
        "llama", vocab=size, dim=64, layers=2, heads=4, kv_heads=2, hidden=32, context=context, tied_embeddings=False
    )
    random = np.random.default_rng(0)
    weights = {
        name: random.normal(t.role == "gain", 0.3, t.shape).astype(np.float32) for name, t in tensors(config).items()
    }
    weights["lm_head.weight"][size - spare_rows :] *= 20
    save_file(weights, folder / "model.safetensors")
    shape = {"vocab_size": size, "hidden_size": 64, "intermediate_size": 32, "max_position_embeddings": context}
    shape |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "tie_word_embeddings": False} | shape))
    (folder / "generation_config.json").write_text(json.dumps(generation))
    return folder


def uncached(model, prompt, count):
    """Greedy ids from a whole forward pass for each, without the engine."""
    ids, ends = list(prompt), model.vocabulary.stop_ids
    for _ in range(count):
        token = int(np.asarray(model.transformer.logits(ids))[-1].argmax())
        if token in ends:
            break
        ids.append(token)
    return ids[len(prompt) :]


def log_softmax(model, ids):
    logits = np.asarray(model.transformer.logits(ids), np.float64)
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)
