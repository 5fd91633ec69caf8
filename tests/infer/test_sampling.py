import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gabctl import ops
from gabctl.infer.text import TextStream

CHANCES = np.array([0.05, 0.4, 0.15, 0.3, 0.1], np.float32)


def shares(temperature=1.0, top_k=5, top_p=1.0, min_p=0.0, count=1000):
    draws = [ops.Draw(temperature, top_k, top_p, min_p, (n + 0.5) / count) for n in range(count)]
    ids = ops.sample(mx.array(np.tile(np.log(CHANCES), (count, 1))), 5, draws)
    return np.bincount(ops.view(ids), minlength=5) / count


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, CHANCES),
        ({"temperature": 0.0}, [0, 1, 0, 0, 0]),
        ({"temperature": 1e-30}, [0, 1, 0, 0, 0]),
        ({"temperature": 0.5}, CHANCES**2),
        ({"top_k": 2}, [0, 4, 0, 3, 0]),
        ({"top_p": 0.0}, [0, 1, 0, 0, 0]),
        ({"top_p": 0.72}, [0, 4, 1.5, 3, 0]),  # the token that crosses it stays
        ({"top_k": 3, "top_p": 0.8}, [0, 4, 1.5, 3, 0]),  # measured after the top-k cut, two would reach 0.8
        ({"min_p": 0.3}, [0, 4, 1.5, 3, 0]),
        ({"min_p": 1.0}, [0, 1, 0, 0, 0]),
    ],
)
def test_tokens_are_drawn_in_their_proportions(backend, settings, weights):
    np.testing.assert_allclose(shares(**settings), np.array(weights) / sum(weights), atol=0.0011)


@given(st.integers(0, 2**32 - 1), st.sampled_from([1, 7, 384, 5000]))
def test_the_kernel_picks_what_the_definition_picks(seed, size):
    random = np.random.default_rng(seed)
    logits = mx.array(random.standard_normal((4, size + 3), np.float32) * random.choice([0.1, 3, 30]))
    draws = [
        ops.Draw(
            float(random.choice([0, 0.3, 1, 2])),
            int(min(random.choice([1, 5, 50, size]), size)),
            float(random.choice([0.1, 0.9, 1])),
            float(random.choice([0, 0.05])),
            random.random(),
            random.choice(size, min(size, 5), replace=False).astype(np.int32) if random.random() < 0.3 else None,
            1.7,
            random.standard_normal(size, np.float32) if random.random() < 0.3 else None,
        )
        for _ in range(4)
    ]
    before = np.array(logits)
    with ops.use_definitions():
        defined = ops.sample(logits, size, draws).tolist()
    with ops.use_definitions(False):
        assert ops.sample(logits, size, draws).tolist() == defined
    assert 0 <= min(defined) <= max(defined) < size
    np.testing.assert_array_equal(logits, before)


def test_the_penalty_lowers_positive_and_negative_logits_alike(backend):
    draw = ops.Draw(0.0, 2, 1.0, 0.0, 0.0, np.array([0], np.int32), 2.0)
    assert ops.sample(mx.array([[3.0, 2.0], [-2.0, -3.0], [5.0, 2.0]]), 2, [draw] * 3).tolist() == [1, 1, 0]


def test_logits_that_are_not_finite_give_no_token(backend):
    logits = mx.array([[0, np.nan, 1], [0, np.inf, 1], [-np.inf, 0, -np.inf]])
    assert ops.sample(logits, 3, [ops.Draw(1.0, 3, 0.9, 0.0, 0.5)] * 3).tolist() == [-1, -1, 1]


@given(st.text("abé🙂", max_size=30), st.text("abé🙂", min_size=1, max_size=4), st.integers(1, 5))
def test_a_stream_ends_before_its_stop_string_however_the_bytes_are_cut(text, stop, step):
    stream, data = TextStream([stop]), text.encode()
    parts = [stream.add(data[start : start + step]) for start in range(0, len(data), step)]
    assert "".join(parts) + stream.add(b"", last=True) == text.partition(stop)[0]
    assert stream.stopped == (stop in text)
