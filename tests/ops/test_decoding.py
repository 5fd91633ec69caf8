"""A token's logits are the same bits in any decode step, which speculation and batching rely on."""

import mlx.core as mx
import numpy as np
import pytest

from gabctl import ops
from gabctl.model import Transformer, tensors
from tests.model.test_transformer import DENSE, GRANITE, IDS, stored_weights
from tests.ops.compare import assert_close
from tests.ops.test_attention import LAYERS, assert_continuations_match

PROMPT = 9


def model_as(config, dtype, transposed=False):
    weights = stored_weights(config)
    for name, tensor in tensors(config).items():
        if tensor.is_matrix:
            weights[name] = ops.cast(weights[name], dtype)
        if transposed and "proj" in name:
            weights[name] = weights[name].mT.copy().mT
    return Transformer.from_stored(config, weights)


def decode(model, steps):
    """Each step gives so many tokens to each of two sequences. Returns the first one's logits."""
    caches, rows = [model.new_cache(), model.new_cache()], []
    for cache in caches:
        model.extend([cache], mx.array(IDS[:PROMPT]), [PROMPT])
    for counts in steps:
        fed = [IDS[100 * i + caches[i].length :][:count] for i, count in enumerate(counts)]
        logits = model.extend(caches[: len(counts)], mx.array(np.concatenate(fed)), counts, every_place=True)
        rows.append(np.array(logits)[: counts[0]])
    return np.concatenate(rows)


@pytest.mark.parametrize("config", [DENSE, GRANITE], ids=["dense", "mixture"])
@pytest.mark.parametrize(
    ("dtype", "transposed"), [("f32", True), *((name, False) for name in ("f32", "bf16", "q8", "q4"))]
)
def test_a_token_has_the_same_bits_alone_and_among_others(config, dtype, transposed):
    with ops.use_definitions(False):
        model = model_as(config, dtype, transposed)
        together = decode(model, [[2], [3], [1, 4], [5], [16, 15], [4], [7]])
        assert np.array_equal(together, decode(model, [[1]] * len(together)))


def test_a_decode_step_may_start_a_sequence(backend):
    model = model_as(DENSE, "bf16")
    logits = model.extend([model.new_cache()], mx.array(IDS[:3]), [3], every_place=True)
    assert_close(logits, model.logits(IDS[:3]), 2e-2)


def test_several_tokens_in_a_step_get_the_logits_of_the_whole_text(backend):
    model = model_as(GRANITE, "f32")
    assert_close(decode(model, [[3, 2], [1], [5]]), model.logits(IDS[: PROMPT + 9])[PROMPT:], 2e-5)


@pytest.mark.parametrize("top_k", [50, 9000])
def test_a_forbidden_id_is_not_drawn_even_by_the_lowest_random_number(top_k):
    logits = np.where(np.arange(9000) % 3000 == 7, 0, -np.inf).astype(np.float32)
    with ops.use_definitions(False):
        assert ops.sample(mx.array(logits[None]), 9000, [ops.Draw(1.0, top_k, 1.0, 0.0, 0.0)]).item() == 7


@pytest.mark.parametrize("prompt", [1, 6, 601])
def test_a_bf16_cache_is_read_in_parts_and_quarters_as_a_whole(prompt):
    layer = LAYERS["llama"]
    stored = layer.tree(50)
    stored["q"] *= 3  # so that it matters which value a score goes with
    assert_continuations_match(layer, stored, "bf16", (prompt, 2), 4, capacity=700)
