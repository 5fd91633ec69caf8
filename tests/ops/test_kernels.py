"""Every kernel against its definition, in values and gradients."""

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from gabctl import ops, threads
from tests.ops.compare import (
    TOLERANCE,
    assert_close,
    assert_kernels_match,
    differentiate,
    in_each_precision,
    random_tree,
    stored_as,
)


def dropout(rate):
    return ops.Dropout(rate, mx.array(7, mx.uint32)) if rate else None


@in_each_precision
@given(tokens=st.integers(1, 110), inputs=st.integers(1, 150), outputs=st.integers(1, 150))
@example(tokens=9, inputs=2101, outputs=70)
@example(tokens=1301, inputs=9, outputs=70)
@example(tokens=7, inputs=33, outputs=3301)
def test_linear_is_exact_on_small_integers_in_any_shape(precision, tokens, inputs, outputs):
    random = np.random.default_rng(0)
    tree = {name: random.integers(-9, 9, (rows, inputs)).astype("f") for name, rows in (("x", tokens), ("w", outputs))}
    assert_kernels_match(lambda w, p: [ops.linear(w["x"], w["w"], p)], tree, precision, tolerance=0)


def test_embedding_adds_the_gradients_of_repeated_ids():
    ids = mx.array([3, 0, 3, 3, 10])
    assert_kernels_match(lambda w, _: [ops.embed(w["table"], ids)], random_tree(0, table=(11, 301)))


@pytest.mark.parametrize("shape", [(1, 1), (1, 37), (131, 48)])
@pytest.mark.parametrize("centred", [False, True])
def test_norm(shape, centred):
    tree = random_tree(1, x=shape, gain=shape[1:], **({"bias": shape[1:]} if centred else {}))
    tree["x"] += 0.5
    assert_kernels_match(lambda w, _: [ops.norm(w["x"], w["gain"], w.get("bias"), 1e-2)], tree)


def test_scale():
    assert_kernels_match(lambda w, _: [ops.scale(w["x"], 0.22)], random_tree(1, x=(70, 37)))


@pytest.mark.parametrize("tokens", [1, 9])
@pytest.mark.parametrize("trained", [("reduce",), ("base", "reduce", "expand")])
def test_an_embedding_takes_an_adapter(tokens, trained):
    ids, whole = mx.arange(tokens) * 3 % 7, random_tree(0, base=(7, 70), reduce=(3, 70), expand=(7, 3))

    def compute(w, _):
        return [ops.embed(ops.Adapted(*(w[name] if name in w else ops.place(whole[name]) for name in whole)), ids)]

    assert_kernels_match(compute, {name: whole[name] for name in trained})


@in_each_precision
@pytest.mark.parametrize(("tokens", "width", "hidden"), [(1, 5, 3), (53, 33, 71), (128, 64, 128)])
@pytest.mark.parametrize(("parts", "rate"), [("bias", 0), ("", 0), ("gate", 0), ("gate bias", 0), ("gate", 0.2)])
def test_feed_forward(precision, tokens, width, hidden, parts, rate):
    extra = {name: shape for name, shape in (("gate", (hidden, width)), ("bias", (hidden,))) if name in parts}
    tree = random_tree(
        3, x=(tokens, width), residual=(tokens, width), up=(hidden, width), down=(width, hidden), **extra
    )
    tree["up"] *= 3  # out into the activation's tails

    def compute(w, p):
        weights = ops.FeedForwardWeights(w["up"], w["down"], w.get("bias"), w.get("gate"))
        return [ops.feed_forward(w["x"], weights, precision=p, residual=w["residual"], dropout=dropout(rate))]

    assert_kernels_match(compute, tree, precision)


def mixture_tree(tokens, experts, width=19, hidden=35):
    stacks = {"up": (experts, hidden, width), "down": (experts, width, hidden), "bias": (experts, hidden)}
    tree = random_tree(4, x=(tokens, width), residual=(tokens, width), router=(experts, width), **stacks)
    tree["x"][:, 0], tree["router"][1, 0] = 1, -50  # so expert 1 gets no tokens
    return tree


def run_mixture(w, precision, choices, routing, normalize=True):
    weights = ops.FeedForwardWeights(w["up"], w["down"], w.get("bias"), w.get("gate"))
    options = {"choices": choices, "precision": precision, "residual": w["residual"], "routing": routing}
    out, stats = ops.mixture(w["x"], w["router"], weights, normalize=normalize, **options)
    return [out, *(stats or [])]


@in_each_precision
@pytest.mark.parametrize(("tokens", "experts", "choices"), [(1, 4, 2), (9, 19, 2), (157, 5, 2), (70, 6, 3), (40, 3, 1)])
@pytest.mark.parametrize(("capacity", "padded"), [(None, False), (0, False), (1.25, False), (0.6, True)])
def test_mixture(precision, tokens, experts, choices, capacity, padded):
    real = mx.arange(tokens) % 5 != 3 if padded else None
    routing = None if capacity is None else ops.Routing(capacity, real)
    tree = mixture_tree(tokens, experts)
    if precision == "bf16" and tokens == 1:
        pytest.skip("one token's router gradient is a small difference between two rounded terms")
    actual = assert_kernels_match(lambda w, p: run_mixture(w, p, choices, routing), tree, precision)
    assert not actual["up"][1].any()


