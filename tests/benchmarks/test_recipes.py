import pytest

from benchmarks.recipes import gain

ENDS = [(100, 5.0), (400, 4.0)]


@pytest.mark.parametrize(("loss", "expected"), [(4.5, "4.0×"), (4.0, "2.0×"), (5.1, "over 8.0×"), (3.9, "under 2.0×")])
def test_a_gain_is_interpolated_between_runs_and_only_bounded_beyond_them(loss, expected):
    assert gain((800, loss), ENDS) == expected
