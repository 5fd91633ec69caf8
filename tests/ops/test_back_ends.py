"""Where the kernels cannot do what a definition does, they raise. They never give another result."""

import mlx.core as mx
import numpy as np
import pytest

from gabctl import ops
from tests.ops.compare import assert_kernels_match, differentiate, random_tree

TREE = random_tree(0, x=(6, 5), w=(7, 5))
TARGETS = mx.array([0, 6, -1, 2, 2, 3])


@pytest.fixture(autouse=True)
def kernels():
    with ops.use_definitions(False):
        yield


def test_logprobs_that_are_only_looked_at_add_no_gradient():
    def compute(w, p):
        return [ops.scale(w["x"], 2.0) + mx.stop_gradient(ops.logprobs(w["x"], w["w"], TARGETS, p))[:, None]]

    assert not assert_kernels_match(compute, TREE)["w"].any()


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda loss: 2 * loss, "belongs in its `scale`"),
        (mx.stop_gradient, "must be a term of the loss"),
        (lambda _: 0, "must be a term of the loss"),
    ],
)
def test_the_fused_loss_must_enter_the_objective_as_it_is(use, message):
    def compute(w, p):
        return [w["x"].sum() + use(ops.cross_entropy(w["x"], w["w"], TARGETS, mx.array(1.0), p))]

    with pytest.raises(RuntimeError, match=message):
        differentiate(compute, TREE, "f32")


def test_gradients_come_only_through_the_accumulator():
    with pytest.raises(RuntimeError, match="only through"):
        mx.grad(lambda x: ops.linear(x, ops.place(TREE["w"]), "f32").sum())(mx.ones((2, 5)))


def test_arithmetic_between_operations_is_differentiated():
    assert_kernels_match(lambda w, p: [ops.linear(w["x"] * 3 + 1, w["w"], p)], TREE)


def test_arithmetic_in_place_is_not_skipped_in_training():
    def compute(w, p):
        w["x"] *= 3
        return [ops.linear(w["x"], w["w"], p)]

    with pytest.raises(RuntimeError, match="changed in place"):
        differentiate(compute, TREE, "f32")


def tripled_in_place(h):
    h *= 3
    return h


def decoder(ids=lambda ids: ids, state=lambda h: h, logits=lambda logits: logits):
    table = ops.place(TREE["w"])
    decode = ops.decoder(lambda given, _: logits(ops.linear(state(ops.embed(table, ids(given))), table, "f32")))
    return lambda token: decode(mx.array([token]), ops.Continuations((ops.Cache(1, 1, 2, 4, "f32"),), (1,)))


@pytest.mark.parametrize("where", ["ids", "state", "logits"])
@pytest.mark.parametrize("arithmetic", [lambda x: x * 3, tripled_in_place, mx.ones_like])
def test_a_decode_step_is_refused_if_a_replay_would_skip_some_of_it(where, arithmetic):
    with pytest.raises(RuntimeError, match="only the results of operations"):
        decoder(**{where: arithmetic})(1)


def test_a_replay_repeats_every_operation_on_the_new_id(backend):
    decode = decoder(state=lambda h: ops.scale(h, 3.0))
    for token in 1, 4, 0:
        np.testing.assert_allclose(decode(token)[0], 3 * TREE["w"] @ TREE["w"][token], atol=1e-5)


def test_a_weight_of_the_wrong_size_is_refused(backend):
    with pytest.raises(ValueError):
        ops.linear(mx.ones((2, 4)), mx.ones((3, 5)), "f32")
    with pytest.raises(ValueError):
        ops.norm(mx.ones((2, 4)), mx.ones(2), None, 1e-5)
