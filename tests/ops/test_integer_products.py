"""Products of rounded activations: exact where nothing needs rounding, and close where something does."""

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from gabctl import ops
from gabctl.ops.cpu.matmul.gemm import one_group
from gabctl.ops.cpu.matmul.integer.activations import round_activations
from gabctl.ops.cpu.matmul.integer.product import multiply_integers
from gabctl.ops.cpu.matmul.integer.tile import WIDE
from gabctl.ops.cpu.matmul.matrix import as_matrix
from gabctl.ops.cpu.runtime.program import program
from gabctl.ops.cpu.simd.processor import AVX2, HAS_BF16
from tests.ops.compare import assert_close, assert_kernels_match, random_tree, stored_as
from tests.ops.test_kernels import mixture_tree, run_mixture

IN_BYTES = 3e-2  # the largest error: eight activations of one sign share 124 steps on plain AVX2
each_width = pytest.mark.parametrize("bits", ops.CODE_BITS)
floats_are_rounded = pytest.mark.skipif(not AVX2 or HAS_BF16, reason="only x86 without bf16 rounds float weights")


def multiply(x, weight):
    """In the kernels themselves: an operation might first round x to bf16."""
    b, out = as_matrix(weight).T, np.empty((len(x), weight.shape[0]), np.float32)
    bits = b.bits if b.bits <= 8 else WIDE
    with program():
        multiply_integers(round_activations(x, bits), bits, b, one_group(len(x)), out, None, True)
    return out


def as_rounded(x, bits):
    """Read back through matrices that pick a thousand inputs at a time."""
    parts = []
    for first in range(0, x.shape[1], 1000):
        picker = ops.cast(np.eye(min(1000, x.shape[1] - first), x.shape[1], first, np.float32), f"q{bits}")
        parts.append(multiply(x, picker) / np.diagonal(ops.to_float32(picker), first).astype(np.float64))
    return np.hstack(parts)


@each_width
@settings(max_examples=20)
@given(rows=st.integers(1, 20), inputs=st.integers(1, 700), outputs=st.integers(1, 150))
@example(rows=520, inputs=70, outputs=20)
@example(rows=7, inputs=4200, outputs=19)
@example(rows=3, inputs=4200, outputs=19)
def test_rounded_activations_give_their_float_product(bits, rows, inputs, outputs):
    random = np.random.default_rng(0)
    weight = ops.cast(random.standard_normal((outputs, inputs), np.float32), f"q{bits}")
    x = random.standard_normal((rows, inputs), np.float32) * 2 ** random.uniform(-9, 9, (rows, 1)).astype(np.float32)
    rounded = as_rounded(x, bits)
    assert (np.abs(rounded - x) <= np.abs(x).max(axis=1, keepdims=True) / 40).all()
    sizes = np.linalg.norm(x, axis=1, keepdims=True)
    assert_close(multiply(x, weight) / sizes, rounded @ ops.to_float32(weight).T / sizes, 2e-5)


@each_width
def test_a_deep_row_has_the_same_bits_alone_and_among_others(bits):
    x, values = random_tree(0, x=(5, 4200), w=(19, 4200)).values()
    weight = ops.cast(values, f"q{bits}")
    assert np.array_equal(multiply(x[:1], weight), multiply(x, weight)[:1])


@each_width
@pytest.mark.parametrize("rows", [1, 9])
def test_the_largest_codes_and_activations_overflow_no_sum(bits, rows):
    values = np.ones((5, 128), np.float32)
    values[:, :: ops.GROUP] = 0
    weight = ops.cast(values, f"q{bits}")
    channels = np.arange(128)
    for kept in channels >= 0, *(channels >> bit & 1 == side for bit in range(6) for side in range(2)):
        for x in np.tile(kept * np.float32(3), (rows, 1)), np.tile(kept * np.float32(-3), (rows, 1)):
            assert_close(multiply(x, weight), as_rounded(x, bits) @ ops.to_float32(weight).T, 2e-5)


