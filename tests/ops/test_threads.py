from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import numpy as np
import pytest

from gabctl import ops, threads
from gabctl.ops.cpu.matmul.projection import Operand, Projection
from gabctl.ops.cpu.matmul.rows import finish
from gabctl.ops.cpu.runtime.pool import Pool
from gabctl.ops.cpu.runtime.program import program
from tests.conftest import FIXTURES, spawn


def test_kernels_may_be_called_from_several_threads_at_once():
    def multiply(seed):
        x, w = np.random.default_rng(seed).integers(-9, 9, (2, 200, 130)).astype("f")
        return all(np.array_equal(ops.linear(mx.array(x), ops.place(w), "f32"), x @ w.T) for _ in range(20))

    with ops.use_definitions(False), ThreadPoolExecutor(4) as callers:
        assert all(callers.map(multiply, range(8)))


@pytest.mark.parametrize("count", [1, 3])
def test_a_long_program_keeps_its_order_while_it_grows_and_after_an_error(count):
    """The threads start on it while it is queued, so its table and their scratch memory must not move under them."""
    x, one = np.ones((40, 256), np.float32), np.eye(256, dtype=np.float32)
    threads.use(count)
    try:
        with pytest.raises(ZeroDivisionError), program():
            for step in range(200):
                finish(x, bias=one[step])
                x = Projection(Operand(x, "f32"), one).take() if step % 50 == 49 else x
            raise ZeroDivisionError
    finally:
        threads.use(None)
    assert (x == 1 + (np.arange(256) < 200)).all()


def test_kernels_still_run_after_an_interrupt_that_left_tasks_undone(monkeypatch):
    def interrupted(pool):
        raise KeyboardInterrupt

    x, one = np.zeros((4, 64), np.float32), np.ones(64, np.float32)
    threads.use(1)
    try:
        with pytest.raises(KeyboardInterrupt), program():
            finish(x, bias=one)
            monkeypatch.setattr(Pool, "finish", interrupted)
        monkeypatch.undo()
        with program():
            finish(x, bias=one)
    finally:
        threads.use(None)
    assert (x == 2).all()


def test_a_model_runs_without_openmp_or_a_c_compiler():
    """Numba raises on any use of a threading layer that it does not know."""
    arguments = "generate", "The king", "-m", FIXTURES / "tiny-moe", "--temperature", "0", "--json", "--device", "cpu"
    bare = {"NUMBA_THREADING_LAYER": "absent", "PATH": ""}
    assert spawn(*arguments, "--threads", "3", env=bare).json["token_ids"] == spawn(*arguments).json["token_ids"]


@pytest.mark.parametrize(("quota", "expected"), [("max 100000", 64), ("150000 100000", 2), ("9000000 100000", 64)])
def test_a_containers_quota_limits_the_default_threads(tmp_path, monkeypatch, quota, expected):
    (tmp_path / "cpu.max").write_text(quota + "\n")
    monkeypatch.setattr(threads, "_QUOTA", tmp_path / "cpu.max")
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    assert threads.available.__wrapped__() == expected
