import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gabctl import ops


@given(rows=st.integers(1, 9), columns=st.integers(1, 200), exponent=st.integers(-6, 4))
def test_bf16_rounds_as_mlx_does(rows, columns, exponent):
    values = np.random.default_rng(columns).standard_normal((rows, columns), np.float32) * 10**exponent
    assert np.array_equal(ops.cast(values, "bf16"), ops.view(mx.array(values).astype(mx.bfloat16)))


@given(
    rows=st.integers(1, 9),
    columns=st.integers(1, 200),
    exponent=st.integers(-6, 4),
    bits=st.sampled_from(ops.CODE_BITS),
)
def test_a_quantised_weight_is_off_by_at_most_one_step(rows, columns, exponent, bits):
    values = np.random.default_rng(columns).standard_normal((2, rows, columns), np.float32) * 10**exponent
    step = 2 * np.abs(values).max() / (2**bits - 1)
    assert np.abs(ops.to_float32(ops.cast(values, f"q{bits}")) - values).max() <= step


@pytest.mark.parametrize("bits", ops.CODE_BITS)
def test_quantising_loses_no_more_than_mlx_does_in_the_same_layout(bits):
    values = np.random.default_rng(0).standard_normal((64, 256), np.float32)
    ours = ops.cast(values, f"q{bits}")
    sides = (mx.array(ops.to_float32(side)) for side in (ours.scales, ours.biases))
    restored = np.array(mx.dequantize(mx.array(ours.codes), *sides, ops.GROUP, bits))
    np.testing.assert_allclose(restored, ops.to_float32(ours), atol=1e-6)
    theirs = mx.dequantize(*mx.quantize(mx.array(values).astype(mx.bfloat16), ops.GROUP, bits), ops.GROUP, bits)
    assert np.square(restored - values).mean() <= np.square(np.array(theirs.astype(mx.float32)) - values).mean()


@pytest.mark.parametrize("dtype", ["q8", "q4"])
@pytest.mark.parametrize("value", [0.0, -1.5])
def test_a_constant_matrix_survives_quantising(dtype, value):
    values = np.full((2, 128), value, np.float32)
    assert np.array_equal(ops.to_float32(ops.cast(values, dtype)), values)