def test_the_largest_floats_and_activations_overflow_no_sum():
    values, x = np.ones((5, 128), np.float32), np.ones((3, 128), np.float32)
    assert_close(multiply(x, values), x @ values.T, 1e-3)


@pytest.mark.parametrize(("dtype", "reach"), [("q4", 64), ("q8", 32), ("bf16", 0)])
def test_an_outlier_costs_only_its_nearest_neighbours_their_precision(dtype, reach):
    x, values = random_tree(0, x=(9, 128), w=(130, 128)).values()
    x[:, 5], values[:, : max(reach, 6)] = 100, 0
    weight = ops.cast(values, dtype)
    assert_close(multiply(x, weight), x @ ops.to_float32(weight).T, 2e-2 if reach else 1e-2)


@pytest.mark.parametrize("dtype", ["q4", "q8", "bf16"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_an_activation_that_is_not_finite_spoils_only_its_own_row(dtype, value):
    x, values = random_tree(0, x=(6, 128), w=(130, 128)).values()
    x[2, 70], x[4] = value, 0
    out = multiply(x, ops.cast(values, dtype))
    assert not np.isfinite(out[2]).any()
    assert np.isfinite(np.delete(out, 2, axis=0)).all()
    assert not out[4].any()


@floats_are_rounded
@pytest.mark.parametrize("base", ["f32", "f16", "bf16", "q8"])
@pytest.mark.parametrize(("tokens", "inputs", "outputs"), [(1, 128, 128), (37, 131, 1601), (530, 200, 141)])
def test_frozen_matrices_are_multiplied_in_16_bits_and_back_in_bytes(base, tokens, inputs, outputs):
    tree = random_tree(1, x=(tokens, inputs), w=(outputs, inputs))
    frozen = stored_as(tree.pop("w"), base)

    def compute(w, precision):
        return [ops.linear(w["x"], ops.place(frozen), precision)]

    rounded, exact = assert_kernels_match(compute, tree, "bf16", IN_BYTES), assert_kernels_match(compute, tree)
    assert_close(rounded["output 0"], exact["output 0"], 2e-2 if base == "q8" else 1e-3)
    assert not any(np.array_equal(rounded[name], exact[name]) for name in exact)


@floats_are_rounded
@pytest.mark.parametrize(("tokens", "inputs", "outputs"), [(1, 128, 128), (801, 131, 300), (70, 290, 1100)])
def test_a_weight_gradient_is_taken_in_bytes(tokens, inputs, outputs):
    tree = random_tree(1, x=(tokens, inputs), w=(outputs, inputs))
    rounded, exact = (
        assert_kernels_match(lambda w, p: [ops.linear(w["x"], w["w"], p)], tree, precision)
        for precision in ("bf16", "f32")
    )
    assert tokens == 1 or not np.allclose(rounded["w"], exact["w"], atol=1e-3)


@floats_are_rounded
def test_trained_experts_are_multiplied_in_integers():
    tree = mixture_tree(170, 5, 130, 150) | random_tree(5, gate=(5, 150, 130))
    rounded = assert_kernels_match(lambda w, p: run_mixture(w, p, 2, ops.Routing(1.0)), tree, "bf16")
    assert not rounded["up"][1].any()  # an expert that no token went to


@each_width
@pytest.mark.parametrize("tokens", [1, 6, 70])
def test_quantised_experts_stay_close_to_their_float_products(bits, tokens):
    tree = mixture_tree(tokens, 5, 130, 150)
    w = {name: mx.array(values) for name, values in tree.items()}
    w |= {name: ops.place(ops.cast(tree[name], f"q{bits}")) for name in ("up", "down")}
    with ops.use_definitions(False):
        assert_close(run_mixture(w, "bf16", 3, None)[0], run_mixture(w, "f32", 3, None)[0], 1e-2)
