import mlx.core as mx
import numpy as np
import pytest

from gabctl import ops
from tests.ops.compare import assert_close, needs_bf16, random_tree


def test_adamw_follows_its_formula_with_clipping_and_bias_correction(backend):
    shapes = {"one": (1,), "odd": (3, 37), "several parts": (70_001,)}
    expected = {name: values.astype(np.float64) for name, values in random_tree(0, **shapes).items()}
    means, squares = dict.fromkeys(shapes, 0.0), dict.fromkeys(shapes, 0.0)
    weights = {name: ops.own(values.astype(np.float32)) for name, values in expected.items()}
    first, second = ({name: ops.zeros(shape) for name, shape in shapes.items()} for _ in range(2))
    for number in 1, 2, 3:
        gradients = random_tree(number, **shapes)
        sums = {name: ops.own(values) for name, values in gradients.items()}
        total = sum(np.square(g).sum() for g in gradients.values())
        assert float(ops.squared_norm(sums)) == pytest.approx(total, rel=1e-5)
        step = ops.AdamWStep(number, 0.01, (0.9, 0.95), 1e-4, 0.1, 0.5)
        weights, sums, first, second = ops.adamw(weights, sums, first, second, step)
        for name, gradient in gradients.items():
            means[name] = 0.9 * means[name] + 0.1 * 0.5 * gradient
            squares[name] = 0.95 * squares[name] + 0.05 * (0.5 * gradient) ** 2
            direction = means[name] / (1 - 0.9**number) / (np.sqrt(squares[name] / (1 - 0.95**number)) + 1e-4)
            expected[name] -= 0.01 * (direction + 0.1 * expected[name])
            assert_close(weights[name], expected[name], 1e-6)
            assert not sums[name].any()


def test_micro_batches_of_different_sizes_add_up(backend):
    def objective(weights, x):
        y = ops.linear(x, weights["w"], "f32")
        return y.sum(), {"y": y}

    add, reports = ops.accumulator(objective), []
    weights, sums = {"w": ops.own(np.eye(3, dtype=np.float32))}, {"w": ops.zeros((3, 3))}
    for rows, value in (5, 1.0), (5, 2.0), (9, 3.0):
        report, sums = add(weights, sums, mx.ones((rows, 3)) * value)
        reports.append(report["y"])
    assert sums["w"].tolist() == [[42.0] * 3] * 3
    assert [report.mean().item() for report in reports] == [1, 2, 3]


@pytest.mark.parametrize("backend", [pytest.param("kernels", marks=needs_bf16), "definitions"], indirect=True)
def test_a_bias_gradient_over_many_tokens_does_not_stall_in_bf16(backend):
    def objective(weights):
        experts = ops.FeedForwardWeights(mx.zeros((2, 4, 4)), mx.ones((2, 4, 4)), weights["bias"])
        x = mx.ones((4096, 4))
        return ops.mixture(x, mx.zeros((2, 4)), experts, choices=2, precision="bf16", residual=x)[0].sum(), {}

    _, sums = ops.accumulator(objective)({"bias": ops.zeros((2, 4))}, {"bias": ops.zeros((2, 4))})
    assert_close(sums["bias"], np.full((2, 4), 4096 * 4 * 0.5 * 0.5), 1e-3)  # tokens × width × share × GELU's slope