@in_each_precision
@pytest.mark.parametrize(("tokens", "experts", "choices"), [(1, 32, 8), (50, 32, 8), (30, 3, 1)])
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("capacity", [None, 0.8])
def test_experts_without_a_bias(precision, tokens, experts, choices, gated, normalize, capacity):
    tree = mixture_tree(tokens, experts) | (random_tree(5, gate=(experts, 35, 19)) if gated else {})
    del tree["bias"]
    routing = capacity and ops.Routing(capacity, (mx.arange(tokens) % 5 != 3).astype(mx.int32))
    assert_kernels_match(lambda w, p: run_mixture(w, p, choices, routing, normalize), tree, precision)


@in_each_precision
@pytest.mark.parametrize("base", ["f32", "f16", "bf16", "q8", "q6", "q5", "q4"])
def test_adapters_learn_over_a_frozen_base(precision, base):
    tree = mixture_tree(60, 4) | random_tree(5, reduce=(4, 3, 19), expand=(4, 35, 3))
    frozen = stored_as(tree.pop("up"), base)

    def compute(w, p):
        return run_mixture(w | {"up": ops.Adapted(ops.place(frozen), w["reduce"], w["expand"])}, p, 2, ops.Routing(0))

    assert_kernels_match(compute, tree, precision)


@in_each_precision
@pytest.mark.parametrize(("normalize", "capacity"), [(True, 0), (False, 0.7)])
def test_the_router_learns_when_every_expert_is_adapted(precision, normalize, capacity):
    tree = mixture_tree(90, 8) | random_tree(5, gate=(8, 35, 19))
    frozen = {name: tree.pop(name) for name in ("up", "gate", "down")}
    for name, (_, outputs, inputs) in ((name, matrices.shape) for name, matrices in frozen.items()):
        tree |= random_tree(6, **{f"{name} reduce": (8, 16, inputs), f"{name} expand": (8, outputs, 16)})

    def compute(w, p):
        adapted = {
            name: ops.Adapted(ops.place(frozen[name]), w[f"{name} reduce"], w[f"{name} expand"]) for name in frozen
        }
        return run_mixture(w | adapted, p, 4, ops.Routing(capacity, mx.arange(90) % 5 != 3), normalize)

    assert_kernels_match(compute, tree, precision)


@in_each_precision
@pytest.mark.parametrize(("tokens", "vocab", "scored"), [(1, 3, 1), (37, 64, 0.5), (1100, 101, 1), (8, 20, 0)])
def test_cross_entropy(precision, tokens, vocab, scored):
    random = np.random.default_rng(6)
    targets = mx.array(
        np.where(random.random(tokens) < scored, random.integers(vocab, size=tokens), -1).astype(np.int32)
    )
    tree = random_tree(6, x=(tokens, 23), w=(vocab, 23))
    assert_kernels_match(lambda w, p: [ops.cross_entropy(w["x"], w["w"], targets, mx.array(0.7), p)], tree, precision)
    assert_kernels_match(lambda w, p: [ops.logprobs(w["x"], w["w"], targets, p)], tree, precision)


@in_each_precision
@pytest.mark.parametrize("flip_a", [False, True])
@pytest.mark.parametrize("flip_b", [False, True])
@pytest.mark.parametrize("stack", [(), (3,)])
def test_matmul(precision, backend, flip_a, flip_b, stack):
    a, b = random_tree(7, x=(*stack, 29, 71), b=(*stack, 71, 13)).values()
    given = [mx.array(m.swapaxes(-1, -2).copy() if flip else m) for m, flip in ((a, flip_a), (b, flip_b))]
    assert_close(ops.matmul(*given, precision, flip_a=flip_a, flip_b=flip_b), a @ b, TOLERANCE[precision])


@in_each_precision
def test_bf16_really_rounds_the_operands(precision):
    x = mx.full((8, 1), 1 + 2**-10)
    with ops.use_definitions(False):
        assert ops.linear(x, mx.ones((1, 1)), precision)[0].item() == (1 if precision == "bf16" else 1 + 2**-10)


@in_each_precision
def test_results_do_not_depend_on_the_number_of_threads(precision):
    tree, results = mixture_tree(700, 5, 150, 290), []
    try:
        for count in 1, 2, 5:
            threads.use(count)
            with ops.use_definitions(False):
                results.append(differentiate(lambda w, p: run_mixture(w, p, 2, ops.Routing(1.0)), tree, precision))
    finally:
        threads.use(None)
    for name, expected in results[0].items():
        assert all(np.array_equal(other[name], expected) for other in results[1:]), name
