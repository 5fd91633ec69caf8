from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gabctl import ops
from gabctl.formats import StoredModel
from gabctl.model import FAMILIES, GAB_1B, Transformer, preset, tensors
from gabctl.model.tensors import EMBEDDING
from gabctl.progress import no_progress
from gabctl.quantize import Calibrator
from gabctl.quantize.bits import choose_bits, size_limit
from gabctl.quantize.moments import Walk
from gabctl.quantize.rounding import Rounder
from gabctl.quantize.sensitivity import sensitivities
from gabctl.quantize.sites import sites_of
from gabctl.quantize.text import choose_text, sample_text, text_shape

SHAPE = {"vocab": 90, "dim": 64, "layers": 2, "heads": 4, "hidden": 72, "context": 32}
OPTIONS = {
    "gab": {"experts": 4},
    "mixtral": {"experts": 4, "kv_heads": 2},
    "qwen2": {"tied_embeddings": False},
    "qwen3": {"head_dim": 24},
    "qwen3_moe": {"experts": 4, "normalize_top_k": False},
    "granitemoe": {"experts": 4, "embedding_multiplier": 3.0, "residual_multiplier": 0.4},
}
POOL = ThreadPoolExecutor(1)
SMOLLM2 = preset("llama", vocab=49152, dim=576, layers=30, heads=9, kv_heads=3, hidden=1536, context=8192)
SMOLLM2_360M = preset("llama", vocab=49152, dim=960, layers=32, heads=15, kv_heads=5, hidden=2560, context=8192)
GRANITE = preset(
    "granitemoe", vocab=49152, dim=1024, layers=24, heads=16, kv_heads=8, hidden=512, context=4096, experts=32,
    experts_per_token=8,
)  # fmt: skip


def random_model(family):
    """Gains differ widely, as in a trained model, and no bias is zero."""
    config, random, weights = preset(family, **SHAPE | OPTIONS.get(family, {})), np.random.default_rng(0), {}
    for name, tensor in tensors(config).items():
        values = random.standard_normal(tensor.shape, np.float32)
        weights[name] = np.exp(0.5 * values) if tensor.role == "gain" else values * 0.06
    return StoredModel(config, weights)


def logprobs(stored, text):
    model = Transformer(stored.config, {name: ops.place(weight) for name, weight in stored.weights.items()})
    logits = np.concatenate([np.array(model.logits(row)) for row in text]).astype(np.float64)
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def divergence(first, second, text):
    a, b = logprobs(first, text), logprobs(second, text)
    return (np.exp(a) * (a - b)).sum(axis=1).mean()


def own_text(stored, rows):
    return sample_text(stored, (rows, text_shape(stored.config)[1]), lambda count: None)


@given(rows=st.integers(1, 70), columns=st.integers(1, 200), bits=st.sampled_from(ops.CODE_BITS))
def test_with_uncorrelated_inputs_a_weight_is_off_by_no_more_than_the_grid_clips(rows, columns, bits):
    random = np.random.default_rng(columns)
    matrix = random.standard_normal((rows, columns), np.float32)
    rounded = Rounder(np.diag(random.uniform(1, 9, columns).astype(np.float32))).round(matrix, bits)
    assert (rounded.bits, rounded.shape) == (bits, matrix.shape)
    clipped, by_bf16 = 0.65 / (2**bits - 1), 2**-8
    assert np.abs(ops.to_float32(rounded) - matrix).max() <= 2 * np.abs(matrix).max() * (clipped + by_bf16)


def test_errors_are_made_up_for_where_inputs_are_correlated():
    random = np.random.default_rng(0)
    mixing = random.standard_normal((192, 192), np.float32) * 0.97 ** np.arange(192, dtype=np.float32)
    hessian, matrix = mixing @ mixing.T + np.eye(192) / 100, random.standard_normal((40, 192), np.float32)
    ours, plain = (ops.to_float32(q) - matrix for q in (Rounder(hessian).round(matrix, 5), ops.cast(matrix, "q5")))
    assert np.square(ours @ mixing).sum() < 0.1 * np.square(plain @ mixing).sum()


