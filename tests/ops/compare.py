"""Running one computation through the kernels and through the definitions."""

import mlx.core as mx
import numpy as np
import pytest

from gabctl import ops
from gabctl.ops.cpu.simd.processor import HAS_BF16

# Relative to the largest value. bf16 keeps 8 bits, and the definition rounds at more places than the kernels do.
TOLERANCE = {"f32": 2e-5, "bf16": 2e-2}
needs_bf16 = pytest.mark.skipif(not HAS_BF16, reason="this processor has no bf16 instructions")
in_each_precision = pytest.mark.parametrize("precision", ["f32", pytest.param("bf16", marks=needs_bf16)])


def random_tree(seed, **shapes):
    random = np.random.default_rng(seed)
    return {
        name: random.standard_normal(shape, np.float32) * (1 if name in ("x", "residual") else shape[-1] ** -0.5)
        for name, shape in shapes.items()
    }


def stored_as(values, dtype):
    """A stored weight whose values bf16 holds exactly if it is float16, since a GPU converts that as it loads it."""
    if dtype == "f16":
        return ops.to_float32(ops.cast(values, "bf16")).astype(np.float16)
    return ops.cast(values, dtype)


def assert_close(actual, expected, tolerance, name=""):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape, name
    assert np.abs(actual - expected).max() <= tolerance * max(np.abs(expected).max(), 0.1), name


def differentiate(compute, tree, precision):
    """`compute(weights, precision)` gives an output and perhaps scalar losses. Returns all of them and every gradient.

    `x` and `residual` reach `compute` as activations, by way of a look-up, so that their gradients are kept too.
    """

    def objective(weights):
        looked_up = {
            name: ops.embed(weights[name], mx.arange(len(tree[name]))) for name in ("x", "residual") if name in tree
        }
        out, *extras = compute(weights | looked_up, precision)
        # Its mean is not zero, or a bias's gradient would be only what is left after cancelling.
        direction = (mx.sin(mx.arange(out.size) * 0.7) * 8 + 2).round().reshape(out.shape) / 8 if out.ndim else 1
        loss = (out * direction).sum() + sum((i + 2) * extra for i, extra in enumerate(extras) if not extra.ndim)
        return loss, {f"output {i}": value for i, value in enumerate([out, *extras])}

    weights = {name: mx.array(values) for name, values in tree.items()}
    gradients = {name: mx.array(np.full_like(values, 0.25)) for name, values in tree.items()}
    report, gradients = ops.accumulator(objective)(weights, gradients)
    return report | {name: gradient - 0.25 for name, gradient in gradients.items()}


def assert_kernels_match(compute, tree, precision="f32", tolerance=None):
    """The kernels, in either precision, are held to the definition in float32."""
    with ops.use_definitions(False):
        actual = differentiate(compute, tree, precision)
    mx.disable_compile()  # it would call a C++ compiler for every shape
    try:
        with ops.use_definitions():
            expected = differentiate(compute, tree, "f32")
    finally:
        mx.enable_compile()
    for name in expected:
        assert_close(actual[name], expected[name], TOLERANCE[precision] if tolerance is None else tolerance, name)
    return actual
