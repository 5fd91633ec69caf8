"""Tiny random models of every family, with tokenizers that llama.cpp has."""

import json
from pathlib import Path

import numpy as np

from gabctl import formats, ops
from gabctl.formats.model_file import Origin
from gabctl.model import preset, tensors
from gabctl.tokenizer import read_vocabulary
from tests.conftest import FIXTURES
from tests.tokenizer.open_models import write_tokenizer

MANUAL = Path(__file__).parents[2] / "docs"
GAB_VOCABULARY = FIXTURES / "shakespeare-1000.vocab.json"
PROSE = (
    "ROMEO:\nThe river rises in the hills north of the town, and it's 1234 miles (or so) to the sea.\n\n"
    '"Who goes there?" cried the keeper; naïve, he\'d counted 20 + 22 ships, 50% too many... Good night!\n'
) * 4
_GROUPED = {"kv_heads": 2}
_GRANITE = {"attention_scale": 0.2, "embedding_multiplier": 3.0, "residual_multiplier": 0.4, "logits_divisor": 2.0}
CASES = {
    "gab": ("gab", {}),
    "gab mixture": ("gab", {"experts": 4}),
    "gab of odd sizes": ("gab", {"dim": 40, "head_dim": 12, "hidden": 50}),
    "gab mixture of odd sizes": ("gab", {"dim": 36, "heads": 3, "hidden": 50, "experts": 5, "experts_per_token": 3}),
    "llama": ("llama", _GROUPED),
    "llama 3": (
        "llama",
        {"tied_embeddings": False, "rope_scaling": ops.RopeScaling(8.0, 1.0, 4.0, 32), "head_dim": 32},
    ),
    "mixtral": ("mixtral", _GROUPED | {"experts": 4}),
    "qwen2": ("qwen2", _GROUPED),
    "qwen3": ("qwen3", _GROUPED | {"head_dim": 32}),
    "qwen3_moe": ("qwen3_moe", _GROUPED | {"experts": 4, "tied_embeddings": False}),
    "granite": ("granite", _GROUPED | _GRANITE),
    "granitemoe": ("granitemoe", _GROUPED | _GRANITE | {"experts": 5, "experts_per_token": 3}),
}


def open_vocabulary(folder, kind="dated", **config):
    """One of the test tokenizers. A byte-level one splits as GPT-2 does."""
    path = write_tokenizer(folder, kind, **config) / "tokenizer.json"
    fields = json.loads(path.read_text())
    if fields["decoder"]["type"] == "ByteLevel":
        fields["pre_tokenizer"] = fields["pre_tokenizer"]["pretokenizers"][1] | {"use_regex": True}
    path.write_text(json.dumps(fields))
    return read_vocabulary(path)


def random_model(folder, family, options, vocabulary=None, *, origin=Origin("owner/base", "mit"), **fields):  # noqa: B008
    """Gains and biases are random too, so that none can be dropped unnoticed. The embedding has spare rows."""
    vocabulary = vocabulary or (
        read_vocabulary(GAB_VOCABULARY) if family == "gab" else open_vocabulary(folder / "words")
    )
    shape = {"vocab": vocabulary.size + 9, "dim": 64, "layers": 2, "heads": 4, "hidden": 128, "context": 256}
    config, generator = preset(family, **shape | options), np.random.default_rng(0)
    weights = {
        name: (tensor.role == "gain") + generator.standard_normal(tensor.shape, np.float32) * np.float32(0.15)
        for name, tensor in tensors(config).items()
    }
    stored = formats.StoredModel(config, weights, vocabulary, origin=origin, **fields)
    formats.write_safetensors(folder / "random.safetensors", stored, sync=False)
    return folder / "random.safetensors"
