import numpy as np
import pytest

from gabctl import ops, threads
from tests.ops.compare import assert_close, needs_bf16, random_tree

SHAPES = {"wide": (3, 20, 37), "tall": (3, 70, 21), "square": (16, 16), "thin": (5, 3), "waiting": (2, 9, 4)}
SHAPES |= {"columns": (3, 6, 1), "rows": (3, 1, 6), "single": (1, 1)}


def update(gradients, *, start=None, precision="f32", definitions=False, **changes):
    """The weights, gradients and momenta after one step from `start`, or from zero."""
    start = start or {name: np.zeros_like(values) for name, values in gradients.items()}
    settings = {"size": 0.1, "decay": 0.9, "momentum": 0.8, "gradient_scale": 0.5} | changes
    step = ops.MuonStep(gradients.keys() - {"waiting"}, precision=precision, **settings)
    with ops.use_definitions(definitions):
        trees = ({name: ops.own(values) for name, values in tree.items()} for tree in (start, gradients, start))
        return [{name: np.array(values) for name, values in tree.items()} for tree in ops.muon(*trees, step)]


def with_singular_values(values, columns):
    random = np.random.default_rng(0)
    left, right = (np.linalg.qr(random.standard_normal((side, len(values))))[0] for side in (len(values), columns))
    return left, ((left * values) @ right.T).astype(np.float32), right


def test_the_kernel_matches_the_definition():
    gradients, start = random_tree(0, **SHAPES), random_tree(1, **SHAPES)
    actual, expected = (update(gradients, start=start, definitions=definitions) for definitions in (False, True))
    for ours, theirs in zip(actual, expected, strict=True):
        for name in SHAPES:
            assert_close(ours[name], theirs[name], 2e-5, name)
    weights, cleared, momenta = actual
    assert np.array_equal(weights["waiting"], start["waiting"]) and not any(
        gradient.any() for gradient in cleared.values()
    )
    assert_close(momenta["waiting"], 0.8 * start["waiting"] + 0.5 * gradients["waiting"], 1e-6)


@pytest.mark.parametrize(
    ("definitions", "precision", "spread"),
    [
        (False, "f32", 0.3),
        (True, "f32", 0.3),
        pytest.param(False, "bf16", 0.35, marks=needs_bf16),
        (True, "bf16", 0.35),
    ],
)
@pytest.mark.parametrize("scale", [1e-6, 1, 1e3])
def test_every_direction_of_the_gradient_moves_about_as_far(definitions, precision, spread, scale):
    left, gradient, right = with_singular_values(scale * np.geomspace(1, 0.02, 24), 64)
    size = 64**-0.5
    moved = update({"wide": gradient, "tall": gradient.T}, precision=precision, definitions=definitions, size=size)[0]
    for change in moved["wide"], moved["tall"].T:
        assert np.abs(left.T @ -change @ right - np.eye(24)).max() <= spread


@pytest.mark.parametrize("definitions", [False, True])
def test_each_expert_is_on_its_own_and_an_idle_one_stays(definitions):
    gradient = random_tree(0, one=(12, 20))["one"]
    stack = np.stack([gradient, 0 * gradient, 1024 * gradient])
    moved = update({"stack": stack, "one": gradient}, definitions=definitions)[0]
    assert_close(moved["stack"], [moved["one"], 0 * gradient, moved["one"]], 2e-5)


def test_a_stack_too_large_to_take_at_once_gives_the_same_on_any_threads():
    gradients = random_tree(0, stack=(5, 32, 16_384), tall=(2, 300, 130))
    try:
        threads.use(1)
        expected = update({"last": gradients["stack"][-1], "tall": gradients["tall"]}, precision="bf16")[0]
        threads.use(3)
        actual = update(gradients, precision="bf16")[0]
    finally:
        threads.use(None)
    assert np.array_equal(actual["stack"][-1], expected["last"]) and np.array_equal(actual["tall"], expected["tall"])
