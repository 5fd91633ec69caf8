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
from gabctl.ops.cpu.matmul.integer.tile import FROM_FLOATS, largest_activation
from gabctl.ops.cpu.matmul.matrix import as_matrix
from gabctl.ops.cpu.runtime.program import program
from gabctl.ops.cpu.simd.processor import AVX2, HAS_BF16
from tests.ops.compare import assert_close, assert_kernels_match, random_tree, stored_as
from tests.ops.test_kernels import mixture_tree, run_mixture

each_width = pytest.mark.parametrize("bits", ops.CODE_BITS)
floats_are_rounded = pytest.mark.skipif(not AVX2 or HAS_BF16, reason="only x86 without bf16 rounds float weights")


def multiply(x, weight):
    """In the kernels themselves: an operation might first round x to bf16."""
    b, out = as_matrix(weight).T, np.empty((len(x), weight.shape[0]), np.float32)
    bits = b.bits if b.bits <= 8 else FROM_FLOATS
    with program():
        multiply_integers(round_activations(x, bits), bits, b, one_group(len(x)), out, None, True)
    return out


@each_width
@settings(max_examples=20)
@given(rows=st.integers(1, 20), inputs=st.integers(1, 700), outputs=st.integers(1, 150))
@example(rows=520, inputs=70, outputs=20)
@example(rows=7, inputs=4200, outputs=19)
@example(rows=3, inputs=4200, outputs=19)
def test_activations_that_need_no_rounding_give_the_float_product(bits, rows, inputs, outputs):
    random = np.random.default_rng(0)
    weight = ops.cast(random.standard_normal((outputs, inputs), np.float32), f"q{bits}")
    x = random.integers(-20, 21, (rows, inputs)).astype(np.float32)
    x[:, :: ops.GROUP] = largest_activation(bits)
    x *= 2.0 ** random.integers(-3, 3, (rows, 1))
    assert_close(multiply(x, weight), x.astype(np.float64) @ ops.to_float32(weight).T, 2e-5)


@each_width
@pytest.mark.parametrize("rows", [1, 9])
def test_the_largest_codes_and_activations_overflow_no_sum(bits, rows):
    values = np.ones((5, 128), np.float32)
    values[:, :: ops.GROUP] = 0
    weight = ops.cast(values, f"q{bits}")
    channels = np.arange(128)
    for kept in channels >= 0, *(channels >> bit & 1 == side for bit in range(6) for side in range(2)):
        for x in np.tile(kept * np.float32(3), (rows, 1)), np.tile(kept * np.float32(-3), (rows, 1)):
            assert_close(multiply(x, weight), x @ ops.to_float32(weight).T, 2e-2)


@pytest.mark.parametrize("dtype", ["q8", "bf16"])
def test_an_outlier_leaves_its_neighbours_their_precision_from_8_bits_on(dtype):
    x, values = random_tree(0, x=(9, 128), w=(130, 128)).values()
    x[:, 5], values[:, 5] = 100, 0
    weight = ops.cast(values, dtype)
    assert_close(multiply(x, weight), x @ ops.to_float32(weight).T, 1e-2)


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
def test_frozen_matrices_are_multiplied_in_16_bits_both_ways(base, tokens, inputs, outputs):
    tree = random_tree(1, x=(tokens, inputs), w=(outputs, inputs))
    frozen = stored_as(tree.pop("w"), base)

    def compute(w, precision):
        return [ops.linear(w["x"], ops.place(frozen), precision)]

    rounded = assert_kernels_match(compute, tree, "bf16", tolerance=1e-3)
    exact = assert_kernels_match(compute, tree, "f32")
    assert not any(np.array_equal(rounded[name], exact[name]) for name in exact)


@floats_are_rounded
def test_trained_experts_are_multiplied_in_16_bits():
    tree = mixture_tree(70, 5, 130, 150) | random_tree(5, gate=(5, 150, 130))
    assert_kernels_match(lambda w, p: run_mixture(w, p, 2, ops.Routing(1.0)), tree, "bf16", tolerance=2e-3)


@each_width
@pytest.mark.parametrize("tokens", [1, 6, 70])
def test_quantised_experts_stay_close_to_their_float_products(bits, tokens):
    tree = mixture_tree(tokens, 5, 130, 150)
    w = {name: mx.array(values) for name, values in tree.items()}
    w |= {name: ops.place(ops.cast(tree[name], f"q{bits}")) for name in ("up", "down")}
    with ops.use_definitions(False):
        assert_close(run_mixture(w, "bf16", 3, None)[0], run_mixture(w, "f32", 3, None)[0], 1e-2)