@pytest.mark.parametrize("family", FAMILIES)
def test_the_walk_computes_what_the_transformer_does(family):
    stored = random_model(family)
    text = np.random.default_rng(1).integers(90, size=(3, 32), dtype=np.int32)
    walk, model = Walk(stored, text, POOL), Transformer.from_stored(stored.config, stored.weights)
    assert len(list(walk.layers("", no_progress))) == 5
    logits = model.unembed(model.final_norm(ops.own(walk.states)))
    np.testing.assert_allclose(logits, np.concatenate([model.logits(row) for row in text]), atol=1e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_rescaled_model_is_the_same_model(family):
    stored = random_model(family)
    text, weights, parts = np.arange(64, dtype=np.int32).reshape(2, 32), dict(stored.weights), defaultdict(list)
    for layer in Walk(stored, text, POOL).layers("", no_progress):
        sites, changed = sites_of(stored, layer)
        weights |= changed
        for site in sites:
            for name in site.parts:
                parts[name].append(site.rescaled(name, slice(None)))
    assert parts.keys() == {name for name, tensor in tensors(stored.config).items() if tensor.is_matrix}
    weights |= {name: np.stack(own).reshape(weights[name].shape) for name, own in parts.items()}
    gain = "model.layers.1.post_attention_layernorm.weight"
    assert np.abs(weights[gain] / stored.weights[gain] - 1).max() > 0.05
    np.testing.assert_allclose(logprobs(StoredModel(stored.config, weights), text), logprobs(stored, text), atol=1e-4)


def test_the_divergence_that_is_foretold_is_about_the_real_one():
    stored = random_model("llama")
    text = own_text(stored, 32)
    foretold = sum(sensitivities(stored, text, POOL, no_progress).values())
    real = divergence(stored, Calibrator(stored.config, text).quantize(stored, (4,)), text[-8:])
    assert 0.6 * real < foretold < 1.6 * real


def test_an_expert_that_no_token_chooses_is_rounded_as_well_as_any():
    stored = random_model("mixtral")
    stored.weights[EMBEDDING][:, 0] = 3
    stored.weights["model.layers.0.mlp.router.weight"][3, 0] = -30
    text, name = own_text(stored, 32), "model.layers.0.mlp.experts"
    rounded = Calibrator(stored.config, text).quantize(stored, (4,))
    assert list(Walk(stored, text, POOL).layers("", no_progress))[1].inner[3].tokens == 128
    ours, theirs = (ops.to_float32(model.weights[f"{name}.down_proj.weight"])[3] for model in (rounded, stored))
    assert min(np.corrcoef(a, b)[0, 1] for a, b in zip(ours.T, theirs.T, strict=True)) > 0.97


def matrix_bytes(config, bits):
    return sum(tensors(config)[name].size * (own + 0.5) / 8 for name, own in bits.items())


@pytest.mark.parametrize(
    ("config", "q4_k_m"), [(SMOLLM2, 105_454_592), (SMOLLM2_360M, 270_590_944), (GRANITE, 821_847_456)]
)
def test_the_size_limit_is_just_under_q4_k_m(config, q4_k_m):
    besides = 2e6 + 4 * sum(tensor.size for tensor in tensors(config).values() if not tensor.is_matrix)
    assert 0.97 * q4_k_m < size_limit(config) + besides < q4_k_m


@pytest.mark.parametrize("widths", [ops.CODE_BITS, (4, 5, 8)])
def test_bits_go_where_they_matter_and_stay_within_the_limit(widths):
    costs = {name: tensor.size * 1e-9 for name, tensor in tensors(GRANITE).items() if tensor.is_matrix}
    costs[tender := "model.layers.3.self_attn.v_proj.weight"] = 0.2
    bits = choose_bits(GRANITE, costs, widths)
    assert bits[tender] == 8 and {4, 5} <= set(bits.values()) <= set(widths)
    assert 0.99 * size_limit(GRANITE) < matrix_bytes(GRANITE, bits) <= size_limit(GRANITE)
    assert set(choose_bits(GRANITE, dict.fromkeys(costs, 1e-6), widths).values()) == {4}


def test_text_is_drawn_from_all_of_a_corpus():
    rows = choose_text((np.full(1000, number) for number in range(300)), GAB_1B)
    assert rows.shape == text_shape(GAB_1B)
    assert np.histogram(rows[:, 0], 3, (0, 300))[0].min() > len(rows) / 6
