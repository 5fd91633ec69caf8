"""A token's logits are the same bits in any decode step, which speculation and batching rely on."""

import mlx.core as mx
import numpy as np
import pytest

from gabctl import ops
from gabctl.model import Transformer, tensors
from tests.model.test_transformer import DENSE, GRANITE, IDS, stored_weights
from tests.ops.compare import assert_close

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


def test_several_tokens_in_a_step_get_the_logits_of_the_whole_text(backend):
    model = model_as(GRANITE, "f32")
    assert_close(decode(model, [[3, 2], [1], [5]]), model.logits(IDS[: PROMPT + 9])[PROMPT:], 2e-5)
